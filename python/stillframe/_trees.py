"""Nested containers as flat entries.

Leaves get the names that DCP would give them. A skeleton beside them, the same containers with names
for leaves, keeps the types, the order and the keys.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any, Protocol

import torch
from torch.utils.data import DataLoader

from stillframe._description import RESERVED, Path, name_of
from stillframe._errors import CheckpointError
from stillframe._load import Load
from stillframe._pieces import is_tensor
from stillframe._source import Source
from stillframe.adapters.loaders import as_stateful, note_resumption

MAX_DEPTH = 64
ABSENT: Any = object()

_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_SEQUENCES = (list, tuple, deque)


class Sink(Protocol):
    def tensor(self, path: Path, value: Any, flags: int, anchor: str = "") -> None: ...
    def value(self, path: Path, value: Any, flags: int, anchor: str = "") -> None: ...


def structure_path(path: Path) -> Path:
    head = path[:2] if path[0] == RESERVED else (RESERVED,)
    return *head, "structure", name_of(path[2:] if path[0] == RESERVED else path)


def holds(value: Any, wanted: Callable[[Any], bool], depth: int = 0) -> bool:
    """Whether the value, or anything inside it, is wanted."""
    if depth > MAX_DEPTH:
        raise CheckpointError(f"the state contains itself, or nests deeper than {MAX_DEPTH} levels")
    if type(value) in _ATOMS:
        return False
    if wanted(value):
        return True
    inside = value.values() if isinstance(value, Mapping) else value if isinstance(value, _SEQUENCES) else ()
    return not _ATOMS.issuperset(map(type, inside)) and any(holds(item, wanted, depth + 1) for item in inside)


def is_branch(value: Any) -> bool:
    """DCP opens mappings, and lists that hold mappings or tensors. Tensors are also taken out of tuples."""
    if isinstance(value, Mapping):
        return True
    if not isinstance(value, _SEQUENCES) or is_tensor(value):
        return False
    opens_mappings = isinstance(value, list)
    return holds(
        value, lambda item: is_tensor(item) or (opens_mappings and _has_leaves(item)) or as_stateful(item) is not None
    )


def _has_leaves(value: Any) -> bool:
    """Whether it is a mapping of which DCP would keep anything."""
    return isinstance(value, Mapping) and holds(
        value, lambda item: isinstance(item, Mapping) and not all(isinstance(inner, Mapping) for inner in item.values())
    )


def _children(branch: Any) -> Iterable[tuple[Any, Any]]:
    return branch.items() if isinstance(branch, Mapping) else enumerate(branch)


def _refilled(branch: Any, children: list[tuple[Any, Any]]) -> Any:
    """A container of the same type with other children."""
    if isinstance(branch, Mapping):
        result: Any = {} if type(branch) is dict or not isinstance(branch, dict) else copy.copy(branch)
        result.clear()
        for key, child in children:
            result[key] = child
        return result
    items = [child for _, child in children]
    if isinstance(branch, deque):
        return deque(items, branch.maxlen)
    return branch._make(items) if hasattr(branch, "_make") else type(branch)(items)


def describe(out: Sink, path: Path, root: Any, flags: int, anchor: str = "") -> None:
    taken: set[str] = set()

    def visit(at: Path, value: Any) -> Any:
        if len(at) - len(path) > MAX_DEPTH:
            raise CheckpointError(f"'{name_of(path)}' contains itself, or nests deeper than {MAX_DEPTH} levels")
        if type(value) not in _ATOMS:
            if not is_tensor(value) and (stateful := as_stateful(value)) is not None:
                value = stateful.state_dict()
            # A mapping with no leaves would leave a hole in a list, on which DCP's converter fails.
            if is_branch(value) and not (
                isinstance(at[-1], int) and isinstance(value, Mapping) and not _has_leaves(value)
            ):
                return _refilled(value, [(key, visit(step(at, value, key), child)) for key, child in _children(value)])
        # "a.b" and {"a": {"b": ...}} spell the same name.
        while name_of(at) in taken:
            at = (*at[:-1], f"{at[-1]}~") if isinstance(at[-1], str) else (*at, "~")
        taken.add(name_of(at))
        (out.tensor if is_tensor(value) else out.value)(at, value, flags, anchor)
        return name_of(at)

    def step(at: Path, branch: Any, key: Any) -> Path:
        if not isinstance(branch, Mapping):
            return *at, key
        text = str(key).encode(errors="backslashreplace").decode()
        while not isinstance(key, str) and text in branch:  # 1 and "1"
            text += "~"
        return *at, text

    skeleton = visit(path, root)
    if not isinstance(skeleton, str):
        out.value(structure_path(path), skeleton, flags, anchor)


def _skeleton_from_paths(load: Load, path: Path) -> Any:
    """For checkpoints without skeletons, such as DCP's."""
    root: dict[Any, Any] = {}
    prefix = name_of(path)
    for name in load.source.under(prefix):
        keys = load.source.entries[name].path
        keys = keys[len(path) :] if name_of(keys[: len(path)]) == prefix else (name[len(prefix) + 1 :],)
        branch = root
        for key in keys[:-1]:
            branch = branch.setdefault(key, {})
            if not isinstance(branch, dict):
                raise CheckpointError(f"the checkpoint has '{name}' inside something that is not a container")
        branch[keys[-1]] = name

    def with_lists(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        if all(isinstance(key, int) for key in node):
            return [with_lists(node[key]) for key in sorted(node)]
        return {key: with_lists(child) for key, child in node.items()}

    return with_lists(root) if root else ABSENT


def _live_child(live: Any, key: Any) -> Any:
    if isinstance(live, Mapping):
        return live.get(key, ABSENT)
    return live[key] if isinstance(live, _SEQUENCES) and isinstance(key, int) and key < len(live) else ABSENT


class Restorer:
    """Rebuilds saved containers. Their tensors have their values once the load has filled them.

    With `in_place`, live tensors of the saved shape and dtype are filled and live containers are kept.
    Sharded tensors always are filled in place, since only they know their layout.
    """

    def __init__(self, load: Load, in_place: bool, allocate: Callable[[str], Any] | None = None) -> None:
        self._allocate = allocate or load.fresh
        self._load = load
        self._in_place = in_place
        self._guessed = False
        self._filled: set[int] = set()
        self._seen: set[str] = set()

    def restore(self, path: Path, live: Any = ABSENT) -> Any:
        """Returns ABSENT if nothing was saved at the path."""
        entries = self._load.source.entries
        structure = name_of(structure_path(path))
        self._guessed = structure not in entries
        if not self._guessed:
            skeleton = self._load.value(structure)
        else:
            skeleton = name_of(path) if name_of(path) in entries else _skeleton_from_paths(self._load, path)
        return skeleton if skeleton is ABSENT else self._node(skeleton, live, self._in_place)

    def _node(self, skeleton: Any, live: Any, in_place: bool) -> Any:
        if type(live) not in _ATOMS and not is_tensor(live) and (stateful := as_stateful(live)) is not None:
            # A loader's state_dict() would start its workers.
            state = self._node(skeleton, ABSENT if isinstance(live, DataLoader) else stateful.state_dict(), False)
            self._load.then += [lambda: stateful.load_state_dict(state), lambda: note_resumption(live)]
            return live
        if isinstance(skeleton, str):
            return self._leaf(skeleton, live, in_place)
        if not isinstance(skeleton, (Mapping, *_SEQUENCES)):
            raise CheckpointError("the checkpoint's record of a container is malformed")
        children = list(_children(skeleton))
        if self._guessed and isinstance(live, Mapping) and isinstance(skeleton, Mapping):
            # DCP turns keys into strings and drops empty mappings. The live value knows better.
            keys = {str(key): key for key in live}
            children = [(keys.get(key, key), child) for key, child in children]
            children += [
                (key, {}) for key, child in live.items() if str(key) not in skeleton and isinstance(child, Mapping)
            ]
            skeleton = live
        result = _refilled(
            skeleton, [(key, self._node(child, _live_child(live, key), in_place)) for key, child in children]
        )
        return self._keep_container(live, result) if in_place else result

    def _leaf(self, name: str, live: Any, in_place: bool) -> Any:
        load = self._load
        # Repeating a name would let a small file ask for any amount of memory.
        if (stored := load.source.entries.get(name)) is None or name in self._seen:
            raise CheckpointError(f"the checkpoint refers to '{name}' more often than it holds it")
        self._seen.add(name)
        if stored.dtype is None:
            value = load.value(name)
            return self._keep_container(live, value) if in_place else value
        if not is_tensor(live) or id(live) in self._filled:
            return self._allocate(name)
        local, region = load.layouts.pieces(live, name)[0]
        if region or (in_place and stored.shape == local.shape):
            self._filled.add(id(live))
            load.into(name, live)
            return live
        return load.fresh(name, None if local.is_meta else local.device)

    def _keep_container(self, live: Any, saved: Any) -> Any:
        """Other code may hold the live dict or list."""
        if (
            isinstance(live, MutableMapping)
            and isinstance(saved, Mapping)
            and (type(live) is type(saved) or not _is_standard(live))
        ):
            self._load.then.append(lambda: replace_items(live, saved))
        elif type(live) is type(saved) is list:
            self._load.then.append(lambda: live.__setitem__(slice(None), saved))
        else:
            return saved
        return live


def has_skeleton(load: Load, path: Path) -> bool:
    return name_of(structure_path(path)) in load.source.entries


def is_saved(load: Load, path: Path) -> bool:
    return name_of(path) in load.source.entries or has_skeleton(load, path) or bool(load.source.under(name_of(path)))


def read_now(load: Load, source: Source, path: Path) -> Any:
    """A saved value in new objects, with its tensors read before this returns."""
    reading = Load(source, load.layouts, load.device, strict=True, cast=False)
    value = Restorer(reading, in_place=False).restore(path)
    if reading.has_pieces():
        reading.prepare()()
    return value


def map_children(value: Any, convert: Callable[[Any, Any], Any]) -> Any:
    """A container like this one, of `convert(key, child)`. Anything else is copied."""
    if type(value) in _ATOMS:
        return value
    if isinstance(value, (Mapping, *_SEQUENCES)):
        return _refilled(value, [(key, convert(key, child)) for key, child in _children(value)])
    return value.detach().clone() if isinstance(value, torch.Tensor) else copy.deepcopy(value)


def copied(value: Any) -> Any:
    return map_children(value, lambda _, child: copied(child))


def as_standard(root: Any) -> Any:
    """A mapping that is restored in place may be of any type."""
    return dict(root) if isinstance(root, Mapping) and not _is_standard(root) and as_stateful(root) is None else root


def _is_standard(container: Any) -> bool:
    return type(container).__module__ in ("builtins", "collections")


def replace_items(live: MutableMapping[Any, Any], saved: Mapping[Any, Any]) -> None:
    live.clear()
    for key, value in saved.items():
        live[key] = value
