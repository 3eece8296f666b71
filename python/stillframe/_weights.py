"""Filling a model with weights that something else saved, under names that may not be quite its own."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from stillframe import _native
from stillframe._description import RESERVED, name_of
from stillframe._errors import CheckpointError, explaining_damage, listed
from stillframe._gathering import Workers
from stillframe._job_state import Objects
from stillframe._layouts import Layouts
from stillframe._load import Load
from stillframe._models import Directory, ModuleState, is_in_place
from stillframe._restore import RestoreReport, run_load
from stillframe._runtime import PathLike, Runtime, location_of, meet_peers, paused_collection
from stillframe._source import CheckpointSource, NamedPiece, Source, find_checkpoint
from stillframe._trees import structure_path
from stillframe.adapters import huggingface

# What wrappers add to the names of a state dict that was saved through them.
_WRAPPER_KEYS = ("_orig_mod.", "_checkpoint_wrapped_module.", "_fsdp_wrapped_module.")
_USUAL_PREFIXES = ("", "model.", "state_dict.", "model_state_dict.")


def _plain(name: str) -> str:
    for key in _WRAPPER_KEYS:
        name = name.replace(key, "")
    return name


def _prefix_votes(saved: Mapping[str, str], wanted: set[str]) -> Counter[str]:
    """For each prefix, how many wanted names are saved under it."""
    votes: Counter[str] = Counter()
    for name in saved:
        start = 0
        while True:
            if name[start:] in wanted:
                votes[name[:start]] += 1
            if not (start := name.find(".", start) + 1):
                break
    return votes


def _match(
    saved: Mapping[str, str], spellings: Sequence[huggingface.Spelling], prefix: str | None, root: str
) -> tuple[huggingface.Spelling, str]:
    """The spelling of the model's names, and the prefix before them, that find the most in the file."""
    options = [
        (count, spelling, found)
        for spelling in spellings
        for found, count in _prefix_votes(saved, set(spelling.names.values())).items()
        if prefix is None or found == prefix
    ]
    most = max((count for count, _, _ in options), default=0)
    best = [(spelling, found) for count, spelling, found in options if count == most]
    best = [(spelling, found) for spelling, found in best if spelling is best[0][0]]
    usual = [option for option in best if option[1] == root] or [
        option for option in best if option[1].removesuffix("module.") in _USUAL_PREFIXES
    ]
    if len(best) > 1 and len(usual) != 1:
        prefixes = listed(repr(found) for _, found in best)
        raise CheckpointError(f"the weights are there more than once, under {prefixes}. Choose with prefix=")
    return (usual or best or [(spellings[0], prefix or "")])[0]


class WeightSource(Source):
    """Shows a checkpoint under the names that the models' own checkpoint would have."""

    def __init__(self, source: CheckpointSource) -> None:
        self.entries = {}
        self._source, self.saves = source, source.saves
        self._saved = {_plain(name): name for name in source.entries if not name.startswith(f"{RESERVED}.")}
        self._names: dict[str, str] = {}

    def add(self, model: ModuleState, prefix: str | None) -> tuple[set[str], list[str]]:
        """Returns the model's keys that such a file is not expected to have, and the file's names left over."""
        root = name_of(model.path) + "."
        spelling, prefix = _match(self._saved, huggingface.spellings(model), prefix, root)
        found = {
            key: self._saved[prefix + name] for key, name in spelling.names.items() if prefix + name in self._saved
        }
        if spelling.refusal:
            raise CheckpointError(spelling.refusal)
        if spelling.names and not found:
            theirs, ours = (listed(names, limit=3) for names in (self._saved, model.state))
            raise CheckpointError(f"none of the saved names ({theirs}) is one of the model's ({ours})")
        for key, name in found.items():
            self._show((*model.path, key), name, model.state[key])
        for key, value in model.state.items():
            if not is_in_place(key, value):
                self._show_container((*model.path, key), root + key)
        stored, used = self._source.entries, {*found.values(), *self._names.values()}
        holders = {stored[name].alias_of or name for name in used}
        transient = {name for plain in model.plain for name in plain.transient_buffers()}
        left_over = [
            name
            for plain, name in self._saved.items()
            if plain.startswith(prefix)
            and stored[name].dtype is not None
            and (stored[name].alias_of or name) not in holders
            and plain.removeprefix(prefix) not in transient
            and not spelling.ignores(plain.removeprefix(prefix))
        ]
        return model.state.keys() - spelling.names.keys(), left_over

    def _show(self, path: tuple[Any, ...], name: str, live: Any) -> None:
        stored = self._source.entries[name]
        dtype = stored.dtype
        # Published weights often have another precision than training uses. 8-bit ones need their scales.
        if isinstance(live, torch.Tensor) and all(
            kind is not None and kind.is_floating_point and kind.itemsize > 1 for kind in (dtype, live.dtype)
        ):
            dtype = live.dtype
        self._names[name_of(path)] = name
        self.entries[name_of(path)] = stored._replace(path=path, dtype=dtype, alias_of=stored.alias_of or name)

    def _show_container(self, path: tuple[Any, ...], name: str) -> None:
        """A module's extra state is found only where stillframe or DCP saved it under the same name."""
        for inner in (name_of(structure_path(path)), *self._source.under(name)):
            if inner in self._source.entries:
                self._names[inner], self.entries[inner] = inner, self._source.entries[inner]

    def value(self, name: str) -> Any:
        return self._source.value(self._names[name])

    def prepare_fill(self, pieces: Sequence[NamedPiece]) -> Callable[[], None]:
        return self._source.prepare_fill([(self._names[name], part, region) for name, part, region in pieces])


def fill_weights(
    objects: Objects,
    path: PathLike,
    peers: _native.Peers,
    runtime: Runtime,
    crew: _native.Crew,
    *,
    strict: bool,
    cast: bool,
    prefix: str | None = None,
) -> RestoreReport:
    location = find_checkpoint(peers, lambda: location_of(path))

    def plan() -> Load:
        source = WeightSource(CheckpointSource.open(location, peers.rank, peers.world_size, runtime, crew))
        models = [ModuleState(root, modules, Directory()) for root, modules in objects.models.items()]
        matches = [source.add(model, prefix) for model in models]
        load = Load(source, Layouts(), runtime.device, strict, cast)
        for model, (optional, left_over) in zip(models, matches, strict=True):
            model.restore(load, skip=optional)
            load.untouched += [f"{name_of(model.path)}.{key}" for key in model.state if key in optional]
            load.findings.unexpected += left_over
        load.untouched += [*objects.extra, *objects.per_rank]
        return load

    with paused_collection(), explaining_damage():
        load = run_load(peers, f"the weights in {path}", plan)
    return RestoreReport(0, "storage", load.findings.missing, load.findings.unexpected, load.untouched)


def load_weights(
    model: nn.Module | Sequence[nn.Module],
    path: PathLike,
    *,
    strict: bool = True,
    cast: bool = False,
    prefix: str | None = None,
    process_group: dist.ProcessGroup | None = None,
) -> RestoreReport:
    """Fills a model, under any wrappers, from a file or folder of weights. Each rank reads only its part.

    Args:
        path: A safetensors or `torch.save` file, a Hugging Face folder, or a DCP or stillframe checkpoint.
        strict: With False, missing and unexpected names are reported in the result, not raised.
        cast: Convert any dtype. Floating-point weights of 16 bits or more are always converted.
        prefix: What the file's names have before the model's, such as "ema.". The default is to find it.
        process_group: The ranks that take part. The default is all.
    """
    objects = Objects(model, None, None, None)
    workers = Workers.on(objects.device())
    peers = meet_peers(process_group, workers.runtime.config.timeout_seconds)
    return fill_weights(objects, path, peers, workers.runtime, workers.crew, strict=strict, cast=cast, prefix=prefix)
