"""A server's Prometheus metrics."""

import contextlib
import os
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest, multiprocess
from prometheus_client.core import GaugeMetricFamily

from slotgraph.executor.data.columns import values_of
from slotgraph.executor.serving.drift import count_values
from slotgraph.executor.serving.limits import TooLarge, raw_items
from slotgraph.executor.serving.scorer import Scorer
from slotgraph.server.loading import Loaded
from slotgraph.server.settings import METRICS_VARIABLE

_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_SAMPLE_ROWS, _RECENT_ROWS = 32, 2000
_SAMPLE_ITEMS = 1 << 16  # of a context, times the rows that it is copied into
_SAMPLING_SHARE, _SAMPLING_BURST = 0.01, 0.05  # of the time, and the most seconds that can be saved up


class _RecentMeans:
    """A gauge of means, in which a row's weight falls to 1/e as another _RECENT_ROWS are added."""

    def __init__(self, name: str, help: str, label: str, registry: CollectorRegistry) -> None:
        self._gauge = Gauge(name, help, [label], registry=registry, multiprocess_mode="mostrecent")
        self._sums: defaultdict[str, tuple[float, float]] = defaultdict(lambda: (0.0, 0.0))

    def add(self, label: str, total: float, count: int, rows: int) -> None:
        kept = (1 - 1 / _RECENT_ROWS) ** rows
        earlier_total, earlier_count = self._sums[label]
        total, weight = self._sums[label] = kept * earlier_total + total, kept * earlier_count + count
        self._gauge.labels(label).set(total / weight if weight else 0)


class Monitor:
    """Counts every request, and samples as many for drift as 1% of the time allows."""

    def __init__(self, serving: Callable[[], Loaded]) -> None:
        self._serving, registry = serving, CollectorRegistry()
        self._seconds = Histogram(
            "slotgraph_request_seconds", "Time to answer", ["route"], buckets=_SECONDS, registry=registry
        )
        self._errors = Counter(
            "slotgraph_errors", "Requests that were refused or failed", ["route", "status"], registry=registry
        )
        self.batch_rows = Histogram(
            "slotgraph_batch_rows",
            "Rows that were scored at once",
            buckets=[2**power for power in range(14)],
            registry=registry,
        )
        self.loads = Counter(
            "slotgraph_model_loads", "Attempts to load a model or a delta", ["result"], registry=registry
        )
        self._scores = _RecentMeans("slotgraph_mean_score", "Of recent rows", "output", registry)
        self._missing = _RecentMeans("slotgraph_missing_share", "Of recent values", "feature", registry)
        self._unseen = _RecentMeans("slotgraph_unseen_share", "Of recent values", "feature", registry)
        self._latencies: dict[str, Any] = {}
        self._next_sample = 0.0
        if METRICS_VARIABLE in os.environ:
            multiprocess.MultiProcessCollector(registry := CollectorRegistry())
        registry.register(self)
        self._registry = registry
        for result in ("loaded", "failed"):
            self.loads.labels(result)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        version, followers, saved_at, *_ = self._serving()
        age = GaugeMetricFamily("slotgraph_model_age_seconds", "Since the model was saved", labels=["model"])
        age.add_metric([version.model.artifact.identity], time.time() - saved_at)
        yield age
        if (model := version.event_takers[0]).takes_events:
            seconds = time.time() - model.watermark
            yield GaugeMetricFamily("slotgraph_state_age_seconds", "Since the latest event happened", seconds)
        if not followers:
            return
        events = GaugeMetricFamily("slotgraph_events", "Since the model's watermark", labels=["result"])
        for result, count in followers[0].counts.items():
            events.add_metric([result], count)
        yield events
        if quality := followers[0].quality.recent():
            for name, value in quality._asdict().items():
                yield GaugeMetricFamily(f"slotgraph_live_{name}", "Of recent events with labels", value)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def answered(self, route: str, status: int, seconds: float) -> None:
        if status >= 400:
            self._errors.labels(route, status).inc()
            return
        if route not in self._latencies:
            self._latencies[route] = self._seconds.labels(route)
        self._latencies[route].observe(seconds)

    def sample(
        self,
        model: Scorer,
        rows: list[Any],
        outputs: Mapping[str, Any],
        context: Mapping[str, Any] | None = None,
    ) -> None:
        started = time.monotonic()
        if started < self._next_sample or not rows:
            return
        count = min(len(rows), _SAMPLE_ROWS, 1 + _SAMPLE_ITEMS // (1 + raw_items(context)))
        some = [{**(context or {}), **row} for row in random.sample(rows, count)]
        # A context that ranking read only once may exceed the limit when it is copied into each row.
        with contextlib.suppress(TooLarge):
            for name, counts in count_values(model, some).items():
                self._missing.add(name, counts.missing, counts.values, len(some))
                self._unseen.add(name, counts.unseen, counts.values, len(some))
        for name, output in outputs.items():
            if (values := values_of(output)).size:
                self._scores.add(name, float(np.mean(values)) * len(some), len(some), len(some))
        earliest = max(self._next_sample, started - _SAMPLING_BURST / _SAMPLING_SHARE)
        self._next_sample = earliest + (time.monotonic() - started) / _SAMPLING_SHARE
