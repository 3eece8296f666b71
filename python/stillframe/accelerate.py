"""stillframe under Hugging Face Accelerate: `stillframe.accelerate.attach(accelerator)`."""

import contextlib
import functools
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn
from torch.distributed.tensor import DTensor

from stillframe import _trees
from stillframe._errors import CheckpointError, private
from stillframe._job_state import Redistribute
from stillframe._runtime import ConfigSource, PathLike
from stillframe._trainers import (
    Parts,
    Saves,
    absolute,
    deal_out_loader,
    discard,
    files_in,
    is_ours,
    numbered,
    require_version,
)
from stillframe._trainers_reading import Saved
from stillframe.adapters.loaders import keep_first_iterator_from_drawing

__all__ = ["attach", "wait"]

_UNSUPPORTED = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM", "XLA": "XLA"}
_SEAMS = ("_models", "_optimizers", "_schedulers", "_dataloaders", "_custom_objects", "_save_model_state_pre_hook")
# From this many elements up, a copy of a tensor from each rank would be a waste.
_LARGE = 2**16


def attach(accelerator: Accelerator, *, config: ConfigSource = None, redistribute: Redistribute | None = None) -> None:
    """Makes `save_state` and `load_state` use stillframe. `save_state` then returns before the folder exists.

    Args:
        config: A YAML file or a dict, for `memory`, `log` and `timeout_seconds`.
        redistribute: At another world size, `redistribute(name, saved_states)` returns this rank's state of a
            stateful data loader, or None to start it anew.
    """
    if not isinstance(accelerator, Accelerator):
        raise CheckpointError(f"attach takes an accelerate.Accelerator, not {type(accelerator).__name__}")
    if "_stillframe" in vars(accelerator):
        raise CheckpointError("stillframe is already attached to this Accelerator")
    refuse_unsupported(accelerator)
    for name in _SEAMS:
        private(accelerator, name)
    if accelerator.project_configuration.save_on_each_node:
        raise CheckpointError("save_on_each_node is not supported: all nodes must see one folder")
    ours = _Checkpointing(accelerator, Saves(config), redistribute)
    methods = ("prepare_model", "save_state", "load_state", "end_training", "free_memory")
    vars(accelerator).update({name: getattr(ours, name) for name in methods}, _stillframe=ours)


def wait(accelerator: Accelerator) -> None:
    """Returns once the last `save_state` is committed. Every rank calls it."""
    if "_stillframe" not in vars(accelerator):
        raise CheckpointError("stillframe is not attached to this Accelerator")
    accelerator._stillframe.saves.wait()


def refuse_unsupported(accelerator: Accelerator) -> None:
    require_version("accelerate", (1, 16), (2, 0))
    if name := _UNSUPPORTED.get(accelerator.distributed_type.value):
        raise CheckpointError(f"{name} is not supported: stillframe cannot see how it shards the state")


def bare_optimizer(optimizer: Any) -> Any:
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


def _is_replicated(registered: Any) -> bool:
    """Counters and metrics often differ between ranks. Weights, such as an EMA's, do not."""
    return isinstance(registered, nn.Module | torch.optim.Optimizer) or _trees.holds(
        registered.state_dict(),
        lambda item: isinstance(item, DTensor) or (isinstance(item, torch.Tensor) and item.numel() >= _LARGE),
    )


def _numbered_checkpoints(folder: Path) -> list[Path]:
    found = (re.fullmatch(r"checkpoint_(\d+)", path.name) for path in folder.glob("checkpoint_*"))
    return [folder / match[0] for match in sorted(filter(None, found), key=lambda match: int(match[1]))]


def _keep_newest(folder: Path, limit: int) -> None:
    for old in _numbered_checkpoints(folder)[: -max(limit, 1)]:
        discard(old)


class _Loader:
    """A prepared StatefulDataLoader, with the epoch that seeds its sampler."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self.base = loader.base_dataloader  # A restore finds it here, and keeps its first iterator from drawing.

    def state_dict(self) -> dict[str, Any]:
        loader = self._loader
        # The loader counts an epoch only when the loop asks it for the batch after the last.
        at_last_batch = loader.end_of_dataloader and loader in loader.gradient_state.dataloader_references
        return {"state": loader.state_dict(), "epoch": loader.iteration + at_last_batch}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._loader.load_state_dict(saved["state"] or {})
        self._loader.set_epoch(saved["epoch"])


def _keep_skipping_loader_from_drawing(accelerator: Accelerator) -> None:
    """`skip_first_batches` makes a new loader for an epoch whose iterator the saved run had made already."""
    state, loaders = accelerator.gradient_state, list(accelerator._dataloaders)

    def add_dataloader(loader: Any) -> None:
        if getattr(loader, "skip_batches", 0) or any(
            getattr(sampler, "skip_batches", 0) for sampler in (loader.batch_sampler, loader.sampler)
        ):
            vars(state).pop("_add_dataloader", None)
            if any(loader.dataset is prepared.dataset for prepared in loaders):
                keep_first_iterator_from_drawing(loader.base_dataloader)
        type(state)._add_dataloader(state, loader)

    state._add_dataloader = add_dataloader


class _Checkpointing:
    def __init__(self, accelerator: Accelerator, saves: Saves, redistribute: Redistribute | None) -> None:
        self._accelerator, self.saves, self._redistribute = accelerator, saves, redistribute
        self._wrappers: dict[int, nn.Module] = {}

    def prepare_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """Accelerate keeps the model without DDP, whose order of buckets is state too."""
        prepared = type(self._accelerator).prepare_model(self._accelerator, model, *args, **kwargs)
        if prepared is not model:
            self._wrappers[id(model)] = prepared
        return prepared

    def _parts(self, saved: Saved | None = None) -> Parts:
        accelerator = self._accelerator
        models = [self._wrappers.get(id(model), model) for model in accelerator._models]
        extra = numbered("scheduler", accelerator._schedulers)
        if accelerator.scaler is not None:
            extra["scaler"] = accelerator.scaler
        per_rank: dict[str, Any] = {"accelerator": {"step": accelerator.step}}
        for key, loader in numbered("loader", accelerator._dataloaders).items():
            if getattr(loader, "use_stateful_dataloader", False):
                per_rank[key] = _Loader(loader)
        for key, registered in numbered("registered", accelerator._custom_objects).items():
            is_extra = saved.has(key) if saved else _is_replicated(registered)
            (extra if is_extra else per_rank)[key] = bare_optimizer(registered)
        return Parts(
            models[0] if len(models) == 1 else {str(i): model for i, model in enumerate(models)},
            [bare_optimizer(optimizer) for optimizer in accelerator._optimizers],
            extra,
            per_rank,
        )

    def _automatic_folder(self) -> Path | None:
        project = self._accelerator.project_configuration
        if project.automatic_checkpoint_naming and project.project_dir is None:
            raise CheckpointError("automatic_checkpoint_naming needs a project_dir")
        return absolute(project.project_dir) / "checkpoints" if project.automatic_checkpoint_naming else None

    def _files_of_hooks(self) -> dict[str, bytes]:
        """Hooks write to a folder of their own, since the checkpoint's must not appear before it is whole."""
        accelerator = self._accelerator
        if not (hooks := accelerator._save_model_state_pre_hook):
            return {}
        is_sharded = accelerator.distributed_type.value == "FSDP"
        weights = [accelerator.get_state_dict(model, unwrap=False) for model in accelerator._models if not is_sharded]

        def run_hooks() -> dict[str, bytes]:
            with tempfile.TemporaryDirectory() as folder:
                for hook in hooks.values():
                    hook(accelerator._models, weights, folder)
                for inner in (path for path in Path(folder).iterdir() if path.is_dir()):
                    raise CheckpointError(
                        f"a save hook made the folder '{inner.name}', but a checkpoint takes only small files. "
                        "stillframe saves every prepared model itself, so a hook that does so can go"
                    )
                return files_in(folder)

        files = self.saves.on_all_ranks("a save hook", run_hooks)
        if accelerator.num_processes == 1:
            return files
        every: list[Any] = [None] * accelerator.num_processes
        torch.distributed.all_gather_object(every, {} if accelerator.is_main_process else files)
        return {name: data for theirs in (*every, files) for name, data in theirs.items()}

    def save_state(self, output_dir: PathLike | None = None, safe_serialization: bool = True, **_: Any) -> Path:
        project, saves = self._accelerator.project_configuration, self.saves
        saves.wait()
        parts = self._parts()
        if automatic := self._automatic_folder():
            saves.open(automatic, parts)
            output_dir = automatic / f"checkpoint_{project.iteration}"
            if output_dir.exists():
                raise CheckpointError(
                    f"{output_dir} already exists. Call load_state() to resume, or set project_configuration.iteration"
                )
        elif output_dir is None:
            raise CheckpointError("save_state needs an output_dir, or automatic_checkpoint_naming")
        saves.save(output_dir, project.iteration, parts, self._files_of_hooks())
        if automatic and project.total_limit is not None:
            saves.after_commit(functools.partial(_keep_newest, automatic, project.total_limit))
        project.iteration += 1
        return Path(output_dir)

    def load_state(self, input_dir: PathLike | None = None, load_kwargs: Any = None, **options: Any) -> None:
        accelerator, saves = self._accelerator, self.saves
        saves.wait()
        with contextlib.ExitStack() as afterwards:
            if automatic := self._automatic_folder():
                path = self._find_numbered(automatic, input_dir)
            elif input_dir is None:
                raise CheckpointError("load_state needs an input_dir, or automatic_checkpoint_naming")
            else:
                path = absolute(input_dir)
                # A dead launch may still be writing it. If the folder is a live job's or read-only, none is.
                if not saves.is_open(path.parent) and saves.has_been_opened(path.parent):
                    with contextlib.suppress(CheckpointError):
                        saves.open(path.parent, self._parts())
                        afterwards.callback(saves.close)
            if is_ours(path):
                self._restore(path, options.get("strict", True))
            else:
                type(accelerator).load_state(accelerator, str(path), load_kwargs, **options)

    def _find_numbered(self, folder: Path, wanted: PathLike | None) -> Path:
        if wanted is not None and absolute(wanted).parent != folder.resolve():
            return absolute(wanted)
        with contextlib.suppress(CheckpointError):  # It is a live job's, which is no obstacle to reading.
            self.saves.open(folder, self._parts())
        found = _numbered_checkpoints(folder)
        if wanted is None and not found:
            raise NoCheckpointError(f"{folder} has no checkpoint")
        if found:
            # Accelerate would count from 0 again, and retention would then delete the newest.
            project = self._accelerator.project_configuration
            project.iteration = max(project.iteration, int(found[-1].name.rpartition("_")[2]) + 1)
        return found[-1] if wanted is None else absolute(wanted)

    def _restore(self, path: Path, strict: bool) -> None:
        accelerator = self._accelerator
        saved = Saved(path)
        next_key = list(numbered("registered", [*accelerator._custom_objects, None]))[-1]
        if saved.has(next_key) or saved.has_per_rank(next_key):
            raise CheckpointError(
                f"{path} has more registered objects than the {len(accelerator._custom_objects)} that are "
                "registered here. Call register_for_checkpointing as the run that saved it did"
            )
        models = [] if accelerator.distributed_type.value == "FSDP" else list(accelerator._models)
        for hook in accelerator._load_model_state_pre_hook.values():
            hook(models, str(path))
        parts = self._parts(saved)
        self.saves.restore(path, parts, strict=strict, redistribute=self._at_another_world_size)
        accelerator.step = parts.per_rank["accelerator"]["step"]
        _keep_skipping_loader_from_drawing(accelerator)

    def _at_another_world_size(self, name: str, saved_states: list[Any]) -> Any:
        if not name.startswith("loader"):
            return saved_states[0]  # As from Accelerate's own checkpoint.
        state = deal_out_loader(self._redistribute, name, [saved["state"] for saved in saved_states])
        return saved_states[0] | {"state": state}

    def end_training(self) -> None:
        self.saves.close()
        type(self._accelerator).end_training(self._accelerator)

    def free_memory(self, *objects: Any) -> Any:
        self.saves.close()
        self._wrappers.clear()
        return type(self._accelerator).free_memory(self._accelerator, *objects)


class NoCheckpointError(CheckpointError, FileNotFoundError):
    """Scripts catch FileNotFoundError around `load_state()` to tell that this is their first start."""
