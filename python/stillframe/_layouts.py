from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from stillframe._errors import CheckpointError
from stillframe._pieces import STANDS_FOR, Composite, Piece
from stillframe.adapters import dtensor, subclasses

_PLAIN = (torch.Tensor, torch.nn.Parameter)


class Layouts:
    """Finds the pieces of any supported kind of tensor. It remembers what is slow to work out."""

    def __init__(self) -> None:
        self._regions = dtensor.Regions()

    def pieces(self, value: Any, name: object) -> Sequence[Piece]:
        kind = type(value)
        try:
            if kind is DTensor and type(value._local_tensor) in _PLAIN:
                return ((value._local_tensor, self._regions.of(value)),)
            if kind is Composite:
                return value.pieces  # type: ignore[no-any-return]
            if kind in _PLAIN and "global_shape" not in (attributes := value.__dict__):
                return attributes[STANDS_FOR].pieces if STANDS_FOR in attributes else ((value, None),)
            return subclasses.pieces(value)
        except CheckpointError as error:
            label = ".".join(map(str, name)) if isinstance(name, tuple) else name
            raise CheckpointError(f"'{label}' {error}") from None

    @staticmethod
    def host_copy(sharded: torch.Tensor) -> torch.Tensor:
        """A tensor of the same layout in host memory, with no values yet."""
        if type(sharded) is DTensor and type(sharded._local_tensor) in _PLAIN:
            return dtensor.empty_like(sharded, sharded.dtype, torch.device("cpu"))
        return subclasses.host_copy(sharded)
