"""A retrieval model, which is evaluated by where each event's item stands among all the items."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from slotgraph.executor.data.columns import Block
from slotgraph.executor.data.datasets.dataset import Dataset
from slotgraph.executor.data.events.catalogue import Items
from slotgraph.executor.data.events.event_log import EventDataset
from slotgraph.executor.data.features.fit.fitting import Period
from slotgraph.executor.metrics.search import NONE, most_popular
from slotgraph.executor.serving.retrieval import best_or_popular
from slotgraph.executor.training.dataset_pass import PassResult, Progress, StepInfo
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.scoring.measures import Target
from slotgraph.jobs.tasks.click import in_memory
from slotgraph.jobs.tasks.histories import HistoryModel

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


class RetrievalModel(HistoryModel):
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

    def _dataset(self, data: Any, labels: bool, period: Period, **reading: Any) -> EventDataset:
        reading.setdefault("last", labels and not period)
        return super()._dataset(data, labels, period, **reading)

    def validation_dataset(self, **arguments: Any) -> Dataset:
        """Takes evenly spaced events, where scoring all the items for each would take too long."""
        dataset = self.dataset(**arguments)
        assert isinstance(dataset, EventDataset)
        examples = dataset.examples
        step = -(-examples.size * len(self.items.names) // _MOST_VALIDATION_SCORES)
        return EventDataset(examples.log.examples(examples.rows[::step]), self.batch_size)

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
        assert isinstance(dataset, EventDataset) and negatives_kept == 1
        metrics, examples, items = metrics or self.validation_metrics, dataset.examples, self.items
        k = max(top_measure(metric.removeprefix(POPULAR))[1] for metric in metrics)
        vectors, excludes = self._item_vectors(), self.notes.exclude_seen
        ours, popular = _TopItems(len(vectors), k), _TopItems(len(vectors), k)

        def add(step: StepInfo) -> None:
            (users,) = step.fetches
            own = slice(step.examples - len(users), step.examples)
            seen = examples.earlier.take(own).of(examples.log.events.items)
            seen = replace(seen, values=seen.values - items.first)
            targets = examples.log.items[examples.rows[own]] - items.first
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
