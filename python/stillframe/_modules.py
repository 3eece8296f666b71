"""A model as it would be with no wrapper around any of its modules."""

import functools
from collections import OrderedDict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from stillframe._errors import CheckpointError
from stillframe.adapters import fsdp1, torchrec, wrappers

_HOOKS = ("_state_dict_pre_hooks", "_state_dict_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")


@functools.lru_cache(maxsize=4096)
def _traits(kind: type) -> tuple[str | None, bool, bool] | None:
    """For a type that needs attention: the child that it wraps, whether it is FSDP2's, and whether it has tables."""
    if wrappers.is_unsupported(kind):
        raise CheckpointError(f"{kind.__module__}.{kind.__qualname__} is not a supported wrapper or module")
    child = fsdp1.CHILD if issubclass(kind, FullyShardedDataParallel) else wrappers.child_name(kind)
    child = torchrec.CHILD if torchrec.is_a(kind, "DistributedModelParallel") else child
    traits = child, issubclass(kind, FSDPModule), torchrec.is_a(kind, "ShardedModule")
    return traits if any(traits) else None


def _is_torchs(function: Any) -> bool:
    function = getattr(function, "hook", function)
    return str(getattr(function, "__module__", "")).startswith(
        ("torch.distributed.", "torch.nn.modules.", "torch._dynamo.")
    )


class _Edits:
    """Swaps a module's dicts for copies that may be changed freely, and swaps them back."""

    def __init__(self) -> None:
        self._originals: dict[tuple[int, str], tuple[nn.Module, Any]] = {}

    def copy_of(self, module: nn.Module, attribute: str, without: str | None = None) -> Any:
        attributes = module.__dict__
        if (id(module), attribute) not in self._originals:
            self._originals[id(module), attribute] = module, attributes[attribute]
            attributes[attribute] = attributes[attribute].copy()
            attributes[attribute].pop(without, None)
        return attributes[attribute]

    def undo(self) -> None:
        for (_, attribute), (module, original) in self._originals.items():
            module.__dict__[attribute] = original
        self._originals.clear()


class PlainModel:
    """Reads and loads a model through torch's own methods, with its wrappers lifted out for the moment.

    Overridden methods and hooks then see the plain model's names, and no name is ever edited.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._modules: list[nn.Module] = []
        self.replicated: list[DistributedDataParallel] = []
        self.flattened: dict[int, fsdp1.Flattened] = {}
        # By id, other objects under which optimizers know tensors of the state.
        self.aliases: dict[int, torch.Tensor] = {}
        with self.exposed() as plain:
            self.state: dict[str, Any] = plain.state_dict(keep_vars=True)

    @contextmanager
    def exposed(self) -> Iterator[nn.Module]:
        edits = _Edits()
        self._modules, self.replicated = [], []
        try:
            yield self._lift(self._model, edits)
        finally:
            edits.undo()

    def _lift(self, module: nn.Module, edits: _Edits) -> nn.Module:
        kind: type = type(module)
        if traits := _traits(kind):
            child, is_fsdp2, has_tables = traits
            if has_tables:
                torchrec.expose(module, self.flattened, self.aliases)
            if is_fsdp2:
                module.reshard()  # type: ignore[operator]  # After a forward pass alone it may still be gathered.
            if child:
                return self._lift_wrapper(module, child, edits)
        self._modules.append(module)
        for name, inner in module._modules.items():
            if inner is not None and (plain := self._lift(inner, edits)) is not inner:
                edits.copy_of(module, "_modules")[name] = plain
        return module

    def _lift_wrapper(self, wrapper: nn.Module, child: str, edits: _Edits) -> nn.Module:
        if isinstance(wrapper, FullyShardedDataParallel):
            fsdp1.expose(wrapper, edits, self.flattened)
        elif isinstance(wrapper, DistributedDataParallel):
            self.replicated.append(wrapper)
        plain = self._lift(getattr(wrapper, child), edits)
        for attribute in _HOOKS:
            for key, hook in wrapper.__dict__.get(attribute, {}).items():
                if not _is_torchs(hook):
                    edits.copy_of(plain, attribute)[key] = hook
        # What the user hung on the wrapper itself.
        for attribute in ("_parameters", "_buffers", "_modules"):
            for name, value in wrapper.__dict__.get(attribute, {}).items():
                if name != child and value is not None:
                    edits.copy_of(plain, attribute).setdefault(name, value)
        return plain

    def tensors(self) -> Iterator[tuple[str, torch.Tensor, bool]]:
        """Each parameter and buffer under each of its names, and whether state dicts include it."""
        with self.exposed() as plain:
            found = [
                (f"{prefix}.{name}" if prefix else name, tensor, name not in module._non_persistent_buffers_set)
                for prefix, module in nn.Module.named_modules(plain, remove_duplicate=False)
                for name, tensor in (*module._parameters.items(), *module._buffers.items())
                if tensor is not None
            ]
        return iter(found)

    def prefixes_of(self, submodules: Collection[nn.Module]) -> list[str]:
        with self.exposed() as plain:
            edits = _Edits()
            wanted = {id(self._lift(module, edits)) for module in submodules}
            edits.undo()
            named = nn.Module.named_modules(plain, remove_duplicate=False)
            return [f"{name}." if name else "" for name, module in named if id(module) in wanted]

    def transient_buffers(self) -> list[str]:
        if not any(module._non_persistent_buffers_set for module in self._modules):
            return []
        return [name for name, _, persistent in self.tensors() if not persistent]

    def finish_load(self, replaced: dict[str, Any]) -> None:
        """After tensors were filled in place, hands over the other values and runs what a load would run."""
        own = {
            id(tensor)
            for module in self._modules
            for tensors in (module._parameters, module._buffers)
            for tensor in tensors.values()
        }
        own |= {id(member.stand_in) for flattened in self.flattened.values() for member in flattened.members}
        if (
            not replaced
            and all(id(value) in own for value in self.state.values())
            and not any(map(_customises_loading, self._modules))
        ):
            return
        state = OrderedDict(self.state | replaced)
        state._metadata = getattr(self.state, "_metadata", None)  # type: ignore[attr-defined]
        with self.exposed() as plain:
            plain.load_state_dict(state, strict=False)


def _customises_loading(module: nn.Module) -> bool:
    hooks = (*module._load_state_dict_pre_hooks.values(), *module._load_state_dict_post_hooks.values())
    return not all(map(_is_torchs, (type(module)._load_from_state_dict, type(module).load_state_dict, *hooks)))


def parameter_names(model: nn.Module) -> dict[str, list[str]]:
    """Maps each name that `model.named_parameters()` yields to the plain model's names for it.

    A tied parameter has several, and so has a flat parameter of FullyShardedDataParallel.
    """
    plain = PlainModel(model)
    names: dict[int, list[str]] = {}
    for name, tensor, _ in plain.tensors():
        names.setdefault(id(tensor), []).append(name)
    for identity, flattened in plain.flattened.items():
        if all(id(member.stand_in) in names for member in flattened.members):
            names[identity] = [name for member in flattened.members for name in names[id(member.stand_in)]]
    return {name: names.get(id(parameter), [name]) for name, parameter in model.named_parameters()}
