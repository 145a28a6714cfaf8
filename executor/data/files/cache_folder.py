"""Manages the data cache's folder: its location, its size limit, and its entries, which are files of records.

An entry is only appended to, and each record has a checksum. So whatever cut an entry short or damaged it,
the records before that point can be used, and the next reader writes the rest again.
"""

import contextlib
import os
import shutil
import struct
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from slotgraph.executor.system.caches import cache_folder
from slotgraph.executor.system.locks import Held, locked
from slotgraph.graph.layout.sizes import parse_bytes

VARIABLE, _DEFAULT_SIZE = "SLOTGRAPH_DATA_CACHE", "20GB"
_SUFFIX = ".examples"
_HEADER = struct.Struct("<QQQQ")  # the chunk's offset and line, the bytes of its notes, and its words
_CHECKSUM_BYTES = 8
_SURVEY_BYTES = 64 << 20  # other processes write too, so the folder is measured again after this many

# These are never evicted, or a run that outgrows the cache would write all of its data in every epoch.
_used_by_this_process: set[str] = set()
_temporary: ContextVar[Path | None] = ContextVar("temporary_cache", default=None)


@contextlib.contextmanager
def temporary_cache() -> Iterator[None]:
    """Keeps the cache in a temporary folder, which is deleted when the `with` block ends."""
    with tempfile.TemporaryDirectory(prefix="slotgraph-", ignore_cleanup_errors=True) as folder:
        token = _temporary.set(Path(folder))
        try:
            yield
        finally:
            _temporary.reset(token)


class CachedChunk(NamedTuple):
    """One chunk of a data file. The record that ends an entry has no words."""

    offset: int
    line: int
    notes: bytes = b""
    words: np.ndarray = np.empty(0, np.uint64)


def _checksum(entry: Path, position: int, *parts: bytes | memoryview) -> bytes:
    """Returns a record's checksum, which is valid only at this position in this entry."""
    digest = xxhash.xxh3_64(entry.name.encode(), seed=position)
    for part in parts:
        digest.update(part)
    return digest.digest()


class CacheFolder:
    """The cache's folder as one pass uses it. It finds entries, and enforces the size limit."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder, self._limit = folder, limit
        self._room, self._full, self._lock = 0, False, threading.Lock()

    @classmethod
    def open(cls) -> "CacheFolder | None":
        """Opens the cache. Returns None if it is switched off, or no folder is available."""
        setting = os.environ.get(VARIABLE, "").strip() or _DEFAULT_SIZE
        if setting.lower() in ("0", "off"):
            return None
        limit = parse_bytes(setting, f"{VARIABLE}, unless it is off,")
        return cls(folder, limit) if (folder := _temporary.get() or cache_folder("data")) else None

    def entry(self, key: str) -> Path:
        _used_by_this_process.add(key)
        with contextlib.suppress(OSError):
            os.utime(self._folder / (key + _SUFFIX))
        return self._folder / (key + _SUFFIX)

    def reserve(self, size: int) -> bool:
        """Reserves room for this many more bytes, and returns whether they may be written."""
        with self._lock:
            if size > self._room and not self._full:
                self._room = self._make_room(max(size, min(_SURVEY_BYTES, self._limit // 16)))
                self._full = size > self._room
            self._room -= size
            return not self._full

    def _make_room(self, wanted: int) -> int:
        """Evicts the least recently used entries, and returns the bytes available, at most `wanted`.

        Half of the disk's room is left to checkpoints.
        """
        entries = []
        for path in self._folder.glob(f"*{_SUFFIX}"):
            with contextlib.suppress(FileNotFoundError):  # another process is making room too
                entries.append((path.stat(), path))
        held = sum(status.st_size for status, _ in entries)
        room = min(self._limit, (held + shutil.disk_usage(self._folder).free) // 2) - held
        for status, path in sorted(entries, key=lambda entry: entry[0].st_mtime):
            if room < wanted and path.stem not in _used_by_this_process:
                path.unlink(missing_ok=True)
                room += status.st_size
        return min(room, wanted)


def read_records(entry: Path, offset: int) -> Iterator[tuple[int, CachedChunk]]:
    """Yields the intact records and their positions, from the chunk at `offset` on (0 for the first)."""
    with contextlib.suppress(OSError), entry.open("rb") as file:
        size, position = os.fstat(file.fileno()).st_size, 0
        while len(header := file.read(_HEADER.size)) == _HEADER.size:
            its_offset, line, note_bytes, word_count = _HEADER.unpack(header)
            end = position + _HEADER.size + note_bytes + 8 * word_count + _CHECKSUM_BYTES
            if end > size:
                return
            if offset in (0, its_offset):
                offset, notes, words = 0, file.read(note_bytes), np.empty(word_count, np.uint64)
                file.readinto(words.data)
                if file.read(_CHECKSUM_BYTES) != _checksum(entry, position, header, notes, words.data):
                    return
                yield position, CachedChunk(its_offset, line, notes, words)
            position = file.seek(end)


class EntryWriter:
    """Writes an entry's records from some position on. They may arrive in any order, from any thread.

    It gives up in silence if another process is writing, or there is no room, since that only costs speed.
    """

    def __init__(self, folder: CacheFolder, entry: Path, position: int) -> None:
        self._folder, self._entry, self._lock = folder, entry, threading.Lock()
        self._waiting: dict[int, CachedChunk] = {}
        self._next, opened = 0, contextlib.ExitStack()
        self._close = weakref.finalize(self, opened.close)
        try:
            opened.enter_context(locked(entry))
            self._file = opened.enter_context(entry.open("r+b", buffering=0))
            # Truncate only if needed: some file systems flush a truncated file at once, even an empty one.
            if self._file.seek(0, os.SEEK_END) != position:
                self._file.truncate(self._file.seek(position))
        except (OSError, Held):
            self._close()

    def add(self, number: int, record: CachedChunk) -> None:
        with self._lock:
            if self._close.alive:
                self._waiting[number] = record
            while self._close.alive and self._next in self._waiting:
                if not self._write(self._waiting.pop(self._next)):
                    self._close()
                self._next += 1

    def _write(self, record: CachedChunk) -> bool:
        """Writes one record, and returns whether more may follow."""
        header = _HEADER.pack(record.offset, record.line, len(record.notes), len(record.words))
        parts: list[bytes | memoryview] = [header, record.notes, record.words.view(np.uint8).data]
        parts.append(_checksum(self._entry, self._file.tell(), *parts))
        size = sum(map(len, parts))
        try:
            return (
                self._folder.reserve(size)
                and os.writev(self._file.fileno(), parts) == size
                and bool(len(record.words))
            )
        except OSError:
            return False

    def close(self) -> None:
        with self._lock:
            self._close()
            self._waiting.clear()
