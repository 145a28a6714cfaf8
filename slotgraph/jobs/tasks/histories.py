"""The task of predicting labels on a log of events, where each row gets its user's earlier items."""

from collections.abc import Generator
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar

import numpy as np

from slotgraph.executor.data.columns import Block
from slotgraph.executor.data.datasets.batching import BLOCK_ROWS
from slotgraph.executor.data.datasets.dataset import Dataset
from slotgraph.executor.data.events.event_log import EventDataset, EventExamples, EventLog
from slotgraph.executor.data.features.fit.fitting import Period, Prepared
from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.executor.data.features.infer.drafting import Stated, infer_time_format
from slotgraph.executor.data.features.spec import USER_KEY, Categorical, FeatureSpec, Histories, Sequence
from slotgraph.executor.data.rows import find_name
from slotgraph.executor.scope import Scope
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.scoring.model import Model, Signature
from slotgraph.jobs.settings.schema import Settings, refuse
from slotgraph.jobs.source import ALL_ROWS, RowRange, Split, TrainingRows
from slotgraph.jobs.tasks.click import Task
from slotgraph.jobs.tasks.examples import Examples, Spooled, Streamed


class HistoryModel(Model):
    """A model that reads a whole log before it scores a row, to find the row's history."""

    def _dataset(
        self,
        data: Any,
        labels: bool,
        period: Period,
        *,
        last: bool = False,
        rows: RowRange = ALL_ROWS,
        **reading: Any,
    ) -> EventDataset:
        """Takes the rows of a period, or each user's `last`. Without labels, no row counts as an event."""
        log = EventLog.read(self.features.for_prediction(labels=labels), data, are_events=labels, **reading)
        start, stop = period or (-np.inf, np.inf)
        is_wanted = log.is_last() if last else (log.times >= start) & (log.times < stop)
        if not is_wanted.any():
            raise JobError("no user has an event before their last, here or in the model")
        return EventDataset(log.examples(np.flatnonzero(is_wanted)[slice(*rows)]), self.batch_size)

    def in_memory(self, data: Any, *, labels: bool = True, **reading: Any) -> EventDataset:
        return self._dataset(data, labels, None, **reading)


def training_rows(log: EventLog, split: Split) -> np.ndarray:
    end = split.train_period[1] if split.train_period else np.inf
    is_training = ~log.is_last() if split.selection.get("last") else log.times < end
    return log.order[is_training[log.order]]


class _Events(Streamed):
    """Takes each epoch's examples from a log in memory."""

    def __init__(self, plan: Settings, rows: TrainingRows, dataset: EventDataset) -> None:
        super().__init__(plan, rows)
        self._events = dataset

    def round(self, number: int) -> Examples:
        self._events.set_epoch(number)
        if self._plan.shuffle_buffer:
            self._events.local_shuffle()
        return self._events


@dataclass(kw_only=True)
class _EventRows(TrainingRows):
    """A log's examples, with their histories, as rows for a spool."""

    events: EventExamples

    @property
    def size(self) -> int:
        return self.events.size

    @property
    def layout(self) -> None:
        return None

    def blocks(self) -> Generator[Block, None, None]:
        return (self.events.slice(start, start + BLOCK_ROWS) for start in range(0, self.size, BLOCK_ROWS))


class HistoryTask(Task):
    """It holds the log in memory, and by default validates on each user's last event."""

    model_class: ClassVar[type[Model]] = HistoryModel
    arranges_rows = False
    most_examples = np.inf
    _retrieves: ClassVar[bool] = False
    _named: ClassVar[str | None] = None  # the column of raw names that the fitted features need

    def check(self, settings: Settings) -> None:
        problems = {
            "a log of events needs all of --user, --item and --time, to name its columns": not (
                settings.user and settings.item and settings.time
            ),
            "histories need the whole log, so standard input cannot give them": settings.source.is_stream,
            "histories are for a click or retrieval model": getattr(self.model, "matches_texts", False),
            "a log of events has no order, so split it with --valid-after, or hold out last events": (
                settings.valid_fraction
            ),
            "without `holdout`, nothing says when to stop; give --epochs": (
                settings.epochs is None and not self.validates(settings)
            ),
        }
        for key in ("early_stopping_fraction", "checks_per_epoch", "group_copies", "row_order", "recency"):
            is_set = getattr(settings, key) != Settings.model_fields[key].default
            problems[f"`{key}` has no effect on a log of events"] = is_set
        refuse(problems)
        super().check(settings)

    def _unused_keys(self) -> dict[str, str]:
        return {"exclude_seen": "on a model that retrieves no items"}

    def needs_time(self, settings: Settings) -> bool:
        return True

    def _time_format(self, settings: Settings) -> str | None:
        return infer_time_format(settings.source.raw(), str(settings.time))

    def _stated(self, settings: Settings) -> Stated:
        ids = [name for name in (settings.user, settings.item) if name and name not in settings.ignore]
        return replace(super()._stated(settings), categorical=[*settings.categorical, *ids])

    def _with_history(self, settings: Settings, spec: FeatureSpec) -> FeatureSpec:
        singles = (each for each in spec.features if isinstance(each, Categorical))
        if not (
            item := next((each for each in singles if find_name(each.source, [str(settings.item)])), None)
        ):
            raise JobError(
                f"the items, {settings.item!r}, must be a categorical feature, with one in each row"
            )
        if self._retrieves and item.encoding != "vocabulary":
            raise JobError(f"{item.name!r} needs a vocabulary, so that the model can name its items")
        user, length = str(settings.user), settings.history_length
        histories = Histories(user=user, item=item.name, length=length, retrieves=self._retrieves)
        table = item.model_dump(include={"encoding", "min_count", "max_size", "unknown_rows", "rows", "dim"})
        history = Sequence(name=histories.name, table=item.table_name, max_length=length, **table)
        features = [*spec.features, history, Categorical(name=USER_KEY, column=user, encoding="hash")]
        return FeatureSpec.of(
            spec.model_copy(update={"features": features, "histories": histories}).to_json()
        )

    def _states(
        self, log: EventLog, rows: TrainingRows, earlier: FittedFeatures | None
    ) -> dict[str, np.ndarray]:
        """Returns what the model stores of the log."""
        return log.own_events.latest(log.histories.length).to_states()

    def _examples(self, log: EventLog, split: Split) -> EventExamples:
        return log.examples(training_rows(log, split))

    def completed(
        self, settings: Settings, rows: TrainingRows, earlier: FittedFeatures | None
    ) -> tuple[TrainingRows, int]:
        features = FittedFeatures(self._with_history(settings, rows.features.spec), rows.features.states)
        log = EventLog.read(features, rows.source.paths, named=self._named, **rows.source.reading)
        if rows.split.selection.get("last") and not log.is_last().any():
            raise JobError(
                f"no {settings.user!r} has events at two times, so there is no last one to validate on"
            )
        features = features.with_states(self._states(log, replace(rows, features=features), earlier))
        return replace(rows, features=features, encoded=rows.sample), self._examples(log, rows.split).size

    @classmethod
    def validates(cls, settings: Settings) -> bool:
        return settings.names_validation or settings.holdout

    def without_validation(self, plan: Settings) -> dict[str, Any]:
        kept = {"time": plan.time, "time_format": plan.time_format}
        return super().without_validation(plan) | kept | {"holdout": False}

    @classmethod
    def split(cls, settings: Settings, prepared: Prepared) -> Split:
        if settings.holdout and not settings.names_validation:
            return Split(valid_files=settings.train, selection={"last": True})
        return super().split(settings, prepared)

    def examples(self, plan: Settings, rows: TrainingRows, signature: Signature, scope: Scope) -> Streamed:
        log = EventLog.read(rows.features, rows.source.paths, **rows.source.reading)
        events = self._examples(log, rows.split)
        if not signature.sees_means:
            return _Events(plan, rows, EventDataset(events, plan.batch_size, plan.seed))
        return Spooled(
            plan,
            _EventRows(**{each.name: getattr(rows, each.name) for each in fields(rows)}, events=events),
            scope,
        )

    def training_sample(self, model: Model, rows: TrainingRows, size: int) -> Dataset:
        return model.dataset(rows.source.paths, rows=(0, size), **rows.source.reading)
