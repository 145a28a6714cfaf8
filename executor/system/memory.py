"""Checks of the available memory, and host arrays that grow without a second copy."""

import ctypes
import mmap
import os
import sys
import tempfile
import threading
from typing import Any

import numpy as np
import psutil

from slotgraph.executor.system.limits import host_memory
from slotgraph.executor.system.pages import grown_memory
from slotgraph.graph.errors import ProgramError, StorageError
from slotgraph.graph.layout.sizes import format_bytes

_POPULATE_WRITE = 23  # MADV_POPULATE_WRITE, which kernels before 5.14 refuse harmlessly


def device_memory(device: Any, sharing: int) -> int | None:
    """Returns a device's memory in bytes, if known.

    `sharing` virtual CPU devices divide the host's memory.
    """
    if device.platform == "cpu":
        return host_memory()[0] // sharing
    return (device.memory_stats() or {}).get("bytes_limit")


def check_room(needed: int, table: str, device: Any | None) -> None:
    """Raises ProgramError unless a table has room to grow, since running out would kill the process.

    It checks the device's free memory or, with no device, the host's.
    """
    if device is None or device.platform == "cpu":
        available, where = host_memory()[1], "memory"
    else:
        stats = device.memory_stats() or {}
        available = stats.get("bytes_limit", needed) - stats.get("bytes_in_use", 0)
        where = f"{device}'s memory"
    if needed > available:
        tier = "table_dir" if device is None else "table_budget and table_dir"
        raise ProgramError(
            f"the table {table!r} needs {format_bytes(needed)} more, with its optimizer state and the tables "
            f"stored beside it, but {format_bytes(available)} of {where} is available. Give the Executor "
            f"{tier} to keep it in a file, use more workers, "
            "or limit a growing table with Retention(max_rows=)"
        )


def check_fits(needed: int, device: Any, what: str, remedy: str) -> None:
    """Raises ProgramError at once for what could never fit, rather than be killed minutes later."""
    memory = device_memory(device, 1) if needed > 1 << 28 else None
    if memory and needed > memory:
        raise ProgramError(
            f"{what} would take {format_bytes(needed)}, of {format_bytes(memory)} of memory; {remedy}"
        )


def touch_in_background(address: int, size: int) -> None:
    """Faults these pages in on a thread, so that they don't delay a step. Their content doesn't change."""
    if sys.platform == "linux":
        start = ctypes.c_void_p(address - address % mmap.PAGESIZE)
        arguments = (start, ctypes.c_size_t(size), _POPULATE_WRITE)
        threading.Thread(target=ctypes.CDLL(None).madvise, args=arguments, name="slotgraph-pages").start()


class HostArray:
    """float32 rows in anonymous memory, or in a file that has no name and so never outlives the process."""

    def __init__(self, width: int, table: str, folder: str | None) -> None:
        self._width, self._table, self._folder = width, table, folder
        self._memory: mmap.mmap | None = None
        self._file: Any = None
        self.rows = np.empty((0, width), np.float32)

    def grow(self, rows: int) -> None:
        size = 4 * self._width * rows
        if self._folder is None:
            check_room(size - self.rows.nbytes, self._table, None)
            self.rows = self.rows[:0].copy()  # a view would pin the old pages
            self._memory = grown_memory(self._memory, size)
        else:
            self._grow_file(size, self._folder)
        self.rows = np.frombuffer(self._memory, np.float32).reshape(rows, self._width)  # type: ignore[arg-type]

    def _grow_file(self, size: int, folder: str) -> None:
        try:
            os.makedirs(folder, exist_ok=True)
            self._file = self._file or tempfile.TemporaryFile(dir=folder, prefix="slotgraph-table-")  # noqa: SIM115
            # Writing to a page that the disk has no room for would kill the process.
            more, free = size - self.rows.nbytes, psutil.disk_usage(folder).free
            if more > free:
                raise OSError(f"it needs {format_bytes(more)} more, and {format_bytes(free)} is free")
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self._file.fileno(), 0, size)
            self._file.truncate(size)
            self._memory = mmap.mmap(self._file.fileno(), size)
            self._memory.madvise(mmap.MADV_RANDOM)
        except OSError as error:
            raise StorageError(
                f"cannot keep the table {self._table!r} in {folder}: {error}; choose another table_dir"
            ) from None
