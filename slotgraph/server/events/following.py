"""Feeds one version of a model with the events of a journal or of a Kafka topic."""

import logging
import math
import threading
import time
from abc import ABC, abstractmethod
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from slotgraph.executor.data.columns import Block, values_of
from slotgraph.executor.data.features.plan.reference import TIME
from slotgraph.executor.serving.scorer import Observed, Scorer
from slotgraph.executor.system import kafka
from slotgraph.graph.errors import DataError, SlotgraphError, StorageError
from slotgraph.server import bodies
from slotgraph.server.events.journal import Journal
from slotgraph.server.events.quality import LiveQuality
from slotgraph.server.settings import Refusal, ServerOptions

_IDLE_SECONDS, _RETRY_SECONDS, _SECONDS_BETWEEN_WARNINGS = 0.05, 2.0, 60.0
_RECORDS_AT_ONCE = 500  # requests get their turn in between
_CLOCK_MARGIN_SECONDS = 15 * 3600  # by which a local time may be ahead of its record's timestamp
log = logging.getLogger("slotgraph")


class Follower(ABC):
    """Catches a model up on the events after its watermark, and then keeps it current from a thread."""

    def __init__(self, model: Scorer, settings: ServerOptions) -> None:
        self.model, self._settings = model, settings
        self.counts = Counter(dict.fromkeys([*Observed._fields, "refused"], 0))
        self.quality = LiveQuality(model)
        self._is_live, self._warned_at = False, -math.inf
        self._closed, self._lock = threading.Event(), threading.RLock()
        self._thread = threading.Thread(target=self._follow, name="slotgraph-events", daemon=True)

    @abstractmethod
    def catch_up(self) -> None:
        """Adds the events that are there now."""

    @abstractmethod
    def accept(self, rows: list[Any], body: bytes) -> dict[str, int]:
        """Checks a request's events, and stores them. Returns its answer."""

    def is_behind(self) -> bool:
        """Returns whether another worker has acknowledged events that this one has yet to add."""
        return False

    def start(self) -> None:
        self.catch_up()
        self._is_live = True
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _follow(self) -> None:
        while not self._closed.is_set():
            try:
                self._step()
            except Exception as error:  # scoring goes on, and the state's age shows the gap
                self._warn(str(error) if isinstance(error, SlotgraphError) else repr(error))
                self._closed.wait(_RETRY_SECONDS)

    def _step(self) -> None:
        self.catch_up()
        self._closed.wait(_IDLE_SECONDS)

    def _warn(self, problem: str) -> None:
        if time.monotonic() - self._warned_at > _SECONDS_BETWEEN_WARNINGS:
            self._warned_at = time.monotonic()
            log.warning(f"warning: {problem}")

    def _refuse(self, where: str, error: Exception) -> None:
        self.counts["refused"] += 1
        self._warn(f"an event in {where} is left out: {str(error).removeprefix('the table, row 0: ')}")

    def _add_encoded(self, rows: list[Any], events: Block) -> Observed:
        scored = self.quality.score(rows, events) if self._is_live else None
        observed, is_counted = self.model.add_events(events)
        self.quality.add(events, scored, is_counted)
        self.counts.update(observed._asdict())
        return observed

    def _add(self, rows: list[Any], places: list[Any]) -> None:
        """Adds the events that this model can read. Nobody waits for an answer, so the others are counted."""
        try:
            self._add_encoded(rows, self.model.read_events(rows))
        except DataError as error:
            if len(rows) == 1:
                return self._refuse(self._where(places[0]), error)
            for half in (slice(len(rows) // 2), slice(len(rows) // 2, None)):
                self._add(rows[half], places[half])

    def _where(self, place: Any) -> str:
        return str(self._settings.events)


class _JournalFollower(Follower):
    """Every worker adds the journal's batches in the same order, so all have the same state."""

    def __init__(self, model: Scorer, settings: ServerOptions) -> None:
        super().__init__(model, settings)
        # Requests ask the second whether they must wait, while the first may be waiting for the disk.
        self._journal, self._watched = (Journal(Path(str(settings.events))) for _ in range(2))
        self._added = 0
        if (gap := self._journal.dropped_until - model.stored_watermark) > 0:
            self._warn(
                f"this model lacks the {gap / 3600:,.1f} hours of events after its own, which were dropped"
            )

    def is_behind(self) -> bool:
        return self._watched.last() > self._added

    def _add_up_to(self, last: int) -> None:
        while found := self._journal.following(self._added, last, self.model.stored_watermark):
            rows = bodies.parsed(found[1], bodies.Predict).rows
            self._add(rows, rows)
            self._added = found[0]
        self._added = max(self._added, last)

    def catch_up(self) -> None:
        with self._lock:
            self._add_up_to(self._journal.last())

    def accept(self, rows: list[Any], body: bytes) -> dict[str, int]:
        with self._lock:
            self.catch_up()
            events = self.model.read_events(rows)
            latest = np.fmax.reduce(values_of(events.columns[TIME]).ravel(), initial=self.model.watermark)
            number = self._journal.append(body, float(latest))
            self._add_up_to(number - 1)
            observed, self._added = self._add_encoded(rows, events), number
        return {"accepted": len(rows), **observed._asdict()}


class _TopicFollower(Follower):
    """Each record is one event, as a JSON object."""

    def __init__(self, model: Scorer, settings: ServerOptions) -> None:
        super().__init__(model, settings)
        self._url = str(settings.events)
        self._writer: kafka.TopicWriter | None = None
        self._reader = kafka.TopicReader(self._url, since=model.stored_watermark - _CLOCK_MARGIN_SECONDS)

    def _where(self, place: kafka.Record) -> str:
        return f"{self._url}, partition {place.partition}, offset {place.offset},"

    def _add_records(self, records: list[kafka.Record]) -> None:
        rows, places = [], []
        for record in records:
            try:
                rows.append(bodies.parsed_row(record.value))
                places.append(record)
            except Refusal as error:
                self._refuse(self._where(record), error)
        if rows:
            self._add(rows, places)

    def _read(self) -> bool:
        records = [each for each in self._reader.read() if each.value.strip()]
        while self._reader.warnings:
            log.warning(f"warning: {self._reader.warnings.pop(0)}")
        for start in range(0, len(records), _RECORDS_AT_ONCE):
            self._add_records(records[start : start + _RECORDS_AT_ONCE])
        return bool(records)

    def _step(self) -> None:
        self._read()

    def _follow(self) -> None:
        super()._follow()
        self._reader.close()

    def catch_up(self) -> None:
        read_at = time.monotonic()
        while not (self._is_live or self._reader.has_caught_up):
            if self._read():
                read_at = time.monotonic()
            elif time.monotonic() - read_at > kafka.PATIENCE_SECONDS:
                self._reader.close()
                raise StorageError(f"cannot catch up on {self._url}: some of its partitions don't answer")

    def accept(self, rows: list[Any], body: bytes) -> dict[str, int]:
        self.model.read_events(rows)
        try:
            self._writer = self._writer or kafka.TopicWriter(self._url, self._settings.timeout)
            self._writer.write([bodies.row_as_json(row) for row in rows])
        except (DataError, BufferError) as error:
            raise StorageError(f"{error}; some of the events may have been stored") from None
        return {"accepted": len(rows)}


def follower_of(model: Scorer, settings: ServerOptions) -> Follower:
    """Returns a follower that has caught up."""
    model.check_takes_events()
    follower = (_JournalFollower if settings.journal else _TopicFollower)(model, settings)
    follower.start()
    return follower
