"""Data loaders and random generators as state."""

import multiprocessing
import os
import random
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader


def note_resumption(restored: Any) -> None:
    """Call it after an object's load_state_dict. It may be a stateful loader, or wrap one."""
    for candidate in (restored, *getattr(restored, "__dict__", {}).values()):
        if isinstance(candidate, DataLoader) and hasattr(candidate, "load_state_dict"):
            keep_first_iterator_from_drawing(candidate)


def keep_first_iterator_from_drawing(loader: DataLoader[Any]) -> None:
    """Making an iterator draws from torch's generator. The run that was saved had made this one
    already, so making it again must not shift dropout."""

    def first_iterator() -> Any:
        del loader._get_iterator
        with torch.random.fork_rng(devices=[]):
            return loader._get_iterator()

    loader._get_iterator = first_iterator  # type: ignore[method-assign]


class _Generator:
    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def state_dict(self) -> Any:
        generator = self._generator
        if isinstance(generator, np.random.Generator):
            return {"state": generator.bit_generator.state}
        return {"state": generator.getstate() if isinstance(generator, random.Random) else generator.get_state()}

    def load_state_dict(self, saved: Any) -> None:
        generator = self._generator
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = saved["state"]
        else:
            (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(saved["state"])


def as_stateful(value: Any) -> Any:
    """Something with state_dict and load_state_dict for the value, or None."""
    if isinstance(value, torch.Generator | random.Random | np.random.Generator | np.random.RandomState):
        return _Generator(value)
    methods = (
        getattr(type(value), name, None) or getattr(value, name, None) for name in ("state_dict", "load_state_dict")
    )
    return value if all(map(callable, methods)) else None


class WorkerShield:
    """Moves forked workers out of the trainer's process group.

    torchrun signals the whole group. Workers that died of it would make the trainer raise before it could save.
    """

    _active = 0

    def __init__(self) -> None:
        WorkerShield._active += 1
        for child in multiprocessing.active_children():
            with suppress(OSError):  # It has ended, or was spawned and cannot be moved.
                os.setpgid(child.pid or -1, 0)

    def lift(self) -> None:
        WorkerShield._active -= 1

    @staticmethod
    def after_fork() -> None:
        if WorkerShield._active:
            os.setpgid(0, 0)


os.register_at_fork(after_in_child=WorkerShield.after_fork)
