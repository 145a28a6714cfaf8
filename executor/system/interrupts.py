"""Catches Ctrl-C and SIGTERM, and defers them until it is safe to act on them."""

import _signal  # type: ignore[import-not-found]
import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any, NoReturn, TypeVar

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# Python misses a signal that arrives just as a wait begins, until the wait ends. So we wait in short spells.
WAKE_SECONDS = 0.2

T = TypeVar("T")


def result_of(future: Future[T]) -> T:
    """Waits for a future's result, without missing a Ctrl-C."""
    while not future.done():
        wait([future], WAKE_SECONDS)
    return future.result()


@contextlib.contextmanager
def _handling(handler: Callable[..., None], replaces: Callable[[Any], bool]) -> Iterator[dict[int, Any]]:
    """Installs a signal handler for the block, and yields the handlers that it replaced.

    It does nothing off the main thread, which alone gets signals.
    """
    numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous = {
        int(each): signal.signal(each, handler) for each in numbers if replaces(signal.getsignal(each))
    }
    try:
        yield previous
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


class _HoldingSignals:
    """Holds signals back for a block. It skips `signal`'s wrappers, which cost ten times the calls."""

    def __enter__(self) -> None:
        self._held: list[int] = []
        numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
        self._previous = {
            each: _signal.signal(each, lambda number, frame: self._held.append(number))
            for each in numbers
            if callable(_signal.getsignal(each))
        }

    def __exit__(self, *details: object) -> None:
        for number, earlier in self._previous.items():
            _signal.signal(number, earlier)
        for held in self._held:
            signal.raise_signal(held)


def uninterrupted(*, needed: bool = True) -> contextlib.AbstractContextManager[None]:
    """Defers Ctrl-C and SIGTERM until the block ends.

    A step consumes the old state, so an interrupt before the new state is stored would lose both.
    """
    return _HoldingSignals() if needed else contextlib.nullcontext()


class StopRequests:
    """Turns a signal into a request that is met at the next safe point. A second Ctrl-C doesn't wait."""

    def __init__(self, on_request: Callable[[], None]) -> None:
        self.requested: int | None = None
        self._on_request = on_request
        self._previous: dict[int, Any] | None = None
        self._deferring = 0

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        if self._previous is not None:
            yield
            return
        try:
            with _handling(
                self._handle, lambda handler: handler not in (signal.SIG_IGN, None)
            ) as self._previous:
                yield
        finally:
            unmet, self._previous, self.requested = self.requested, None, None
            if unmet:
                signal.raise_signal(unmet)

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Records a stop request during the block, without acting on it."""
        self._deferring += 1
        try:
            yield
        finally:
            self._deferring -= 1

    def _handle(self, number: int, frame: Any) -> None:
        if self.requested is None:
            self.requested = number
            if not self._deferring:
                self._on_request()
        elif number == signal.SIGINT:
            self.stop()

    def stop(self) -> NoReturn:
        number, self.requested = self.requested or signal.SIGINT, None
        earlier = (self._previous or {}).get(number)
        if callable(earlier):
            earlier(number, None)  # for Ctrl-C this raises KeyboardInterrupt
        raise SystemExit(128 + number)
