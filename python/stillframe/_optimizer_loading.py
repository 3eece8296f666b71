"""Optimizer state is allocated from what was saved, never from a dummy step."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from stillframe import _trees
from stillframe._description import Path, name_of
from stillframe._errors import CheckpointError
from stillframe._load import Load
from stillframe._optimizer_groups import Group, SavedGroups
from stillframe._optimizers import Held, OptimizerState, Slot, layout_of
from stillframe._source import Stored
from stillframe.adapters import dtensor, fsdp1, optimizers

State = dict[Any, Any]
# Gives a per-rank parameter its state when the world size has changed.
Redistributed = Callable[[OptimizerState, Slot], State]


def allocate_like(
    like: torch.Tensor, stored: Stored, saved_like: Stored | None, scalars_on_device: bool
) -> torch.Tensor:
    """An empty tensor for an item of state, laid out to go with the parameter `like`."""
    shape, dtype = stored.shape, stored.dtype or like.dtype
    is_step = stored.path[-1] == "step"
    if not shape and (is_step or like.dim()):
        on_device = scalars_on_device or (stored.on_accelerator and not is_step)
        return torch.empty((), dtype=dtype, device=like.device if on_device else "cpu")
    if isinstance(like, DTensor):
        if shape == like.shape:
            return dtensor.empty_like(like, dtype)
        was_distributed = saved_like is not None and saved_like.placement not in ("", fsdp1.PLACEMENT)
        if stored.placement or (not was_distributed and len(shape) == like.dim()):
            return dtensor.empty_factor(
                like, shape, dtype, stored.placement, saved_like.placement if saved_like else ""
            )
    if shape == like.shape and type(like) in (torch.Tensor, torch.nn.Parameter):
        return torch.empty_like(like, dtype=dtype)  # Fused kernels need the parameter's memory format.
    return torch.empty(shape, dtype=dtype, device=like.device)


class OptimizerLoader:
    def __init__(self, live: OptimizerState, load: Load, rank: int, redistributed: Redistributed | None = None) -> None:
        self._live, self._load, self._rank, self._redistributed = live, load, rank, redistributed
        self._entries = load.source.entries
        self._saved: dict[Path, dict[str | int, list[str]]] = {}
        # Every name that shared its bytes with a given one.
        self._ties: dict[str, list[str]] = {}
        for name, stored in self._entries.items():
            if stored.alias_of:
                self._ties[name] = self._ties.setdefault(stored.alias_of, [stored.alias_of])
                self._ties[name].append(name)

    def plan(self) -> None:
        load, live = self._load, self._live
        root = name_of(live.path)
        if not load.source.under(root) and root + ".param_groups" not in self._entries:
            load.miss(root)
            return
        groups = SavedGroups(load, live.path)
        for held in live.held:
            self._plan_one(held, groups, _trees.Restorer(load, in_place=False).restore(live.other_path(held)))
        for path, parameter in live.outside:
            if name_of(path) in self._entries:
                load.into(name_of(path), parameter)
            elif load.source.world_size:
                load.miss(name_of(path))

    def _plan_one(self, held: Held, groups: SavedGroups, other: Any) -> None:
        load = self._load
        current = held.adapter.read()[0]
        state: list[tuple[torch.Tensor, State]] = []
        settings: list[Group] = []
        for group, slots in zip(held.adapter.groups, held.groups, strict=True):
            saved, strangers = groups.settings_for(slots, [self._names(slot) for slot in slots])
            settings.append(saved)
            unknown = {id(slot.parameter) for slot in strangers}
            for slot in strangers:
                if slot.known.per_rank_key is None:
                    load.miss(name_of((*self._live.path, slot.container, slot.name)))
            by_parameter: dict[int, list[Slot]] = {}
            for slot in slots:
                by_parameter.setdefault(id(slot.parameter), []).append(slot)
            on_device = any((group | saved).get(key) for key in ("fused", "capturable"))
            for identity, members in by_parameter.items():
                existing = current.get(identity) or {}
                values = self._state_of(held, members, existing, on_device)
                state.append((members[0].parameter, existing if identity in unknown and not values else values))
        load.then.append(lambda: held.adapter.write(state, settings, {} if other is _trees.ABSENT else other))

    def _names(self, slot: Slot) -> list[str]:
        """The names that the parameter has here, and those that it was tied to when it was saved."""
        names, entry = slot.known.names, slot.known.entry
        if not self._ties or not entry.endswith(names[0]):
            return names
        root = entry.removesuffix(names[0])
        return names + [tied.removeprefix(root) for name in names for tied in self._ties.get(root + name, ())]

    def _find(self, slot: Slot) -> tuple[Path, list[str]]:
        """Where the parameter's state was saved, and its entries."""
        *container, _ = path = self._live.state_path(slot, self._rank, slot.name)
        if (by_name := self._saved.get(path[:-1])) is None:
            by_name = self._saved[path[:-1]] = {}
            for name in self._load.source.under(name_of(path[:-1])):
                if len(keys := self._entries[name].path) > len(path):
                    by_name.setdefault(keys[len(container)], []).append(name)
        saved = [name for name in self._names(slot) if name in by_name]
        for name in saved:
            self._load.claimed.update(by_name[name])
        return ((*container, saved[0]), by_name[saved[0]]) if saved else (path, [])

    def _state_of(self, held: Held, slots: list[Slot], existing: State, on_device: bool) -> State:
        slot = slots[0]
        if slot.known.per_rank_key is not None and self._redistributed:
            return self._redistributed(self._live, slot)
        if any(
            name_of(self._live.layout_paths(each, self._rank)[0]) in self._entries
            for each in slots
            if self._load.has_flat_state
        ):
            return self._state_tied_to_layout(slots)
        if slot.member:
            return self._flattened_state(held, slots, existing, on_device)
        path, names = self._find(slot)
        if not held.adapter.owns(slot.parameter):
            return {}
        if held.adapter.fills_in_place:
            return self._fill_existing(held, slot, path, names, existing)

        def tensor_for(name: str) -> torch.Tensor:
            return self._tensor_for(held, slot, name, existing.get(self._entries[name].path[-1]), on_device)

        if _trees.has_skeleton(self._load, path) or any(
            len(self._entries[name].path) > len(path) + 1 for name in names
        ):
            return _trees.Restorer(self._load, False, tensor_for).restore(path)  # type: ignore[no-any-return]
        return {
            self._entries[name].path[-1]: tensor_for(name) if self._entries[name].dtype else self._load.value(name)
            for name in names
        }

    def _tensor_for(self, held: Held, slot: Slot, name: str, existing: Any, on_device: bool) -> torch.Tensor:
        load, stored = self._load, self._entries[name]
        like = load.materialised(slot.parameter)
        if (
            stored.shape
            and stored.shape != like.shape
            and optimizers.has_parameter_shaped_state(held.adapter.optimizer)
        ):
            load.conflict(f"{name} was saved with shape {list(stored.shape)}, but its parameter has {list(like.shape)}")
        if not (isinstance(existing, torch.Tensor) and load.can_reuse(stored, existing)):
            existing = allocate_like(like, stored, self._entries.get(slot.known.entry), on_device)
        load.into(name, existing)
        return existing  # type: ignore[no-any-return]

    def _fill_existing(self, held: Held, slot: Slot, path: Path, names: list[str], existing: State) -> State:
        """For state that kernels own, which exists from the start and cannot be replaced."""
        load = self._load
        wanted = {name_of((*path, key)): value for key, value in existing.items() if isinstance(value, torch.Tensor)}
        for name, tensor in wanted.items():
            if (stored := self._entries.get(name)) is None:
                load.miss(name)
            elif stored.shape != tensor.shape and (
                convert := held.adapter.regroup(slot.known.tensor, stored.shape, tensor.shape)
            ):
                load.into_converted(name, tensor, convert)
            else:
                load.into(name, tensor)
        load.claimed.difference_update(name for name in names if name not in wanted)
        return existing | {
            self._entries[name].path[-1]: load.value(name) for name in names if self._entries[name].dtype is None
        }

    def _flattened_state(self, held: Held, slots: list[Slot], existing: State, on_device: bool) -> State:
        load, parameter = self._load, slots[0].parameter
        saved = [
            {self._entries[name].path[len(path)]: name for name in names} for path, names in map(self._find, slots)
        ]
        if any(saved) and not optimizers.is_elementwise(held.adapter.optimizer):
            load.conflict(
                f"the state of {slots[0].name} was saved for its own shape, and cannot be cut for a flat parameter"
            )
            return {}
        if odd := [slot.name for slot, items in zip(slots, saved, strict=True) if items.keys() != saved[0].keys()]:
            load.conflict(f"{slots[0].name} and {odd[0]} share a flat parameter here, but not all items of their state")
            return {}
        if not parameter.numel():
            return {}
        values: State = {}
        for key, first in saved[0].items():
            stored = self._entries[first]
            names = [items[key] for items in saved]
            if stored.dtype is None:
                values[key] = load.value(first)
            elif not stored.shape and (key == "step" or slots[0].known.tensor.dim()):
                values[key] = allocate_like(parameter, stored, None, on_device)
                load.into(first, values[key])
                load.check_equal(names, values[key], "share a flat parameter")
            else:
                old = existing.get(key)
                reusable = isinstance(old, torch.Tensor) and (old.shape, old.dtype) == (parameter.shape, stored.dtype)
                values[key] = old if reusable else _flat_state_like(parameter, stored.dtype, slots)
                for slot, name in zip(slots, names, strict=True):
                    load.into(name, slot.canonical(values[key]))
        return values

    def _state_tied_to_layout(self, slots: list[Slot]) -> State:
        load = self._load
        values: State = {}
        for slot in slots:
            saved = _trees.read_now(load, load.source, self._live.layout_paths(slot, self._rank)[1])
            if saved is _trees.ABSENT and slot.member and not slot.parameter.numel():
                continue
            if saved is _trees.ABSENT or saved["layout"] != layout_of(slot):
                load.conflict(
                    f"the optimizer state of {slot.name} belongs to a flat parameter of FullyShardedDataParallel, "
                    "and can be restored only with the same wrapping and world size"
                )
                return {}
            values = saved["state"] or values
        return values


def _flat_state_like(parameter: torch.Tensor, dtype: torch.dtype, slots: list[Slot]) -> torch.Tensor:
    """Only padding needs zeros: the rest is about to be read."""
    filled = sum(slot.member.local_numel for slot in slots if slot.member)
    return (torch.empty_like if filled == parameter.numel() else torch.zeros_like)(parameter, dtype=dtype)


def place_state(values: Mapping[Any, Any], parameter: torch.Tensor) -> State:
    """State that a user's function has made, on the devices where an optimizer expects it."""
    if not isinstance(values, Mapping):
        raise CheckpointError("redistribute must return a dict from parameter names to their state for an optimizer")
    return {
        key: value.to(parameter.device, copy=True) if isinstance(value, torch.Tensor) and value.dim() else value
        for key, value in values.items()
    }
