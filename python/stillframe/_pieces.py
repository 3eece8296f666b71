"""Every layout as one model: a rank holds some boxes, possibly none, of a global tensor."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch


class Window(NamedTuple):
    """A strided view into a flat tensor, described so that it need not be made at every save."""

    start: int
    size: tuple[int, ...]
    strides: tuple[int, ...]


class Region(NamedTuple):
    shape: tuple[int, ...]
    offset: tuple[int, ...]
    placement: str = "sharded"
    window: Window | None = None


# A local tensor and its place in the global one. No region means that it is the whole.
Piece = tuple[torch.Tensor, Region | None]


class Composite(NamedTuple):
    """A global tensor for which torch has no object. It has at least one piece."""

    pieces: Sequence[Piece]


TensorLike = torch.Tensor | Composite

# The attribute by which a meta tensor in a state dict stands for a Composite.
STANDS_FOR = "_stillframe_stands_for"


def no_part(shape: Sequence[int], dtype: torch.dtype, device: torch.device | str = "cpu") -> Piece:
    """The piece of a rank that holds nothing of a tensor."""
    return torch.empty(0, dtype=dtype, device=device), Region(tuple(shape), (0,))


def shape_of(pieces: Sequence[Piece]) -> tuple[int, ...]:
    local, region = pieces[0]
    return region.shape if region else local.shape


def is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor | Composite)
