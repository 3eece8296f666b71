from collections.abc import Callable, Sequence
from typing import Any

from stillframe import _trees
from stillframe._description import Path, name_of
from stillframe._gathering import Exchange
from stillframe._layouts import Layouts
from stillframe._pieces import shape_of
from stillframe._source import NamedPiece, Source, Stored


class DictSource(Source):
    """A state dict that is spread over the ranks in any way: whole on each, whole on one, or sharded."""

    def __init__(self, layouts: Layouts) -> None:
        self.entries = {}
        self._layouts = layouts
        self._values: dict[str, Any] = {}
        self._held: list[NamedPiece] = []
        self._first_names: dict[int, str] = {}
        self.is_sharded = False
        self.exchange: Exchange

    def add(self, path: Path, value: Any, may_be_tied: bool = False) -> None:
        sink = _Sink(self, may_be_tied)
        sink.tensor(path, value) if _trees.is_tensor(value) else _trees.describe(sink, path, value, 0)

    def add_value(self, path: Path, value: Any) -> None:
        self.entries[name_of(path)] = Stored(path, None, ())
        self._values[name_of(path)] = value

    def add_tensor(self, path: Path, tensor: Any, may_be_tied: bool) -> None:
        name = name_of(path)
        pieces = self._layouts.pieces(tensor, name)
        local, region = pieces[0]
        first = self._first_names.setdefault(id(tensor), name) if may_be_tied else name
        placement = region.placement if region else ""
        self.entries[name] = Stored(
            path, local.dtype, tuple(shape_of(pieces)), "" if first == name else first, placement, not local.is_cpu
        )
        self._held += [(name, part, place) for part, place in pieces]
        self.is_sharded |= region is not None

    def contents(self) -> tuple[dict[str, Stored], dict[str, Any]]:
        """All but the tensors' elements, for other ranks."""
        return self.entries, self._values

    def learn(self, entries: dict[str, Stored], values: dict[str, Any]) -> None:
        self.entries = entries | self.entries
        self._values = values | self._values

    def value(self, name: str) -> Any:
        return _trees.copied(self._values[name])

    def prepare_fill(self, pieces: Sequence[NamedPiece]) -> Callable[[], None]:
        return lambda: self.exchange.move(self._held, pieces)


class _Sink:
    def __init__(self, source: DictSource, may_be_tied: bool) -> None:
        self._source, self._may_be_tied = source, may_be_tied

    def tensor(self, path: Path, value: Any, flags: int = 0, anchor: str = "") -> None:
        self._source.add_tensor(path, value, self._may_be_tied)

    def value(self, path: Path, value: Any, flags: int = 0, anchor: str = "") -> None:
        self._source.add_value(path, value)
