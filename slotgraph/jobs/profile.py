"""What one pass over a job's training data learns, before the job is resolved."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from slotgraph.executor.data.columns import Block
from slotgraph.executor.data.datasets.reading import NoExamples
from slotgraph.executor.data.features.fit.fitting import (
    Prepared,
    fit_on,
    prepare,
    without_lone_weekdays,
)
from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.executor.data.features.infer.leaks import giveaways
from slotgraph.executor.data.features.infer.order import RowOrder, common_keys, row_order
from slotgraph.executor.distributed.process_group import current_workers, notice
from slotgraph.executor.system.locations import as_path
from slotgraph.graph.errors import DataError
from slotgraph.jobs.earlier import EarlierRun
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.features import columns, rare_counts, rare_values, target_search
from slotgraph.jobs.features.pretrained import PretrainedVectors
from slotgraph.jobs.progress import log, progress_bar
from slotgraph.jobs.settings.schema import Settings
from slotgraph.jobs.settings.values import AUTO
from slotgraph.jobs.source import Split, TrainingRows, evenly
from slotgraph.jobs.tasks.click import Task
from slotgraph.jobs.tasks.log_rows import counted

_GIVEAWAY_ROWS = 8192
_STRONG_GAIN, _QUICK_WIDTH = 0.002, 12


@dataclass(frozen=True)
class Profile:
    """The training rows with their fitted features, their counts and order, and what the run starts from."""

    rows: TrainingRows
    examples: int
    class_shares: dict[str, list[float]]  # of each label that has classes, by weight
    mean_weight: float
    order: RowOrder
    rare_counts: dict[str, np.ndarray]  # of the values that missed each vocabulary
    vectors: PretrainedVectors
    earlier: EarlierRun | None
    _searches: dict[int, dict[str, Any]] = field(default_factory=dict)

    @property
    def features(self) -> FittedFeatures:
        return self.rows.features

    @property
    def row_order(self) -> str:
        """What says how recent a row is. A copy's place in the files says nothing of its time."""
        return "time" if self.rows.timed else "none" if self.order.copied else self.order.by_time or "none"

    @cached_property
    def copies(self) -> float:
        """How many times the average row stands in the log, leaving common rows aside."""
        if not self.order.copied:
            return 1.0
        keys = self.rows.copy_keys(self.rows.sample, self.order.copied)
        counts = np.unique(keys[~np.isin(keys, common_keys(keys, self.rows.size))], return_counts=True)[1]
        return 1 + float(counts @ (counts - 1)) * self.rows.size / len(keys) ** 2

    def _search_sample(self) -> Block:
        """Returns the sample without copies, in order of time or else shuffled."""
        sample = self.rows.in_time(self.row_order)
        if not self.order.copied:
            return sample
        keys = self.rows.copy_keys(sample, self.order.copied)
        is_kept = np.isin(keys, common_keys(keys, self.rows.size))
        is_kept[np.unique(keys, return_index=True)[1]] = True
        return sample.take(np.flatnonzero(is_kept))

    def _search(self, width: int) -> dict[str, Any]:
        """The first worker searches, as others may round differently."""
        if width not in self._searches:
            workers, found, in_time = current_workers(), target_search.Found([]), self.row_order != "none"
            if not workers.index:
                found = target_search.worthwhile_means(
                    self.features, self._search_sample(), self.examples, width, in_time=in_time
                )
            message = {"means": [each.written for each in found.means], "gain": found.gain}
            self._searches[width] = workers.gather("choosing target means", message)[0]
        return self._searches[width]

    def target_means(self, rule: str = AUTO) -> list[Any]:
        """Returns those that bear on the label. Under STRONG, none unless a quick search gains enough."""
        if self.features.spec.counters or (
            rule != AUTO and self._search(_QUICK_WIDTH)["gain"] < _STRONG_GAIN
        ):
            return []
        return list(self._search(target_search.MOST_FEATURES)["means"])


@contextlib.contextmanager
def blaming_the_date(settings: Settings, side: str) -> Iterator[None]:
    try:
        yield
    except NoExamples as error:
        if settings.valid_after is None:
            raise
        where = f"whose {settings.time!r} is {side} {settings.valid_after}"
        raise JobError(f"{error} {where}; choose another `valid_after`") from None


def _fair_split(settings: Settings, task: Task, prepared: Prepared) -> Split:
    """Gives up a validation fraction's last rows if they are neither the latest nor a fair sample."""
    split = task.split(settings, prepared)
    if (order := split.order) is None or (order.by_time == "rising" and not order.copied):
        return split
    return Split() if order.is_sorted or order.copied or order.by_time or settings.time else split


def _with_times(rows: TrainingRows, order: RowOrder) -> TrainingRows:
    """Samples the rows again with their times, where the files' order doesn't show those."""
    if (order.by_time and not order.copied) or rows.source.is_stream or not rows.features.spec.time:
        return rows
    if order.copied and not rows.has_time(order.copied):  # an order in time would part the copies
        return rows
    timed = replace(rows, timed=True, drawn=rows.drawn if rows.split.train_period else None)
    try:
        return replace(timed, drawn=timed.sampled)
    except DataError as error:
        notice(f"the rows are taken to have no order in time: {error}")
        return rows


def profile_of(settings: Settings, task: Task) -> Profile:
    """Infers the features, and fits them on the training rows alone."""
    with progress_bar("reading the data", unit=""):
        earlier = EarlierRun.open(as_path(settings.init_from)) if settings.init_from else None
        if earlier and (kept := earlier.features.spec.counters) and not settings.label_delay:
            raise JobError(
                f"the earlier run has counters; to go on with them, "
                f"give --time and --label-delay {kept.label_delay}"
            )
        source, spec, workers = settings.source, task.feature_spec(settings), current_workers()
        if earlier:
            earlier.warn_of_lost_columns(spec := earlier.lined_up(spec, settings), settings)
        spec = (vectors := PretrainedVectors(settings, spec)).widened(spec)
        log("\n".join([str(spec), *(columns.choices(spec) if settings.features is None else ())]))
        spec, rare = rare_values.with_stand_ins(spec, settings) if task.takes_target_means else (spec, set())
        prepared = prepare(spec, source.raw(spec))
        prepared.states.update(earlier.crossed_boundaries(spec) if earlier else {})
        split = _fair_split(settings, task, prepared)
        raw = source.raw(spec, split.train_rows)
        counts = rare_counts.load(earlier.path, earlier.features) if earlier else None
        with blaming_the_date(settings, "before"):
            fit = fit_on(prepared, raw, split.train_period, counts, workers)
        if period := split.selection.get("period"):  # now, rather than after the first epoch
            later = source.raw(spec).extracted(prepared.plan(period))
            with blaming_the_date(settings, "at or after"), contextlib.closing(later):
                next(later)
        task.check_labels(fit, source.raw(spec))
        sample = fit.sample.block(fit.features.within(split.train_period).plan.extraction.fields)
        for warning in giveaways(evenly(sample, _GIVEAWAY_ROWS), spec):
            notice(f"warning: {warning}")
        order = row_order(sample, fit.features.spec)
        known = earlier.features if earlier else None
        # In a log with times, new ids keep coming, and singletons are the best stand-ins to train their row.
        learns = task.keeps_singletons and not (earlier or order.by_time or spec.time or settings.features)
        learned = {each.name for each in spec.features if learns and each.kind == "categorical"}
        fit = rare_values.with_singletons(fit, rare, learned, raw.summary.examples, known)
        if task.is_bundled:  # a user's own model may ask for a feature by its name
            known_names = {each.name for each in earlier.features.spec.features} if earlier else set()
            fit = without_lone_weekdays(
                fit, sample, columns.unmentioned(settings, spec) - known_names, split.train_period
            )
        features = vectors.extended(fit.features.continuing(earlier.features)[0] if earlier else fit.features)
        rows = TrainingRows(source, features, split, False, (fit.sample, raw.summary.examples), raw.summary)
        if (features := task.with_events(settings, features, known)).spec.histories or settings.label_delay:
            # Sorting the log gives it an order of its own, in which no copy sees another.
            rows, order = replace(rows, features=features), RowOrder(None, False, False, [])
        else:
            rows = _with_times(rows, order)
        rows = (
            counted(rows, settings, fit.class_shares, known)
            if settings.label_delay
            else task.rows(settings, rows)
        )
        rows = task.completed(rows, known)
    return Profile(rows, rows.size, fit.class_shares, fit.mean_weight, order, fit.waiting, vectors, earlier)
