"""Scores rows with a saved model. `eval`, `predict`, the Predictor and the server all go through here.

On a CPU the native scorer runs the whole model, as it does for C, and JAX is never imported. XLA runs the
dense ops on an accelerator, for a user's own JAX function, and where there is no native core.
"""

import contextlib
import math
import time
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from slotgraph.executor import native
from slotgraph.executor.data.columns import Block, check_scores
from slotgraph.executor.data.events.event_log import event_features
from slotgraph.executor.data.events.histories import Events, exact_times
from slotgraph.executor.data.python.feeds import block_from_feed, check_dicts, columns_by_name, name_of
from slotgraph.executor.data.rows import find_name
from slotgraph.executor.export.artifact import Artifact
from slotgraph.executor.export.native.model import describe_features, describe_ops
from slotgraph.executor.export.native.program import NotNative
from slotgraph.executor.serving.limits import LimitedFeatures
from slotgraph.executor.serving.native_scorer import NativeFailure, error_for, naming_rows, native_scorer
from slotgraph.executor.serving.sizes import Compiling
from slotgraph.executor.system.accelerators import has_accelerator
from slotgraph.graph.errors import DataError, ProgramError, suggestion
from slotgraph.graph.ir import Graph
from slotgraph.graph.types import Declared

if TYPE_CHECKING:
    from slotgraph.executor.serving.xla_program import XlaProgram

NO_FEATURES = "This model has no features, so it cannot read raw rows; save it with `features` for that"


class Observed(NamedTuple):
    """What became of some events."""

    counted: int
    repeated: int  # their ids were known, or they only gave a label
    too_old: int  # they are before the model's watermark, or before the ids that it remembers


class Scorer:
    """One version of a model, from raw rows or feeds to outputs. It is thread-safe."""

    def __init__(self, artifact: Artifact, compiling: Compiling, earlier: "Scorer | None" = None) -> None:
        """Reuses what XLA compiled for the `earlier` version, where it can."""
        self.artifact, self.compiling = artifact, compiling
        self.features = artifact.features and artifact.features.for_prediction()
        described: dict[str, Any] = {}
        if native.core() and not has_accelerator():
            with contextlib.suppress(NotNative):
                described = describe_ops(artifact)
        self._xla: XlaProgram | None = None
        if described:
            self.mixes_examples: bool = described["program"]["mixes_examples"]
            self._feeds = [
                Declared(each["name"], artifact.graph.types[each["name"]])
                for each in described["program"]["feeds"]
            ]
        else:
            from slotgraph.executor.serving import xla_program

            self._xla = xla_program.XlaProgram(artifact, compiling, earlier._xla if earlier else None)
            self.mixes_examples = self._xla.mixes_examples
        self._reads_rows = bool(described and self.features)
        if self.features and native.core():
            described |= describe_features(self.features)
        self._native: Any = native_scorer(described, compiling.most_items) if described else None
        self.takes_events = "events" in described
        self.stored_watermark: float = self.features.watermark if self.features else -math.inf
        if self.features and self.takes_events:
            self.features = self.features.with_live_events(self._from_events)
        self.limited = self.features and LimitedFeatures(self.features, compiling.most_items)

    def part(self, graph: Graph, earlier: "Scorer | None", compiling: Compiling | None = None) -> "Scorer":
        """Returns a scorer for another graph on the model's weights. It takes feeds, not raw rows."""
        feeds = [op.output for op in graph.of_kind("feed")]
        artifact = replace(self.artifact, graph=graph, feeds=feeds, data={})
        return Scorer(artifact, compiling or self.compiling, earlier)

    def run(self, feed: Any, *, ranks: bool = False) -> dict[str, Any]:
        """Returns the outputs for a feed, by name. If it `ranks`, its examples share many of their values."""
        if self._xla:
            return self._xla.run(feed)
        columns = feed.columns if type(feed) is Block else feed
        try:
            if type(columns) is dict and (outputs := self._native.run(columns, ranks)) is not None:
                return outputs
            feed = block_from_feed(feed, self._feeds)
            return self._native.run(dict(feed.columns), ranks)
        except NativeFailure as failure:
            raise error_for(failure, (feed if isinstance(feed, Block) else Block({}, 0)).where) from None

    def encode(self, rows: Any) -> Any:
        """Turns raw rows into a feed. Without fitted features, the rows must already hold the feeds."""
        if self.limited:
            return self.limited.transform(rows)
        if not isinstance(rows, list | tuple):
            return rows
        check_dicts(rows)
        names = [name for name in self.artifact.feeds if not rows or any(name in row for row in rows)]
        for number, row in enumerate(rows):
            for name in names:
                if name not in row:
                    raise DataError(f"row {number} has no {name!r}")
        return {name: [row[name] for row in rows] for name in names}

    def predict_plain(self, rows: Any, context: Any = None) -> dict[str, Any] | None:
        """Scores raw rows wholly in native code, or returns None.

        That takes lists, dicts, text and numbers, with nothing wrong in them.
        """
        return self._native.predict(rows, context) if self._reads_rows else None

    def predict(self, rows: Any, *, ranks: bool = False) -> dict[str, Any]:
        if not ranks and (outputs := self.predict_plain(rows)) is not None:
            return outputs
        if self.features:
            feed = self.encode(rows)
            check_scores(outputs := self.run(feed, ranks=ranks), feed.where)
            return outputs
        try:
            return self.run(self.encode(rows), ranks=ranks)
        except DataError as error:
            raise type(error)(f"{error}. {NO_FEATURES}") from None

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """The columns that are read from a request: raw columns, or the feeds if there are no features."""
        return self.features.plan.extraction.request.columns if self.features else tuple(self.artifact.feeds)

    @cached_property
    def needed_columns(self) -> tuple[str, ...]:
        """The columns without which a request would score worse."""
        optional = (self.features.spec.id, self.features.history_name) if self.features else ()
        return tuple(name for name in self.columns if name not in optional)

    def _from_events(self, block: Block) -> dict[str, Any]:
        assert self.features
        with naming_rows(block.where):
            return self._native.complete(dict(block.columns), block.size, self.features.history_name or "")

    def check_takes_events(self) -> None:
        if not (self.features and self.features.spec.reads_events):
            raise DataError(
                "this model has no counters or histories, so it takes no events; train with --label-delay"
            )
        if not self.features.spec.time:
            raise DataError(
                "this model was trained with no times, so it takes no events; "
                "send a user's new items with the request"
            )
        if not self.takes_events:
            raise ProgramError(
                "taking events needs slotgraph's native core; install a C++ compiler and reinstall"
            )

    @cached_property
    def _event_reader(self) -> LimitedFeatures:
        self.check_takes_events()
        assert self.features
        return LimitedFeatures(event_features(self.features), self.compiling.most_items)

    def _check_label_name(self, rows: Any) -> None:
        """An event may lack its label, so a misspelt one would be lost in silence."""
        assert self.features
        label = next((each.source for each in self.features.spec.labels), None)
        known = [*self.columns, *self.features.plan.extraction.request.optional]
        for keys in set(map(tuple, rows)) if isinstance(rows, list | tuple) else [columns_by_name(rows)]:
            names = list(map(name_of, keys))
            if not label or find_name(label, names):
                continue
            if hint := suggestion(label, [name for name in names if name not in known]):
                raise DataError(f"an event has no column {label!r}{hint}")

    def _observe(self, events: Block, *, adds: bool) -> tuple[Observed, np.ndarray]:
        is_counted = np.zeros(events.size, bool)
        with naming_rows(events.where):
            return Observed(
                *self._native.observe(dict(events.columns), is_counted, time.time(), adds)
            ), is_counted

    def read_events(self, rows: Any) -> Block:
        """Encodes events for `add_events`, or refuses all of them."""
        events = self._event_reader.transform(rows)
        self._check_label_name(rows)
        self._observe(events, adds=False)
        return events

    def add_events(self, events: Block) -> tuple[Observed, np.ndarray]:
        """Adds events to the counters and histories. Returns what became of them, and which were counted."""
        return self._observe(events, adds=True)

    def live_events(self, users: np.ndarray) -> Events | None:
        """Returns the events that have been added to these users' histories."""
        if not (self.takes_events and (found := self._native.live_events(list(set(users.tolist()))))):
            return None
        keys, seconds, nanoseconds, items = zip(*found, strict=True)
        return Events(
            np.array(keys, np.uint64), exact_times(np.array(seconds), np.array(nanoseconds)), np.array(items)
        )

    @cached_property
    def event_columns(self) -> tuple[str, ...]:
        """The columns that an event needs."""
        self.check_takes_events()
        assert self.features
        extractor = event_features(self.features).extractor
        return tuple(name for name in extractor.request().columns if name not in extractor.may_lack)

    @property
    def watermark(self) -> float:
        """The time of the latest event that it knows of, in seconds."""
        return self._native.watermark if self.takes_events else -math.inf
