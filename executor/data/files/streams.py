"""Reads a stream as a file, as it arrives: standard input, named `-`, or a Kafka topic's records as lines.

Detecting its format, inferring features and fitting them each read its start. So what has arrived is kept
until the one pass that uses it all.
"""

import contextlib
import io
import os
import re
import select
import sys
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from slotgraph.executor.distributed.process_group import notice
from slotgraph.executor.system import kafka
from slotgraph.graph.errors import DataError

STANDARD_INPUT = "-"
Offsets = Mapping[str, int]  # the next offset to read in each partition, as JSON data
_LULL_SECONDS = 0.002  # what comes sooner belongs to the same burst
_QUIET_SECONDS = 10.0  # before it says why nothing has begun
_LINE_ENDS_AS_SPACES = bytes.maketrans(b"\r\n", b"  ")


def is_topic(path: str) -> bool:
    return path.startswith(kafka.SCHEME)


def is_stream(path: str) -> bool:
    return path == STANDARD_INPUT or is_topic(path)


def stream_among(paths: Sequence[str]) -> str | None:
    return next(filter(is_stream, paths), None)


def topic_name(path: str) -> str:
    return kafka.parsed(path)[1] if is_topic(path) else ""


def name_of(path: str) -> str:
    return "standard input" if path == STANDARD_INPUT else path


class _Input:
    """The bytes of standard input that have arrived, from `start` on."""

    def __init__(self, path: str) -> None:
        self.path, self.held, self.start, self.keeps = path, bytearray(), 0, True
        self.is_cut = False  # whether it has ended in the middle of a line
        self.faults: list[DataError] | None = None  # a list while bad data ends the input instead of raising

    def read(self, position: int, size: int) -> bytes:
        if position < self.start:
            raise DataError(f"{name_of(self.path)} can be read only once, so it serves for one pass")
        if position == self.start + len(self.held):
            self.held += (more := self._arrived(size))
            self.is_cut |= not more and self.held[-1:] not in (b"", b"\n")
        data = bytes(self.held[position - self.start : position - self.start + size])
        if not self.keeps and position + len(data) == self.start + len(self.held):
            self.held, self.start = bytearray(), position + len(data)
        return data

    def _arrived(self, size: int) -> bytes:
        """Reads about `size` bytes that have arrived, waiting only for the first.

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

    def located(self, message: str) -> str:
        return message


class _Topic(_Input):
    """A topic's records as lines, with the partition and the offset of each."""

    def __init__(self, path: str, offsets: Offsets | None = None) -> None:
        super().__init__(path)
        self.is_closed, self._offsets = False, dict(offsets or {})
        self._reader: kafka.TopicReader | None = None
        self._places: deque[tuple[int, int]] = deque()  # of the lines after the `_passed` ones
        self._passed = 0

    def _arrived(self, size: int) -> bytes:
        if self._reader is None:
            self._reader = kafka.TopicReader(
                self.path, {int(key): each for key, each in self._offsets.items()}
            )
            self._offsets = {str(key): each for key, each in self._reader.start.items()}
        speaks_at = time.monotonic() + _QUIET_SECONDS
        while not self.is_closed:
            records = [each for each in self._reader.read() if each.value.strip()]
            while self._reader.warnings:
                notice(f"warning: {self._reader.warnings.pop(0)}")
            if records:
                self._places.extend(each[:2] for each in records)
                lines = (each.value.rstrip(b"\r\n").translate(_LINE_ENDS_AS_SPACES) for each in records)
                return b"\n".join(lines) + b"\n"
            if self.keeps and time.monotonic() > speaks_at:
                speaks_at = float("inf")
                notice(
                    f"waiting for enough records to infer the features: {self.path} has {len(self._places):,}"
                )
        return b""

    def offsets_after(self, line: int) -> Offsets:
        for _ in range(line - self._passed):
            partition, offset = self._places.popleft()
            self._offsets[str(partition)] = offset + 1
        self._passed = line
        return dict(self._offsets)

    def located(self, message: str) -> str:
        def place(match: re.Match[str]) -> str:
            if not 0 <= (at := int(match[1]) - 1 - self._passed) < len(self._places):
                return match[0]
            return "{}, partition {}, offset {}".format(self.path, *self._places[at])

        return re.sub(rf"{re.escape(self.path)}:(\d+)", place, message)


_standard_inputs: WeakKeyDictionary[Any, _Input] = WeakKeyDictionary()
_topics: dict[str, _Topic] = {}


def _current(path: str) -> _Input:
    if is_topic(path):
        return _topics.setdefault(path, _Topic(path))
    if sys.stdin is None:
        raise DataError("standard input is closed")
    return _standard_inputs.setdefault(sys.stdin, _Input(path))


def seek(topic: str, offsets: Offsets) -> None:
    """Makes the topic's next reader start at these offsets."""
    earlier, _topics[topic] = _topics.get(topic), _Topic(topic, offsets)
    if earlier:
        earlier.is_closed, _topics[topic].faults = True, earlier.faults


def offsets_after(topic: str, line: int) -> Offsets:
    """Returns where to go on after this line. Lines must be asked for in order."""
    return _topics[topic].offsets_after(line)


def located(message: str, files: Sequence[str]) -> str:
    """Rewrites a message's line numbers in a topic as partitions and offsets."""
    return _current(path).located(message) if (path := stream_among(files)) else message


def stop_keeping(path: str) -> None:
    """Discards the stream as it is read from now on, so the next reader is the last."""
    _current(path).keeps = False


@contextlib.contextmanager
def ending_at_bad_data(path: str) -> Iterator[None]:
    """Makes bad data end the stream, and raises its error only after the block, so the good rows are kept.

    Before `stop_keeping`, only a truncated last line ends the stream in this way.
    """
    faults = _current(path).faults = list[DataError]()
    try:
        yield
    except DataError as error:
        raise (faults[0] if faults else error) from None
    finally:
        _current(path).faults = None
        if topic := _topics.pop(path, None):
            topic.is_closed = True
    if faults:
        raise DataError(f"{faults[0]}. The stream ended there; the rows before it are in the saved model")


def end_or_raise(error: DataError, files: Sequence[str]) -> None:
    """Raises the error, unless the files are a stream and `ending_at_bad_data` defers it."""
    if not (path := stream_among(files)):
        raise error
    current = _current(path)
    error = type(error)(current.located(str(error)))
    if current.faults is None or (current.keeps and not current.is_cut):
        raise error from None
    current.faults.append(error)


class Reader(io.RawIOBase):
    """Reads a stream from its start. A read returns what has arrived, and waits only if nothing has."""

    def __init__(self, path: str) -> None:
        self._input, self._position = _current(path), 0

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
