from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


class CheckpointError(RuntimeError):
    """A save or restore failed. The message names the cause, and every rank raises it."""

    __module__ = "stillframe"


class DamageError(CheckpointError):
    """A checkpoint has a wrong hash, or a missing, short or malformed file."""


@contextmanager
def as_checkpoint_error(activity: str) -> Iterator[None]:
    """Lets an error in a user's object travel to the other ranks."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(f"{activity} raised {type(error).__name__}: {error}") from error


@contextmanager
def explaining_damage() -> Iterator[None]:
    """For a load that has nothing to fall back to."""
    try:
        yield
    except DamageError as error:
        raise CheckpointError(f"the checkpoint is damaged: {error}") from None


def private(owner: object, attribute: str) -> Any:
    """One of torch's private attributes, which a new release may have moved."""
    try:
        return getattr(owner, attribute)
    except AttributeError:
        raise CheckpointError(
            f"{type(owner).__name__} has no attribute {attribute!r} in this version of its package, "
            "so stillframe cannot find its state. Upgrade stillframe"
        ) from None


def listed(items: Iterable[str], separator: str = ", ", limit: int = 20) -> str:
    every = list(items)
    rest = f" and {len(every) - limit} more" if len(every) > limit else ""
    return separator.join(every[:limit]) + rest
