"""FullyShardedDataParallel, whose ranks hold ranges of flattened, concatenated parameters."""

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed import ProcessGroup
from torch.distributed.fsdp import FullyShardedDataParallel

from stillframe import _native
from stillframe._errors import CheckpointError, private
from stillframe._pieces import STANDS_FOR, Composite, Region, Window

CHILD = "_fsdp_wrapped_module"
PLACEMENT = "flat"


@dataclass
class Member:
    """One of the plain model's parameters."""

    stand_in: torch.Tensor
    # Its place in the rank's flat shard, and in the rank's part of this parameter alone.
    in_shard: list[Region]
    alone: list[Region]
    local_numel: int
    # The ranks that it is sharded over. None under NO_SHARD.
    group: ProcessGroup | None

    def within(self, tensor: torch.Tensor, flat: bool) -> Composite:
        """Its part of a tensor that is laid out like the optimizer's parameter."""
        if not flat and tensor.dim() != 1:  # NO_SHARD leaves original parameters their shape.
            return Composite(((tensor, None),))
        return Composite([(tensor, region) for region in (self.in_shard if flat else self.alone)])


@dataclass
class Flattened:
    """What one of an optimizer's parameters is made of."""

    members: list[Member]
    flat: bool


def _regions(shape: Sequence[int], strides: Sequence[int], begin: int, end: int, start: int) -> list[Region]:
    # A channels_last parameter is flattened in the order of its memory.
    order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
    regions = []
    for offset, size in _native.boxes_of_range([shape[dim] for dim in order], begin, end):
        offset, size = ([dims[order.index(dim)] for dim in range(len(shape))] for dims in (offset, size))
        first = start - begin + sum(index * stride for index, stride in zip(offset, strides, strict=True))
        regions.append(Region(tuple(shape), tuple(offset), PLACEMENT, Window(first, tuple(size), tuple(strides))))
    return regions or [Region(tuple(shape), (0,), PLACEMENT, Window(0, (0,), (1,)))]


def _members(flat: Any, group: ProcessGroup | None) -> Iterator[Member]:
    if any(extension is not None for extension in private(flat, "_param_extensions")):
        raise CheckpointError("FullyShardedDataParallel over tensor parallel is not supported. Use fully_shard")
    layouts = (private(flat, name) for name in ("_shapes", "_strides", "_contiguities", "_shard_param_infos"))
    for shape, strides, contiguous, shard in zip(*layouts, strict=True):
        whole = torch.empty(shape, dtype=flat.dtype, device="meta")
        whole = whole if contiguous else whole.as_strided(shape, strides)
        begin, count = (shard.intra_param_start_idx, shard.numel_in_shard) if shard.in_shard else (0, 0)
        in_shard, alone = (
            _regions(shape, whole.stride(), begin, begin + count, at) for at in (shard.offset_in_shard or 0, 0)
        )
        yield Member(nn.Parameter(whole, requires_grad=False), in_shard, alone, count, group)


_known: weakref.WeakKeyDictionary[object, list[Member]] = weakref.WeakKeyDictionary()


def expose(fsdp: FullyShardedDataParallel, edits: Any, flattened: dict[int, Flattened]) -> None:
    """Gives the wrapped modules their original parameters back, as stand-ins, until `edits` is undone."""
    handle = private(fsdp, "_handle")
    if handle is None:
        return
    flat = handle.flat_param
    if private(handle, "_training_state").name == "SUMMON_FULL_PARAMS":
        raise CheckpointError("the model is inside summon_full_params, where its shards are out of date")
    # A forward pass without a backward pass leaves a gathered copy, and the next would use it, not what is loaded.
    for gathered in (getattr(flat, name, None) for name in ("_full_param_padded", "_full_prec_full_param_padded")):
        if gathered is not None and gathered.untyped_storage().size():
            private(torch.distributed.fsdp, "_runtime_utils")._reshard(fsdp, handle, True)
            private(torch.distributed.utils, "_free_storage")(gathered)
    if torch.accelerator.is_available() and private(handle, "_offload_params"):
        torch.accelerator.synchronize()  # Copies to the host may still be under way.
    if handle not in _known:
        _known[handle] = list(_members(flat, handle.process_group if handle.uses_sharded_strategy else None))
    members = _known[handle]
    shard = getattr(flat, "_local_shard", flat)

    def parameters_of(module: nn.Module) -> Any:
        # Without use_orig_params the names are gone, and they must come back in their first order.
        return edits.copy_of(module, "_parameters", without="_flat_param")

    parameters_of(fsdp.module)
    originals = private(flat, "_params")
    for i, (member, (name, module, _)) in enumerate(zip(members, private(flat, "_param_infos"), strict=True)):
        setattr(member.stand_in, STANDS_FOR, member.within(shard, flat=True))
        member.stand_in.requires_grad = (originals[i] if originals else flat).requires_grad
        parameters_of(module)[name] = member.stand_in
        if originals:
            flattened[id(originals[i])] = Flattened([member], flat=False)
    for name, module, _, first_name, first_module, _ in private(flat, "_shared_param_infos"):
        parameters_of(module)[name] = first_module._parameters[first_name]
    flattened[id(flat)] = Flattened(members, flat=True)
