"""Host memory with more control than NumPy gives."""

import contextlib
import math
import mmap
from collections.abc import Callable
from typing import Any

import numpy as np

_ALIGNMENT = 64
_HUGE_PAGE_BYTES = 2 << 20


def aligned_array(
    shape: tuple[int, ...], dtype: Any, make: Callable[..., np.ndarray] = np.zeros
) -> np.ndarray:
    """XLA on a CPU reads such an array in place."""
    memory = make(math.prod(shape) * np.dtype(dtype).itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)


def grown_memory(old: mmap.mmap | None, size: int) -> mmap.mmap:
    """`size` bytes that start with the old ones, without a second copy. Freed, they go back to the system."""
    memory = None
    if old is not None:
        # Only Linux can remap pages, and only while nothing views them.
        with contextlib.suppress(SystemError, BufferError):
            old.resize(size)
            memory = old
    if memory is None:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        if old is not None:
            memory[: len(old)] = memoryview(old)
    # With small pages, faults take longer than filling them, and each random read misses the TLB.
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def passing_array(size: int, dtype: Any) -> np.ndarray:
    """For one of a stream of arrays. In malloc's heap, large ones would leave holes that add up."""
    nbytes = size * np.dtype(dtype).itemsize
    if nbytes < _HUGE_PAGE_BYTES:
        return np.empty(size, dtype)
    return np.frombuffer(grown_memory(None, whole_pages(nbytes)), dtype, size)


def whole_pages(size: int) -> int:
    return -(-size // _HUGE_PAGE_BYTES) * _HUGE_PAGE_BYTES
