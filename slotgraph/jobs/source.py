"""Where a job's rows come from, and which of them it trains and validates on."""

import contextlib
import os
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Any

from slotgraph.executor.data.columns import Block
from slotgraph.executor.data.datasets.dataset import QueueDataset
from slotgraph.executor.data.datasets.reading import Summary
from slotgraph.executor.data.features.fit.fitting import Period
from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.executor.data.features.infer.first_rows import SAMPLE_ROWS
from slotgraph.executor.data.features.plan.buffers import Extracted
from slotgraph.executor.data.features.source import RawSource
from slotgraph.executor.data.features.spec import FeatureSpec
from slotgraph.executor.data.files import standard_input
from slotgraph.executor.data.files.chunks import BadLines
from slotgraph.executor.data.files.identity import identity
from slotgraph.executor.data.files.opening import expand_paths

RowRange = tuple[int, int | None]
ALL_ROWS: RowRange = (0, None)


def absolute(path: str) -> str:
    return path if "://" in path or path == standard_input.PATH else os.path.abspath(path)


def listed_files(paths: Sequence[str]) -> list[str]:
    return [absolute(path) for path in expand_paths(paths)]


def identities(paths: Sequence[str]) -> list[list[Any]]:
    """Returns each file's path, size and checksum."""
    return [identity(path) for path in listed_files(paths)]


@dataclass(frozen=True)
class Source:
    """Files or standard input, with the options of a dataset's `init` that say how to read them."""

    paths: Sequence[str]
    reading: dict[str, Any]

    @property
    def is_stream(self) -> bool:
        return standard_input.PATH in self.paths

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

    @property
    def validation(self) -> dict[str, Any]:
        """The arguments with which a model's `dataset` reads the validation rows."""
        return {"data": self.valid_files, "rows": self.valid_rows, **self.selection}


@dataclass
class TrainingRows:
    """A job's training rows, encoded. Chunks that the profile has `kept` are not read again."""

    source: Source
    features: FittedFeatures
    split: Split
    kept: Sequence[Extracted] = ()
    summary: Summary = field(default_factory=Summary)

    def dataset(self, batch_size: int, **options: Any) -> QueueDataset:
        features, dataset = self.features.within(self.split.train_period), QueueDataset()
        options |= self.source.reading
        dataset.init(batch_size, features=features, rows=self.split.train_rows, **options)
        dataset.set_filelist(self.source.paths)
        return dataset

    def blocks(self) -> Generator[Block, None, None]:
        """Yields all the rows in order, even where workers would share them."""
        plan = self.features.within(self.split.train_period).plan
        encoded = [plan.records(Extracted.whole(each.words, each.origin), BadLines()) for each in self.kept]
        if encoded and not any(bad.count for _, bad in encoded):  # only the files' reader reports a bad row
            for (packed, _), chunk in zip(encoded, self.kept, strict=True):
                yield plan.layout.unpack(packed.slice(chunk.start, chunk.stop))
            return
        with contextlib.closing((dataset := self.dataset(1 << 16)).batches()) as batches:
            yield from (batch.block.slice(batch.start, batch.stop) for batch in batches)
        self.summary = dataset.summary

    def head(self, rows: int) -> Block:
        parts: list[Block] = []
        with contextlib.closing(self.blocks()) as blocks:
            while sum(part.size for part in parts) < rows and (block := next(blocks, None)):
                parts.append(block)
        return Block.concat(parts).slice(0, rows)
