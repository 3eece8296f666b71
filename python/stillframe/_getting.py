"""Plain PyTorch state dicts from a model and its optimizers, under any wrappers."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Shard

from stillframe import _trees
from stillframe._dict_source import DictSource
from stillframe._errors import CheckpointError, as_checkpoint_error
from stillframe._gathering import Exchange
from stillframe._layouts import Layouts
from stillframe._load import Load
from stillframe._models import Directory, ModuleState, is_in_place
from stillframe._optimizer_dict import OptimizerStateDict
from stillframe._optimizer_loading import allocate_like
from stillframe._optimizers import OptimizerState, Slot
from stillframe._options import StateDictOptions
from stillframe._pieces import STANDS_FOR, Composite
from stillframe._runtime import device_of, paused_collection
from stillframe._source import Stored
from stillframe.adapters import dtensor


def is_sharded(model: ModuleState, optimizers: OptimizerState, layouts: Layouts) -> bool:
    """Whether ranks need each other. It is the same on all of them, as wrappers are."""
    return (
        any(held.adapter.partitioned for held in optimizers.held)
        or any(plain.flattened for plain in model.plain)
        or any(layouts.pieces(value, key)[0][1] for key, value in model.state.items() if is_in_place(key, value))
    )


class Getter:
    def __init__(self, model: nn.Module, optimizers: Sequence[Any], options: StateDictOptions) -> None:
        self._options = options
        self._layouts = Layouts()
        self._directory = Directory()
        with as_checkpoint_error("reading the state"), paused_collection():
            self._model = ModuleState(("model",), [model], self._directory)
            self._optimizers = OptimizerState(("optimizer",), optimizers, self._directory)
        self._device = device_of(nn.Module.parameters(model))
        self._source = DictSource(self._layouts)
        self._all_groups: list[dict[str, Any]] = []
        self._members = {
            id(member.stand_in): member for flat in self._directory.flattened.values() for member in flat.members
        }

    def get(self, with_model: bool, submodules: set[nn.Module] | None) -> tuple[dict[str, Any], dict[str, Any]]:
        options = self._options
        with as_checkpoint_error("reading the state"), paused_collection():
            needs_peers = bool(self._members) or (
                options.full_state_dict and is_sharded(self._model, self._optimizers, self._layouts)
            )
            exchange = self._source.exchange = Exchange(self._device, needs_peers)
            self._load = Load(self._source, self._layouts, self._device, strict=False, cast=False)
            self._receives = not (options.rank0_only and exchange.rank != 0)
            state = self._own_state(exchange)
            result = self._model_state(submodules) if with_model else {}, self._optimizer_state(state)
            if needs_peers or self._load.has_pieces():
                self._load.prepare()()
        del self._load, self._source  # The optimizer's dict refers to this object, and must not keep the model's.
        return result if self._receives else ({}, {})

    def _convert(self, path: tuple[Any, ...], value: Any, like: torch.Tensor | None) -> Any:
        """A live tensor in the form that was asked for. It is None if only other ranks hold it."""
        options, name = self._options, ".".join(map(str, path))
        # Parts of a flat parameter have no form of their own in torch.
        flat = isinstance(value, Composite) or STANDS_FOR in getattr(value, "__dict__", ())
        if value is not None:
            whole = self._layouts.pieces(value, name)[0][1] is None
            if self._source.exchange.group is not None or options.cpu_offload or not whole:
                self._source.add_tensor(path, value, may_be_tied=False)
            if not options.cpu_offload and (whole or not (options.full_state_dict or flat)):
                tensor = self._layouts.pieces(value, name)[0][0] if flat else value
                return tensor.detach() if tensor.requires_grad else tensor
        if not self._receives:
            return None
        stored = self._source.entries[name]
        if value is not None and not (options.full_state_dict or flat or whole):
            target = self._layouts.host_copy(value)
        else:
            target = self._blank(like, stored)
        self._load.into(name, target)
        return target

    def _blank(self, like: torch.Tensor | None, stored: Stored) -> torch.Tensor:
        options, dtype = self._options, stored.dtype or torch.uint8
        device = torch.device("cpu") if options.cpu_offload or not stored.on_accelerator else self._device
        member = self._members.get(id(like))
        if member and member.group and stored.shape and not options.full_state_dict:
            return dtensor.empty(
                stored.shape, dtype, dtensor.mesh_of(member.group, self._device.type), [Shard(0)], device
            )
        return torch.empty(stored.shape, dtype=dtype, device=device)

    def _model_state(self, submodules: set[nn.Module] | None) -> dict[str, Any]:
        options = self._options
        (plain,) = self._model.plain
        prefixes = plain.prefixes_of(submodules) if submodules else [""]
        state: Any = OrderedDict()
        converted: dict[int, Any] = {}
        for key, value in self._model.state.items():
            prefix = next((prefix for prefix in prefixes if key.startswith(prefix)), None)
            if prefix is None or (
                options.ignore_frozen_params and isinstance(value, nn.Parameter) and not value.requires_grad
            ):
                continue
            if id(value) not in converted:
                converted[id(value)] = self._convert_tree(("model", key), value, value)
            state[key if options.keep_submodule_prefixes else key.removeprefix(prefix)] = converted[id(value)]
        if hasattr(plain.state, "_metadata"):
            state._metadata = plain.state._metadata
        return state  # type: ignore[no-any-return]

    def _convert_tree(self, path: tuple[Any, ...], value: Any, like: Any) -> Any:
        if _trees.is_tensor(value):
            return self._convert(path, value, like)
        if isinstance(value, _Elsewhere):
            return self._convert(path, None, like)
        return _trees.map_children(value, lambda key, child: self._convert_tree((*path, key), child, like))

    def _own_state(self, exchange: Exchange) -> dict[tuple[str, str], Any]:
        """Each parameter's state by (container, name). Where it is split between ranks, they tell each
        other what there is."""
        state: dict[tuple[str, str], Any] = {}
        error = None
        for held in self._optimizers.held:
            by_id, _ = held.adapter.read()
            for slot in held.slots():
                if values := by_id.get(id(slot.parameter)):
                    if held.is_tied_to_layout(slot, values):
                        error = CheckpointError(
                            f"the optimizer state of {slot.name} belongs to a flat parameter, and has no plain form"
                        )
                    state[slot.container, slot.name] = {key: slot.canonical(value) for key, value in values.items()}
        if (
            not (self._members or any(held.adapter.partitioned for held in self._optimizers.held))
            or not self._optimizers.given
        ):
            return state
        outline = DictSource(self._layouts)

        def outlined(path: tuple[Any, ...], value: Any) -> Any:
            if not _trees.is_tensor(value):
                return _trees.map_children(value, lambda key, child: outlined((*path, key), child))
            outline.add_tensor(path, value, may_be_tied=False)
            return _Elsewhere()

        mine = {key: outlined(("optimizer", *key), values) for key, values in state.items()}
        for entries, others, groups in exchange.agree(error, (outline.entries, mine, self._optimizers.groups())):
            self._source.learn(entries, {})
            self._all_groups += groups
            state = others | state
        return state

    def _optimizer_state(self, state: dict[tuple[str, str], Any]) -> dict[str, Any]:
        if not self._optimizers.given:
            return {}
        # Only the ranks that hold a part of a table have an optimizer for it.
        result = OptimizerStateDict(
            self._options, self._optimizers, self._all_groups if self._options.full_state_dict else []
        )
        for name in result.others:
            if values := state.get(("state", name)):
                result.put_values("state", name, self._convert_tree(("optimizer", "state", name), values, None))
        for slot in (slot for held in self._optimizers.held for slot in held.slots()):
            values = state.get((slot.container, slot.name))
            path = ("optimizer", slot.container, slot.name)
            result.put(slot, values and self._convert_tree(path, values, slot.known.tensor), self._allocator(slot))
        for held in self._optimizers.held:
            result.update({key: value for key, value in held.adapter.read()[1].items() if key != "state"})
        return result

    def _allocator(self, slot: Slot) -> Callable[[Stored], torch.Tensor]:
        """Makes a tensor for saved state that the optimizer does not have yet, in the same form."""
        like, options, blank = slot.known.tensor, self._options, self._blank

        def allocate(stored: Stored) -> torch.Tensor:
            if not isinstance(like, DTensor) or options.full_state_dict:
                return blank(like, stored)
            tensor = allocate_like(like, stored, None, False)
            return self._layouts.host_copy(tensor) if options.cpu_offload and isinstance(tensor, DTensor) else tensor

        return allocate


class _Elsewhere:
    """A tensor of optimizer state that only other ranks hold."""
