"""What one pass over a job's training data learns, before the job is resolved."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from slotgraph.executor.data.datasets.reading import NoExamples
from slotgraph.executor.data.features.fit.fitting import fit_on, prepare
from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.executor.distributed.process_group import current_workers
from slotgraph.executor.system.locations import as_path
from slotgraph.jobs.earlier import EarlierRun
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.features import columns, rare_counts, target_search
from slotgraph.jobs.features.pretrained import PretrainedVectors
from slotgraph.jobs.progress import log, progress_bar
from slotgraph.jobs.settings.schema import Settings
from slotgraph.jobs.source import TrainingRows
from slotgraph.jobs.tasks.click import Task

SHORT_LOG_ROWS = 500_000  # up to so many stay in memory from that pass


@dataclass(frozen=True)
class Profile:
    """The training rows with their fitted features, their counts, and what the run starts from."""

    rows: TrainingRows
    examples: int
    class_shares: dict[str, list[float]]  # of each label that has classes, by weight
    rare_counts: dict[str, np.ndarray]  # of the values that missed each vocabulary
    vectors: PretrainedVectors
    earlier: EarlierRun | None
    workers: int

    @property
    def features(self) -> FittedFeatures:
        return self.rows.features

    @cached_property
    def target_means(self) -> list[Any]:
        """Those that bear on the label. The first worker finds them, as others may round differently."""
        workers, found = current_workers(), []
        if not workers.index:
            sample = self.rows.head(target_search.SAMPLE_ROWS)
            found = target_search.worthwhile_means(self.features, sample, self.examples)
        if names := ["*".join(mean.features) for mean in found]:
            log(f"target means: {', '.join(names)}")
        means = {"means": [mean.written for mean in found]}
        return list(workers.gather("choosing target means", means)[0]["means"])


@contextlib.contextmanager
def blaming_the_date(settings: Settings, side: str) -> Iterator[None]:
    try:
        yield
    except NoExamples as error:
        if settings.valid_after is None:
            raise
        where = f"whose {settings.time!r} is {side} {settings.valid_after}"
        raise JobError(f"{error} {where}; choose another `valid_after`") from None


def profile_of(settings: Settings, task: Task) -> Profile:
    """Infers the features, and fits them on the training rows alone."""
    with progress_bar("reading the data", unit=""):
        earlier = EarlierRun.open(as_path(settings.init_from)) if settings.init_from else None
        source, spec, workers = settings.source, task.feature_spec(settings), current_workers()
        spec = earlier.lined_up(spec, settings) if earlier else spec
        spec = (vectors := PretrainedVectors(settings, spec)).widened(spec)
        log("\n".join([str(spec), *(columns.choices(spec) if settings.features is None else ())]))
        prepared = prepare(spec, source.raw(spec))
        prepared.states.update(earlier.crossed_boundaries(spec) if earlier else {})
        split = task.split(settings, prepared)
        raw = source.raw(spec, split.train_rows)
        counts = rare_counts.load(earlier.path, earlier.features) if earlier else None
        with blaming_the_date(settings, "before"):
            fit = fit_on(prepared, raw, split.train_period, counts, workers, keep_rows=SHORT_LOG_ROWS)
        if period := split.selection.get("period"):  # now, rather than after the first epoch
            later = source.raw(spec).extracted(prepared.plan(period))
            with blaming_the_date(settings, "at or after"), contextlib.closing(later):
                next(later)
        task.check_labels(fit, source.raw(spec))
        features = vectors.extended(fit.features.continuing(earlier.features)[0] if earlier else fit.features)
        rows = TrainingRows(source, features, split, fit.kept, raw.summary)
        rows, examples = task.completed(settings, rows, earlier.features if earlier else None)
    return Profile(rows, examples, fit.class_shares, fit.waiting, vectors, earlier, workers.count)
