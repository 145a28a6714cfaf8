"""Cuts a file's text into chunks of whole lines, which threads can parse in any order."""

from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from slotgraph.executor import native
from slotgraph.executor.data.files import streams
from slotgraph.executor.data.files.opening import STATE_ENCODING, Stream, open_text
from slotgraph.executor.data.files.pipes import Command
from slotgraph.graph.errors import DataError

CHUNK_BYTES = 4 << 20
HEAD_BYTES = 1 << 20
MAX_LINE_BYTES = 32 << 20
MAX_BLANK_BYTES = 4 << 20  # of blank lines in a row
MAX_EXAMPLE_VALUES = 1_000_000
UNCLOSED_QUOTE = "a quote is never closed; if quotes are plain text, set the format's `quoted` to false"

_DOS_END_OF_FILE = b"\x1a"

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class ChunkedFile:
    """A file, or a pipe command's output for it, and the position from which to read its chunks."""

    path: str
    encoding: str | None = None
    command: Command | None = None
    offset: int = 0
    line: int = 1
    share: tuple[int, int] = (0, 1)  # (i, n): this worker parses chunk i of every n

    def chunk(self, offset: int, line: int, turn: int, run: Callable[[], T]) -> "Chunk[T]":
        """Makes a chunk, with no `run` if it is another worker's turn to parse it.

        `turn` numbers the file's chunks, if only roughly, and must not depend on where reading began.
        """
        return Chunk(offset, line, run if turn % self.share[1] == self.share[0] else None)

    @property
    def prefix(self) -> str:
        """Returns the text that comes before a line number in messages."""
        return f"pipe_command's output for {self.path}:" if self.command else f"{self.path}:"

    def open(self) -> AbstractContextManager[Stream]:
        return (
            nullcontext(Stream(self.command.read, live=streams.is_stream(self.path)))
            if self.command
            else open_text(self.path, self.encoding)
        )


@dataclass(frozen=True)
class Chunk(Generic[T]):
    """Where a chunk of a file starts, and the function that parses it."""

    offset: int
    line: int
    run: Callable[[], T] | None  # None if another worker does it


def followed_by(
    chunks: Generator[Chunk[T], None, None], step: Callable[[T], U]
) -> Generator[Chunk[U], None, None]:
    """Adds a step to the parsing of each chunk, on the same thread."""

    def run(first: Callable[[], T]) -> U:
        return step(first())

    with closing(chunks):
        for chunk in chunks:
            yield Chunk(chunk.offset, chunk.line, chunk.run and partial(run, chunk.run))


@dataclass
class BadLines:
    """How many lines could not be used, and what is wrong with the first."""

    count: int = 0
    first: tuple[int, str] | None = None

    def add(self, count: int, line: int, message: str) -> None:
        self.count += count
        if self.first is None or line < self.first[0]:
            self.first = (line, message)


def last_line_end(data: bytes) -> int:
    return data.rfind(b"\n") + 1


@dataclass(frozen=True)
class Parser(Generic[T]):
    """How to read one file, as decided from its head."""

    parse: Callable[[bytes, int], T]  # takes whole lines, and the number of the first
    start: int = 0  # the bytes before the first example
    last_record_end: Callable[[bytes], int] = last_line_end
    has_text: bool = True  # otherwise `parse` refuses every byte that is not part of a number


def count_lines(data: bytes) -> int:
    return core.count_lines(data) if (core := native.core()) else data.count(b"\n")


def read_head(stream: Stream, prefix: str) -> bytes:
    """Peeks at the whole lines of the first megabyte, or more if those are blank, without consuming them."""
    data = b""
    while (more := stream.read(HEAD_BYTES)) and not (data := data + more)[: last_line_end(data)].strip():
        _check_blank(last_line_end(data), prefix, 1)
        if len(data) - last_line_end(data) > MAX_LINE_BYTES:
            raise DataError(f"{prefix}{count_lines(data) + 1}: {_too_long()}")
    stream.put_back(data)
    return data[: last_line_end(data)] if len(more) == HEAD_BYTES or (more and stream.live) else data


def text_chunker(
    input: ChunkedFile, make_parser: Callable[[bytes], Parser[T]]
) -> Generator[Chunk[T], None, None]:
    with input.open() as stream:
        head = read_head(stream, input.prefix)
        if not head.strip():
            return
        check_text(head, input.prefix, 1)
        parser = make_parser(head)
        offset, line = input.offset, input.line
        if offset < parser.start:
            offset, line = parser.start, 1 + count_lines(head[: parser.start])
        stream.skip(offset)
        rest, blank, first_blank = b"", 0, line
        # A large chunk pays only for text, whose distinct values are each read once. And a bad line in the
        # chunks that a stream's features are fitted on stops its job.
        size = CHUNK_BYTES if parser.has_text and not stream.live else min(CHUNK_BYTES, HEAD_BYTES)
        # A chunk's end depends only on its start, so all workers cut alike, whatever they have cached.
        while (more := stream.read_about(size - len(rest) % size)) or (
            rest := rest.removesuffix(_DOS_END_OF_FILE)
        ):
            data = rest + (more or b"\n")
            end = parser.last_record_end(data)
            if len(data) > MAX_LINE_BYTES and data.find(b"\n", 0, MAX_LINE_BYTES + 1) < 0:
                raise DataError(f"{input.prefix}{line}: {_too_long()}")
            if not more and not end and data.isspace():
                return
            if not end and (not more or len(data) > MAX_LINE_BYTES):
                raise DataError(f"{input.prefix}{line}: {UNCLOSED_QUOTE}")
            chunk, rest = data[:end], data[end:]
            blank, first_blank = (
                (blank + end, first_blank if blank else line) if chunk.isspace() else (0, line)
            )
            _check_blank(blank, input.prefix, first_blank)
            if chunk:
                parse = partial(_checked, parser, chunk, input.prefix, line)
                yield input.chunk(offset, line, offset // size, parse)
                offset += end
                line += count_lines(chunk)


def _check_blank(size: int, prefix: str, line: int) -> None:
    if size > MAX_BLANK_BYTES:
        raise DataError(
            f"{prefix}{line}: the blank lines from here on pass the limit of {MAX_BLANK_BYTES:,} bytes"
        )


def _too_long() -> str:
    return f"the line is longer than the limit of {MAX_LINE_BYTES:,} bytes"


def _checked(parser: Parser[T], chunk: bytes, prefix: str, line: int) -> T:
    if parser.has_text:
        check_text(chunk, prefix, line)
    return parser.parse(chunk, line)


def check_text(data: bytes, prefix: str, line: int) -> None:
    """Raises a DataError that names the line if the bytes are not UTF-8 text."""
    at, what = data.find(b"\0"), "a zero byte, so this is binary or damaged, or else"
    if at < 0 and not data.isascii():
        try:
            data.decode()
        except UnicodeDecodeError as error:
            at, what = error.start, f"byte 0x{data[error.start]:02x}, so this is"
    if at >= 0:
        raise DataError(
            f"{prefix}{line + count_lines(data[:at])}: the line has {what} not UTF-8 text; {STATE_ENCODING}"
        )
