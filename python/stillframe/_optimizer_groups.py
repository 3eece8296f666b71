"""Matches parameter groups by their parameters' names, since positions collide between pipeline stages."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from stillframe import _trees
from stillframe._description import Path, name_of
from stillframe._load import Load
from stillframe._optimizers import Slot

Group = dict[str, Any]

# These describe the live optimizer's parameters, not how it steps.
_NOT_SETTINGS = ("params", "param_names")


def _settings(group: Group) -> Group:
    return {key: value for key, value in group.items() if key not in _NOT_SETTINGS}


def _differences(a: Group, b: Group) -> list[str]:
    def same(x: Any, y: Any) -> bool:
        return torch.equal(x, y) if isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor) else repr(x) == repr(y)

    return [key for key in _settings(a) | _settings(b) if not same(a.get(key), b.get(key))]


class SavedGroups:
    """This rank's saved groups, and other ranks' for as many as it takes to find a parameter."""

    def __init__(self, load: Load, path: Path) -> None:
        self._load = load
        self._path = (*path, "param_groups")
        self._by_name: dict[str, list[Group]] = {}
        self._unread = self._read_each_rank()
        self._empty = iter([group for group in next(self._unread, []) if not group["params"]])
        load.claimed.update(load.source.under(name_of(self._path)), [name_of(self._path)])

    def _read_each_rank(self) -> Iterator[list[Group]]:
        for source in itertools.chain([self._load.source], self._load.source.other_ranks()):
            groups = _trees.read_now(self._load, source, self._path)
            if groups is _trees.ABSENT:
                continue
            found: dict[str, list[Group]] = {}
            for group in groups:
                for name in group.setdefault("params", []):
                    found.setdefault(name, []).append(group)
            self._by_name = found | self._by_name
            yield groups

    def _group_of(self, slot: Slot, names: list[str]) -> Group | None:
        use = int(slot.container.partition("_")[2] or 0)
        while True:
            for name in names:
                if groups := self._by_name.get(name):
                    return groups[use] if use < len(groups) else None
            if next(self._unread, None) is None:
                return None

    def settings_for(self, slots: list[Slot], names: list[list[str]]) -> tuple[Group, list[Slot]]:
        """The settings of a live group, and those of its parameters that no saved group had."""
        if not slots:
            return _settings(next(self._empty, {})), []
        first: Group | None = None
        strangers = []
        compared = set()
        for slot, aliases in zip(slots, names, strict=True):
            group = self._group_of(slot, aliases)
            if group is None:
                strangers.append(slot)
            elif first is None:
                first = group
            elif group is not first and id(group) not in compared:
                compared.add(id(group))
                if keys := _differences(first, group):
                    self._load.conflict(
                        f"{slots[0].name} and {slot.name} share a parameter group here, "
                        f"but were saved in groups that differ in {', '.join(keys)}"
                    )
        return _settings(first or {}), strangers
