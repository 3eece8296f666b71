"""The forms of an optimizer's state dict: nested or flattened, and keyed by name or by position."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from stillframe import _trees
from stillframe._description import Path, name_of
from stillframe._errors import CheckpointError
from stillframe._load import Load
from stillframe._optimizers import OptimizerState, Slot
from stillframe._options import StateDictOptions
from stillframe._source import Stored

Allocate = Callable[[Stored], torch.Tensor]


def _flat_items(prefix: str, values: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        yield from _flat_items(f"{prefix}.{key}", value) if isinstance(value, dict) else [(f"{prefix}.{key}", value)]


def _owner(rest: str, names: Mapping[str, Any]) -> tuple[str, str] | None:
    """Splits "<parameter>.<key>", where both may have dots."""
    cuts = (i for i in range(len(rest), 0, -1) if rest[i : i + 1] == ".")
    return next(((rest[:i], rest[i + 1 :]) for i in cuts if rest[:i] in names), None)


class OptimizerStateDict(dict[Any, Any]):
    """A state dict that `load` can extend with state that the optimizer does not have yet."""

    def __init__(
        self, options: StateDictOptions, optimizers: OptimizerState, other_groups: list[dict[str, Any]]
    ) -> None:
        self._flat = options.flatten_optimizer_state_dict
        self._allocators: dict[tuple[str, str], tuple[Any, Allocate | None]] = {}
        slots = [slot for held in optimizers.held for slot in held.slots()]
        self._by_index = options.optimizer_keys == "index"
        self._keys = {(slot.container, slot.name): i if self._by_index else slot.name for i, slot in enumerate(slots)}
        self._foreign = {(slot.container, slot.name) for held in optimizers.held for slot in held.slots()
                         if not (options.full_state_dict or held.adapter.owns(slot.parameter))}  # fmt: skip
        groups = [
            _trees.copied(group | {"params": None})
            | {"params": [self._keys[slot.container, slot.name] for slot in members]}
            for held in optimizers.held
            for group, members in zip(held.adapter.groups, held.groups, strict=True)
        ]
        self.others: dict[str, None] = {}
        for group in other_groups:
            if names := [
                name for name in group["params"] if ("state", name) not in self._keys and name not in self.others
            ]:
                self.others |= dict.fromkeys(names)
                groups.append(group | {"params": names})
        if self.others and self._by_index:
            raise CheckpointError("optimizer_keys='index' needs every rank's optimizers to have the same parameters")
        if not self._flat:
            super().__init__(state={}, param_groups=groups)
            return
        super().__init__(
            (f"param_groups.{name}.{key}", value)
            for group in groups
            for name in group["params"]
            for key, value in group.items()
            if key != "params"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles are ordinary dicts, of the kind that `torch.load(weights_only=True)` reads."""
        return OrderedDict, (), None, None, iter(self.items())

    def put(self, slot: Slot, values: dict[Any, Any] | None, allocate: Allocate) -> None:
        key = self._keys[slot.container, slot.name]
        container = "state" if self._by_index else slot.container
        owned = (slot.container, slot.name) not in self._foreign
        for name in [key] if self._by_index else slot.known.names:
            self._allocators[container, str(name)] = key, allocate if owned else None
        if values:
            self.put_values(container, key, values)

    def put_values(self, container: str, key: Any, values: dict[Any, Any]) -> None:
        if self._flat:
            self.update(_flat_items(f"{container}.{key}", values))
        else:
            self.setdefault(container, {})[key] = values

    def restore(self, load: Load, path: Path) -> None:
        """Plans to take on the state that was saved at `path`, reusing the tensors that fit."""
        entries, root = load.source.entries, name_of(path)
        if not load.source.under(root):
            load.miss(root)
            return
        fresh: dict[Any, Any] = {} if self._flat else {"state": {}}
        for container in dict.fromkeys(container for container, _ in self._allocators):
            names = {name: found for (within, name), found in self._allocators.items() if within == container}
            done = set()
            for name in load.source.under(f"{root}.{container}"):
                owner = _owner(name[len(root) + len(container) + 2 :], names)
                if owner is None or (allocate := names[owner[0]][1]) is None:
                    continue
                key, item = names[owner[0]][0], owner[1]

                def tensor_for(
                    entry: str, key: Any = key, allocate: Allocate = allocate, container: str = container
                ) -> torch.Tensor:
                    item = entries[entry].path[-1]
                    old = self.get(item) if self._flat else self.get(container, {}).get(key, {}).get(item)
                    tensor = (
                        old
                        if isinstance(old, torch.Tensor) and load.can_reuse(entries[entry], old)
                        else allocate(entries[entry])
                    )
                    load.into(entry, tensor)
                    return tensor

                if self._flat:
                    fresh[f"{container}.{key}.{item}"] = (
                        load.value(name) if entries[name].dtype is None else tensor_for(name)
                    )
                elif key not in done:
                    done.add(key)
                    fresh.setdefault(container, {})[key] = _trees.Restorer(load, False, tensor_for).restore(
                        (*path, container, owner[0])
                    )
        for key, value in self.items():
            if str(key).partition(".")[0].partition("_")[0] != "state":
                saved = _trees.Restorer(load, in_place=False).restore((*path, key), value)
                fresh[key] = value if saved is _trees.ABSENT else saved
                if saved is _trees.ABSENT:
                    load.miss(f"{root}.{key}")
        load.then.append(lambda: _trees.replace_items(self, fresh))


def by_name(given: Mapping[Any, Any], optimizers: OptimizerState) -> dict[str, Any]:
    """A state dict of any of those forms as a nested one that is keyed by name."""
    live = [members for held in optimizers.held for members in held.groups]
    if "param_groups" not in given:
        given = _unflattened(given, live)
    groups = given["param_groups"]
    if not any(isinstance(key, int) for group in groups for key in group["params"]):
        return dict(given)
    sizes, expected = [len(group["params"]) for group in groups], list(map(len, live))
    if sizes != expected:
        raise CheckpointError(
            f"the state dict is keyed by position, and its groups have {sizes} parameters "
            f"where the optimizer's have {expected}"
        )
    slots = {
        key: slot
        for group, members in zip(groups, live, strict=True)
        for key, slot in zip(group["params"], members, strict=True)
    }
    result: dict[str, Any] = dict(given) | {
        "state": {},
        "param_groups": [group | {"params": [slots[key].name for key in group["params"]]} for group in groups],
    }
    for key, values in given.get("state", {}).items():
        container, name = (slots[key].container, slots[key].name) if key in slots else ("state", str(key))
        result.setdefault(container, {})[name] = values
    return result


def _unflattened(given: Mapping[str, Any], live: list[list[Slot]]) -> dict[str, Any]:
    slots = [slot for members in live for slot in members]
    names = {str(i): slot.name for i, slot in enumerate(slots)} if "param_groups.0.lr" in given else {}
    names |= {name: slot.name for slot in slots for name in slot.known.names}
    nested: dict[str, Any] = {"state": {}, "param_groups": {}}
    for flat_key, value in given.items():
        container, _, rest = str(flat_key).partition(".")
        name, key = _owner(rest, names) or rest.rpartition(".")[::2]
        *parents, last = key.split(".") if container != "param_groups" else [key]
        branch = nested.setdefault(container, {}).setdefault(names.get(name, name), {})
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[last] = value
    return nested | {
        "param_groups": [settings | {"params": [name]} for name, settings in nested["param_groups"].items()]
    }
