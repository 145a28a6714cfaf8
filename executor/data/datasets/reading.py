"""Reads one pass over files. Chunks are parsed on any number of threads, and delivered in order."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass, field
from threading import Event
from typing import Any, TypeAlias, TypeVar

import numpy as np

from slotgraph.executor.data.columns import Block, values_of
from slotgraph.executor.data.datasets.batching import Examples, Piece
from slotgraph.executor.data.files import streams
from slotgraph.executor.data.files.chunks import BadLines, Chunk, ChunkedFile
from slotgraph.executor.data.files.identity import FileVersions, job_versions
from slotgraph.executor.data.files.pipes import Command
from slotgraph.executor.data.workers.shared_chunks import Place, shared_chunks
from slotgraph.executor.distributed.process_group import ALONE, ProcessGroup
from slotgraph.executor.system.interrupts import result_of
from slotgraph.graph.errors import DataError, check_count

K = TypeVar("K")
T = TypeVar("T")
Chunker: TypeAlias = Callable[[ChunkedFile], Generator[Chunk[T], None, None]]
MOST_THREADS = 1024
_REMOTE_CHECK_SECONDS = 1.0  # a remote check for each chunk would take longer than reading it
UNMATCHED = "@unmatched:"  # starts the name of a column that is 1 where a joined table lacks the key


class NoExamples(DataError):
    """A pass has found no examples."""


@dataclass(frozen=True, kw_only=True)
class Reading:
    """Options for reading files of any format. `rows` is a range of examples, counted over all the files."""

    pipe_command: str | None = None
    thread_num: int = 1
    max_bad_lines: int = 0
    rows: tuple[int, int | None] = (0, None)
    may_be_empty: bool = False
    # Captured here, because the reading threads do not inherit the job's context variable.
    versions: FileVersions | None = field(default_factory=job_versions.get, compare=False, repr=False)

    def __post_init__(self) -> None:
        check_count("thread_num", self.thread_num, 1, most=MOST_THREADS)
        check_count("max_bad_lines", self.max_bad_lines, 0)
        start, stop = self.rows
        check_count("the start of rows", start, 0)
        check_count("the end of rows", start if stop is None else stop, start)

    @property
    def command(self) -> str | None:
        """Returns the pipe command, or None for `cat`: it changes nothing, and the file itself can seek."""
        return None if (self.pipe_command or "").strip() in ("", "cat") else self.pipe_command


@dataclass(frozen=True)
class Position:
    """The start of a chunk, with the examples and bad lines that come before it."""

    file: int = 0
    offset: int = 0
    line: int = 1
    examples: int = 0
    skipped: int = 0


@dataclass
class Summary:
    """Counts of what the latest pass has read."""

    examples: int = 0
    skipped_lines: int = 0
    first_skipped: str | None = None
    values: int = 0  # looked up in vocabularies
    unseen_values: int = 0  # of those, the ones that were rare or absent in training
    # By join key: the number of examples whose key the joined table lacks, and where the first is.
    unmatched: dict[str, tuple[int, str]] = field(default_factory=dict)

    # By join key: the number of examples read when the first unmatched one was counted.
    _unmatched_after: dict[str, int] = field(default_factory=dict, compare=False, repr=False)

    def pool(self, workers: ProcessGroup) -> None:
        """Adds up what each worker has counted in the chunks that it parsed."""
        unmatched = [(self._unmatched_after[key], key, *own) for key, own in self.unmatched.items()]
        own = {"values": int(self.values), "unseen": int(self.unseen_values), "unmatched": unmatched}
        everyones, self.unmatched = workers.gather("ending a pass", own), {}
        self.values, self.unseen_values = (
            sum(each[key] for each in everyones) for key in ("values", "unseen")
        )
        for _, key, count, place in sorted(found for each in everyones for found in each["unmatched"]):
            earlier, first = self.unmatched.get(key, (0, place))
            self.unmatched[key] = earlier + count, first

    @property
    def join_warnings(self) -> list[str]:
        return [
            f"{count:,} of {self.examples:,} examples have a {key!r} that the joined table lacks, "
            "starting with "
            f"{first}; its columns are missing for them"
            for key, (count, first) in self.unmatched.items()
        ]

    def count_unmatched(self, block: Block) -> None:
        """Counts the block's examples whose key a joined table lacks."""
        for name, column in block.columns.items():
            if name.startswith(UNMATCHED) and len(rows := np.flatnonzero(values_of(column))):
                count, first = self.unmatched.get(key := name.removeprefix(UNMATCHED)) or (
                    0,
                    block.where(rows[0]),
                )
                self.unmatched[key] = count + len(rows), first
                self._unmatched_after.setdefault(key, int(self.examples))


class FileReader:
    """Reads a list of files, and counts their bad lines against the limit."""

    def __init__(self, files: Sequence[str], reading: Reading, encoding: str | None = None) -> None:
        if not files:
            raise DataError("there are no files to read; call set_filelist() with some")
        self.files = files
        self._reading = reading
        self._encoding = encoding
        self._versions = reading.versions or FileVersions()
        # Where `rows` starts, by the files' versions: the first pass finds it, and later ones seek to it.
        self._range_starts: dict[tuple[Any, ...], Position] = {}
        self._commands: deque[Command] = deque()

    def pieces(
        self,
        chunks_of: Chunker[tuple[Examples, BadLines]],
        summary: Summary,
        mark: Any = None,
        first: int = 0,
        workers: ProcessGroup = ALONE,
    ) -> Generator[Piece[Any], None, None]:
        """Yields the examples from number `first` on, in pieces.

        Reading resumes at `mark`, which comes from a piece that starts no later than `first`. Several
        `workers` share the parsing, from their main threads, and their pieces hold `HeldChunk`s.
        """
        start, stop = self._reading.rows
        versions = self._versions.begin_pass(self.files) if start else ()
        origin = Position(**mark) if mark else self._range_starts.get(versions, Position())
        examples, summary.examples, summary.skipped_lines = origin.examples, first, origin.skipped
        own = self.parsed(chunks_of, origin, workers)
        with closing(own if workers.count == 1 else shared_chunks(workers, own)) as results:
            for place, (block, bad) in results:
                position = Position(*place, examples, summary.skipped_lines)
                is_last = self.count_bad(bad, summary)
                if 0 < examples <= start:
                    self._range_starts = {versions: position}
                low = max(start + first - examples, 0)
                high = block.size if stop is None else min(stop - examples, block.size)
                examples += block.size
                if low < high:
                    summary.examples += high - low
                    yield Piece(block.slice(low, high), vars(position))
                if is_last or (stop is not None and examples >= stop):
                    break
        if not (summary.examples or self._reading.may_be_empty):
            raise self.no_examples(summary)

    def no_examples(self, summary: Summary) -> DataError:
        names = (
            self.files[0] if len(self.files) == 1 else f"{self.files[0]} and {len(self.files) - 1} more files"
        )
        if self._reading.command:
            names = f"pipe_command's output for {names}"
        names = streams.name_of(names)
        if self._reading.rows != (0, None):
            names = f"rows {self._reading.rows} of {names}"
        skipped = (
            f"; all were skipped, starting with {summary.first_skipped}" if summary.first_skipped else ""
        )
        return NoExamples(f"there are no examples in {names}{skipped}")

    def count_bad(self, bad: BadLines, summary: Summary) -> bool:
        """Counts a chunk's bad lines against the limit. Returns whether they end a stream."""
        if bad.first is None:
            return False
        summary.skipped_lines += bad.count
        summary.first_skipped = summary.first_skipped or streams.located(bad.first[1], self.files)
        allowed = self._reading.max_bad_lines
        if summary.skipped_lines > allowed:
            over = f"more than max_bad_lines={allowed} lines are bad, among them " if allowed else ""
            streams.end_or_raise(DataError(over + bad.first[1]), self.files)
        return summary.skipped_lines > allowed

    def parsed(
        self, chunks_of: Chunker[T], origin: Position, workers: ProcessGroup = ALONE
    ) -> Generator[tuple[Place, T], None, None]:
        """Yields each chunk's place and its parsed result, which is None if another worker parses it."""
        with closing(self._all_chunks(chunks_of, origin, workers)) as work:
            # A thread that read ahead would wait for input that nobody has asked for.
            threads = 1 if streams.stream_among(self.files) else self._reading.thread_num
            with closing(_in_order(work, threads, self.interrupt)) as results:
                yield from self._of_unchanged_files(results, origin.file)

    def _of_unchanged_files(
        self, results: Iterator[tuple[Place, T]], first: int
    ) -> Generator[tuple[Place, T], None, None]:
        """Passes a chunk on only if its file was still the same after the chunk was read."""
        self._versions.begin_pass(self.files)
        current, checked = first, -_REMOTE_CHECK_SECONDS
        try:
            for place, result in results:
                is_same_remote_file = place[0] == current and "://" in self.files[current]
                if not is_same_remote_file or time.monotonic() - checked >= _REMOTE_CHECK_SECONDS:
                    for path in self.files[current : place[0] + 1]:
                        self._versions.check(path)
                    current, checked = place[0], time.monotonic()
                yield place, result
        except DataError as error:  # a file that is being written often looks damaged
            for path in self.files[current:]:
                self._versions.check(path)
            streams.end_or_raise(error, self.files)
        for path in self.files[current:]:
            self._versions.check(path)

    def _all_chunks(
        self, chunks_of: Chunker[T], origin: Position, workers: ProcessGroup
    ) -> Generator[tuple[Place, Callable[[], Any]], None, None]:
        running: deque[Command] = deque()
        self._commands = running
        try:
            for number in range(origin.file, len(self.files)):
                if command := self._reading.command:
                    for path in self.files[number + len(running) : number + self._reading.thread_num]:
                        running.append(Command(command, path, self._encoding))
                start = origin if number == origin.file else Position()
                pipe = running[0] if running else None
                share = (workers.index - number) % workers.count, workers.count  # small files take turns too
                input = ChunkedFile(self.files[number], self._encoding, pipe, start.offset, start.line, share)
                with closing(chunks_of(input)) as file_chunks:
                    for chunk in file_chunks:
                        yield (number, chunk.offset, chunk.line), chunk.run or (lambda: None)
                if running:
                    running.popleft().close()
        finally:
            while running:
                running.popleft().close()

    def interrupt(self) -> None:
        """Kills the commands that a pass may be waiting on, so that it raises. Another thread calls this."""
        for command in list(self._commands):
            command.kill()


def _in_order(
    work: Iterator[tuple[K, Callable[[], T]]], threads: int, wake: Callable[[], None]
) -> Generator[tuple[K, T], None, None]:
    """Runs the work on threads, and yields the results in order.

    Threads take turns to read a chunk, and each parses its own while that is still in its CPU cache.
    """
    if threads == 1:
        yield from ((key, run()) for key, run in work)
        return
    pending: deque[Future[tuple[K, T] | None]] = deque()
    pool, turn = ThreadPoolExecutor(threads, "slotgraph-parse"), Event()
    turn.set()

    def read_and_parse(turn: Event, next_turn: Event) -> tuple[K, T] | None:
        turn.wait()
        try:
            item = next(work, None)
        finally:
            next_turn.set()
        return None if item is None else (item[0], item[1]())

    try:
        while True:
            while len(pending) < 2 * threads:
                pending.append(pool.submit(read_and_parse, turn, turn := Event()))
            if (result := result_of(pending[0])) is None:
                break
            pending.popleft()
            yield result
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        while wait([future for future in pending if not future.cancelled()], timeout=0.05).not_done:
            wake()
