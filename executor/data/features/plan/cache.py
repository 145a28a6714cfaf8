"""Caches what a plan makes of a file, keyed by the file's content and the plan, so it is parsed once."""

import functools
import json
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import xxhash

from slotgraph.executor import data, native
from slotgraph.executor.data.columns import Origin
from slotgraph.executor.data.datasets.reading import Chunker
from slotgraph.executor.data.files import chunks
from slotgraph.executor.data.files.cache_folder import CachedChunk, CacheFolder, EntryWriter, read_records
from slotgraph.executor.data.files.chunks import BadLines, Chunk, ChunkedFile
from slotgraph.executor.data.files.identity import content_of, version_of
from slotgraph.executor.data.files.lakes.finding import snapshot_at
from slotgraph.executor.data.files.opening import file_size
from slotgraph.executor.data.files.partitions import partition_of
from slotgraph.executor.data.files.query_sizes import has_query_sizes

LEAST_FILE_BYTES = 1 << 16  # a smaller file is parsed as quickly as its entry is found

Parsed = tuple[Any, BadLines]  # a chunk's examples, which have an `origin`
ParsedChunks = Generator[Chunk[Parsed], None, None]


class Codec(Protocol):
    """Turns a chunk's examples into at least one 64-bit word and some JSON data, and back."""

    def to_words(self, examples: Any) -> tuple[np.ndarray, Any]: ...

    def from_words(self, words: np.ndarray, notes: Any, origin: Origin) -> Any: ...


@functools.cache
def _code_version() -> str:
    """Returns a stamp of the parsing code for the cache key, so that old entries never hide a fix."""
    core = native.core()
    files = [*sorted(Path(data.__file__).parent.rglob("*.py")), *([Path(core.__file__)] if core else [])]
    return repr([pa.__version__, [((status := file.stat()).st_size, status.st_mtime_ns) for file in files]])


def _record(codec: Codec, chunk: Chunk[Parsed], parsed: Parsed, path: str) -> CachedChunk:
    """Converts a parsed chunk to a cache record. The path is left out, as copies of a file share an entry."""
    (examples, bad), origin = parsed, parsed[0].origin
    first_bad = bad.first and (int(bad.first[0]), bad.first[1].removeprefix(path))
    lines = [origin.prefixes[0].removeprefix(path), origin.rows.tolist(), origin.lines.tolist()]
    words, own = codec.to_words(examples)
    return CachedChunk(
        chunk.offset, chunk.line, json.dumps([*lines, own, int(bad.count), first_bad]).encode(), words
    )


def _parsed(codec: Codec, record: CachedChunk, path: str) -> Parsed:
    prefix, rows, lines, own, bad_count, first_bad = json.loads(record.notes)
    runs = np.array(rows, np.int64), np.zeros(len(rows), np.int32), np.array(lines, np.int64)
    bad = BadLines(bad_count, first_bad and (first_bad[0], path + first_bad[1]))
    return codec.from_words(record.words, own, Origin((path + prefix,), *runs)), bad


def cached(chunks_of: Chunker[Parsed], codec: Codec, recipe: Any) -> Chunker[Parsed]:
    """Returns a chunker that reads and fills the cache, for one pass. `recipe` goes into the key."""
    folder = CacheFolder.open()
    limits = (chunks.CHUNK_BYTES, chunks.MAX_LINE_BYTES, chunks.MAX_EXAMPLE_VALUES)
    return (
        partial(_cached_chunks, chunks_of, codec, folder, repr([recipe, limits, _code_version()]))
        if folder
        else chunks_of
    )


def _cached_chunks(
    chunks_of: Chunker[Parsed], codec: Codec, folder: CacheFolder, recipe: str, input: ChunkedFile
) -> ParsedChunks:
    # A command may print something else next time, and a second file may change, so neither is cached.
    is_small = not input.command and file_size(input.path) < LEAST_FILE_BYTES and not snapshot_at(input.path)
    if input.command or is_small or has_query_sizes(input):
        yield from chunks_of(input)
        return
    version = version_of(input.path)
    key = [content_of(input.path, version).digest, partition_of(input.path), recipe, input.share]
    entry = folder.entry(xxhash.xxh3_128_hexdigest(json.dumps(key).encode()))
    # Only the next record says where a chunk ends, so the last of an unfinished entry is parsed again.
    position, last = 0, None
    for position, record in read_records(entry, input.offset):  # noqa: B007
        if last:
            yield Chunk(
                last.offset, last.line, partial(_parsed, codec, last, input.path) if last.notes else None
            )
        last = record
    if last is None and input.offset:
        yield from chunks_of(input)
    elif last is None or len(last.words):
        rest = chunks_of(replace(input, offset=last.offset, line=last.line) if last else input)
        yield from _recorded(rest, codec, EntryWriter(folder, entry, position), input.path, version)


def _recorded(
    uncached: ParsedChunks, codec: Codec, writer: EntryWriter, path: str, version: Any
) -> ParsedChunks:
    def run(number: int, chunk: Chunk[Parsed]) -> Parsed:
        assert chunk.run
        try:
            writer.add(number, _record(codec, chunk, parsed := chunk.run(), path))
        except BaseException:
            writer.close()
            raise
        return parsed

    def check_unchanged() -> None:
        """Stops caching if the file has changed, or new content would be stored under the old key."""
        if version_of(path) != version:
            writer.close()

    count = 0
    try:
        with closing(uncached):
            for count, chunk in enumerate(uncached, 1):
                check_unchanged()
                if chunk.run is None:  # another worker's chunk, of which only the place is kept
                    writer.add(count - 1, CachedChunk(chunk.offset, chunk.line, words=np.zeros(1, np.uint64)))
                yield Chunk(chunk.offset, chunk.line, chunk.run and partial(run, count - 1, chunk))
        check_unchanged()
    except BaseException:
        writer.close()
        raise
    writer.add(count, CachedChunk(2**64 - 1, 0))
