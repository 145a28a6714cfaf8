"""Runs work on a background thread, before an object is first asked for the result."""

import atexit
import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import TypeVar

Owner = TypeVar("Owner")
Item = TypeVar("Item")

_working, _leaving = threading.Lock(), threading.Event()


def _finish() -> None:
    """Waits for the item in progress, since a process that exits while a thread is inside XLA may crash."""
    _leaving.set()
    with _working:
        pass


def in_background(owner: Owner, work: Callable[[Owner, Item], object], items: Iterable[Item]) -> None:
    """Calls `work(owner, item)` for each item on a thread.

    It stops at the first error, once the owner is dropped, or when the process exits.
    """
    reference = weakref.ref(owner)

    def run() -> None:
        with contextlib.suppress(Exception):  # whoever needs that item will meet the error again
            for item in items:
                with _working:
                    if _leaving.is_set() or (alive := reference()) is None:
                        return
                    work(alive, item)
                    del alive

    # Registered last, so that it runs before the libraries' own clean-up.
    atexit.unregister(_finish)
    atexit.register(_finish)
    threading.Thread(target=run, name="slotgraph-ahead", daemon=True).start()
