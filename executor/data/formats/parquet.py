"""Reads Parquet files, and lake tables made of them. A chunk's offset is a row number."""

import shutil
import tempfile
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from slotgraph.executor.data.arrow_columns import is_list, readable, relisted
from slotgraph.executor.data.columns import Origin
from slotgraph.executor.data.files import chunks
from slotgraph.executor.data.files.chunks import Chunk, ChunkedFile
from slotgraph.executor.data.files.lakes.finding import Snapshot, snapshot_at
from slotgraph.executor.data.files.lakes.tables import open_table
from slotgraph.executor.data.files.opening import open_binary
from slotgraph.executor.data.formats.format import Format, ReadOptions
from slotgraph.executor.data.rows import RawRows, select_names
from slotgraph.executor.system.limits import usable_cores
from slotgraph.graph.errors import DataError

_MOST_CHUNK_ROWS = 1 << 15
_TABLE_CHUNK_ROWS = 1 << 13
_SMALL_DICTIONARY_BYTES = 1 << 18


class _Batch(NamedTuple):
    """A batch of rows, with its INT96 time columns read again in microseconds, which cover every year."""

    rows: pa.RecordBatch
    in_microseconds: pa.Table | None = None


Batches: TypeAlias = Generator[tuple[int, int, _Batch], None, None]  # (first row, turn, batch)


def chunks_of(
    input: ChunkedFile, format: Format, read_options: ReadOptions
) -> Generator[Chunk[RawRows], None, None]:
    if input.command:
        raise DataError("a pipe_command prints text, so its format cannot be parquet")
    snapshot = snapshot_at(input.path)
    read = partial(_table_batches, snapshot) if snapshot else partial(_file_batches, input.path)
    with closing(read(read_options, input.offset)) as batches:
        for row, turn, batch in batches:
            yield input.chunk(row, row + 1, turn, partial(_rows, batch, format, input.path, row))


def _table_batches(snapshot: Snapshot, read_options: ReadOptions, first: int) -> Batches:
    with open_table(snapshot) as table:
        row = 0
        for turn, batch in enumerate(table.batches(_wanted(table.schema, read_options), _TABLE_CHUNK_ROWS)):
            if len(batch) and row + len(batch) > first:
                yield max(row, first), turn, _Batch(batch.slice(max(first - row, 0)))
            row += len(batch)


@contextmanager
def _open_parquet(path: str) -> Iterator[IO[bytes] | None]:
    """Yields the content as a file that can seek, or None if it is empty."""
    with open_binary(path) as (file, seekable), ExitStack() as stack:
        if not seekable:
            unpacked = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file, unpacked)
            unpacked.seek(0)
            file = unpacked
        try:
            yield file if file.read(1) else None
        except pa.ArrowException as error:
            raise DataError(f"cannot read {path} as Parquet: {error}") from None


def _wanted(schema: pa.Schema, read_options: ReadOptions) -> list[str]:
    # pandas stores an unnamed index as a column.
    names = [name for name in schema.names if not name.startswith("__index_level_")]
    return select_names(names, () if read_options.everything else read_options.columns, read_options.optional)


def column_names(path: str) -> list[str]:
    """Returns the names of a file's or a table's columns, as features see them."""
    if snapshot := snapshot_at(path):
        with open_table(snapshot) as table:
            schema = table.schema
    else:
        with _open_parquet(path) as file:
            schema = pq.read_schema(file) if file else pa.schema([])
    names = _wanted(schema, ReadOptions(everything=True))
    return list(readable({field.name: pa.nulls(0, field.type) for field in schema if field.name in names})[0])


def row_count(path: str) -> int:
    """Returns the number of rows in a file. A lake table is not counted, and is taken as one batch."""
    if snapshot_at(path):
        return _TABLE_CHUNK_ROWS
    with _open_parquet(path) as file:
        return pq.read_metadata(file).num_rows if file else 0


def _file_batches(path: str, read_options: ReadOptions, first: int) -> Batches:
    with _open_parquet(path) as file:
        if file is None:
            return
        plain = pq.ParquetFile(file)
        options = {"metadata": plain.metadata, "buffer_size": 1 << 18, "page_checksum_verification": True}
        reader = pq.ParquetFile(file, read_dictionary=_repetitive(plain), **options)
        in_microseconds = pq.ParquetFile(file, coerce_int96_timestamp_unit="us", **options)
        has_int96 = [
            field.name
            for field, other in zip(plain.schema_arrow, in_microseconds.schema_arrow, strict=True)
            if field.type != other.type
        ]
        yield from _batches(reader, in_microseconds, has_int96, read_options, first)


def _repetitive(reader: Any) -> list[str]:
    """Returns the text columns of low cardinality, which are quicker to read dictionary-encoded."""
    if not reader.num_row_groups:
        return []
    texts = {field.name for field in reader.schema_arrow if field.type in (pa.string(), pa.large_string())}
    group = reader.metadata.row_group(0)
    return [
        chunk.path_in_schema
        for chunk in map(group.column, range(group.num_columns))
        if chunk.path_in_schema in texts
        and chunk.has_dictionary_page
        and chunk.data_page_offset - chunk.dictionary_page_offset < _SMALL_DICTIONARY_BYTES
    ]


def _batches(
    reader: Any, in_microseconds: Any, has_int96: list[str], read_options: ReadOptions, first: int
) -> Batches:
    names = _wanted(reader.schema_arrow, read_options)
    has_int96 = [name for name in has_int96 if name in names]
    # Only one parsing thread decodes at a time, which feeds about two. More cores need Arrow's threads.
    row, in_parallel = 0, usable_cores() > 2
    for number in range(reader.num_row_groups):
        group = reader.metadata.row_group(number)
        if row + group.num_rows <= first:
            row += group.num_rows
            continue
        values = sum(group.column(i).num_values for i in range(group.num_columns))
        size = chunks.CHUNK_BYTES * group.num_rows // max(group.total_byte_size, 4 * values, 1)
        size = min(max(size, 1), _MOST_CHUNK_ROWS)
        coarse = in_microseconds.read_row_group(number, has_int96, use_threads=False) if has_int96 else None
        group_start = row
        for turn, batch in enumerate(
            reader.iter_batches(size, [number], names, use_threads=in_parallel), number
        ):
            start, stop = max(row, first), row + len(batch)
            if start < stop:
                times = None if coarse is None else coarse[start - group_start : stop - group_start]
                yield start, turn, _Batch(batch.slice(start - row), times)
            row = stop


def _rows(batch: _Batch, format: Format, path: str, row: int) -> RawRows:
    size = len(batch.rows)
    origin = Origin.of_lines(f"{path}, row ", np.arange(size) + row + 1)
    columns, weights = readable(dict(zip(batch.rows.column_names, batch.rows.columns, strict=True)))
    if (times := batch.in_microseconds) is not None:
        coarse = readable({name: times[name].combine_chunks() for name in times.column_names})[0]
        columns |= {name: _unwrapped(columns[name], array) for name, array in coarse.items()}
    columns = {name: _text_or_bytes(array) for name, array in columns.items()}
    return RawRows(columns, size, origin, format=format, weights=weights)


def _unwrapped(fine: Any, coarse: Any) -> Any:
    """Returns INT96 times in nanoseconds where those fit (1677 to 2262), and otherwise in microseconds."""
    if fine.type == pa.large_list(pa.large_string()):
        return relisted(fine, _unwrapped(fine.flatten(), coarse.flatten()))
    if fine.type != pa.large_string():
        return fine
    fits = pc.equal(pc.replace_substring_regex(fine, r"(\.\d{6})\d{3}", r"\1"), coarse)
    return pc.if_else(fits, fine, coarse)


def _text_or_bytes(array: Any) -> Any:
    """Casts a string column to bytes if it isn't valid UTF-8, which Parquet's readers don't check."""
    try:
        array.validate(full=True)
    except pa.ArrowInvalid:
        return array.cast(pa.large_list(pa.large_binary()) if is_list(array) else pa.large_binary())
    return array
