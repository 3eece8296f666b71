"""DTensor: FSDP2, tensor parallel, HSDP and their combinations."""

import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from stillframe._errors import CheckpointError, private
from stillframe._pieces import Region

_MAX_REMEMBERED = 1 << 18
_meshes: weakref.WeakValueDictionary[int, DeviceMesh] = weakref.WeakValueDictionary()


def _cut_order(mesh: DeviceMesh, placements: Sequence[Any], dim: int) -> list[int]:
    """The mesh dimensions that cut tensor dimension `dim`, in the order in which they do.

    FSDP2 over tensor parallel cuts what TP has cut, which a strided shard expresses.
    """
    order: list[int] = []
    for mesh_dim in reversed(range(mesh.ndim)):
        placement = placements[mesh_dim]
        if getattr(placement, "dim", None) != dim:
            continue
        factor = placement.split_factor if isinstance(placement, _StridedShard) else 1
        sizes = [mesh.size(earlier) for earlier in order]
        place = next((i for i in range(len(order) + 1) if math.prod(sizes[:i]) == factor), None)
        if place is None:
            raise CheckpointError(f"has the placement {placement}, whose shards are not boxes. That is not supported")
        order.insert(place, mesh_dim)
    return order


def _local_box(shape: Sequence[int], mesh: DeviceMesh, placements: Sequence[Placement]) -> tuple[list[int], list[int]]:
    for placement in placements:
        if not isinstance(placement, Shard | _StridedShard | Replicate):
            raise CheckpointError(f"has the placement {placement!r}, which is not supported. Redistribute it first")
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return [0], [0]
    offset, size = [0] * len(shape), list(shape)
    for dim in range(len(shape)):
        for mesh_dim in _cut_order(mesh, placements, dim):
            chunk = -(-size[dim] // mesh.size(mesh_dim))
            start = min(size[dim], chunk * coordinate[mesh_dim])
            offset[dim] += start
            size[dim] = min(chunk, size[dim] - start)
    return offset, size


def _spell(placements: Sequence[Any]) -> str:
    return ",".join("R" if isinstance(placement, Replicate) else str(placement.dim) for placement in placements)


class Regions:
    def __init__(self) -> None:
        # Each entry keeps the object alive whose id is in its key.
        self._by_spec: dict[int, tuple[Region, object]] = {}
        self._by_layout: dict[tuple[object, ...], tuple[Region, tuple[int, ...], object]] = {}

    def of(self, tensor: DTensor) -> Region:
        known = self._by_spec.get(id(tensor._spec))
        return known[0] if known else self._work_out(tensor)

    def _work_out(self, tensor: DTensor) -> Region:
        spec = tensor._spec
        key = (id(spec.mesh), spec.placements, spec.shape)
        if (known := self._by_layout.get(key)) is None:
            offset, size = _local_box(spec.shape, spec.mesh, spec.placements)
            region = Region(tuple(spec.shape), tuple(offset), _spell(spec.placements))
            known = self._by_layout[key] = region, tuple(size), spec.mesh
        region, expected, _ = known
        local = tensor._local_tensor
        if local.shape != expected and (local.numel() or math.prod(expected)):
            raise CheckpointError(
                f"has a local part of shape {list(local.shape)} where its placements give {list(expected)}. "
                "Pass shape and stride to DTensor.from_local, and cut uneven shards as torch.chunk does"
            )
        if len(self._by_spec) > _MAX_REMEMBERED:
            self._by_spec.clear()
        self._by_spec[id(spec)] = region, spec
        return region


def mesh_of(group: ProcessGroup, device_type: str) -> DeviceMesh:
    known = _meshes.get(id(group))
    return known if known is not None else _meshes.setdefault(id(group), DeviceMesh.from_group(group, device_type))


def empty(
    shape: Sequence[int], dtype: torch.dtype, mesh: DeviceMesh, placements: Sequence[Placement], device: torch.device
) -> DTensor:
    local = torch.empty(_local_box(shape, mesh, placements)[1], dtype=dtype, device=device)
    whole = torch.empty(shape, dtype=dtype, device="meta")
    # from_local would move a CPU tensor to the mesh's device.
    specs = private(torch.distributed.tensor, "_dtensor_spec")
    spec = specs.DTensorSpec(mesh, tuple(placements), specs.TensorMeta(whole.shape, whole.stride(), dtype))
    return DTensor(local, spec, requires_grad=False)


def empty_like(like: DTensor, dtype: torch.dtype, device: torch.device | None = None) -> DTensor:
    local = like._local_tensor
    if dtype != local.dtype:
        return empty(like.shape, dtype, like.device_mesh, like.placements, device or local.device)
    # This skips DTensor's dispatch, which takes ten times as long.
    return DTensor(torch.empty_like(local, device=device), like._spec, requires_grad=False)


def empty_factor(like: DTensor, shape: Sequence[int], dtype: torch.dtype, saved: str, saved_like: str) -> DTensor:
    """State of another shape than its parameter, such as Adafactor's. It is placed as it was saved if
    the parameter is; otherwise it is cut along the dimensions that it has in common with it."""
    placements: list[Any] = list(like.placements)
    for i, placement in enumerate(placements):
        dim = getattr(placement, "dim", None)
        was_replicated = saved_like == _spell(like.placements) and saved.split(",")[i : i + 1] == ["R"]
        if dim is not None and (was_replicated or len(shape) != like.ndim or shape[dim] != like.shape[dim]):
            placements[i] = Replicate()
    return empty(shape, dtype, like.device_mesh, placements, like._local_tensor.device)
