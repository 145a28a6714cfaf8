"""Holds what the parsers of space-separated lines share.

A native parser only finds the bad lines. The Python reference parses the first of them again to say what is
wrong, so each message is written once.
"""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from slotgraph.executor.data.columns import Ragged
from slotgraph.executor.data.files.chunks import BadLines

T = TypeVar("T")
Strings: TypeAlias = tuple[np.ndarray, np.ndarray]  # bytes and offsets, as in Arrow

split_tokens = re.compile(rb"[^ \t\r\n]+").findall


class Entry(NamedTuple):
    """One token of a line: its slot, its value and its weight."""

    tag: bytes = b"features"
    value: bytes = b""
    weight: bytes = b""


class BadLine(Exception):
    """What is wrong with a line; the caller adds which line it is."""


def read_lines(
    data: bytes, read: Callable[[bytes], T | None], max_bad_lines: int
) -> tuple[list[T], np.ndarray, np.ndarray]:
    """Parses each line with `read`, which returns None for a blank one.

    Returns the results, the numbers of the good lines and those of the bad, counted from 0.
    """
    results, good, bad = [], [], []
    for number, line in enumerate(data.split(b"\n")):
        try:
            if (result := read(line)) is not None:
                results.append(result)
                good.append(number)
        except BadLine:
            bad.append(number)
            if len(bad) > max_bad_lines:
                break
    return results, np.array(good, np.int64), np.array(bad, np.int64)


def explain(
    data: bytes, bad: np.ndarray, read: Callable[[bytes], object], prefix: str, line: int
) -> BadLines:
    """Counts the bad lines, and parses the first again with `read` to get its error message."""
    if not len(bad):
        return BadLines()
    number = int(bad[0])
    try:
        read(data.split(b"\n", number + 1)[number])
    except BadLine as problem:
        return BadLines(len(bad), (line + number, f"{prefix}{line + number}: {problem}"))
    raise AssertionError(f"the native parser refused {prefix}{line + number}, which its reference reads")


def offsets_of(lists: Sequence[Sequence[object]]) -> np.ndarray:
    return Ragged.from_lengths(np.empty(0), [len(items) for items in lists]).offsets


def pack_strings(strings: Sequence[bytes]) -> Strings:
    return np.frombuffer(b"".join(strings), np.uint8), offsets_of(strings)
