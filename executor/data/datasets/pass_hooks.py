"""Lets a checkpointed loop observe the passes that begin inside it, without the datasets knowing it."""

from collections.abc import Callable, Generator
from contextvars import ContextVar
from typing import Any, Protocol

from slotgraph.executor.data.columns import Batch, BatchSource


class PassObserver(Protocol):
    """What datasets and scopes need of a checkpointed loop."""

    number: int  # tells one loop from another
    epoch: int
    counts_epochs: bool

    def follow(self, source: BatchSource, *, lasting: bool) -> Generator[Batch, None, None]:
        """Yields the source's batches, from where an interrupted run stopped."""

    def repeats_change(self, scope: Any) -> bool:
        """Returns whether the user's current change to the scope was already made before the checkpoint."""


active_observer: ContextVar[PassObserver | None] = ContextVar("observer", default=None)
observer_starters: list[Callable[[], None]] = []  # each may set an observer when a pass begins without one
pass_enders: list[Callable[[], None]] = []


def observer_for_pass() -> PassObserver | None:
    """Returns the enclosing `train_epoch_range`'s observer, or else one that the environment asks for."""
    for start in observer_starters if active_observer.get() is None else ():
        start()
    return active_observer.get()


def end_passes() -> None:
    """Runs the `pass_enders`. Every worker calls it when a pass that the user's loop drives has ended."""
    for end in list(pass_enders):
        end()
