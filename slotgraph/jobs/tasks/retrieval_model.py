"""A retrieval model, which is evaluated by where each event's item stands among all the items."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from slotgraph.executor.data.columns import Block, Ragged, values_of
from slotgraph.executor.data.datasets.computed import ComputedDataset
from slotgraph.executor.data.datasets.dataset import Dataset
from slotgraph.executor.data.events.catalogue import Items
from slotgraph.executor.data.events.event_log import SEEN
from slotgraph.executor.data.events.replay import Log, Selection
from slotgraph.executor.data.features.fit.fitting import Period
from slotgraph.executor.metrics.search import NONE, most_popular
from slotgraph.executor.serving.retrieval import best_or_popular
from slotgraph.executor.training.dataset_pass import PassResult, Progress, StepInfo
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.scoring.measures import Target
from slotgraph.jobs.scoring.model import NO_LAST_EVENTS, Model
from slotgraph.jobs.source import ALL_ROWS
from slotgraph.jobs.tasks.click import in_memory

USUAL_METRICS = ("ndcg@10", "recall@10", "coverage@10")
POPULAR = "popular/"  # before the name of a metric that the most popular items have
_MOST_ITEMS, _MOST_VALIDATION_SCORES = 10_000, 2_000_000_000


def top_measure(name: str) -> tuple[str, int]:
    """Splits a metric of the best K items into its name and K."""
    base, _, k = name.partition("@")
    if base not in ("recall", "ndcg", "coverage") or not k.isdecimal() or not 0 < int(k) <= _MOST_ITEMS:
        raise JobError(
            f"a retrieval model's metrics are recall@K, ndcg@K and coverage@K, "
            f"with K up to {_MOST_ITEMS:,}, not {name!r}"
        )
    return base, int(k)


class _TopItems:
    """Adds up the metrics of lists of best items."""

    def __init__(self, size: int, k: int) -> None:
        self._hits, self._events = np.zeros(k, np.int64), 0
        self._best_places = np.full(size, k)  # of each item, in any list

    def add(self, best: np.ndarray, targets: np.ndarray) -> None:
        is_item = best != NONE
        self._hits[: best.shape[1]] += (is_item & (best == targets[:, None])).sum(0)
        self._events += len(targets)
        np.minimum.at(self._best_places, best[is_item], np.nonzero(is_item)[1])

    def value(self, metric: str) -> float:
        base, k = top_measure(metric)
        if base == "coverage":
            return float(np.mean(self._best_places < k))
        gains = 1 / np.log2(np.arange(k) + 2) if base == "ndcg" else np.ones(k)
        return float(self._hits[:k] @ gains / self._events)


class RetrievalModel(Model):
    """A model that is evaluated on the events of a period, or else on each user's last."""

    @property
    def targets(self) -> list[Target]:
        raise JobError("a retrieval model has no labels; use `slotgraph eval` for its metrics")

    @property
    def calibration_metrics(self) -> list[str]:
        return []

    def shown(self, metrics: Sequence[str]) -> list[str]:
        return list(metrics)

    @cached_property
    def items(self) -> Items:
        return Items.of(self.features)

    @property
    def validation_metrics(self) -> list[str]:
        stop_on = [self.notes.stop_on] if self.notes.stop_on else []
        return list(dict.fromkeys([*(self.notes.metrics or USUAL_METRICS), *stop_on]))

    def merit(self, values: Mapping[str, float]) -> float:
        return values[self.notes.stop_on or self.validation_metrics[0]]

    def _dataset(
        self,
        data: Any,
        labels: bool,
        period: Period,
        *,
        last: bool = True,
        most_scores: float = math.inf,
        **reading: Any,
    ) -> Dataset | ComputedDataset:
        """To be evaluated, events come with all the items that their user has seen, in any order."""
        if not labels:
            return super()._dataset(data, labels, period, **reading)
        selection = Selection(reading.pop("rows", ALL_ROWS), period, None if period else last)
        log = Log(self.features.for_prediction(), data, **reading)
        if not (size := sum(len(selection.in_order(each)) for each in log.by_user())):
            raise JobError(NO_LAST_EVENTS)
        step = max(math.ceil(size * len(self.items.names) / most_scores), 1)

        def blocks() -> Iterator[Block]:
            for each in log.by_user():
                yield from each.examples(selection.in_order(each)[::step], with_seen=True)

        return ComputedDataset(blocks, self.batch_size, log.fingerprint, log.summary)

    def validation_dataset(self, **arguments: Any) -> Dataset | ComputedDataset:
        """Takes evenly spaced events, where scoring all the items for each would take too long."""
        return self.dataset(**arguments, most_scores=_MOST_VALIDATION_SCORES)

    def _item_vectors(self) -> np.ndarray:
        assert self.features.spec.histories
        ids = self.items.first + np.arange(len(self.items.names))[:, None]
        dataset = in_memory(Block({self.features.spec.histories.item: ids}, len(ids)), self.batch_size)
        return self.collect(dataset, [self.notes.towers["item"]])[0]

    def evaluate(
        self,
        dataset: Any,
        callback: Progress | None = None,
        *,
        metrics: Sequence[str] | None = None,
        negatives_kept: float = 1.0,
    ) -> PassResult:
        """Ranks all the items for each event. A metric that starts with POPULAR goes by their counts."""
        assert self.features.spec.histories and negatives_kept == 1
        metrics, items, item = (
            metrics or self.validation_metrics,
            self.items,
            self.features.spec.histories.item,
        )
        k = max(top_measure(metric.removeprefix(POPULAR))[1] for metric in metrics)
        vectors, excludes = self._item_vectors(), self.notes.exclude_seen
        ours, popular = _TopItems(len(vectors), k), _TopItems(len(vectors), k)

        def add(step: StepInfo) -> None:
            (users,) = step.fetches
            seen, targets = step.batch[SEEN], values_of(step.batch[item]).ravel() - items.first
            assert isinstance(seen, Ragged)
            seen = replace(seen, values=seen.values - items.first)
            ours.add(best_or_popular(items, vectors, users, seen, k, excludes).items, targets)
            if any(metric.startswith(POPULAR) for metric in metrics):
                popular.add(most_popular(items.counts, len(users), k, seen if excludes else None), targets)
            if callback:
                callback(step)

        fetches = [self.notes.towers["user"]]
        result = self.executor.infer_from_dataset(self.program, dataset, fetches, callback=Progress(add))
        result.clear()
        for metric in metrics:
            result[metric] = (popular if metric.startswith(POPULAR) else ours).value(
                metric.removeprefix(POPULAR)
            )
        return result
