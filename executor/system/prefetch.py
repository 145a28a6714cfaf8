"""Running a generator ahead of its consumer, on a thread."""

import contextlib
import queue
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar

T = TypeVar("T")
_END = object()
_PATIENCE_SECONDS = 2


@contextlib.contextmanager
def prefetched(
    items: Generator[T, None, None], depth: int, wake: Callable[[], None] | None = None
) -> Iterator[Iterator[T]]:
    """The same items. An exception arrives in its turn, with its traceback; leaving closes the generator.

    `wake` ends a wait that the generator may be stuck in then.
    """
    ready: queue.SimpleQueue[Any] = queue.SimpleQueue()
    room: queue.SimpleQueue[bool] = queue.SimpleQueue()
    leaving = threading.Event()
    for _ in range(depth):
        room.put(True)

    def produce() -> None:
        try:
            with contextlib.closing(items):
                while room.get() and not leaving.is_set() and (item := next(items, _END)) is not _END:
                    ready.put((item, None))
            ready.put((_END, None))
        except BaseException as error:
            ready.put((_END, error))

    def consume() -> Iterator[T]:
        while True:
            item, error = ready.get()
            if error is not None:
                raise error
            if item is _END:
                return
            room.put(True)
            yield item

    thread = threading.Thread(target=produce, name="slotgraph-prefetch", daemon=True)
    thread.start()
    try:
        yield consume()
    finally:
        leaving.set()
        room.put(False)
        if wake is not None and thread.is_alive():
            wake()
        # A source that stays stuck must not hold up an error or a Ctrl-C. It closes when it wakes.
        thread.join(_PATIENCE_SECONDS)


def read_ahead(
    items: Generator[T, None, None], depth: int, wake: Callable[[], None] | None = None
) -> Generator[T, None, None]:
    """The same, as a generator. The thread starts with the first item."""
    with prefetched(items, depth, wake) as ready:
        yield from ready
