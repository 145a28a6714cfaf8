"""The task of finding each user's next item among all the items."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from slotgraph.executor.data.columns import Block, Ragged, values_of
from slotgraph.executor.data.events.catalogue import (
    Items,
    catalogue_join,
    first_item_id,
    item_column,
    item_output,
    with_catalogue,
)
from slotgraph.executor.data.events.event_log import ITEM_NAME
from slotgraph.executor.data.features.fit.fitting import Fit
from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.executor.data.features.infer.drafting import Stated, infer_clicks
from slotgraph.executor.data.features.log_spec import Join
from slotgraph.executor.data.features.plan.times import ORDER
from slotgraph.executor.data.features.side_files import read_side_table
from slotgraph.executor.data.features.source import RawSource
from slotgraph.executor.data.features.spec import FeatureSpec
from slotgraph.executor.data.rows import find_name
from slotgraph.executor.distributed.process_group import current_workers, notice
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.features import columns, inputs
from slotgraph.jobs.scoring.segments import by_segment
from slotgraph.jobs.settings.schema import Settings, refuse
from slotgraph.jobs.source import TrainingRows
from slotgraph.jobs.tasks.catalogue import Arrivals, catalogue, outputs_by_side
from slotgraph.jobs.tasks.click import Evaluation
from slotgraph.jobs.tasks.histories import HistoryTask
from slotgraph.jobs.tasks.log_rows import LogRows
from slotgraph.jobs.tasks.retrieval_model import POPULAR, UNRANKED, RetrievalModel, top_measure
from slotgraph.models import Inputs, Outputs

_FEW_REPEATS = 0.05


@dataclass(kw_only=True)
class _RetrievalRows(LogRows):
    """An example is an event that has a history or, `on_sequences`, a stretch of a user's events."""

    on_sequences: bool = False
    repeats: float = 0.0  # the share of the events whose user had that item before
    named = ITEM_NAME

    def _plain_examples(self) -> Iterator[Block]:
        for log in self.log.by_user():
            rows = self.selection.in_order(log)
            rows = rows[log.is_event[rows]]
            if self.on_sequences:
                blocks = log.sequences(rows[np.less(*log.before(rows))])
            else:
                blocks = log.examples(rows, hidden=log.is_last if self.selection.last is False else None)
            for block in blocks:
                history = block.columns[log.histories.name]
                assert isinstance(history, Ragged)
                if len(chosen := np.flatnonzero(history.lengths)):
                    yield block.without([ITEM_NAME]).take(chosen)


class RetrievalTask(HistoryTask):
    """Every row of its log, or every positive one, is an event to predict from the user's earlier ones."""

    model_class = RetrievalModel
    takes_target_means = False
    reads_every_column = False
    _retrieves = True

    @property
    def _on_sequences(self) -> bool:
        """Whether an example is a stretch of a user's events, and not one event."""
        return getattr(self.model, "retrieves", None) == "sequences"

    @property
    def _needs_order(self) -> bool:
        return self._on_sequences

    def check(self, settings: Settings) -> None:
        if (retrieves := getattr(self.model, "retrieves", None)) not in ("events", "sequences"):
            raise JobError(f'a model\'s `retrieves` is "events" or "sequences", not {retrieves!r}')
        super().check(settings)

    def _unused_keys(self) -> dict[str, str]:
        keys = ["id", "weight", "group", "position", "loss", "negatives_kept", "numbers", "pretrained"]
        return dict.fromkeys(keys, f"on {self.name}, which predicts the item of each event")

    def _direction(self, metric: str) -> int:
        return int(top_measure(metric)[0] != "coverage")

    def _stated(self, settings: Settings) -> Stated:
        """A log that says which rows were clicked holds impressions, and only those rows are events."""
        if settings.label is None and settings.features is None:
            others = [
                *settings.ignore,
                *settings.categorical,
                *settings.numeric,
                str(settings.user),
                str(settings.item),
            ]
            settings = settings.model_copy(
                update={"label": infer_clicks(settings.source.raw(), others) or None}
            )
        stated = super()._stated(settings)
        return replace(stated, label=stated.label or [])

    def feature_spec(self, settings: Settings, *, needs_label: bool = True) -> FeatureSpec:
        spec = super().feature_spec(settings, needs_label=False)
        if [each.kind for each in spec.labels] not in ([], ["binary"]):
            raise JobError(
                f"{self.name} takes one label, of 0 or 1; name the values that count with --positive"
            )
        return spec

    def check_labels(self, fit: Fit, source: RawSource) -> None:
        """A log of nothing but clicks is as good as one with no label."""

    def with_events(
        self, settings: Settings, features: FittedFeatures, earlier: FittedFeatures | None
    ) -> FittedFeatures:
        """Also adds the items of the earlier run, and lists those of the joined table."""
        features = super().with_events(settings, features, earlier)
        item = item_output(features)
        items = Items.of(features).grown((item.rows or 0) - first_item_id(features))
        if earlier and earlier.spec.histories and earlier.spec.histories.retrieves:
            known = Items.of(earlier)
            found = features.only([item.name], ids=False).transform(
                {item_column(features): known.names.tolist()}
            )
            places = values_of(found.columns[item.name]).ravel().astype(np.int64) - items.first
            for ours, theirs in zip(items[1:4], known[1:4], strict=True):
                ours[places[places >= 0]] = theirs[places >= 0]
        features = features.with_states(items.to_states())
        if not (join := catalogue_join(features)):
            return features
        written = next(each for each in map(Join.model_validate, settings.join) if each.name == join.name)
        return with_catalogue(features, read_side_table(written, features.spec), settings.ignore)

    def _adjust(self, settings: Settings, features: columns.Features, spec: FeatureSpec) -> None:
        """Keeps the item and the joined tables, which are all that is known when items are retrieved."""
        super()._adjust(settings, features, spec)
        item, joined = str(settings.item), [name for join in spec.joins or () for name in join.columns or ()]
        left_out = {}
        for feature in spec.features:
            if find_name(feature.source, [item]):
                features[feature.name] |= {"min_count": 1, "encoding": "vocabulary"}
            elif not find_name(feature.source, [*settings.categorical, *joined]):
                left_out[feature.source] = features.pop(feature.name, None)
        if others := [
            name for name in left_out if not find_name(name, [str(settings.user), str(settings.time)])
        ]:
            notice(
                f"left out: {', '.join(others)}. Give a user's or an item's features in a table, with --join"
            )

    def rows(self, settings: Settings, rows: TrainingRows) -> TrainingRows:
        return replace(_RetrievalRows.of(rows, settings, rows.features), on_sequences=self._on_sequences)

    def completed(self, rows: TrainingRows, earlier: FittedFeatures | None) -> TrainingRows:
        """Adds each item's name, its number of events, and its exposure."""
        super().completed(rows, earlier)
        histories = rows.features.spec.histories
        assert isinstance(rows, _RetrievalRows) and histories
        items, events, distinct = Items.of(rows.features), 0, 0
        items = items._replace(counts=items.counts.copy(), is_new=items.is_new.copy())
        # Plain numbers may only order each user's own events.
        arrivals, is_dated = (
            Arrivals(len(items.names)),
            (time := rows.features.spec.time) and time.format != ORDER,
        )
        for log in rows.log.by_user():
            places = log.items.astype(np.int64) - items.first
            known, firsts = np.unique(places, return_index=True)
            items.names[known[known >= 0]] = values_of(log.rows.columns[ITEM_NAME])[firsts[known >= 0]]
            is_trained = rows.selection.mask(log.rows, log.is_last) & (places >= 0)
            items.is_new[places[is_trained]] = False
            if is_dated:
                arrivals.add(places[is_trained], log.times[is_trained], log.is_event[is_trained])
            np.add.at(items.counts, places[is_trained & log.is_event & ~log.was_stored], 1)
            events, distinct = events + len(log.events.users), distinct + len(np.unique(log.events.pairs()))
        if (items.names == "").any():
            raise JobError(
                f"the table of {histories.item!r} holds other ids than items; give it one of its own"
            )
        if not rows.size:
            held = ", and then a last one to validate on" if rows.split.selection.get("last") else ""
            raise JobError(
                f"there is nothing to learn from: no {histories.user!r} has one event before another{held}"
            )
        if delisted := len(items.names) - len(items.listed):
            notice(
                f"{delisted:,} of the log's items are not in the table of items, so they are never returned"
            )
        items = items._replace(exposures=arrivals.exposures())
        rows.repeats = 1 - distinct / events
        return rows.with_features(rows.features.with_states(items.to_states()))

    def choices(self, settings: Settings, rows: TrainingRows) -> list[tuple[dict[str, Any], str]]:
        assert isinstance(rows, _RetrievalRows)
        if rows.repeats < _FEW_REPEATS:
            return []
        reason = f"{rows.repeats:.0%} of the events repeat an item of their user's"
        if "exclude_seen" not in settings.model_fields_set:
            notice(f"{reason}, so the metrics don't leave out the items that a user has seen")
        elif settings.exclude_seen:
            notice(f"warning: {reason}, and with `exclude_seen` each of those counts as a miss")
        return [({"exclude_seen": False}, reason)]

    def inputs(self, plan: Settings, features: FittedFeatures, shares: inputs.ClassShares) -> Inputs:
        of_users, of_items = outputs_by_side(plan, features)
        user = features.only([each.of or each.name for each in of_users])
        growth = inputs.growth(plan, user, None)
        fields = [replace(field, growth=growth) for field in inputs.fields(user)]
        dense = inputs.dense_values(plan, user)
        return Inputs(
            fields,
            dense,
            [],
            number_makers=inputs.number_makers(user, dense),
            catalogue=catalogue(features, of_items, self._on_sequences),
        )

    def background(self, model: Any, rows: TrainingRows) -> None:
        return None

    def check_outputs(self, outputs: Outputs, inputs: Inputs) -> None:
        if not outputs.towers.keys() >= {"user", "item"}:
            raise JobError(f"{self.name} must give the towers `user` and `item`, as retrieval_head() does")

    @classmethod
    def evaluate(
        cls,
        model: Any,
        files: Sequence[str],
        metrics: Sequence[str],
        by: str | None,
        report: Path | None,
        reading: Mapping[str, Any],
    ) -> Evaluation:
        """Gives each metric for the most popular items too."""
        from slotgraph.jobs.scoring.report import write_retrieval_report

        alone = "a retrieval model is evaluated by one worker; run it without launch"
        refuse({alone: current_workers().count > 1})
        own = list(metrics or model.validation_metrics)
        every = [*own, *(prefix + metric for prefix in [UNRANKED] * bool(model.ranker) for metric in own)]
        every += [POPULAR + metric for metric in own]
        segments = by_segment(model, files, by, model.columns(own), reading) if by else []
        result = model.evaluate_with_progress(model.dataset(files, **reading), "evaluating", every)
        if report:
            ours, popular = ({metric: result[prefix + metric] for metric in own} for prefix in ("", POPULAR))
            write_retrieval_report(report, model, files, result.examples, ours, popular)
        return Evaluation(result.examples, dict(result), segments)
