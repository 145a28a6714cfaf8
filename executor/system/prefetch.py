"""Runs a generator ahead of its consumer, on a thread."""

import contextlib
import functools
import queue
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar

from slotgraph.executor.system.interrupts import WAKE_SECONDS

T = TypeVar("T")

_PATIENCE_SECONDS = 2


class Prefetcher(Iterator[T]):
    """Produces a generator's items on a thread, up to `depth` slots ahead. An exception is raised in order.

    `slots` says how many slots an item takes. Closing the prefetcher closes the generator, after calling
    `wake` to end a wait that the generator may be stuck in.
    """

    def __init__(
        self,
        items: Generator[T, None, None],
        depth: int,
        wake: Callable[[], None] | None = None,
        slots: Callable[[T], int] = lambda item: 1,
    ) -> None:
        self._made: queue.SimpleQueue[tuple[Any, int, BaseException | None]] = queue.SimpleQueue()
        self._next: tuple[Any, int, BaseException | None] | None = None
        self._freed: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._wake, self._leaving, self._made_count, self._taken_count = wake, False, 0, 0
        produce = functools.partial(self._produce, items, depth, slots)
        self._thread = threading.Thread(target=produce, name="slotgraph-prefetch", daemon=True)
        self._thread.start()

    def _produce(self, items: Generator[T, None, None], room: int, slots: Callable[[T], int]) -> None:
        try:
            with contextlib.closing(items):
                while not self._leaving:
                    item = next(items)
                    room -= (size := slots(item))
                    self._made.put((item, size, None))
                    self._made_count += 1
                    while room <= 0 and not self._leaving:
                        room += self._freed.get()
        except BaseException as error:  # StopIteration among them
            self._made.put((None, 0, error))

    @property
    def ready(self) -> bool:
        """Whether the next item, rather than an error or the end, can be taken without waiting."""
        return self._made_count > self._taken_count

    def arrives_within(self, seconds: float) -> bool:
        """Waits up to `seconds`, and returns whether an item, an error or the end has arrived."""
        with contextlib.suppress(queue.Empty):
            self._next = self._next or self._made.get(timeout=seconds)
        return self._next is not None

    def __next__(self) -> T:
        while self._next is None:
            self.arrives_within(WAKE_SECONDS)
        (item, size, error), self._next = self._next, None
        if error is not None:
            raise error
        self._taken_count += 1
        self._freed.put(size)
        return item

    def close(self) -> None:
        self._leaving = True
        self._freed.put(0)
        if self._wake is not None and self._thread.is_alive():
            self._wake()
        # A source that stays stuck must not hold up an error or a Ctrl-C. It closes when it wakes.
        self._thread.join(_PATIENCE_SECONDS)


def read_ahead(
    items: Generator[T, None, None], depth: int, wake: Callable[[], None] | None = None
) -> Generator[T, None, None]:
    """Wraps a Prefetcher as a generator. The thread starts when the first item is asked for."""
    with contextlib.closing(Prefetcher(items, depth, wake)) as ready:
        yield from ready
