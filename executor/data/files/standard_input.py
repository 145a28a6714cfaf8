"""Reads standard input as a file named `-`, as it arrives.

Detecting its format, inferring features and fitting them each read its start. So what has arrived is kept
until the one pass that uses it all.
"""

import contextlib
import io
import os
import select
import sys
from collections.abc import Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from slotgraph.graph.errors import DataError

PATH = "-"
_LULL_SECONDS = 0.002  # what comes sooner belongs to the same burst


class _Input:
    """The bytes that have arrived, from `start` on."""

    def __init__(self) -> None:
        self.held, self.start, self.keeps = bytearray(), 0, True
        self.is_cut = False  # whether it has ended in the middle of a line
        self.faults: list[DataError] | None = None  # a list while bad data ends the input instead of raising

    def read(self, position: int, size: int) -> bytes:
        if position < self.start:
            raise DataError("standard input can be read only once, so it serves for one pass")
        if position == self.start + len(self.held):
            self.held += (more := _arrived(size))
            self.is_cut |= not more and self.held[-1:] not in (b"", b"\n")
        data = bytes(self.held[position - self.start : position - self.start + size])
        if not self.keeps and position + len(data) == self.start + len(self.held):
            self.held, self.start = bytearray(), position + len(data)
        return data


def _arrived(size: int) -> bytes:
    """Reads up to `size` bytes that have arrived, waiting only for the first.

    It bypasses `sys.stdin.buffer`, because a thread that held its lock would hang the exit.
    """
    try:
        descriptor = sys.stdin.fileno()
    except (OSError, ValueError):  # it was replaced by an object
        return sys.stdin.buffer.read(size)
    data = bytearray()
    while len(data) < size and select.select([descriptor], [], [], _LULL_SECONDS if data else None)[0]:
        if not (more := os.read(descriptor, size - len(data))):
            break
        data += more
    return bytes(data)


_inputs: WeakKeyDictionary[Any, _Input] = WeakKeyDictionary()


def _current() -> _Input:
    if sys.stdin is None:
        raise DataError("standard input is closed")
    return _inputs.setdefault(sys.stdin, _Input())


def stop_keeping() -> None:
    """Discards standard input as it is read from now on, so the next reader is the last."""
    _current().keeps = False


@contextlib.contextmanager
def ending_at_bad_data() -> Iterator[None]:
    """Makes bad data end the input, and raises its error only after the block, so the good rows are kept.

    Before `stop_keeping`, only a truncated last line ends the input in this way.
    """
    current = _current()
    faults = current.faults = list[DataError]()
    try:
        yield
    except DataError as error:
        raise (faults[0] if faults else error) from None
    finally:
        current.faults = None
    if faults:
        raise DataError(f"{faults[0]}. The stream ended there; the rows before it are in the saved model")


def end_or_raise(error: DataError, files: Sequence[str]) -> None:
    """Raises the error, unless the files are standard input and `ending_at_bad_data` defers it."""
    current = _current() if PATH in files else None
    if current is None or current.faults is None or (current.keeps and not current.is_cut):
        raise error
    current.faults.append(error)


class Reader(io.RawIOBase):
    """Reads standard input from its start. A read returns what has arrived, and waits only if nothing has."""

    def __init__(self) -> None:
        self._input, self._position = _current(), 0

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        if size < 0:
            return self.readall()
        data = self._input.read(self._position, size)
        self._position += len(data)
        return data

    def peek(self, size: int) -> bytes:
        keeps, self._input.keeps = self._input.keeps, True
        try:
            return self._input.read(self._position, size)
        finally:
            self._input.keeps = keeps
