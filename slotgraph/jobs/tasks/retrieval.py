"""The task of finding each user's next item among all the items."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from slotgraph.executor.data.columns import Block, values_of
from slotgraph.executor.data.events.catalogue import Items, first_item_id
from slotgraph.executor.data.events.event_log import ITEM_NAME
from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.executor.data.features.infer.drafting import Stated
from slotgraph.executor.data.features.spec import FeatureSpec
from slotgraph.executor.data.records import TEXT
from slotgraph.executor.data.rows import find_name
from slotgraph.executor.distributed.process_group import current_workers, notice
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.features import columns, inputs
from slotgraph.jobs.settings.schema import Settings, refuse
from slotgraph.jobs.source import TrainingRows
from slotgraph.jobs.tasks.catalogue import catalogue, outputs_by_side
from slotgraph.jobs.tasks.click import Evaluation
from slotgraph.jobs.tasks.histories import HistoryTask
from slotgraph.jobs.tasks.log_rows import LogRows
from slotgraph.jobs.tasks.retrieval_model import POPULAR, RetrievalModel, top_measure
from slotgraph.models import Inputs, Outputs


@dataclass(kw_only=True)
class _RetrievalRows(LogRows):
    """An example is an event that has a history or, `on_sequences`, a stretch of a user's events."""

    on_sequences: bool = False
    named = ITEM_NAME

    def _plain_examples(self) -> Iterator[Block]:
        for log in self.log.by_user():
            starts, stops = log.before(rows := self.selection.in_order(log))
            rows = rows[(starts < stops) & log.is_event[rows]]
            blocks = log.sequences(rows) if self.on_sequences else log.examples(rows)
            yield from (block.without([ITEM_NAME]) for block in blocks)


class RetrievalTask(HistoryTask):
    """Every row of its log is an event to predict, from the user's earlier ones."""

    model_class = RetrievalModel
    takes_target_means = False
    reads_every_column = False
    _retrieves = True

    @property
    def _on_sequences(self) -> bool:
        """Whether an example is a stretch of a user's events, and not one event."""
        return getattr(self.model, "retrieves", None) == "sequences"

    def check(self, settings: Settings) -> None:
        if (retrieves := getattr(self.model, "retrieves", None)) not in ("events", "sequences"):
            raise JobError(f'a model\'s `retrieves` is "events" or "sequences", not {retrieves!r}')
        super().check(settings)

    def _unused_keys(self) -> dict[str, str]:
        keys = [
            "label",
            "positive",
            "id",
            "weight",
            "group",
            "loss",
            "negatives_kept",
            "numbers",
            "pretrained",
        ]
        return dict.fromkeys(keys, f"on {self.name}, for which every row is an event to predict")

    def _direction(self, metric: str) -> int:
        return int(top_measure(metric)[0] != "coverage")

    def _stated(self, settings: Settings) -> Stated:
        return replace(super()._stated(settings), label=[])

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
        """Adds the catalogue: each item's name, and its number of events."""
        super().completed(rows, earlier)
        assert isinstance(rows, LogRows) and rows.features.spec.histories
        features, item, user = (
            rows.features,
            rows.features.spec.histories.item,
            rows.features.spec.histories.user,
        )
        size = next(each.rows or 0 for each in features.outputs if each.name == item)
        names, counts, first = np.full(size, "", TEXT), np.zeros(size, np.int64), first_item_id(features)
        if earlier and earlier.spec.histories and earlier.spec.histories.retrieves:
            known, column = Items.of(earlier), next(iter(features.columns_of(item)))
            found = features.only([item], ids=False).transform({column: known.names.tolist()})
            ids = values_of(found.columns[item]).ravel()
            names[ids], counts[ids] = known.names, known.counts
        for log in rows.log.by_user():
            ids, places = np.unique(log.items, return_index=True)
            names[ids] = values_of(log.rows.columns[ITEM_NAME])[places]
            own = rows.selection.in_order(log)
            np.add.at(counts, log.items[own[~log.was_stored[own]]], 1)
        if (names[first:] == "").any():
            raise JobError(f"the table of {item!r} holds other ids than items; give it one of its own")
        if not rows.size:
            held = ", and then a last one to validate on" if rows.split.selection.get("last") else ""
            raise JobError(f"there is nothing to learn from: no {user!r} has one event before another{held}")
        return rows.with_features(
            features.with_states(Items(first, names[first:], counts[first:]).to_states())
        )

    def inputs(self, plan: Settings, features: FittedFeatures, shares: inputs.ClassShares) -> Inputs:
        of_users, of_items = outputs_by_side(plan, features)
        user = features.only([each.of or each.name for each in of_users])
        growth = inputs.growth(plan, user, None)
        fields = [replace(field, growth=growth) for field in inputs.fields(user)]
        dense = inputs.dense_values(plan, user)
        return Inputs(fields, dense, [], catalogue=catalogue(features, of_items, self._on_sequences))

    def check_outputs(self, outputs: Outputs, inputs: Inputs) -> None:
        if outputs.towers.keys() != {"user", "item"}:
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
        refuse({"--by is for a model with labels": by, alone: current_workers().count > 1})
        own = list(metrics or model.validation_metrics)
        every = [*own, *(POPULAR + metric for metric in own)]
        result = model.evaluate_with_progress(model.dataset(files, **reading), "evaluating", every)
        if report:
            ours, popular = ({metric: result[prefix + metric] for metric in own} for prefix in ("", POPULAR))
            write_retrieval_report(report, model, files, result.examples, ours, popular)
        return Evaluation(result.examples, dict(result))
