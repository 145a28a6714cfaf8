"""A job's data: its features, fitted on the training rows alone, and each epoch's dataset."""

import contextlib
import math
import os
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from slotgraph.executor.data import standard_input
from slotgraph.executor.data.columns import Block
from slotgraph.executor.data.dataset import Dataset, QueueDataset
from slotgraph.executor.data.features.fit import (
    Fit,
    Period,
    Prepared,
    fit_on,
    one_class_error,
    prepare,
    split_prepared,
)
from slotgraph.executor.data.features.fitted import FittedFeatures, crossed_numbers
from slotgraph.executor.data.features.sample import SAMPLE_ROWS
from slotgraph.executor.data.features.source import RawSource
from slotgraph.executor.data.features.spec import FeatureSpec
from slotgraph.executor.data.features.times import read_time
from slotgraph.executor.data.files import expand_paths
from slotgraph.executor.data.identity import identity
from slotgraph.executor.data.in_memory import InMemoryDataset
from slotgraph.executor.data.pairs import draw_pairs
from slotgraph.executor.data.reading import NoExamples
from slotgraph.executor.distributed.process_group import current_workers
from slotgraph.executor.system.limits import parsing_threads
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.settings.schema import Job

RowRange = tuple[int, int | None]
AnyDataset = TypeVar("AnyDataset", bound=Dataset)


def reading(job: Job) -> dict[str, Any]:
    return {
        "format": job.format,
        "pipe_command": job.pipe_command,
        "thread_num": job.threads or parsing_threads(),
        "max_bad_lines": job.max_bad_lines,
    }


def _absolute(path: str) -> str:
    return path if "://" in path or path == standard_input.PATH else os.path.abspath(path)


def _files(paths: list[str]) -> list[str]:
    return [_absolute(path) for path in expand_paths(paths)]


def identified_files(paths: list[str]) -> list[list[Any]]:
    return list(map(identity, _files(paths)))


def resolved(job: Job, spec: FeatureSpec) -> Job:
    """The job with nothing left to infer, and with paths that hold in any folder."""
    described = spec.model_copy(update={"features": spec.own_features}).to_json()
    settings = {key: described.get(key) for key in ("features", "format", "id", "weight", "group")}
    settings |= {"label": described["labels"], "epochs": job.most_epochs, "tables": {}, "overrides": {}}
    settings |= {key: [] for key in ("ignore", "categorical", "numeric", "positive")}
    settings |= {} if job.valid_after or job.user else {"time": None, "time_format": None}
    settings |= {"join": [each | {"file": _absolute(str(each["file"]))} for each in job.join]}
    settings["pretrained"] = {
        table: each.model_copy(update={"file": _absolute(each.file)})
        for table, each in job.pretrained.items()
    }
    settings |= {"train": _files(job.train), "valid": _files(job.valid)}
    settings |= {
        key: _absolute(path) for key in ("out", "init_from", "table_dir") if (path := getattr(job, key))
    }
    return job.model_copy(update=settings)


@dataclass(frozen=True)
class Split:
    """The rows of the training files to train on, and the files and rows to validate on."""

    train_rows: RowRange
    valid_files: list[str]
    valid_rows: RowRange
    train_period: Period = None
    valid_period: Period = None
    holds_out_last: bool = False  # of each user's events

    @property
    def validation(self) -> dict[str, Any]:
        """As a model's `dataset` takes it."""
        rows = {"data": self.valid_files, "rows": self.valid_rows, "period": self.valid_period}
        return rows | ({"last": True} if self.holds_out_last else {})

    @classmethod
    def of(cls, job: Job, prepared: Prepared) -> "Split":
        if job.valid_after is not None:
            format = prepared.spec.time.format if prepared.spec.time else job.time_format
            if (seconds := read_time(job.valid_after, format)) is None:
                formats = f"ISO 8601, such as 2024-03-07, or in {job.time_format or 'Unix time'}"
                raise JobError(f"valid_after: {job.valid_after!r} is not a time in {formats}")
            return cls((0, None), job.train, (0, None), (-math.inf, seconds), (seconds, math.inf))
        if job.holds_out_last:
            return cls((0, None), job.train, (0, None), holds_out_last=True)
        if job.valid_fraction is None:
            return cls((0, None), job.valid, (0, None))
        train_rows, valid_rows = split_prepared(
            prepared, training_source(job, prepared.spec), job.valid_fraction, current_workers()
        )
        return cls(train_rows, job.train, valid_rows)


def training_source(job: Job, spec: FeatureSpec | None, rows: RowRange = (0, None)) -> RawSource:
    """Of a stream, only the start can be looked at before training."""
    return RawSource(
        job.train,
        stored=spec.format if spec else None,
        rows=(0, SAMPLE_ROWS) if job.is_stream else rows,
        **reading(job),
    )


@contextlib.contextmanager
def blaming_the_date(job: Job, side: str) -> Iterator[None]:
    try:
        yield
    except NoExamples as error:
        if job.valid_after is None:
            raise
        raise JobError(
            f"{error} whose {job.time!r} is {side} {job.valid_after}; choose another `valid_after`"
        ) from None


class Fitted(NamedTuple):
    """What a new run learns before it trains."""

    fit: Fit
    split: Split
    examples: int  # to train on


def fit(
    job: Job,
    spec: FeatureSpec,
    earlier: FittedFeatures | None = None,
    waiting: Mapping[str, np.ndarray] | None = None,
) -> Fitted:
    """`earlier` and `waiting` are those of the run that this one starts from."""
    prepared = prepare(spec, training_source(job, spec))
    for feature in (
        crossed_numbers(spec) if earlier else ()
    ):  # their buckets are kept, so crosses must use those
        if earlier and feature in earlier.spec.features and feature.name in earlier.states:
            prepared.states[feature.name] = earlier.states[feature.name]
    split = Split.of(job, prepared)
    source = training_source(job, spec, split.train_rows)
    with blaming_the_date(job, "before"):
        found = fit_on(prepared, source, split.train_period, waiting, current_workers())
    if split.valid_period:  # now, rather than after the first epoch
        with (
            blaming_the_date(job, "at or after"),
            contextlib.closing(
                training_source(job, spec).extracted(prepared.plan(split.valid_period))
            ) as later,
        ):
            next(later)
    # A matching model can learn from clicks alone, against the other queries' titles.
    for label, value in (each for each in found.one_class if not (job.matches_texts and each[1])):
        raise one_class_error(label, value, training_source(job, spec))
    return Fitted(found, split, source.summary.examples)


def in_order(
    job: Job, features: FittedFeatures, split: Split, size: int = 1 << 16
) -> Generator[Block, None, None]:
    """All the training examples, in blocks, even where workers would share them."""
    dataset = QueueDataset()
    dataset.init(size, features=features.within(split.train_period), rows=split.train_rows, **reading(job))
    dataset.set_filelist(job.train)
    with contextlib.closing(dataset.batches()) as batches:
        for batch in batches:
            yield batch.block.slice(batch.start, batch.stop)


class TrainingData:
    """Examples stream through a shuffle buffer, but pairs are drawn afresh from examples held in memory."""

    def __init__(self, job: Job, features: FittedFeatures, split: Split, negatives: dict[str, str]) -> None:
        self._job, self._spec, self._negatives = job, features.spec, negatives
        self._features, self._rows = features.within(split.train_period), split.train_rows
        self.source: Dataset = (
            self._reading(InMemoryDataset())
            if negatives
            else self._reading(QueueDataset(), job.shuffle_buffer)
        )
        if job.most_epochs > 1 and not negatives:
            self.source.expect_more_passes()
        self.files = identified_files(job.train)
        self._examples: Block | None = None
        if isinstance(self.source, InMemoryDataset):
            self.source.load_into_memory()
            self._examples = self.source.to_block()
            self.source.release_memory()

    def _reading(self, dataset: AnyDataset, shuffle_buffer: int = 0) -> AnyDataset:
        job = self._job
        options = {"shuffle_buffer": shuffle_buffer, "seed": job.seed, "rows": self._rows, **reading(job)}
        dataset.init(job.batch_size, features=self._features, **options)
        dataset.set_filelist(job.train)
        return dataset

    def in_memory(self) -> Block:
        """In the files' order."""
        if self._examples is not None:
            return self._examples
        dataset = self._reading(InMemoryDataset())
        dataset.load_into_memory()
        return dataset.to_block()

    def epoch(self, number: int, examples: Block | None = None) -> Dataset:
        """Of all the training rows, or of these."""
        if (examples := self._examples if examples is None else examples) is None:
            self.source.set_epoch(number)
            return self.source
        label, group, seed = self._spec.labels[0].name, str(self._spec.group_name), self._job.seed
        held = InMemoryDataset()
        held.init(self._job.batch_size, seed=seed)
        held.load_into_memory(
            draw_pairs(examples, label, group, self._negatives, seed, number) if self._negatives else examples
        )
        held.set_epoch(number)
        if self._negatives or self._job.shuffle_buffer:
            held.local_shuffle()
        return held
