"""ShardedTensor, and tensor subclasses that implement one of DCP's protocols."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed._shard.sharded_tensor import Shard, ShardedTensor
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.tensor import DTensor

from stillframe._errors import CheckpointError
from stillframe._pieces import Piece, Region, no_part
from stillframe.adapters.dtensor import Regions


def _holds_its_own_elements(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def _parts(value: Any) -> tuple[Sequence[int], list[tuple[torch.Tensor, Sequence[int]]]]:
    """The global shape, and each local tensor with its offset."""
    if isinstance(value, ShardedTensor):
        return value.size(), [(shard.tensor, shard.metadata.shard_offsets) for shard in value.local_shards()]
    if hasattr(value, "global_shape") and hasattr(value, "local_sizes"):
        parts = []
        for offset, start, size in zip(value.global_offsets, value.local_offsets, value.local_sizes, strict=True):
            box = tuple(slice(first, first + length) for first, length in zip(start, size, strict=True))
            parts.append((value.detach()[box], offset))
        return value.global_shape, parts
    if isinstance(value, DTensor) and not hasattr(value._local_tensor, "__create_chunk_list__"):
        local = value._local_tensor
        return value.shape, [
            (local.wait() if isinstance(local, AsyncCollectiveTensor) else local, Regions().of(value).offset)
        ]
    owner: Any = value._local_tensor if isinstance(value, DTensor) else value
    offsets = [chunk.offsets for chunk in owner.__create_chunk_list__()]
    items = [] if isinstance(value, DTensor) else value.__create_write_items__("", value)
    shape = items[0].tensor_data.size if items else value.shape
    return shape, [
        (owner.__get_tensor_shard__(MetadataIndex("", offset, i)), offset) for i, offset in enumerate(offsets)
    ]


def _refuse(tensor: torch.Tensor) -> CheckpointError:
    return CheckpointError(
        f"is a {type(tensor).__module__}.{type(tensor).__qualname__}, a tensor type that is not supported. "
        "A subclass that wraps other tensors must implement DCP's __create_write_items__ protocol"
    )


def host_copy(value: Any) -> torch.Tensor:
    if isinstance(value, ShardedTensor):
        shards = [Shard(torch.empty_like(shard.tensor, device="cpu"), shard.metadata) for shard in value.local_shards()]
        copied = torch.Tensor._make_wrapper_subclass(ShardedTensor, value.size(), dtype=value.dtype)
        copied.__dict__.update(value.__dict__, _local_shards=shards)
        return copied
    copied = value.detach().to("cpu", copy=True)
    copied.__dict__.update({key: item for key, item in value.__dict__.items() if key not in copied.__dict__})
    return copied  # type: ignore[no-any-return]


def pieces(value: Any) -> Sequence[Piece]:
    if torch.nn.parameter.is_lazy(value):
        raise CheckpointError("belongs to a lazy module that has no shape yet. Run one forward pass first")
    if isinstance(value, AsyncCollectiveTensor):
        return ((value.wait(), None),)
    if not any(hasattr(value, mark) for mark in ("local_shards", "local_sizes", "__create_write_items__")):
        if not _holds_its_own_elements(value):
            raise _refuse(value)
        return ((value, None),)
    shape, parts = _parts(value)
    for local, _ in parts:
        if not _holds_its_own_elements(local):
            raise _refuse(local)
    found = [(local, Region(tuple(shape), tuple(offset))) for local, offset in parts if local.numel()]
    return found or [no_part(shape, value.dtype)]
