from typing import TYPE_CHECKING, NamedTuple

from stillframe import _native
from stillframe._errors import CheckpointError

if TYPE_CHECKING:
    from stillframe._checkpointer import Checkpointer


class SaveStats(NamedTuple):
    """What a save took. `_asdict()` gives the figures as a logger wants them."""

    bytes: int
    """The size of the checkpoint, over all ranks."""
    written_bytes: int
    """The part of that which is not shared with earlier checkpoints."""
    waited_seconds: float
    """How long this rank's training stood still, in the call and at the optimizer's next step."""
    capture_seconds: float
    """From the call until this rank's state was in host memory."""
    total_seconds: float
    """From the call until the commit."""
    slowest_rank: int
    slowest_write_seconds: float
    bytes_per_second: float


class SaveHandle:
    """A save or snapshot that has started."""

    def __init__(self, owner: "Checkpointer", save: _native.Save) -> None:
        self._owner = owner
        self._save = save

    @property
    def step(self) -> int:
        return self._save.step

    @property
    def stats(self) -> SaveStats | None:
        """None until the save has succeeded. It never waits."""
        if (figures := self._now().stats) is None:
            return None
        size, _, _, _, seconds, _, _ = figures
        return SaveStats(*figures, size / seconds)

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
        return self._owner._session is None or self._now().ended

    def _now(self) -> _native.Save:
        session = self._owner._session
        return session.look_at(self._save) if session else self._save
