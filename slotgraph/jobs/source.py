"""Where a job's rows come from, and which of them it trains and validates on."""

import contextlib
import math
import os
import tempfile
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from slotgraph.executor.data.columns import Block, values_of
from slotgraph.executor.data.datasets.batching import permutation
from slotgraph.executor.data.datasets.dataset import QueueDataset
from slotgraph.executor.data.datasets.reading import Summary
from slotgraph.executor.data.events.replay import blocks_of
from slotgraph.executor.data.features.fit.fitting import Period, sample_rows
from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.executor.data.features.infer.first_rows import SAMPLE_ROWS
from slotgraph.executor.data.features.infer.leaks import plain_key, row_keys
from slotgraph.executor.data.features.infer.order import RowOrder
from slotgraph.executor.data.features.plan.buffers import Extracted
from slotgraph.executor.data.features.plan.reference import TIME
from slotgraph.executor.data.features.source import RawSource
from slotgraph.executor.data.features.spec import FeatureSpec
from slotgraph.executor.data.files import streams
from slotgraph.executor.data.files.cache_folder import temporary_cache
from slotgraph.executor.data.files.chunks import BadLines
from slotgraph.executor.data.files.identity import identity
from slotgraph.executor.data.files.opening import expand_paths
from slotgraph.executor.data.records import Layout
from slotgraph.executor.data.rows import is_table, rows_from_table
from slotgraph.executor.distributed.process_group import current_workers
from slotgraph.executor.system.prefetch import read_ahead
from slotgraph.graph.errors import suggestion
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.settings.values import as_texts

RowRange = tuple[int, int | None]
TABLE_COPY = "/the given table.parquet"
ALL_ROWS: RowRange = (0, None)


def absolute(path: str) -> str:
    return path if "://" in path or streams.is_stream(path) else os.path.abspath(path)


def listed_files(paths: Sequence[str]) -> list[str]:
    return [absolute(path) for path in expand_paths(paths)]


def identities(paths: Sequence[str]) -> list[list[Any]]:
    """Returns each file's path, size and checksum."""
    return [identity(path) for path in listed_files(paths)]


def evenly(block: Block, most: int) -> Block:
    """Returns at most so many of the rows, evenly spaced."""
    return block.take(np.arange(0, block.size, -(-block.size // most)))


@dataclass(frozen=True)
class Source:
    """Files or a stream, with the options of a dataset's `init` that say how to read them."""

    paths: Sequence[str]
    reading: dict[str, Any]

    @property
    def is_stream(self) -> bool:
        return bool(streams.stream_among(self.paths))

    @property
    def name(self) -> str:
        return streams.name_of(streams.stream_among(self.paths) or ", ".join(self.paths))

    def raw(self, spec: FeatureSpec | None = None, rows: RowRange = ALL_ROWS) -> RawSource:
        """Returns the rows before they are encoded. Of a stream, only the first can be seen ahead."""
        rows = (0, SAMPLE_ROWS) if self.is_stream else rows
        return RawSource(self.paths, stored=spec.format if spec else None, rows=rows, **self.reading)


@dataclass(frozen=True)
class Split:
    """The rows of the training files to train on, and the files and rows to validate on."""

    train_rows: RowRange = ALL_ROWS
    train_period: Period = None
    valid_files: Sequence[str] = ()
    valid_rows: RowRange = ALL_ROWS
    selection: dict[str, Any] = field(default_factory=dict)  # further arguments of a model's `dataset`
    order: RowOrder | None = None  # of all the rows, if they were counted for this

    @property
    def validation(self) -> dict[str, Any]:
        """The arguments with which a model's `dataset` reads the validation rows."""
        return {"data": self.valid_files, "rows": self.valid_rows, **self.selection}


@dataclass
class TrainingRows:
    """A job's training rows, encoded. They have their times if `timed`, or if a date splits them."""

    source: Source
    features: FittedFeatures
    split: Split
    timed: bool = False
    drawn: tuple[Extracted, int] | None = None  # a sample and the number of rows, if a pass has found them
    summary: Summary = field(default_factory=Summary)

    @cached_property
    def _features(self) -> FittedFeatures:
        return self.features.within(
            self.split.train_period or ((-math.inf, math.inf) if self.timed else None)
        )

    @cached_property
    def sampled(self) -> tuple[Extracted, int]:
        raw = self.source.raw(self.features.spec, self.split.train_rows)
        return self.drawn or sample_rows(self._features.plan.extraction, raw, current_workers())

    @property
    def size(self) -> int:
        return self.sampled[1]

    @property
    def layout(self) -> Layout | None:
        return self._features.plan.layout

    @cached_property
    def sample(self) -> Block:
        """A uniform sample of the rows, in their order."""
        plan = self._features.plan
        return plan.layout.unpack(plan.records(self.sampled[0], BadLines())[0])

    @property
    def scoring_sample(self) -> Block:
        """The sample with all that a model needs to score it, once `blocks` has been run through."""
        return self.sample

    def in_time(self, row_order: str) -> Block:
        """Returns the sample from the oldest row to the latest, or shuffled if there is no such order."""
        rows = permutation(self.sample.size, 0) if row_order == "none" else np.arange(self.sample.size)
        if row_order == "time":
            rows = np.argsort(values_of(self.sample.columns[TIME]).ravel(), kind="stable")
        return self.sample.take(rows[::-1] if row_order == "falling" else rows)

    def copy_keys(self, block: Block, names: Sequence[str]) -> np.ndarray:
        """Returns keys that are equal for rows whose features are. A part of a time stands for all of it."""
        if unknown := [name for name in names if name not in block.columns]:
            raise JobError(
                f"group_copies: {unknown[0]!r} is not a feature{suggestion(unknown[0], block.columns)}"
            )
        times = block.columns.keys() & {TIME} if self.has_time(names) else ()
        return row_keys([plain_key(block.columns[name]) for name in [*names, *times]])

    def has_time(self, names: Sequence[str]) -> bool:
        return any(each.kind == "time" and each.name in names for each in self.features.spec.features)

    def dataset(self, batch_size: int, **options: Any) -> QueueDataset:
        dataset = QueueDataset()
        options |= self.source.reading
        dataset.init(batch_size, features=self._features, rows=self.split.train_rows, **options)
        dataset.set_filelist(self.source.paths)
        return dataset

    def final_features(self) -> FittedFeatures:
        """Returns the features that the trained model stores, once `blocks` has been run through."""
        return self.features

    def fingerprint(self) -> dict[str, Any]:
        return self.dataset(1).fingerprint()

    def blocks(self) -> Generator[Block, None, None]:
        """Yields all the rows in order, even where workers would share them."""
        yield from read_ahead(blocks_of(dataset := self.dataset(1 << 16)), 1)
        self.summary = dataset.summary


@contextlib.contextmanager
def as_files(data: Any) -> Iterator[list[str]]:
    """Yields the paths of files, or that of a temporary copy of a table, for what reads its rows twice."""
    if not is_table(data):
        yield as_texts(data)
        return
    import pyarrow.parquet

    with tempfile.TemporaryDirectory(prefix="slotgraph-") as scratch, temporary_cache():
        pyarrow.parquet.write_table(rows_from_table(data).to_table(), path := scratch + TABLE_COPY)
        yield [path]
