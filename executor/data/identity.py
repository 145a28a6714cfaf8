"""Telling whether files hold what they held before, whatever their names and times are now."""

import functools
import os
import zlib
from collections.abc import Sequence
from typing import Any

from slotgraph.executor.data.files import opened, remote_system, reporting

Identities = Sequence[Sequence[Any]]  # each file's path, size and checksum. Old checkpoints have no checksums
_MOST_CHANGES = 10


@functools.lru_cache(1 << 16)
def _measured(path: str, version: Any) -> tuple[int, int]:
    """Each version of a file is read once."""
    size = checksum = 0
    with opened(path) as file:
        while data := file.read(1 << 20):
            size, checksum = size + len(data), zlib.crc32(data, checksum)
    return size, checksum


def identity(path: str) -> list[Any]:
    with reporting(path):
        if "://" in path:
            system, name = remote_system(path)
            return [path, *_measured(path, system.ukey(name))]
        status = os.stat(path)
        return [
            path,
            *_measured(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)),
        ]


def _same(old: Sequence[Any], new: Sequence[Any]) -> bool:
    return list(old[1:]) == list(new[1:]) if len(old) == len(new) == 3 else list(old[:2]) == list(new[:2])


def changes(then: Identities, now: Identities) -> list[str]:
    """What differs, in words. Copies of the same files, in the same order, don't."""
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
