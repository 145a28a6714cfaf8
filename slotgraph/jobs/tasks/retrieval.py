"""A retrieval model, which is evaluated by where each event's item stands among all the items."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from slotgraph.executor.data.columns import Block
from slotgraph.executor.data.dataset import Dataset
from slotgraph.executor.data.features.catalogue import Items
from slotgraph.executor.data.features.event_log import EventDataset
from slotgraph.executor.data.in_memory import InMemoryDataset
from slotgraph.executor.metrics.search import NONE, most_popular
from slotgraph.executor.serving.retrieval import best_or_popular
from slotgraph.executor.training.dataset_pass import PassResult, Progress, StepInfo
from slotgraph.jobs.scoring.measures import top_measure
from slotgraph.jobs.scoring.model import Model

USUAL_METRICS = ("ndcg@10", "recall@10", "coverage@10")
POPULAR = "popular/"  # before the name of a metric that the most popular items have
_MOST_VALIDATION_SCORES = 2_000_000_000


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


@dataclass
class RetrievalModel(Model):
    """Its datasets with labels are of the events to predict: by default, each user's last."""

    @cached_property
    def items(self) -> Items:
        return Items.of(self.features)

    @property
    def validation_metrics(self) -> list[str]:
        return list(
            dict.fromkeys([*(self.notes.metrics or USUAL_METRICS), *filter(None, [self.notes.stop_on])])
        )

    def merit(self, values: Mapping[str, float]) -> float:
        return values[self.notes.stop_on or self.validation_metrics[0]]

    def dataset(
        self, data: Any, *, labels: bool = True, period: tuple[float, float] | None = None, **reading: Any
    ) -> Dataset:
        reading = {"last": labels and not period} | reading
        return super().dataset(data, labels=labels, period=period, **reading)

    def sampled(self, dataset: Dataset) -> Dataset:
        """Evenly spaced events, where scoring all the items for each would take too long in every epoch."""
        assert isinstance(dataset, EventDataset)
        examples = dataset.examples
        step = -(-examples.size * len(self.items.names) // _MOST_VALIDATION_SCORES)
        return (
            dataset
            if step == 1
            else EventDataset(examples.log.examples(examples.rows[::step]), self.batch_size)
        )

    def _item_vectors(self) -> np.ndarray:
        assert self.features.spec.histories
        ids, dataset = self.items.first + np.arange(len(self.items.names))[:, None], InMemoryDataset()
        dataset.init(self.batch_size)
        dataset.load_into_memory(Block({self.features.spec.histories.item: ids}, len(ids)))
        return self.executor.infer_from_dataset(
            self.program, dataset, [self.notes.towers["item"]], collect=True
        ).outputs[0]

    def evaluate(
        self,
        dataset: Dataset,
        callback: Progress | None = None,
        *,
        metrics: Sequence[str] | None = None,
        negatives_kept: float = 1.0,
        popular: bool = False,
    ) -> PassResult:
        """With `popular`, the same metrics follow for the most popular items."""
        assert isinstance(dataset, EventDataset)
        metrics, examples, items = metrics or self.validation_metrics, dataset.examples, self.items
        k, vectors, excludes = (
            max(top_measure(metric)[1] for metric in metrics),
            self._item_vectors(),
            self.notes.exclude_seen,
        )
        tallies = {prefix: _TopItems(len(vectors), k) for prefix in ("", POPULAR)[: 1 + popular]}

        def add(step: StepInfo) -> None:
            (users,) = step.fetches
            own = slice(step.examples - len(users), step.examples)
            seen = examples.earlier.take(own).of(examples.log.events.items)
            seen, targets = (
                replace(seen, values=seen.values - items.first),
                examples.log.items[examples.rows[own]] - items.first,
            )
            tallies[""].add(best_or_popular(items, vectors, users, seen, k, excludes).items, targets)
            if popular:
                tallies[POPULAR].add(
                    most_popular(items.counts, len(users), k, seen if excludes else None), targets
                )
            if callback:
                callback(step)

        result = self.executor.infer_from_dataset(
            self.program, dataset, [self.notes.towers["user"]], callback=Progress(add)
        )
        result.clear()
        result.update(
            {prefix + metric: tally.value(metric) for prefix, tally in tallies.items() for metric in metrics}
        )
        return result


def of_its_kind(model: Model) -> Model:
    """As a RetrievalModel, if it is one."""
    if not (model.features.spec.histories and model.features.spec.histories.retrieves):
        return model
    return RetrievalModel(**{each.name: getattr(model, each.name) for each in fields(Model)})
