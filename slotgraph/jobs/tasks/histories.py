"""The task of predicting labels on a log of events, where each row gets its user's earlier items."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from slotgraph.executor.data.features.fit.fitting import Prepared
from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.executor.data.features.infer.drafting import Stated, infer_time_format
from slotgraph.executor.data.features.log_spec import USER_KEY, Histories
from slotgraph.executor.data.features.spec import Categorical, FeatureSpec, Sequence
from slotgraph.executor.data.rows import find_name
from slotgraph.executor.distributed.process_group import notice
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.settings.schema import Settings, refuse
from slotgraph.jobs.source import Split, TrainingRows
from slotgraph.jobs.tasks.click import Task
from slotgraph.jobs.tasks.log_rows import LogRows


class HistoryTask(Task):
    """By default it validates on each user's last event."""

    arranges_rows = False
    most_examples = np.inf
    _retrieves: ClassVar[bool] = False

    @property
    def _needs_order(self) -> bool:
        return True

    def check(self, settings: Settings) -> None:
        problems = {
            "a log of events needs both --user and --item, to name its columns": not (
                settings.user and settings.item
            ),
            f"{self.name} follows the order of events, so it needs --time; two-tower takes a log with none": (
                not settings.time and self._needs_order
            ),
            (
                f"histories need the whole log, so {settings.source.name} cannot give them"
            ): settings.source.is_stream,
            "histories are for a click or retrieval model": getattr(self.model, "matches_texts", False),
            "a log of events has no order, so split it with --valid-after, or hold out last events": (
                settings.valid_fraction and not settings.label_delay
            ),
            "without `holdout`, nothing says when to stop; give --epochs": (
                settings.epochs is None
                and not (self.validates(settings) or settings.label_delay or settings.init_from)
            ),
        }
        for key in ("early_stopping_fraction", "checks_per_epoch", "group_copies", "row_order", "recency"):
            is_set = getattr(settings, key) != Settings.model_fields[key].default
            problems[f"`{key}` has no effect on a log of events"] = is_set and not settings.label_delay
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
        delay = settings.label_delay if spec.labels and spec.labels[0].kind == "binary" else None
        histories = Histories(
            user=user, item=item.name, length=length, retrieves=self._retrieves, label_delay=delay
        )
        table = item.model_dump(include={"encoding", "min_count", "max_size", "unknown_rows", "rows", "dim"})
        history = Sequence(name=histories.name, table=item.table_name, max_length=length, **table)
        features = [*spec.features, history, Categorical(name=USER_KEY, column=user, encoding="hash")]
        return FeatureSpec.of(
            spec.model_copy(update={"features": features, "histories": histories}).to_json()
        )

    def with_events(
        self, settings: Settings, features: FittedFeatures, earlier: FittedFeatures | None
    ) -> FittedFeatures:
        features = FittedFeatures(self._with_history(settings, features.spec), features.states)
        if not (
            earlier
            and earlier.events
            and (old := earlier.spec.histories)
            and (new := features.spec.histories)
        ):
            return features
        table = next(each.table for each in features.outputs if each.name == new.item)
        if (old.user, old.item, old.retrieves) == (
            new.user,
            new.item,
            new.retrieves,
        ) and table in features.continuing(earlier)[1]:
            return features.with_states(earlier.events.to_states())
        notice("the histories start afresh, as the users or the items are not those of the earlier run")
        return features

    def completed(self, rows: TrainingRows, earlier: FittedFeatures | None) -> TrainingRows:
        assert isinstance(rows, LogRows) and rows.features.spec.histories
        if rows.split.selection.get("last") and not any(log.is_last.any() for log in rows.log.by_user()):
            user = rows.features.spec.histories.user
            events = "events at two times" if rows.features.spec.time else "two items"
            raise JobError(f"no {user!r} has {events}, so there is no last one to validate on")
        return rows

    @staticmethod
    def _holds_last_events_out(settings: Settings) -> bool:
        """Counters would see other users' later events, and a daily run trains on all of its rows."""
        is_stated = "holdout" in settings.model_fields_set
        return settings.holdout and (is_stated or not (settings.label_delay or settings.init_from))

    @classmethod
    def validates(cls, settings: Settings) -> bool:
        return settings.names_validation or cls._holds_last_events_out(settings)

    def without_validation(self, plan: Settings) -> dict[str, Any]:
        return super().without_validation(plan) | {"holdout": False}

    @classmethod
    def split(cls, settings: Settings, prepared: Prepared) -> Split:
        if cls._holds_last_events_out(settings) and not settings.names_validation:
            return Split(valid_files=settings.train, selection={"last": True})
        return super().split(settings, prepared)
