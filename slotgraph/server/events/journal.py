"""The acknowledged events of `--events DIR`, in an SQLite file that every worker appends to and reads."""

import contextlib
import math
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from slotgraph.graph.errors import StorageError

FILE, VERSION = "events.sqlite", 1
_APPLICATION = int.from_bytes(b"slot")
_BATCHES_DROPPED_AT_ONCE = 64  # workers can't append meanwhile
_SCHEMA = f"""
    PRAGMA auto_vacuum = FULL;
    BEGIN IMMEDIATE;
    CREATE TABLE IF NOT EXISTS batches (number INTEGER PRIMARY KEY AUTOINCREMENT, latest REAL, body BLOB);
    CREATE INDEX IF NOT EXISTS by_time ON batches (latest);
    CREATE TABLE IF NOT EXISTS dropped (until REAL);
    PRAGMA application_id = {_APPLICATION};
    PRAGMA user_version = {VERSION};
    COMMIT;
"""


class Journal:
    """Numbered batches of events, each as its request's body. It is thread-safe.

    A batch's `latest` is the latest time among its events and all the earlier ones.
    """

    def __init__(self, folder: Path) -> None:
        self._path, self._lock = folder / FILE, threading.Lock()
        with self._using():
            folder.mkdir(0o700, parents=True, exist_ok=True)
            self._path.touch(0o600) if not self._path.exists() else None
            self._file = sqlite3.connect(self._path, 30, isolation_level=None, check_same_thread=False)
        if not self._one("SELECT count(*) FROM sqlite_master"):
            with self._using():
                self._file.executescript(_SCHEMA)
        if self._one("PRAGMA application_id") != _APPLICATION:
            raise StorageError(f"{self._path} is not a journal of slotgraph's; give --events another folder")
        if (version := self._one("PRAGMA user_version")) > VERSION:
            raise StorageError(f"{self._path} has version {version}; this slotgraph reads up to {VERSION}")
        for setting in ("journal_mode = WAL", "synchronous = FULL", f"journal_size_limit = {16 << 20}"):
            self._one(f"PRAGMA {setting}")

    @contextlib.contextmanager
    def _using(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except (sqlite3.Error, OSError) as error:
            raise StorageError(f"cannot use the events in {self._path}: {error}") from None

    def _rows(self, query: str, *values: Any) -> list[Any]:
        with self._using():
            return self._file.execute(query, values).fetchall()

    def _one(self, query: str, *values: Any) -> Any:
        return next((row[0] for row in self._rows(query, *values)), None)

    def append(self, body: bytes, latest: float) -> int:
        """Returns the batch's number, once it is on the disk."""
        with self._using():
            return (
                self._file.execute("INSERT INTO batches VALUES (NULL, ?, ?)", (latest, body)).lastrowid or 0
            )

    def last(self) -> int:
        return self._one("SELECT max(number) FROM batches") or 0

    def following(self, number: int, last: int, since: float) -> tuple[int, bytes] | None:
        """Returns the first batch after `number`, up to `last`, that may hold events `since` a time."""
        query = "SELECT number, body FROM batches WHERE number > ? AND number <= ? AND +latest >= ?"
        return next(iter(self._rows(f"{query} ORDER BY number LIMIT 1", number, last, since)), None)

    @property
    def dropped_until(self) -> float:
        """The latest time of any event that was dropped."""
        found = self._one("SELECT max(until) FROM dropped")
        return -math.inf if found is None else found

    def drop_before(self, time: float) -> None:
        if (latest := self._one("SELECT max(latest) FROM batches WHERE latest < ?", time)) is None:
            return
        self._rows("INSERT INTO dropped VALUES (?)", latest)
        old = f"SELECT number FROM batches WHERE latest < ? LIMIT {_BATCHES_DROPPED_AT_ONCE}"
        while self._one(old, time):
            self._rows(f"DELETE FROM batches WHERE number IN ({old})", time)
        self._rows("PRAGMA wal_checkpoint(PASSIVE)")
