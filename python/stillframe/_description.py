"""What a rank holds, as flat rows for the native planner."""

from typing import Any

import torch

from stillframe import _native, _values
from stillframe._layouts import Layouts

Path = tuple[str | int, ...]

RESERVED = "_stillframe"

# How ranks share an entry. python/binding/describer.cpp reads these.
REPLICATED, EXCLUSIVE, MAY_DIFFER = 0, 1, 2
FROZEN, FENCEABLE, UNCHECKED = 4, 8, 16
_SHELF = 32


def name_of(path: Path) -> str:
    return ".".join(map(str, path))


def rank_path(rank: int) -> Path:
    return RESERVED, f"rank{rank}"


class Description:
    def __init__(self, layouts: Layouts) -> None:
        self.layouts = layouts
        self._rows: list[tuple[Any, ...]] = []
        self._tensors: list[torch.Tensor] = []
        self._values: list[tuple[Any, ...]] = []
        self._kept: list[object] = []
        self._shelves = 0

    def new_shelf(self) -> int:
        """A flag for entries that may well stay unchanged together, and so get files of their own."""
        self._shelves += 1
        return self._shelves * _SHELF

    def tensor(self, path: Path, value: Any, flags: int, anchor: str = "", alias_of: str = "") -> None:
        """`anchor` names the entry whose writer also writes this one."""
        for local, region in self.layouts.pieces(value, path):
            # Only whole tensors can be each rank's own.
            row_flags = flags & ~MAY_DIFFER if region else flags
            self._rows.append((path, region, row_flags, anchor, alias_of))
            self._tensors.append(local)

    def value(self, path: Path, value: Any, flags: int, anchor: str = "") -> None:
        data, fingerprint = _values.dumps(value, name_of(path))
        self._values.append((path, data, flags, anchor, fingerprint))

    def keep_alive(self, value: object) -> None:
        """So that its id stands for it until the description is finished."""
        self._kept.append(value)

    def finish(self, describer: _native.Describer, allow_meta: bool = False) -> _native.LiveState:
        return describer.describe(self._rows, self._tensors, self._values, allow_meta)
