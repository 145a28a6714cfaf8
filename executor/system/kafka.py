"""Reads and writes a Kafka topic, named as kafka://HOST:PORT/TOPIC.

A reader takes all the partitions itself and commits nothing to the brokers. Its caller keeps the offsets.
"""

import contextlib
import math
import os
import re
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from slotgraph.graph.errors import DataError

SCHEME = "kafka://"
VARIABLE_PREFIX, FILE_VARIABLE = "SLOTGRAPH_KAFKA_", "SLOTGRAPH_KAFKA_CONFIG"
PATIENCE_SECONDS = 30.0
_READ_SECONDS, _METADATA_SECONDS = 0.05, 5.0
_RECORDS_AT_ONCE, _MOST_HELD = 10_000, 200_000
_RESET = "auto.offset.reset"
_READING = {"enable.auto.commit": False, "enable.partition.eof": True}


class Record(NamedTuple):
    """A record's value, and where it is in its topic."""

    partition: int
    offset: int
    value: bytes


def _library() -> Any:
    try:
        import confluent_kafka
    except ImportError:
        raise DataError("a Kafka topic needs confluent-kafka: pip install 'slotgraph[kafka]'") from None
    return confluent_kafka


def user_settings() -> dict[str, str]:
    """Returns librdkafka's settings from the user's properties file, and then from the environment."""
    found = {}
    if file := os.environ.get(FILE_VARIABLE):
        try:
            lines = Path(file).read_text("utf-8-sig").splitlines()
        except (OSError, UnicodeError) as error:
            raise DataError(f"cannot read {file}, which {FILE_VARIABLE} names: {error}") from None
        for number, line in enumerate(map(str.strip, lines), 1):
            if not line or line.startswith(("#", "!")):
                continue
            key, equals, value = line.partition("=")
            if not equals:  # the line may hold a secret, so it is not shown
                raise DataError(f"{file}:{number}: a line of Kafka's settings is KEY=VALUE")
            found[key.strip()] = value.strip()
    for name, value in os.environ.items():
        if name.startswith(VARIABLE_PREFIX) and name != FILE_VARIABLE:
            found[name.removeprefix(VARIABLE_PREFIX).lower().replace("_", ".")] = value
    if fixed := sorted(found.keys() & {"bootstrap.servers", *_READING}):
        raise DataError(f"slotgraph sets Kafka's {fixed[0]} itself, so leave it out of your settings")
    if found.get(_RESET, "error") not in ("error", "earliest", "latest"):
        raise DataError(f"Kafka's {_RESET} is earliest, latest or error, not {found[_RESET]!r}")
    return found


def parsed(url: str) -> tuple[str, str]:
    """Returns a URL's brokers and its topic."""
    if not (match := re.fullmatch(rf"{SCHEME}([^/@?\s]+)/([\w.-]+)/?", url)):
        raise DataError(
            f"a topic is named as {SCHEME}HOST:PORT/TOPIC, with commas between several brokers. "
            f"Passwords and other settings go in the file that {FILE_VARIABLE} names"
        )
    return match[1], match[2]


class _Client:
    """A connection to a topic's brokers."""

    def __init__(self, url: str, kind: str, defaults: Mapping[str, Any], fixed: Mapping[str, Any]) -> None:
        self.url, (brokers, self._topic), self._kafka = url, parsed(url), _library()
        self._settings = user_settings()
        self.outage: str | None = None  # why the brokers can't be reached
        self._last_error = ""
        settings = {"log_level": 0, **defaults, **self._settings, **fixed}
        with self._reporting():
            self._client = getattr(self._kafka, kind)(
                settings | {"bootstrap.servers": brokers, "error_cb": self._note}
            )

    def _note(self, error: Any) -> None:
        if error.code() == self._kafka.KafkaError._ALL_BROKERS_DOWN:
            self.outage = self._last_error or error.str()
        else:
            self._last_error = error.str()

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except self._kafka.KafkaException as error:
            if client := getattr(self, "_client", None):
                client.poll(0)  # delivers the cause to `_note`
            raise DataError(f"cannot use {self.url}: {self._last_error or error.args[0].str()}") from None

    def _partitions(self, seconds: float) -> list[int]:
        topic = self._client.list_topics(self._topic, seconds).topics[self._topic]
        if topic.error:
            raise self._kafka.KafkaException(topic.error)
        self.outage, self._last_error = None, ""
        return sorted(topic.partitions)


class TopicReader(_Client):
    """Reads all of a topic's partitions, and any that are added. It outlasts the loss of its brokers.

    Until it has caught up, it merges the partitions by their records' timestamps, so none runs far ahead.
    """

    def __init__(
        self, url: str, offsets: Mapping[int, int] | None = None, *, since: float | None = None
    ) -> None:
        """Starts at these `offsets`, or at the records written `since` a time, or else at the oldest.

        A reader that starts at a time has no place of its own to keep, so it goes on past expired records.
        """
        defaults = {"group.id": "slotgraph", "fetch.wait.max.ms": 100, "fetch.queue.backoff.ms": 20}
        super().__init__(url, "Consumer", defaults, _READING | {_RESET: "error"})
        self._reset = "earliest" if since is not None else self._settings.get(_RESET, "error")
        self.warnings: list[str] = []
        self._held: defaultdict[int, deque[tuple[float, Record]]] = defaultdict(deque)
        self._latest: dict[int, float] = {}  # each partition's largest timestamp so far
        self._fetching: set[int] = set()
        with self._reporting():
            partitions = self._partitions(PATIENCE_SECONDS / 3)
            self.start = (
                {each: offsets.get(each, 0) for each in partitions}
                if offsets
                else self._first_offsets(partitions, since)
            )
        self._next, self._behind, self._listed_at = dict(self.start), set(self.start), time.monotonic()

    def _place(self, partition: int, *offset: int) -> Any:
        return self._kafka.TopicPartition(self._topic, partition, *offset)

    def _ends(self, partition: int) -> tuple[int, int]:
        return self._client.get_watermark_offsets(self._place(partition), PATIENCE_SECONDS)

    def _first_offsets(self, partitions: Sequence[int], since: float | None) -> dict[int, int]:
        offsets = {each: self._ends(each)[self._reset == "latest"] for each in partitions}
        if since is not None and since > 0:
            asked = [self._place(each, int(1000 * since)) for each in partitions]
            found = self._client.offsets_for_times(asked, PATIENCE_SECONDS)
            offsets |= {each.partition: each.offset for each in found if each.offset >= 0}
        return offsets

    @property
    def has_caught_up(self) -> bool:
        """Whether it has given all the records that were there when it began."""
        return not (self._behind or any(self._held.values()))

    def _look_for_partitions(self) -> None:
        if time.monotonic() - self._listed_at < _METADATA_SECONDS:
            return
        with contextlib.suppress(self._kafka.KafkaException):  # it looks again soon
            self._next = dict.fromkeys(self._partitions(0.5), 0) | self._next
        self._listed_at = time.monotonic()

    def _fetch_where_there_is_room(self) -> None:
        room = _MOST_HELD // len(self._next)
        wanted = {each for each in self._next if len(self._held[each]) <= room * (each in self._fetching)}
        if stopped := self._fetching - wanted:
            self._client.incremental_unassign([self._place(each) for each in stopped])
        if started := wanted - self._fetching:
            self._client.incremental_assign([self._place(each, self._next[each]) for each in started])
        self._fetching = wanted

    def _move_into_range(self, partition: int) -> None:
        (first, end), wanted = self._ends(partition), self._next[partition]
        if not first <= wanted <= end:
            problem = (
                f"{self.url}, partition {partition}: "
                f"offsets {wanted:,} to {first - 1:,} expired before they were read"
                if wanted < first
                else f"{self.url}, partition {partition}: offset {wanted:,} is past its end, so it has lost "
                "records or been made again"
            )
            if self._reset == "error":
                raise DataError(
                    f"{problem}. To go on from its oldest record, "
                    f"set {VARIABLE_PREFIX}AUTO_OFFSET_RESET=earliest"
                )
            self._next[partition] = end if self._reset == "latest" else first
            self.warnings.append(f"{problem}; going on from offset {self._next[partition]:,}")
        self._client.incremental_unassign([self._place(partition)])
        self._fetching.discard(partition)

    def _take(self, message: Any) -> None:
        partition, codes = message.partition(), self._kafka.KafkaError
        if (error := message.error()) is None:
            if (offset := message.offset()) >= self._next[partition]:
                self._next[partition] = offset + 1
                latest = self._latest[partition] = max(
                    self._latest.get(partition, -1), message.timestamp()[1]
                )
                self._held[partition].append((latest, Record(partition, offset, message.value() or b"")))
        elif error.code() == codes._PARTITION_EOF:
            self._behind.discard(partition)
        elif error.code() == codes._AUTO_OFFSET_RESET:
            self._move_into_range(partition)
        elif error.fatal() or "AUTHORIZATION" in error.name():
            raise self._kafka.KafkaException(error)
        else:
            self.warnings.append(f"{self.url}: {error.str()}")

    def read(self) -> list[Record]:
        """Returns the next records, or none after a short wait. Passing problems go to `warnings`."""
        was_down = bool(self.outage)
        with self._reporting():
            self._look_for_partitions()
            self._fetch_where_there_is_room()
            for message in self._client.consume(_RECORDS_AT_ONCE, _READ_SECONDS):
                self._take(message)
        if self.outage and not was_down:
            self.warnings.append(f"{self.url}: waiting for the brokers to come back: {self.outage}")
        horizon = min((self._latest.get(each, -math.inf) for each in self._behind), default=math.inf)
        ready = []
        for held in self._held.values():
            while held and held[0][0] <= horizon:
                ready.append(held.popleft())
        return [record for _, record in sorted(ready, key=itemgetter(0))]

    def close(self) -> None:
        self._client.close()


class TopicWriter(_Client):
    """Writes records to a topic, from one thread."""

    def __init__(self, url: str, seconds: float) -> None:
        """A write fails if the brokers have not confirmed it within `seconds`."""
        defaults = {
            "enable.idempotence": True,
            "linger.ms": 0,
            "message.timeout.ms": math.ceil(1000 * seconds),
        }
        super().__init__(url, "Producer", defaults, {})

    def write(self, values: Sequence[bytes]) -> None:
        """Returns once the brokers have all of them. If it raises, they may have some."""
        errors = []
        with self._reporting():
            try:
                for value in values:
                    self._client.produce(
                        self._topic, value, on_delivery=lambda error, _: errors.append(error)
                    )
            finally:
                self._client.flush()
            if error := next(filter(None, errors), None):
                raise self._kafka.KafkaException(error)
