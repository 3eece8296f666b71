"""Copies, links and deletions that follow a commit, written down so that the next launch can finish them.

Lightning forgets a checkpoint as soon as it has asked for its deletion, and believes in `last.ckpt` as soon as it
has asked for that. Nothing else would do either after a crash.
"""

import base64
import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stillframe._trainers import discard, hidden_beside

_PREFIX = ".stillframe-chore-"


def removal(path: Path) -> dict[str, str]:
    return {"kind": "remove", "path": str(path)}


def link(target: Path, path: Path) -> dict[str, str]:
    return {"kind": "link", "path": str(path), "source": str(target)}


def copy(source: Path, path: Path, file_name: str, data: bytes) -> dict[str, str]:
    """A checkpoint under a second name, and with one more small file."""
    encoded = base64.b64encode(data).decode()
    return {"kind": "copy", "path": str(path), "source": str(source), "file": file_name, "data": encoded}


def write_down(chore: dict[str, str], proof: Path, contents: bytes) -> Callable[[], None]:
    """Returns the call that does the chore. It is due once the file `proof` of a checkpoint has these contents."""
    note = proof.parent.with_name(f"{_PREFIX}{time.time_ns()}")
    note.write_text(json.dumps(chore | {"proof": str(proof), "hash": _hash(contents)}))

    def run() -> None:
        do(chore)
        note.unlink()

    return run


def finish_written(folders: list[Path]) -> None:
    """Does a dead launch's chores if their save was committed, and forgets them if not."""
    for note in (note for folder in folders for note in sorted(folder.glob(_PREFIX + "*"))):
        try:
            chore = json.loads(note.read_text())
            is_due = _stays_inside(chore, folders) and _hash(Path(chore["proof"]).read_bytes()) == chore["hash"]
        except (ValueError, KeyError, TypeError, FileNotFoundError, NotADirectoryError):
            is_due = False
        if is_due:
            do(chore)
        note.unlink()


def _hash(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()


def _stays_inside(chore: dict[str, str], folders: list[Path]) -> bool:
    """A note in a copied or foreign folder must not reach anything outside this run's."""
    paths = [Path(chore[key]) for key in ("path", "source", "proof") if key in chore]
    return "/" not in chore.get("file", "") and all(
        path.name != ".." and any(path.parent.resolve().is_relative_to(folder) for folder in folders) for path in paths
    )


def do(chore: dict[str, Any]) -> None:
    path = Path(chore["path"])
    if chore["kind"] == "remove":
        discard(path)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    fresh = hidden_beside(path)
    if chore["kind"] == "link":
        fresh.symlink_to(os.path.relpath(chore["source"], path.parent))
    else:
        shutil.copytree(chore["source"], fresh, copy_function=_share)
        own = fresh / chore["file"]
        own.unlink(missing_ok=True)
        own.write_bytes(base64.b64decode(chore["data"]))
        _sync(own)
        _sync(fresh)
    old = hidden_beside(path)
    if os.path.lexists(path) and (not fresh.is_symlink() or not path.is_symlink()):
        path.rename(old)
    fresh.rename(path)
    _sync(path.parent)
    discard(old)


def _share(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # Another file system, or one without hard links.
        shutil.copyfile(source, target)
        _sync(Path(target))


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
