"""Modules as entries: the model, and modules under `extra` or `per_rank`."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from stillframe import _trees
from stillframe._description import EXCLUSIVE, FENCEABLE, FROZEN, MAY_DIFFER, REPLICATED, Description, Path, name_of
from stillframe._errors import CheckpointError
from stillframe._load import Load
from stillframe._modules import PlainModel
from stillframe.adapters.fsdp1 import Flattened


class Known(NamedTuple):
    """A tensor that is saved in place, as an optimizer refers to it."""

    names: list[str]  # The first is the one that optimizer state is saved under.
    entry: str  # The checkpoint's name for the tensor itself.
    tensor: Any
    per_rank_key: str | None = None


class Directory:
    """The names of live tensors, by identity."""

    def __init__(self) -> None:
        self.known: dict[int, Known] = {}
        self.flattened: dict[int, Flattened] = {}
        self.models: list[ModuleState] = []

    def add(self, tensor: Any, name: str, entry: str, per_rank_key: str | None = None) -> None:
        if (known := self.known.get(id(tensor))) is None:
            self.known[id(tensor)] = Known([name], entry, tensor, per_rank_key)
        elif known.per_rank_key is None and name not in known.names:
            known.names.append(name)

    def find(self, tensor: torch.Tensor) -> Known | None:
        if id(tensor) not in self.known:
            # A hook may have left a parameter out of the state dict, or put a copy in its place.
            while self.models:
                model = self.models.pop(0)
                for name, found, _ in (item for plain in model.plain for item in plain.tensors()):
                    if id(found) not in self.known:
                        self.add(found, model.prefix + name, f"{name_of(model.path)}.{name}", model.per_rank_key)
        return self.known.get(id(tensor))


def is_in_place(key: str, value: Any) -> bool:
    """A module's extra state may change its size or type, so it is never filled in place."""
    return isinstance(value, torch.Tensor) and not key.endswith("_extra_state")


class ModuleState:
    """One module, or the pipeline stages that one rank has of it, at the time of a call."""

    def __init__(
        self,
        path: Path,
        modules: Sequence[nn.Module],
        directory: Directory,
        prefix: str = "",
        per_rank_key: str | None = None,
    ) -> None:
        self.path, self.prefix, self.per_rank_key = path, prefix, per_rank_key
        self.plain = [PlainModel(module) for module in modules]
        self.state = self._merged_state()
        known, root = directory.known, name_of(path) + "."
        for key, value in list(self.state.items()):
            if not isinstance(value, torch.Tensor):
                continue
            if per_rank_key is None and (earlier := known.get(id(value))) and earlier.per_rank_key is not None:
                del self.state[key]  # It is kept per rank.
            else:
                directory.add(value, prefix + key, root + key, per_rank_key)
        directory.models.append(self)
        for plain in self.plain:
            directory.flattened |= plain.flattened
            known.update({alias: known[id(tensor)] for alias, tensor in plain.aliases.items() if id(tensor) in known})

    def _merged_state(self) -> dict[str, Any]:
        state: dict[str, Any] = {}
        for plain in self.plain:
            for key in state.keys() & plain.state.keys():
                if state[key] is not plain.state[key]:
                    raise CheckpointError(
                        f"two modules in the list both have '{key}'. Pipeline stages must keep the whole model's "
                        "names; pass separate models as a dict"
                    )
            state.update(plain.state)
        return state

    def describe(self, out: Description, fenceable: Collection[int]) -> None:
        path, root = self.path, name_of(self.path) + "."
        shared, own = (REPLICATED, MAY_DIFFER) if self.per_rank_key is None else (EXCLUSIVE, EXCLUSIVE)
        frozen, trained_elsewhere, buffers = out.new_shelf() | FROZEN, out.new_shelf(), out.new_shelf()
        first_keys: dict[int, str] = {}
        for key, value in self.state.items():
            if not is_in_place(key, value):
                _trees.describe(out, (*path, key), value, own)
                continue
            if value.requires_grad:
                flags = shared | (FENCEABLE if id(value) in fenceable else trained_elsewhere)
            else:
                flags = shared | frozen if isinstance(value, nn.Parameter) else own | buffers
            first = first_keys.setdefault(id(value), key)
            out.tensor((*path, key), value, flags, "", "" if first is key else root + first)

    def _tied_keys(self) -> Iterator[list[str]]:
        keys: dict[int, list[str]] = {}
        for key, value in self.state.items():
            if is_in_place(key, value):
                keys.setdefault(id(value), []).append(key)
        return iter(keys.values())

    def restore(self, load: Load, skip: Collection[str] = ()) -> None:
        entries, root = load.source.entries, name_of(self.path) + "."
        for keys in self._tied_keys():
            saved = [root + key for key in keys if root + key in entries]
            if not saved:
                for key in keys:
                    if key not in skip:
                        load.miss(root + key)
                continue
            load.into(saved[0], self.state[keys[0]])
            if len(saved) > 1:
                load.claimed.update(saved)
                if load.strict and len({entries[name].alias_of or name for name in saved}) > 1:
                    load.check_equal(saved, self.state[keys[0]], "are tied")

        replaced = {}
        for key, value in self.state.items():
            if not is_in_place(key, value):
                restored = _trees.Restorer(load, in_place=False).restore((*self.path, key), value)
                if restored is not _trees.ABSENT:
                    replaced[key] = restored
                elif key not in skip:
                    load.miss(root + key)
        # A tied name that this model lacks is no loss if its bytes were loaded under another.
        aliases = {name: entries[name].alias_of or name for name in load.source.under(root[:-1])}
        loaded = {holder for name, holder in aliases.items() if name in load.claimed}
        load.claimed.update(name for name, holder in aliases.items() if holder in loaded)

        for plain in self.plain:
            load.untouched += [root + name for name in plain.transient_buffers()]
            own = {key: value for key, value in replaced.items() if key in plain.state}
            load.then.append(lambda plain=plain, own=own: plain.finish_load(own))  # type: ignore[misc]
