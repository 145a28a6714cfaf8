"""What a new run learns of its data before it trains."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from slotgraph.executor.data.features.fit import Fit
from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.executor.distributed.process_group import current_workers
from slotgraph.jobs import data
from slotgraph.jobs.features import columns, waiting_counts
from slotgraph.jobs.features.pretrained import PretrainedVectors
from slotgraph.jobs.features.target_search import SAMPLE_ROWS, worthwhile_means
from slotgraph.jobs.progress import log
from slotgraph.jobs.run.continuation import EarlierRun
from slotgraph.jobs.settings.schema import Job, Pace
from slotgraph.jobs.tasks.histories import with_histories


class Learned(NamedTuple):
    """A run's features, its number of examples, its split of the rows, and what its tables start from."""

    fit: Fit
    examples: int
    split: data.Split
    vectors: PretrainedVectors
    target_means: Callable[[], list[Any]]  # those worth having, which are only looked for if asked

    def pace(self, job: Job) -> Pace:
        return Pace(math.ceil(self.examples / job.batch_size))


def _target_means(job: Job, features: FittedFeatures, split: data.Split, examples: int) -> list[Any]:
    """The first worker chooses for all, as other machines may round differently."""
    workers, found = current_workers(), []
    if not workers.index:
        with contextlib.closing(data.in_order(job, features, split, SAMPLE_ROWS)) as blocks:
            found = [mean.written for mean in worthwhile_means(features, next(blocks), examples)]
    means = list(workers.gather("choosing target means", {"means": found})[0]["means"])
    if names := [each if isinstance(each, str) else "*".join(each["features"]) for each in means]:
        log(f"target means: {', '.join(names)}")
    return means


def learn_features(job: Job, earlier: EarlierRun | None = None) -> Learned:
    spec, waiting = columns.feature_spec(job), None
    if earlier:
        spec, waiting = earlier.lined_up(spec, job), waiting_counts.load(earlier.path, earlier.features)
    spec = (vectors := PretrainedVectors(job, spec)).widened(spec)
    log("\n".join([str(spec), *(columns.choices(spec) if job.features is None else ())]))
    fit, split, examples = data.fit(job, spec, earlier.features if earlier else None, waiting)
    features = fit.features.continuing(earlier.features)[0] if earlier else fit.features
    features = vectors.extended(features)
    if job.user:
        features, examples = with_histories(job, features, split, earlier.features if earlier else None)
    means = functools.cache(lambda: _target_means(job, features, split, examples))
    return Learned(fit._replace(features=features), examples, split, vectors, means)
