"""How a checkpointed loop follows the passes that begin inside it."""

import os
from collections.abc import Callable, Generator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from slotgraph.executor.feed.columns import Batch, BatchSource
from slotgraph.executor.parallel.workers import current_workers

if TYPE_CHECKING:
    from slotgraph.executor.checkpoint.session import Session

FOLDER_VARIABLE = "SLOTGRAPH_CHECKPOINT_DIR"

active_session: ContextVar["Session | None"] = ContextVar("session", default=None)


def session_for_pass() -> "Session | None":
    """The enclosing `train_epoch_range`'s, or else one that the environment asks for."""
    if active_session.get() is None and os.environ.get(FOLDER_VARIABLE):
        from slotgraph.executor.checkpoint.epochs import start_automatic_session

        start_automatic_session(os.environ[FOLDER_VARIABLE])
    return active_session.get()


def followed(
    source: BatchSource, begin: Callable[[Any], Generator[Batch, None, None]]
) -> Generator[Batch, None, None]:
    """A pass that the user's own loop drives. It begins, from a cursor, at its first batch."""
    lasting = active_session.get() is None

    def batches() -> Generator[Batch, None, None]:
        from slotgraph.executor.parallel.sharing import SharedSource

        session, shared = session_for_pass(), SharedSource(source, current_workers(), begin)
        yield from shared.batches() if session is None else session.follow(shared, lasting=lasting)

    return batches()
