"""Lightning's checkpoint dict as stillframe's parts and one small file, and back.

The file holds the dict as Lightning would write it, with names in place of the weights and of other large tensors.
Hooks may therefore edit the dict as they like, and hyperparameters follow Lightning's own rules for pickles.
"""

import functools
import hashlib
import io
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch.distributed.tensor import DTensor

from stillframe._errors import CheckpointError, as_checkpoint_error
from stillframe._job_state import Redistribute
from stillframe._trainers import deal_out_loader, numbered
from stillframe._trainers_reading import Saved

FILE = "lightning.pt"

_MARK = "\0stillframe:"
_SMALL_BYTES = 4096
_LOADERS = "combined_loader"


@dataclass
class Split:
    rest: dict[str, Any] = field(default_factory=dict)
    # Tensors that hooks added. As in Lightning, rank 0's stand for all.
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    sharded: dict[str, torch.Tensor] = field(default_factory=dict)
    loaders: list[Any] = field(default_factory=list)

    def file(self) -> bytes:
        stream = io.BytesIO()
        with as_checkpoint_error("pickling Lightning's checkpoint"):
            torch.save(self.rest, stream)
        return stream.getvalue()


def _convert(checkpoint: Mapping[str, Any], kind: type, function: Any) -> dict[str, Any]:
    # Hyperparameters may be any container, which rebuilding could break.
    return {
        key: value if str(key).endswith("hyper_parameters") else apply_to_collection(value, kind, function)
        for key, value in checkpoint.items()
    }


def split(checkpoint: dict[str, Any], weights: Mapping[str, Any]) -> Split:
    """`weights` is the model's state dict as it was before the hooks saw it."""
    if any(checkpoint.get("optimizer_states", ())):
        raise CheckpointError(
            "an on_save_checkpoint hook wrote to checkpoint['optimizer_states'], but stillframe saves the "
            "optimizers themselves. Put that state under a key of its own"
        )
    result = Split(loaders=checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {}).pop(_LOADERS, []))
    names = {id(value): name for name, value in weights.items() if not name.endswith("_extra_state")}

    def named(tensor: torch.Tensor) -> Any:
        if id(tensor) in names:
            return f"{_MARK}model:{names[id(tensor)]}"
        if not isinstance(tensor, DTensor) and tensor.untyped_storage().nbytes() <= _SMALL_BYTES:
            return tensor
        part, held = ("sharded", result.sharded) if isinstance(tensor, DTensor) else ("tensors", result.tensors)
        held[key := str(len(held))] = tensor
        return f"{_MARK}{part}:{key}"

    result.rest = _convert(checkpoint, torch.Tensor, named)
    return result


def digest(file: bytes) -> str:
    return hashlib.sha256(file).hexdigest()[:16]


def overriding_name(original: bytes, file: bytes) -> str:
    """A copy of a checkpoint has a dict of its own. The manifest covers the original's, which therefore stays."""
    return f"lightning-{digest(original)}-{digest(file)}.pt"


def _read_file(path: Path, saved: Saved) -> bytes:
    if (expected := saved.read_per_rank("digest")) is None:
        raise CheckpointError(f"{path} is a stillframe checkpoint, but not Lightning's")
    source, wanted = path / FILE, expected["file"]
    for overriding in path.glob(f"lightning-{wanted}-*.pt"):
        source, wanted = overriding, overriding.stem.rpartition("-")[2]
    if not source.is_file() or digest(file := source.read_bytes()) != wanted:
        raise CheckpointError(f"the checkpoint is damaged: {source} is missing or has a wrong hash")
    return file


def join(
    path: Path, saved: Saved, weights_only: bool | None, weights: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Reads the dict. Given `weights`, it uses those and does not read the model's."""
    with as_checkpoint_error(f"reading {path / FILE}"):
        rest = torch.load(io.BytesIO(_read_file(path, saved)), map_location="cpu", weights_only=weights_only)

    @functools.cache
    def part_called(name: str) -> Mapping[str, Any]:
        if name == "model" and weights is not None:
            return weights
        return (saved.read_per_rank(name, 0) if name == "tensors" else saved.read(name)) or {}

    def tensor(text: str) -> Any:
        if not text.startswith(_MARK):
            return text
        part, _, key = text.removeprefix(_MARK).partition(":")
        if weights is None and key not in part_called(part):
            raise CheckpointError(f"{path / FILE} refers to '{part}.{key}', which the checkpoint lacks")
        return part_called(part).get(key)

    checkpoint = _convert(rest, str, tensor)
    if weights is not None:  # They are the live tensors, which loading an edited state_dict would overwrite.
        others = {key: value for key, value in checkpoint.items() if key != "state_dict"}
        checkpoint |= _convert(others, torch.Tensor, torch.clone)
    return checkpoint


def add_loaders(checkpoint: dict[str, Any], saved: Saved, redistribute: Redistribute | None) -> None:
    """Each rank gets its own loaders' state, where Lightning would give rank 0's to all."""
    loaders = saved.read_per_rank("loaders")
    if loaders and not saved.has_same_ranks:
        by_rank = [saved.read_per_rank("loaders", rank) for rank in range(saved.world_size)]
        by_name = numbered("loader", [list(states) for states in zip(*by_rank, strict=True)])
        loaders = [deal_out_loader(redistribute, name, states) for name, states in by_name.items()]
        if all(state is None for state in loaders):
            return
        loaders = [{} if state is None else state for state in loaders]
    if loaders:
        checkpoint["loops"]["fit_loop"]["state_dict"][_LOADERS] = loaders
