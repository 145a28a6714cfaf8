"""Tells whether files hold what they held before, whatever their names and times are now."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import xxhash
from zlib_ng import zlib_ng

from slotgraph.executor.data.files import streams
from slotgraph.executor.data.files.opening import (
    expand_paths,
    fixed_listings,
    opened,
    remote_system,
    reporting,
)
from slotgraph.executor.distributed.process_group import notice
from slotgraph.executor.system.credentials import redacted
from slotgraph.graph.errors import DataError

Identities = Sequence[Sequence[Any]]  # each file's path, size and checksum. Old checkpoints have no checksums
_MOST_CHANGES = 10
_READ_BYTES = 16 << 20  # large, as each read may wait milliseconds for the GIL
_MOST_REMEMBERED = 1 << 16
# The fields of fsspec's file info that a write changes. Others, such as access times, change without one.
_VERSION_FIELDS = {"size", "etag", "generation", "digest", "content-md5", "ino", "created", "updated"}
_VERSION_FIELDS |= {"mtime", "modify", "lastmodified", "last-modified", "last_modified", "modificationtime"}


class JobInputChanged(DataError):
    """A file has changed during a job. The job can resume once the file is restored."""


class Content(NamedTuple):
    """A file's size and checksums."""

    size: int
    crc32: int  # stored in checkpoints
    digest: str  # long enough to serve as a cache key


_contents: dict[tuple[str, Any], Content] = {}  # by absolute path and version
_reading = threading.Lock()


def _absolute(path: str) -> str:
    return path if "://" in path else os.path.abspath(path)


def _changed_while_read(path: str) -> DataError:
    return DataError(f"{path} changed while it was being read; try again once it is complete")


def content_of(path: str, version: Any) -> Content:
    """Returns the checksums of this version of a file, which is read only once."""
    with _reading:
        if known := _contents.get(key := (_absolute(path), version)):
            return known
        size, checksum, digest = 0, 0, xxhash.xxh3_128()
        with opened(path) as file:
            while data := file.read(_READ_BYTES):
                size, checksum = size + len(data), zlib_ng.crc32(data, checksum)
                digest.update(data)
        if version_of(path) != version:
            raise _changed_while_read(path)
        if len(_contents) >= _MOST_REMEMBERED:
            del _contents[next(iter(_contents))]
        _contents[key] = Content(size, checksum, digest.hexdigest())
        return _contents[key]


def _wait_for_next_tick(changed_ns: int) -> None:
    """Waits until another write would get a later time, as a file system's clock moves in ticks."""
    tick = 0.02 if changed_ns % 10**9 else 2.0
    if 0 <= (age := time.time() - changed_ns / 1e9) < tick:
        time.sleep(tick - age)


def version_of(path: str) -> Any:
    """Returns something that is quick to get, and that changes whenever the file does."""
    if streams.is_stream(path):
        return None
    with reporting(path):
        outermost = path.rpartition("::")[2] if "://" in path else path  # such as the archive around it
        if "://" in outermost:
            system, name = remote_system(outermost)
            fields = system.info(name).items()
            return str(sorted((key, value) for key, value in fields if key.lower() in _VERSION_FIELDS))
        status = os.stat(outermost)
    _wait_for_next_tick(status.st_ctime_ns)
    # No program can set the change time back, as it can the modification time.
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class FileVersions:
    """Remembers which version of each file was seen first, to notice when one is written again."""

    def __init__(self, *, of_job: bool = False) -> None:
        self._of_job = of_job
        self._seen: dict[str, Any] = {}

    def _is_unchanged(self, path: str, now: Any) -> bool:
        """Returns whether a file still has the content that was seen before.

        A file that was only touched, or replaced by a copy, is unchanged if its checksums are known.
        """
        then = self._seen.setdefault(key := _absolute(path), now)
        if then != now and not ((known := _contents.get((key, then))) and known == content_of(path, now)):
            return False
        self._seen[key] = now
        return True

    def begin_pass(self, paths: Sequence[str]) -> tuple[Any, ...]:
        """Returns the versions that a pass is to read: in a job those seen first, otherwise the latest."""
        for path in paths:
            if self._of_job and _absolute(path) in self._seen:
                continue
            if not self._is_unchanged(path, now := version_of(path)):
                notice(f"{path} has changed since the last pass, so this one reads other examples")
                self._seen[_absolute(path)] = now
        return tuple(self._seen[_absolute(path)] for path in paths)

    def check(self, path: str) -> Any:
        """Returns the file's version, or raises if its content has changed."""
        if self._is_unchanged(path, now := version_of(path)):
            return now
        if not self._of_job:
            raise _changed_while_read(path) from None
        raise JobInputChanged(
            f"{path} has changed since this job began, so the job has stopped without using its new content. "
            "To go on, put the earlier file back and run the same command again; "
            "to train on the new one, choose another --out"
        ) from None


job_versions: ContextVar[FileVersions | None] = ContextVar("job_versions", default=None)


@contextlib.contextmanager
def unchanging_inputs() -> Iterator[None]:
    """Pins a job's input files to the content that it first sees, however often it opens them.

    In the block, reading a file that has changed is an error, and folders and patterns are listed only once.
    """
    if job_versions.get():
        yield
        return
    listings: dict[str, list[str]] = {}
    versions_token, listings_token = job_versions.set(FileVersions(of_job=True)), fixed_listings.set(listings)
    try:
        yield
    finally:
        job_versions.reset(versions_token)
        fixed_listings.reset(listings_token)
    for place, listed in listings.items():
        with contextlib.suppress(DataError):
            if added := sorted(set(expand_paths(place)) - set(listed)):
                names = ", ".join(added[:_MOST_CHANGES])
                notice(f"the job did not read the files that came to {place} after it began: {names}")


def identity(path: str) -> list[Any]:
    """Returns a file's path, size and checksum."""
    if streams.is_stream(path):
        return [path, 0, zlib_ng.crc32(streams.topic_name(path).encode())]  # its brokers may change
    version = versions.check(path) if (versions := job_versions.get()) else version_of(path)
    return [redacted(path), *content_of(path, version)[:2]]


def identify_ahead(paths: Sequence[str]) -> None:
    """Starts to checksum the local files on a background thread. Errors are left to the later reader."""

    def read() -> None:
        with contextlib.suppress(DataError):
            for path in expand_paths([path for path in paths if "://" not in path]):
                identity(path)

    threading.Thread(target=read, name="slotgraph-identify", daemon=True).start()


def _same(old: Sequence[Any], new: Sequence[Any]) -> bool:
    return list(old[1:]) == list(new[1:]) if len(old) == len(new) == 3 else list(old[:2]) == list(new[:2])


def changes(then: Identities, now: Identities) -> list[str]:
    """Describes how two lists of files differ. Copies of the same files, in the same order, do not differ."""
    if len(then) == len(now) and all(map(_same, then, now)):
        return []
    before, after = ({each[0]: each for each in files} for files in (then, now))
    lines = [f"{path} is gone" for path in before if path not in after]
    lines += [f"{path} is new" for path in after if path not in before]
    for path in (path for path in before if path in after and not _same(before[path], after[path])):
        old, new = before[path][1], after[path][1]
        lines.append(
            f"{path} had {old} bytes, and has {new}"
            if old != new
            else f"{path} has changed, at the same size"
        )
    return lines[:_MOST_CHANGES] or ["the files are in another order"]
