"""Reads LightGBM's FILE.query, which has the number of lines in each of FILE's groups."""

import zlib

import numpy as np

from slotgraph.executor.data.files import streams
from slotgraph.executor.data.files.chunks import ChunkedFile
from slotgraph.executor.data.files.opening import QUERY_SIZES, open_text
from slotgraph.executor.system.locations import as_path
from slotgraph.graph.errors import DataError


def has_query_sizes(input: ChunkedFile) -> bool:
    return (
        not (input.command or streams.is_stream(input.path)) and as_path(input.path + QUERY_SIZES).is_file()
    )


def _text_from(path: str, encoding: str | None, offset: int = 0) -> bytes:
    with open_text(path, encoding) as stream:
        stream.skip(offset)
        return b"".join(iter(lambda: stream.read(1 << 20), b""))


class QuerySizes:
    """The groups of one file's lines."""

    def __init__(self, input: ChunkedFile) -> None:
        self._input, path = input, input.path + QUERY_SIZES
        lines = _text_from(path, input.encoding).splitlines()
        for number, line in enumerate(lines, 1):
            if line.strip() and not (line.strip().isdigit() and len(line.strip()) < 13):
                raise DataError(
                    f"{path}:{number}: {line[:40].decode(errors='replace')!r} is not a group's size"
                )
        self._ends = np.cumsum([0, *(int(line) for line in lines if line.strip())])

    def groups(self, lines: np.ndarray, head: bytes) -> np.ndarray:
        """Returns the group of each of these lines. The file's `head` keeps two files' groups apart."""
        return self._ends.searchsorted(lines) + (zlib.crc32(head[:4096]) << 31)

    def check_total(self, offset: int, line: int) -> None:
        """Takes the offset and the line at which the file's last chunk starts."""
        total = (
            line - 1 + len(_text_from(self._input.path, self._input.encoding, offset).rstrip().splitlines())
        )
        if total != self._ends[-1]:
            raise DataError(
                f"the sizes in {self._input.path}{QUERY_SIZES} add up to {self._ends[-1]:,}, "
                f"but {self._input.path} has {total:,} lines"
            )
