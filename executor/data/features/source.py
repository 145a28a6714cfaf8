"""Reads raw rows from files or a table, for the passes that infer, fit and summarise features."""

import importlib
import math
import os
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from dataclasses import replace
from types import ModuleType
from typing import Any, TypeVar

from slotgraph.executor.data import formats
from slotgraph.executor.data.datasets.reading import Chunker, FileReader, Position, Reading, Summary
from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.executor.data.features.plan.buffers import Extracted
from slotgraph.executor.data.features.plan.cache import Parsed, cached
from slotgraph.executor.data.features.plan.extraction import ExtractionPlan
from slotgraph.executor.data.files import streams
from slotgraph.executor.data.files.chunks import Chunk, ChunkedFile, followed_by
from slotgraph.executor.data.files.identity import identity
from slotgraph.executor.data.files.opening import expand_paths
from slotgraph.executor.data.files.partitions import partition_columns, partition_of
from slotgraph.executor.data.formats.detect import detect_format, is_json, is_parquet
from slotgraph.executor.data.formats.format import Format, ReadOptions
from slotgraph.executor.data.formats.survey import files_of_rows, with_uneven_columns
from slotgraph.executor.data.rows import RawRows, find_name, is_table, rows_from_table, with_constants
from slotgraph.executor.data.workers.shared_chunks import HeldChunk
from slotgraph.executor.distributed.process_group import ALONE, ProcessGroup
from slotgraph.graph.errors import DataError

T = TypeVar("T")


def _parser_of(format: Format) -> ModuleType:
    return importlib.import_module(f"{formats.__name__}.{format.definition.module}")


def format_chunker(format: Format, read_options: ReadOptions, then: Callable[[Any], T]) -> Chunker[T]:
    """Returns a format's chunker, with a further step for each chunk's rows."""

    def chunks_of(input: ChunkedFile) -> Generator[Chunk[T], None, None]:
        constants = {
            name: value
            for name, value in partition_of(input.path).items()
            if find_name(name, (*read_options.columns, *read_options.optional))
        }
        for name in format.may_lack or ():
            if read_options.everything or find_name(name, read_options.columns):
                partition = partition_of(input.path)
                constants[name] = partition.get(find_name(name, partition) or name, "")
        own = replace(read_options, elsewhere=tuple(constants))
        return followed_by(
            _parser_of(format).chunks_of(input, format, own),
            lambda chunk: then(with_constants(chunk, constants) if constants else chunk),
        )

    return chunks_of


def extraction_chunker(format: Format, plan: ExtractionPlan, max_bad_lines: int) -> Chunker[Parsed]:
    """Returns a chunker that extracts keys and numbers.

    Only labelled rows are cached. Those without labels are there to be scored, and seldom read twice.
    """
    spec = plan.extractor.spec
    # An older spec that was written by hand may name its slots in another case than the files do.
    exact = [name for each in spec.features for name in each.sources if spec.format or spec.version > 2]
    read_options = replace(plan.request, max_bad_lines=max_bad_lines, unsplit=True, exact=tuple(exact))
    chunks_of = format_chunker(format, read_options, plan)
    chunks_of = (
        cached(chunks_of, plan, (format, read_options, plan.description))
        if plan.extractor.labelled
        else chunks_of
    )
    return lambda input: followed_by(chunks_of(input), lambda parsed: plan.within_period(*parsed))


def encoding_chunker(
    format: Format, features: FittedFeatures, max_bad_lines: int, *, keep: bool
) -> Chunker[Parsed]:
    """Returns a chunker that extracts and encodes rows into packed blocks.

    With `keep`, the encoded rows are cached too, so later passes skip the vocabulary lookups.
    """
    plan = features.plan
    extract = extraction_chunker(format, plan.extraction, max_bad_lines)

    def chunks_of(input: ChunkedFile) -> Generator[Chunk[Parsed], None, None]:
        return followed_by(extract(input), lambda parsed: plan.records(*parsed))

    recipe = (format, max_bad_lines, plan.extraction.description, features.extractor.period)
    return cached(chunks_of, plan, (*recipe, features.digest)) if keep else chunks_of


def choose_format(files: list[str], given: Any, stored: Format | None, reading: Reading) -> Format:
    """Returns the format given, else the spec's, else the detected one, with the columns a file may lack."""
    format = _named_or_detected(files, given, stored, reading)
    if format.name == "csv" and not format.columns and any(map(streams.is_topic, files)):
        raise DataError(
            "a topic's records have no header, so name their columns, "
            "as in --format csv,columns=click,user,item"
        )
    if format.name == "mind" and any(map(streams.is_topic, files)):
        raise DataError("a topic's record is one example, and the format mind has several on a line")
    if stored is None:
        return format if reading.command else with_uneven_columns(format, files)
    return replace(format, may_lack=format.may_lack or stored.may_lack)


def _named_or_detected(files: list[str], given: Any, stored: Format | None, reading: Reading) -> Format:
    if given is not None:
        format = Format.of(given)
        # Naming the spec's format again must not lose what the training files settled.
        same = stored is not None and stored.name == format.name
        return Format.of(stored.to_json() | format.to_json()) if stored and same else format
    if reading.command:
        return stored or Format("multislot")
    # A spec reads named columns from any format, so a model trained on Parquet predicts on CSV and back.
    if files and is_parquet(files[0]):
        return Format("parquet")
    if stored is None:
        return detect_format(files)
    if (
        files
        and stored.name in ("csv", "criteo", "pairs", "jsonl", "parquet")
        and is_json(files, stored.encoding)
    ):
        return Format("jsonl", stored.encoding)
    return (
        Format("csv", stored.encoding)
        if stored.name in ("parquet", "jsonl") and not any(map(is_parquet, files))
        else stored
    )


class RawSource:
    """A source of raw rows. `data` is paths, patterns and folders, or else rows in memory."""

    def __init__(
        self,
        data: Any,
        format: str | Mapping[str, Any] | Format | None,
        stored: Format | None,
        **options: Any,
    ) -> None:
        self.reading = Reading(**options)
        self.summary = Summary()
        self._table = data if is_table(data) else None
        self.format = None
        self.partitions: dict[str, list[str]] = {}  # each file's value for each key
        if self._table is None:
            files = expand_paths(data)
            given = [data] if isinstance(data, str | os.PathLike) else data
            self.partitions = (
                partition_columns([str(os.fspath(each)) for each in given], files) if files else {}
            )
            self.format = choose_format(files, format, stored, self.reading)
            self._reader = FileReader(files, self.reading, self.format.encoding)
        elif format is not None or self.reading != Reading(rows=self.reading.rows):
            raise DataError(
                "format, pipe_command, thread_num and max_bad_lines are for files, not for a table"
            )

    def rows(self, read_options: ReadOptions) -> Generator[RawRows, None, None]:
        """Yields the raw rows chunk by chunk, from the start. A file's empty chunks are skipped."""
        if self.format is None:
            yield rows_from_table(self._table, () if read_options.everything else read_options.columns)
            return
        read_options = replace(read_options, max_bad_lines=self.reading.max_bad_lines)
        chunks_of = format_chunker(self.format, read_options, lambda rows: rows)
        summary = Summary()
        with closing(self._reader.parsed(chunks_of, Position())) as results:
            for _, rows in results:
                is_last = self._reader.count_bad(rows.bad, summary)
                summary.examples += rows.size
                if rows.size:
                    yield rows
                if is_last or summary.examples >= (self.reading.rows[1] or math.inf):
                    break
        if not summary.examples:
            raise self._reader.no_examples(summary)

    def partition_sample(self, most: int) -> dict[str, list[str]]:
        """Returns the partition columns as a file would hold them: a value for each row, up to `most`."""
        if not (self.format and self.partitions) or self.reading.command:
            return self.partitions
        files = files_of_rows(self._reader.files, self.format, most)
        return {name: [values[file] for file in files] for name, values in self.partitions.items()}

    def sharers(self, workers: ProcessGroup) -> ProcessGroup:
        """Returns `workers` if they all have the same files and can share the parsing, or else ALONE."""
        if workers.count == 1 or self.format is None or self.reading.command:
            return ALONE
        everyones = workers.gather("fitting", {"files": list(map(identity, self._reader.files))})
        return workers if all(each == everyones[0] for each in everyones) else ALONE

    def shared(
        self, plan: ExtractionPlan, workers: ProcessGroup
    ) -> Generator[Extracted | HeldChunk, None, None]:
        """Yields extracted chunks, or a `HeldChunk` for each that another of the `sharers` has parsed."""
        if workers.count == 1:
            yield from self.extracted(plan)
            return
        assert self.format
        chunks_of, self.summary = extraction_chunker(self.format, plan, self.reading.max_bad_lines), Summary()
        with closing(self._reader.pieces(chunks_of, self.summary, workers=workers)) as pieces:
            yield from (piece.block.examples or piece.block for piece in pieces)

    def extracted(self, plan: ExtractionPlan) -> Generator[Extracted, None, None]:
        self.summary = Summary()
        if self.format is not None:
            chunks_of = extraction_chunker(self.format, plan, self.reading.max_bad_lines)
            with closing(self._reader.pieces(chunks_of, self.summary)) as pieces:
                yield from (piece.block for piece in pieces)
            return
        parts = plan.from_table(rows := rows_from_table(self._table, plan.columns_in(self._table)))
        if rows.bad.first:
            raise DataError(rows.bad.first[1])
        start, stop = self.reading.rows
        if start >= (stop := min(size := sum(each.size for each in parts), size if stop is None else stop)):
            raise DataError("there are no examples in the table")
        self.summary.examples = stop - start
        for examples in parts:
            if max(start, 0) < min(stop, examples.size):
                yield examples.slice(max(start, 0), stop)
            start, stop = start - examples.size, stop - examples.size
