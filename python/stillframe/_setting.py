"""Loads state dicts into a model and its optimizers, under any wrappers."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from torch.nn.modules.module import _IncompatibleKeys

from stillframe._dict_source import DictSource
from stillframe._errors import as_checkpoint_error
from stillframe._gathering import Exchange
from stillframe._getting import is_sharded
from stillframe._layouts import Layouts
from stillframe._load import Findings, Load
from stillframe._models import Directory, ModuleState
from stillframe._optimizer_dict import by_name
from stillframe._optimizer_loading import OptimizerLoader
from stillframe._optimizers import OptimizerState
from stillframe._options import StateDictOptions
from stillframe._runtime import device_of, paused_collection

StateDict = Mapping[Any, Any]


def _add_model(source: DictSource, given: StateDict, model: ModuleState) -> None:
    for key, value in given.items():
        # The form {submodule: its state dict}.
        prefixes = model.plain[0].prefixes_of({key}) if isinstance(key, nn.Module) else None
        for name, item in [(prefixes[0] + name, item) for name, item in value.items()] if prefixes else [(key, value)]:
            source.add(("model", name), item, may_be_tied=True)


def _add_optimizers(source: DictSource, given: StateDict, optimizers: OptimizerState) -> None:
    other = {}
    for key, value in by_name(given, optimizers).items():
        if key == "param_groups":
            source.add_value(("optimizer", key), value)
        elif key.partition("_")[0] == "state":
            for name, values in value.items():
                flat = all(
                    type(item) is str and (hasattr(leaf, "dtype") or isinstance(leaf, int | float))
                    for item, leaf in values.items()
                )
                for path, leaf in [((item,), leaf) for item, leaf in values.items()] if flat else [((), values)]:
                    source.add(("optimizer", key, name, *path), leaf)
        else:
            other[key] = value
    for held in optimizers.held if other else ():
        source.add(optimizers.other_path(held), other)


def set_state(
    module: nn.Module,
    given_optimizers: Sequence[Any],
    model_state: StateDict | None,
    optimizer_state: StateDict | None,
    options: StateDictOptions,
) -> _IncompatibleKeys:
    with as_checkpoint_error("loading the state dict"), paused_collection():
        layouts, directory = Layouts(), Directory()
        model = ModuleState(("model",), [module], directory)
        optimizers = OptimizerState(("optimizer",), given_optimizers, directory)
        device = device_of(nn.Module.parameters(module))
        source = DictSource(layouts)
        sharded = is_sharded(model, optimizers, layouts)
        exchange = source.exchange = Exchange(device, sharded or options.broadcast_from_rank0)

        def read() -> Any:
            if options.broadcast_from_rank0 and exchange.rank != 0:
                return None
            _add_model(source, model_state or {}, model)
            if optimizer_state:
                _add_optimizers(source, optimizer_state, optimizers)
            # ZeRO's ranks each have a part of the state, and may now own another.
            partial = not options.full_state_dict and any(
                held.adapter.partitioned and not held.adapter.fills_in_place for held in optimizers.held
            )
            return source.contents() if options.broadcast_from_rank0 or partial else None

        for contents in filter(None, exchange.together(read)):
            source.learn(*contents)
        load = Load(source, layouts, device, options.strict, cast=True)

        def plan() -> str:
            if model_state is not None:
                frozen = [
                    key
                    for key, value in model.state.items()
                    if isinstance(value, nn.Parameter) and not value.requires_grad
                ]
                model.restore(load, skip=set(frozen) if options.ignore_frozen_params else ())
                load.expect_only_claimed("model")
            if optimizer_state is not None and optimizers.given:
                OptimizerLoader(optimizers, load, exchange.rank).plan()
                load.expect_only_claimed("optimizer")
            return load.findings.to_json()

        reports = exchange.together(plan)
        # With a dict of its own, a rank's surplus is unexpected whatever other ranks want.
        findings = Findings.merge(reports, shared_source=options.broadcast_from_rank0 or options.full_state_dict)
        findings.raise_unless_loadable("the state dict", options.strict)
        load.prepare()()
        exchange.together(load.finish)
    missing, unexpected = (
        [name[6:] for name in names if name.startswith("model.")] for names in (findings.missing, findings.unexpected)
    )
    return _IncompatibleKeys(missing, unexpected)
