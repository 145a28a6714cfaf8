"""Measures a served model on live events: it scores a sample first, and then waits for their labels."""

import heapq
import itertools
import math
import time
from collections import OrderedDict, deque
from typing import Any, NamedTuple

import numpy as np

from slotgraph.executor.data.columns import Block, values_of
from slotgraph.executor.data.events.event_log import EVENT_ID
from slotgraph.executor.data.features.log_spec import seconds_in
from slotgraph.executor.data.features.plan.cells import MISSING_KEY
from slotgraph.executor.data.features.plan.reference import KNOWN_LABEL, TIME
from slotgraph.executor.serving.scorer import Scorer
from slotgraph.graph.errors import DataError
from slotgraph.server.traffic import lacking

_ROWS_EACH_SECOND, _RATE_SECONDS = 200, 10.0
_MOST_WAITING, _RECENT_ROWS = 1 << 16, 20_000
_LEAST_WAIT_SECONDS = 300.0


class Scored(NamedTuple):
    """Some of a batch's events, by their places in it, with their scores."""

    places: np.ndarray
    scores: np.ndarray


class Quality(NamedTuple):
    """A model's measures on recent events."""

    examples: int
    log_loss: float
    copc: float  # clicks over predicted clicks


def _column(events: Block, name: str) -> np.ndarray:
    return values_of(events.columns[name]).ravel()


class LiveQuality:
    """The log loss and the calibration of a model's first label, if that is binary.

    An event that comes without its label counts once the label delay is over, whenever its click comes.
    Otherwise clicks, which are known sooner, would be too many.
    """

    def __init__(self, model: Scorer) -> None:
        assert model.features
        spec, self._model, self._random = model.features.spec, model, np.random.default_rng()
        labels = [each.name for each in spec.labels[:1] if each.kind == "binary"]
        self._output = next((name for name in labels if name in model.artifact.output_names), None)
        delay = seconds_in(next(each.label_delay for each in (spec.counters, spec.histories) if each) or "0")
        self._wait, self._unsent = max(delay, _LEAST_WAIT_SECONDS), model.needed_columns
        self._arrived, self._arrived_at, self._has_labels = 0.0, time.monotonic(), False
        self._sampled: dict[int, list[float]] = {}  # each one's score and label, by its id or a negative key
        self._keys = itertools.count(-1, -1)
        self._waiting: list[tuple[float, int]] = []  # a heap of the times and ids of those without a label
        self._recent: deque[int] = deque()
        self._clicks: OrderedDict[int, None] = OrderedDict()  # the latest, which may precede their events

    def _share(self, size: int) -> float:
        """Returns the share to sample. It ignores this batch, whose size may depend on its labels."""
        now = time.monotonic()
        earlier = self._arrived * math.exp((self._arrived_at - now) / _RATE_SECONDS)
        self._arrived, self._arrived_at = earlier + size, now
        room = 1 - len(self._waiting) / _MOST_WAITING
        return room * min(1, _ROWS_EACH_SECOND * _RATE_SECONDS / (earlier + 1))

    def score(self, rows: list[Any], events: Block) -> Scored | None:
        """Scores a sample, unless events lack some of the model's columns, which would understate it."""
        if not self._output:
            return None
        is_chosen = self._random.random(events.size) < self._share(events.size)
        places = np.flatnonzero(is_chosen & ~np.isnan(_column(events, TIME)))
        chosen = [rows[at] for at in places]
        self._unsent = self._unsent and lacking(self._unsent, chosen)
        try:
            if chosen and not self._unsent:
                return Scored(places, self._model.predict(chosen)[self._output].ravel())
        except DataError:
            pass
        return None

    def add(self, events: Block, scored: Scored | None, is_counted: np.ndarray) -> None:
        if not self._output or self._unsent:
            return
        times, labels, ids = (_column(events, name) for name in (TIME, KNOWN_LABEL, EVENT_ID))
        ids = ids.view(np.uint64)
        self._has_labels = self._has_labels or not np.isnan(labels).all()
        for at, score in zip(*(each.tolist() for each in scored), strict=True) if scored else ():
            id, label = int(ids[at]), labels[at]
            if not is_counted[at] or id in self._sampled or (id == MISSING_KEY and np.isnan(label)):
                continue
            id = next(self._keys) if id == MISSING_KEY else id
            self._sampled[id] = [score, float(label > 0 or id in self._clicks)]
            if np.isnan(label):
                heapq.heappush(self._waiting, (float(times[at]), id))
            else:
                self._recent.append(id)
        for id in ids[(labels > 0) & (ids != MISSING_KEY) & ~is_counted].tolist():
            if id in self._sampled:
                self._sampled[id][1] = 1.0
            else:
                self._clicks[id] = None
        due = self._model.watermark - self._wait
        while self._waiting and self._waiting[0][0] <= due:
            self._recent.append(heapq.heappop(self._waiting)[1])
        while len(self._recent) > _RECENT_ROWS:
            del self._sampled[self._recent.popleft()]
        while len(self._clicks) > _MOST_WAITING:
            self._clicks.popitem(last=False)

    def recent(self) -> Quality | None:
        """Another thread may be adding events meanwhile."""
        entries = list(filter(None, map(self._sampled.get, list(self._recent))))
        if not (self._has_labels and entries):
            return None
        scores, labels = np.array(entries).T
        chances = np.where(labels > 0, scores, 1 - scores).clip(1e-7)
        return Quality(len(scores), float(-np.log(chances).mean()), float(labels.sum() / scores.sum()))
