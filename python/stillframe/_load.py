"""A load in two halves: everything is checked on every rank, and only then is anything written."""

import functools
import json
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from stillframe._description import RESERVED
from stillframe._errors import CheckpointError, listed
from stillframe._layouts import Layouts
from stillframe._pieces import STANDS_FOR, shape_of
from stillframe._source import NamedPiece, Source, Stored
from stillframe.adapters import dtensor


@dataclass
class Findings:
    """How a source and the live state differ."""

    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)
    saves: dict[str, str] = field(default_factory=dict)

    def to_json(self) -> str:
        return json.dumps(vars(self))

    @staticmethod
    def merge(reports: Iterable[str], shared_source: bool = True) -> "Findings":
        """An entry of a shared source is unexpected only if no rank wants it: pipeline stages each want their own."""
        every = [Findings(**json.loads(report)) for report in reports]
        unwanted = Counter(name for findings in every for name in dict.fromkeys(findings.unexpected))
        saves: dict[str, str] = {}
        if any(saves.setdefault(place, save) != save for findings in every for place, save in findings.saves.items()):
            every[0].conflicts.append("the ranks found different saves there, so it is being replaced")
        return Findings(
            list(dict.fromkeys(name for findings in every for name in findings.missing)),
            [name for name, ranks in unwanted.items() if ranks == len(every) or not shared_source],
            list(dict.fromkeys(text for findings in every for text in findings.conflicts)),
        )

    def raise_unless_loadable(self, what: str, strict: bool) -> None:
        problems = [listed(self.conflicts, "; ")] if self.conflicts else []
        if strict and self.missing:
            problems.append(f"it lacks {listed(self.missing)}")
        if strict and self.unexpected:
            problems.append(f"it has, unexpectedly, {listed(self.unexpected)}")
        if problems:
            advice = "" if self.conflicts else " Pass strict=False to load what does match."
            raise CheckpointError(f"{what} does not match: {'; '.join(problems)}. Nothing was changed.{advice}")


class Load:
    def __init__(self, source: Source, layouts: Layouts, device: torch.device, strict: bool, cast: bool) -> None:
        self.source, self.layouts, self.device, self.strict, self.cast = source, layouts, device, strict, cast
        self._reused: set[int] = set()
        self._fresh: dict[str, torch.Tensor] = {}
        self.findings = Findings(saves=dict(source.saves))
        self.claimed: set[str] = set()
        self.untouched: list[str] = []
        # Before the tensors are filled, and after.
        self.first: list[Callable[[], object]] = []
        self.then: list[Callable[[], object]] = []
        self._pieces: list[NamedPiece] = []
        self._materialised: dict[int, torch.Tensor] = {}
        self._comparisons: list[tuple[torch.Tensor, torch.Tensor, str]] = []

    def conflict(self, text: str) -> None:
        self.findings.conflicts.append(text)

    def miss(self, name: str) -> None:
        self.findings.missing.append(name)
        self.untouched.append(name)

    def expect_only_claimed(self, container: str) -> None:
        self.findings.unexpected += [name for name in self.source.under(container) if name not in self.claimed]

    @functools.cached_property
    def has_flat_state(self) -> bool:
        return bool(self.source.under(f"{RESERVED}.flat"))

    def can_reuse(self, stored: Stored, tensor: torch.Tensor) -> bool:
        """Whether a live tensor can take an entry as it was saved. Each is used once."""
        pieces = self.layouts.pieces(tensor, stored.path)
        local = pieces[0][0]
        if (
            (stored.dtype, stored.shape) != (local.dtype, shape_of(pieces))
            or local.is_meta
            or id(tensor) in self._reused
        ):
            return False
        self._reused.add(id(tensor))
        return True

    def check_equal(self, names: list[str], tensor: Any, relation: str) -> None:
        """One live tensor takes the first of several entries, so the others must have the same values."""
        first = self.source.entries[names[0]]
        for name in names[1:]:
            problem = f"{names[0]} and {name} {relation} here, but were saved with different values"
            if self.source.entries[name].shape != first.shape:
                self.conflict(problem)
                continue
            for part, region in self.layouts.pieces(self.materialised(tensor), name):
                window = region and region.window
                live = (
                    part.as_strided(window.size, window.strides, part.storage_offset() + window.start)
                    if window
                    else part
                )
                other = torch.empty_like(live)
                self._pieces.append((name, other, region and region._replace(window=None)))
                self._comparisons.append((live, other, problem))

    def materialised(self, tensor: Any) -> Any:
        return self._materialised.get(id(tensor), tensor)

    def has_pieces(self) -> bool:
        return bool(self._pieces)

    def into(self, name: str, tensor: Any) -> None:
        """Fills a live tensor, of any layout, in place."""
        stored = self.source.entries[name]
        self.claimed.add(name)
        pieces = self.layouts.pieces(tensor, name)
        local = pieces[0][0]
        if stored.dtype is None:
            self.conflict(f"{name} is a tensor here, but was saved as a Python value")
        elif stored.shape != shape_of(pieces):
            self.conflict(f"{name} has shape {list(shape_of(pieces))} here, but was saved with {list(stored.shape)}")
        elif stored.dtype != local.dtype and not self.cast:
            self.conflict(f"{name} is {local.dtype} here, but was saved as {stored.dtype} (cast=True converts it)")
        elif local.is_meta and STANDS_FOR not in getattr(tensor, "__dict__", (STANDS_FOR,)):
            self.into(name, self._materialise(tensor))
        else:
            for part, region in pieces:
                self._pieces.append((name, part, region))

    def into_converted(self, name: str, tensor: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Reads all of a small entry, and gives a live tensor its part of what `convert` makes of it."""
        saved = self.fresh(name, torch.device("cpu"))

        def scatter() -> None:
            whole = convert(saved)
            for part, region in self.layouts.pieces(tensor, name):
                part.copy_(
                    whole[tuple(slice(at, at + n) for at, n in zip(region.offset, part.shape, strict=True))]
                    if region
                    else whole
                )

        self.then.append(scatter)

    def fresh(self, name: str, device: torch.device | None = None) -> torch.Tensor:
        """A new, whole tensor that will hold an entry. Tied names get the same one."""
        stored = self.source.entries[name]
        self.claimed.add(name)
        if (tensor := self._fresh.get(stored.alias_of or name)) is not None:
            return tensor
        tensor = self._fresh[stored.alias_of or name] = torch.empty(
            stored.shape, dtype=stored.dtype, device=device or (self.device if stored.on_accelerator else "cpu")
        )
        self._pieces.append((name, tensor, None))
        return tensor

    def value(self, name: str) -> Any:
        self.claimed.add(name)
        return self.source.value(name)

    def _materialise(self, tensor: torch.Tensor) -> torch.Tensor:
        """Memory for a meta tensor. Swapping it in keeps ties and the optimizer's references."""
        if id(tensor) not in self._materialised:
            if isinstance(tensor, DTensor):
                real: torch.Tensor = dtensor.empty_like(
                    tensor, tensor.dtype, torch.device(tensor.device_mesh.device_type)
                )
            else:
                real = torch.empty_like(tensor, device=self.device)
            if isinstance(tensor, torch.nn.Parameter):
                real = torch.nn.Parameter(real, tensor.requires_grad)
            real.__dict__.update(tensor.__dict__)
            self._materialised[id(tensor)] = real
            self.then.insert(0, lambda: torch.utils.swap_tensors(tensor, real))
        return self._materialised[id(tensor)]

    def prepare(self) -> Callable[[], None]:
        """Returns the call that fills the tensors. `finish` follows it."""
        return self.source.prepare_fill(self._pieces)

    def begin(self) -> None:
        for action in self.first:
            action()

    def finish(self) -> None:
        self._pieces.clear()
        for live, other, problem in self._comparisons:
            if not torch.equal(*(part.detach().reshape(-1).view(torch.uint8) for part in (live, other))):
                raise CheckpointError(problem)
        with torch.no_grad():
            for action in self.then:
                action()
