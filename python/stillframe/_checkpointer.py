import atexit
import contextlib
import operator
import os
import signal
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import nn

from stillframe import _native
from stillframe._description import Description
from stillframe._errors import CheckpointError, as_checkpoint_error
from stillframe._handle import SaveHandle
from stillframe._job_state import JobState, Objects, Redistribute
from stillframe._layouts import Layouts
from stillframe._load import Load
from stillframe._recipes import export_recipes
from stillframe._restore import Restoration, RestoreReport
from stillframe._runtime import (
    KEEPER,
    ConfigSource,
    PathLike,
    Runtime,
    load_config,
    location_of,
    meet_peers,
    paused_collection,
    together,
)
from stillframe._source import find_checkpoint
from stillframe._weights import fill_weights
from stillframe.adapters.loaders import WorkerShield

_MAX_FILE_BYTES = 64 * 2**20


def _as_step(step: Any) -> int:
    with contextlib.suppress(TypeError):
        if not isinstance(step, bool) and 0 <= (number := operator.index(step)) < 2**63:
            return number
    raise CheckpointError(f"a step is a whole number from 0 up, not {step!r}")


def _as_contents(files: Mapping[str, bytes | str]) -> dict[str, bytes]:
    contents = {
        name: data.encode() if isinstance(data, str) else bytes(memoryview(data)) for name, data in files.items()
    }
    if (size := sum(map(len, contents.values()))) > _MAX_FILE_BYTES:
        raise CheckpointError(f"the files take {size} bytes, over the limit of 64 MiB. Put large state under extra")
    return contents


class Checkpointer:
    """Saves a job's state while it trains, and restores it under any layout.

    Every rank constructs it, and calls `save`, `maybe_save`, `restore` and `close` at the same points.

    Args:
        folder: Where the checkpoints go: a folder that all nodes see, or s3://bucket/prefix.
        model: A module under any wrappers, a list of pipeline stages, or a dict of several models.
        optimizer: An optimizer, or a list or dict of them.
        extra: State that is the same on every rank: objects with `state_dict` and `load_state_dict`,
            modules, tensors and dicts. Each is restored in place.
        per_rank: The same kinds of state, different on each rank.
        config: A YAML file or a dict. The default is the file that $STILLFRAME_CONFIG names.
        process_group: The ranks that take part. The default is all.
    """

    def __init__(
        self,
        folder: PathLike,
        *,
        model: nn.Module | Sequence[nn.Module] | Mapping[str, Any] | None = None,
        optimizer: Any = None,
        extra: Mapping[str, Any] | None = None,
        per_rank: Mapping[str, Any] | None = None,
        config: ConfigSource = None,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        self.should_stop = False
        """True once a signal has led to a save, at the same step on every rank."""
        self.last_restore: RestoreReport | None = None
        self._layouts = Layouts()
        self._pid = os.getpid()
        self._cleanup = contextlib.ExitStack()

        # A bad configuration must be reported on all ranks, so they meet without it.
        settings: _native.Config | CheckpointError
        try:
            settings = load_config(config)
        except CheckpointError as error:
            settings = error
        timeout = (_native.Config() if isinstance(settings, Exception) else settings).timeout_seconds
        self._peers = meet_peers(process_group, timeout)

        def examine() -> tuple[JobState, _native.LiveState, int]:
            if isinstance(settings, Exception):
                raise settings
            self._folder = location_of(folder)
            self._objects = Objects(model, optimizer, extra, per_rank)
            self._runtime = Runtime(settings, self._objects.device())
            self._describer = _native.Describer(self._runtime.native_device)
            state = self._job_state()
            growth = (held.adapter.expected_state() for optimizer in state.optimizers for held in optimizer.held)
            self._recipes = export_recipes(state.models)
            return state, self._describe(state, trial=True), max(growth, default=0)

        with paused_collection():
            state, live, state_per_parameter = together(self._peers, "reading the state", examine)
        try:
            self._prepare_for_signals()
            session = _native.Session(
                self._folder, KEEPER, self._runtime.config, self._peers, self._runtime.native_device, None
            )
            session.share_out(live, state_per_parameter)
        except BaseException:
            self._cleanup.close()
            raise
        self._session: _native.Session | None = session
        self._fence_optimizers(session, state)
        _open.add(self)

    def _prepare_for_signals(self) -> None:
        signals = self._runtime.config.signals
        if signals:
            self._cleanup.callback(WorkerShield().lift)
        raises = signal.SIGINT in signals and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if raises and threading.current_thread() is threading.main_thread():
            self._cleanup.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, lambda *_: None))

    def _fence_optimizers(self, session: _native.Session, state: JobState) -> None:
        if not self._runtime.has_accelerator:
            return
        alive = weakref.ref(session)

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def wait_for_fenced_copies(*_: object) -> None:
            if open_session := alive():
                open_session.await_fence()

        for held in (held for optimizer in state.optimizers for held in optimizer.held):
            if held.adapter.can_fence():
                self._cleanup.callback(held.adapter.optimizer.register_step_pre_hook(wait_for_fenced_copies).remove)

    def _job_state(self) -> JobState:
        return JobState(self._objects, self._peers.rank, self._runtime.device)

    def _describe(self, state: JobState, trial: bool = False) -> _native.LiveState:
        description = Description(self._layouts)
        state.describe(description, trial)
        return description.finish(self._describer, allow_meta=trial)

    def _open_session(self) -> _native.Session:
        if self._session is None:
            raise CheckpointError("this Checkpointer is closed")
        if os.getpid() != self._pid:
            raise CheckpointError("a Checkpointer cannot be used in a forked process")
        return self._session

    def _start(
        self, step: int, durable: bool, name: str | None = None, files: Mapping[str, bytes | str] | None = None
    ) -> SaveHandle:
        def describe() -> tuple[_native.LiveState, bytes | None, dict[bytes, bytes]]:
            with as_checkpoint_error("reading the state"), paused_collection():
                attachments = {key.encode(): data for key, data in (self._recipes | _as_contents(files or {})).items()}
                return self._describe(self._job_state()), None if name is None else name.encode(), attachments

        return SaveHandle(self, self._open_session().save(step, durable, describe))

    def save(self, step: int) -> SaveHandle:
        """Starts to save the state as it is now. If the previous save has not ended, it waits for that first."""
        return self._start(_as_step(step), durable=True)

    def save_as(self, name: str, step: int, files: Mapping[str, bytes | str] | None = None) -> SaveHandle:
        """Like `save`, into a folder called `name`, which also gets rank 0's small `files`.

        Such a checkpoint is yours to delete. `steps` and `keep` pass it over, and `restore` needs its path.
        """
        if not isinstance(name, str):
            raise CheckpointError(f"a checkpoint's name is a string, not {name!r}")
        return self._start(_as_step(step), True, name, files)

    def maybe_save(self, step: int) -> SaveHandle | None:
        """Saves or takes a snapshot if the configuration says so. Call it once at every step."""
        session = self._open_session()
        step = step if type(step) is int and 0 <= step < 2**63 else _as_step(step)
        save, snapshot, stop, report_up_to = session.next_call(step)
        self.should_stop |= stop
        handle = self._start(step, durable=save) if save or snapshot else None
        if handle and stop:
            handle.wait()
        if report_up_to:
            session.report_failures(report_up_to)
        return handle

    def restore(
        self,
        source: int | PathLike | None = None,
        *,
        initial: PathLike | None = None,
        strict: bool = True,
        cast: bool = False,
        redistribute: Redistribute | None = None,
    ) -> int:
        """Loads the newest whole checkpoint and returns its step, or 0 if the folder has none.

        Args:
            source: A step of this folder, or the path of any checkpoint, stock DCP's included.
            initial: Weights for the model to start from if the folder has no checkpoint, as for `load_weights`.
            strict: With False, missing and unexpected names are reported in `last_restore`, not raised.
            cast: Convert tensors that were saved with another dtype.
            redistribute: `redistribute(name, saved_states)` returns this rank's `per_rank` state when
                the world size has changed.
        """
        session = self._open_session()
        session.await_saves()

        def plan(load: Load) -> list[str]:
            state = self._job_state()
            state.plan_restore(load, self._peers.world_size, redistribute)
            return state.unasked(load)

        restoration = Restoration(session, self._peers, self._runtime, plan, strict, cast)
        with paused_collection(), contextlib.ExitStack() as afterwards:
            session.pause_preparing()
            afterwards.callback(session.resume_preparing)
            if source is None:
                self.last_restore = restoration.newest()
                if self.last_restore is None and initial is not None:
                    self.last_restore = fill_weights(
                        self._objects, initial, self._peers, self._runtime, session.crew, strict=strict, cast=cast
                    )
            else:
                self.last_restore = restoration.explicit(find_checkpoint(self._peers, lambda: self._path_of(source)))
        return self.last_restore.step if self.last_restore else 0

    def _path_of(self, source: int | PathLike) -> bytes:
        if not isinstance(source, str | os.PathLike):
            path = os.path.join(self._folder, b"step-%d" % _as_step(source))
            if self._peers.rank == 0 and not _native.exists(path):
                raise CheckpointError(f"{os.fsdecode(self._folder)} has no step {source}. Its steps are {self.steps()}")
            return path
        return location_of(source)

    def steps(self) -> list[int]:
        """The committed steps, oldest first."""
        return _native.committed_steps(self._folder)

    def close(self) -> None:
        """Waits for saves in flight, and raises if one failed that nobody has heard of."""
        self._end(died=False)

    def _end(self, died: bool) -> None:
        if self._session is None or os.getpid() != self._pid:
            return
        session, self._session = self._session, None
        _open.discard(self)
        try:
            session.abandon() if died else session.close()
        finally:
            del session  # A traceback must not keep its memory and threads.
            self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._end(died=kind is not None)

    def __del__(self) -> None:
        if getattr(self, "_session", None):
            self._end(died=True)


_open: weakref.WeakSet[Checkpointer] = weakref.WeakSet()


@atexit.register
def _close_what_is_open() -> None:
    for checkpointer in list(_open):
        checkpointer._end(died=hasattr(sys, "last_value") and not hasattr(sys, "ps1"))
