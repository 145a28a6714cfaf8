"""A retrieval model, which is evaluated by where each event's item stands among all the items."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from slotgraph.executor.data.columns import Batch, Block, Ragged, values_of
from slotgraph.executor.data.datasets.computed import ComputedDataset
from slotgraph.executor.data.datasets.dataset import Dataset
from slotgraph.executor.data.events.catalogue import Items, item_column, item_output
from slotgraph.executor.data.events.event_log import ITEM_KEY, SEEN
from slotgraph.executor.data.events.replay import ORDINAL, Log, Selection
from slotgraph.executor.data.features.fit.fitting import Period
from slotgraph.executor.data.features.log_spec import USER_KEY
from slotgraph.executor.export.artifact import Artifact
from slotgraph.executor.metrics.search import NONE
from slotgraph.executor.metrics.sums import Mean
from slotgraph.executor.serving.retrieval.search import ItemSearch, can_be_placed
from slotgraph.executor.serving.retrieval.second_stage import USUAL_CANDIDATES
from slotgraph.executor.training.reports import PassResult, Progress
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.scoring.measures import Column, Target
from slotgraph.jobs.scoring.model import NO_LAST_EVENTS, Itemised, Model
from slotgraph.jobs.scoring.two_stages import ranked_again
from slotgraph.jobs.source import ALL_ROWS
from slotgraph.jobs.tasks.click import in_memory

if TYPE_CHECKING:  # it imports JAX, which scoring does without
    from slotgraph.executor.training.dataset_pass import StepInfo
USUAL_METRICS = ("ndcg@10", "recall@10", "coverage@10")
# The prefixes of a metric of the most popular items, and of retrieval without its ranker.
POPULAR, UNRANKED = "popular/", "retrieval/"
_TARGET = Target("item", "rank", None)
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


def _split(metric: str) -> tuple[str, str]:
    prefix = next((each for each in (POPULAR, UNRANKED) if metric.startswith(each)), "")
    return prefix, metric.removeprefix(prefix)


def _gains(metric: str, best: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Returns each event's recall or NDCG."""
    base, k = top_measure(metric)
    hits = (best[:, :k] == targets[:, None]) & (targets[:, None] != NONE)
    return hits @ (1 / np.log2(np.arange(hits.shape[1]) + 2) if base == "ndcg" else np.ones(hits.shape[1]))


@dataclass
class _Events(ComputedDataset):
    """Events to retrieve items for, with the log that a ranker reads again."""

    log: tuple[Any, Mapping[str, Any], int] = (None, {}, 0)  # its data, how that is read, and its rows


@dataclass
class RetrievalModel(Model):
    """A model that is evaluated on the events of a period, or else on each user's last."""

    ranker: Artifact | None = None  # that orders its candidates
    candidates: int = USUAL_CANDIDATES
    baseline_name = "the most popular items"

    @property
    def targets(self) -> list[Target]:
        return [_TARGET]

    @property
    def calibration_metrics(self) -> list[str]:
        return []

    @property
    def segment_metrics(self) -> list[str]:
        return []

    def columns(self, metrics: Sequence[str] | None = None) -> dict[str, Column]:
        """Returns the metrics that each event has a value of, as coverage has none."""
        names = self.validation_metrics if metrics is None else metrics
        return {
            name: Column(_TARGET, name) for name in names if top_measure(_split(name)[1])[0] != "coverage"
        }

    def labels_in(self, batch: Batch, label: str) -> np.ndarray:
        return values_of(batch[ITEM_KEY]).ravel()

    def groups_in(self, batch: Batch) -> np.ndarray:
        return values_of(batch[USER_KEY]).ravel()

    def baseline_metric(self, target: Target) -> str:
        return next(iter(self.columns()), USUAL_METRICS[0])

    def baseline(self, target: Target, own: Itemised, labels: np.ndarray) -> Itemised:
        return own._replace(operands={"value": own.operands[POPULAR]})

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
        last: bool = False,
        most_scores: float = math.inf,
        **reading: Any,
    ) -> Dataset | ComputedDataset:
        """To be evaluated, events come with all the items that their user has seen, in any order.

        `last` asks for the events that a job held out. Otherwise new users count too, so that every
        model is evaluated on the same events.
        """
        if not labels:
            return super()._dataset(data, labels, period, **reading)
        selection = Selection(reading.pop("rows", ALL_ROWS), period, None if period else True, last)
        log = Log(self.features.for_prediction(), data, **reading)
        if not (size := sum(len(selection.in_order(each)) for each in log.by_user())):
            raise JobError(NO_LAST_EVENTS)
        step = max(math.ceil(size * len(self.items.names) / most_scores), 1)

        def blocks() -> Iterator[Block]:
            for each in log.by_user():
                yield from each.examples(selection.in_order(each)[::step], with_seen=True)

        return _Events(blocks, self.batch_size, log.fingerprint, log.summary, (data, reading, log.size))

    def validation_dataset(self, **arguments: Any) -> Dataset | ComputedDataset:
        """Takes evenly spaced events, where scoring all the items for each would take too long."""
        return self.dataset(**arguments, most_scores=_MOST_VALIDATION_SCORES)

    def _item_vectors(self, ids: np.ndarray) -> np.ndarray:
        dataset = in_memory(Block({item_output(self.features).name: ids[:, None]}, len(ids)), self.batch_size)
        return self.collect(dataset, [self.notes.towers["item"]])[0]

    def _rank(
        self,
        dataset: _Events,
        metrics: Sequence[str],
        receive: Callable[[Batch, dict[str, np.ndarray], np.ndarray], object],
        callback: Progress | None = None,
    ) -> PassResult:
        """Hands over each batch, its lists of best items by their metrics' prefixes, and its own items."""
        k = max(top_measure(_split(metric)[1])[1] for metric in metrics)
        search, waiting = ItemSearch(self.features, self._item_vectors), []
        placing = self.feeds_of([self.notes.towers["new_user"]]) if "new_user" in self.notes.towers else []
        attributes = [each for each in self.features.outputs if each.name in placing]

        def add(step: "StepInfo") -> None:
            (users,), batch, seen = step.fetches, step.batch, step.batch[SEEN]
            assert isinstance(seen, Ragged)
            excluded = search.places_of(seen) if self.notes.exclude_seen else None
            is_placed = can_be_placed(seen, {each.name: batch[each.name] for each in attributes}, attributes)
            best = search.best(
                users, is_placed, max(k, self.candidates) if self.ranker else k, excluded
            ).items
            lists = dict.fromkeys(["", UNRANKED], best.astype(np.int32))
            if any(metric.startswith(POPULAR) for metric in metrics):
                lists[POPULAR] = search.popular(len(users), k, excluded)
            targets = search.places[values_of(batch[item_output(self.features).name]).ravel()]
            waiting.append((batch, lists, targets)) if self.ranker else receive(batch, lists, targets)
            if callback:
                callback(step)

        fetches = [self.notes.towers["user"]]
        result = self.executor.infer_from_dataset(self.program, dataset, fetches, callback=Progress(add))
        if self.ranker:
            rows = np.concatenate([values_of(batch[ORDINAL]).ravel() for batch, _, _ in waiting])
            best = np.concatenate([lists[""] for _, lists, _ in waiting])
            best = ranked_again(self.ranker, search, item_column(self.features), rows, best, *dataset.log)
            for batch, lists, targets in waiting:
                receive(batch, lists | {"": best[: len(targets)]}, targets)
                best = best[len(targets) :]
        return result

    def evaluate(
        self,
        dataset: Any,
        callback: Progress | None = None,
        *,
        metrics: Sequence[str] | None = None,
        negatives_kept: float = 1.0,
    ) -> PassResult:
        """Ranks all the listed items for each event."""
        metrics = metrics or self.validation_metrics
        means = {name: Mean() for name in self.columns(metrics)}
        # The last place stands for NONE.
        is_returned = {
            name: np.zeros(len(self.items.listed) + 1, bool) for name in metrics if name not in means
        }

        def add(batch: Batch, lists: dict[str, np.ndarray], targets: np.ndarray) -> None:
            for name in metrics:
                prefix, metric = _split(name)
                if name in means:
                    means[name].add({"value": _gains(metric, lists[prefix], targets)})
                else:
                    is_returned[name][lists[prefix][:, : top_measure(metric)[1]]] = True

        result = self._rank(dataset, metrics, add, callback)
        result.clear()
        result.update(
            {
                name: means[name].value() if name in means else float(is_returned[name][:-1].mean())
                for name in metrics
            }
        )
        return result

    def itemise(
        self,
        dataset: Any,
        receive: Callable[[Batch, dict[str, Itemised]], object],
        *,
        metrics: Sequence[str] | None = None,
        negatives_kept: float = 1.0,
    ) -> None:
        """Each event's value comes with the one that the most popular items would have."""
        if not (names := list(self.columns(metrics))):
            raise JobError("coverage has no value for one event; name recall@K or ndcg@K with --metric")

        def hand_over(batch: Batch, lists: dict[str, np.ndarray], targets: np.ndarray) -> None:
            roles = {"value": lists[""], POPULAR: lists[POPULAR]}
            gains = {
                name: {role: _gains(name, each, targets) for role, each in roles.items()} for name in names
            }
            receive(batch, {name: Itemised(Mean, own) for name, own in gains.items()})

        self._rank(dataset, [POPULAR + name for name in names], hand_over)
