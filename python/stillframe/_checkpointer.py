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
from stillframe._job_state import JobState, Objects, Redistribute
from stillframe._layouts import Layouts
from stillframe._load import Load
from stillframe._restore import Restoration, RestoreReport
from stillframe._runtime import (
    KEEPER,
    ConfigSource,
    PathLike,
    Runtime,
    device_of,
    load_config,
    local_path,
    meet_peers,
    paused_collection,
    together,
)
from stillframe.adapters.loaders import WorkerShield


class SaveHandle:
    """A save or snapshot that has started."""

    def __init__(self, owner: "Checkpointer", save: _native.Save) -> None:
        self._owner = owner
        self._save = save

    @property
    def step(self) -> int:
        return self._save.step

    def wait_captured(self) -> None:
        """Returns once this rank's state is with the keeper, which writes it even if the trainer dies."""
        if session := self._owner._session:
            session.await_capture(self._save)
        elif self._save.capture_error:
            raise CheckpointError(self._save.capture_error)

    def wait(self) -> None:
        """Returns once the checkpoint is committed, or for a snapshot, once every rank has captured it."""
        if session := self._owner._session:
            session.await_outcome(self._save)
        elif self._save.error:
            raise CheckpointError(self._save.error)

    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        session = self._owner._session
        return session is None or session.is_done(self._save)


def _as_step(step: Any) -> int:
    with contextlib.suppress(TypeError):
        if not isinstance(step, bool) and 0 <= (number := operator.index(step)) < 2**63:
            return number
    raise CheckpointError(f"a step is a whole number from 0 up, not {step!r}")


class Checkpointer:
    """Saves a job's state while it trains, and restores it under any layout.

    Every rank constructs it, and calls `save`, `maybe_save`, `restore` and `close` at the same points.

    Args:
        folder: Where the checkpoints go. All nodes must see the same folder.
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

        def examine() -> tuple[_native.LiveState, int]:
            if isinstance(settings, Exception):
                raise settings
            self._folder = local_path(folder)
            self._objects = Objects(model, optimizer, extra, per_rank)
            modules = (module for modules in self._objects.models.values() for module in modules)
            self._runtime = Runtime(
                settings, device_of(tensor for module in modules for tensor in nn.Module.parameters(module))
            )
            self._describer = _native.Describer(self._runtime.native_device)
            state = self._job_state()
            growth = (held.adapter.expected_state() for optimizer in state.optimizers for held in optimizer.held)
            return self._describe(state, trial=True), max(growth, default=0)

        live, state_per_parameter = together(self._peers, "reading the state", examine)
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
        self._fence_optimizers(session)
        _open.add(self)

    def _prepare_for_signals(self) -> None:
        signals = self._runtime.config.signals
        if signals:
            self._cleanup.callback(WorkerShield().lift)
        raises = signal.SIGINT in signals and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if raises and threading.current_thread() is threading.main_thread():
            self._cleanup.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, lambda *_: None))

    def _fence_optimizers(self, session: _native.Session) -> None:
        if not self._runtime.has_accelerator:
            return
        alive = weakref.ref(session)

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def wait_for_fenced_copies(*_: object) -> None:
            if open_session := alive():
                open_session.await_fence()

        for held in (held for optimizer in self._job_state().optimizers for held in optimizer.held):
            if held.adapter.can_fence():
                self._cleanup.callback(held.adapter.optimizer.register_step_pre_hook(wait_for_fenced_copies).remove)

    def _job_state(self) -> JobState:
        return JobState(self._objects, self._peers.rank, self._runtime.device)

    def _describe(self, state: JobState, trial: bool = False) -> _native.LiveState:
        description = Description(self._layouts)
        state.describe(description, trial)
        return description.finish(self._describer, allow_meta=trial)

    def _live_state(self) -> _native.LiveState:
        with as_checkpoint_error("reading the state"), paused_collection():
            return self._describe(self._job_state())

    def _open_session(self) -> _native.Session:
        if self._session is None:
            raise CheckpointError("this Checkpointer is closed")
        if os.getpid() != self._pid:
            raise CheckpointError("a Checkpointer cannot be used in a forked process")
        return self._session

    def _start(self, step: int, durable: bool) -> SaveHandle:
        return SaveHandle(self, self._open_session().save(step, durable, self._live_state))

    def save(self, step: int) -> SaveHandle:
        """Starts to save the state as it is now. If the previous save has not ended, it waits for that first."""
        return self._start(_as_step(step), durable=True)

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
        strict: bool = True,
        cast: bool = False,
        redistribute: Redistribute | None = None,
    ) -> int:
        """Loads the newest whole checkpoint and returns its step, or 0 if the folder has none.

        Args:
            source: A step of this folder, or the path of any checkpoint, stock DCP's included.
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
            else:
                self.last_restore = restoration.explicit(
                    together(self._peers, "finding the source", lambda: self._path_of(source))
                )
        return self.last_restore.step if self.last_restore else 0

    def _path_of(self, source: int | PathLike) -> bytes:
        if not isinstance(source, str | os.PathLike):
            path = os.path.join(self._folder, b"step-%d" % _as_step(source))
            if not os.path.exists(path):
                raise CheckpointError(f"{os.fsdecode(self._folder)} has no step {source}. Its steps are {self.steps()}")
            return path
        path = local_path(source)
        steps = _native.committed_steps(path)
        return os.path.join(path, b"step-%d" % steps[-1]) if steps else path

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
