"""Host memory with more control than NumPy gives."""

import contextlib
import ctypes
import math
import mmap
import sys
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

_ALIGNMENT = 64
_HUGE_PAGE_BYTES = 2 << 20
_MOST_SPARE_BYTES = 96 << 20

_spare: deque[mmap.mmap] = deque()  # used without a lock, since a finalizer may run anywhere


def aligned_array(
    shape: tuple[int, ...], dtype: Any, make: Callable[..., np.ndarray] = np.zeros
) -> np.ndarray:
    """Allocates an array aligned to 64 bytes, which XLA on a CPU reads in place."""
    memory = make(math.prod(shape) * np.dtype(dtype).itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)


def writable_view(array: Any) -> np.ndarray:
    """Returns a NumPy view through which to change a JAX array in host memory. It keeps the array alive."""
    address = array.block_until_ready().unsafe_buffer_pointer()
    memory: Any = (ctypes.c_byte * array.nbytes).from_address(address)
    memory.owner = array
    return np.ndarray(array.shape, array.dtype, memory)


def grown_memory(old: mmap.mmap | None, size: int) -> mmap.mmap:
    """Returns a mapping of `size` bytes that starts with the old one's, remapped without a copy if possible.

    When freed, it goes back to the system.
    """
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


def renew_as_huge_pages(address: int, size: int) -> None:
    """Discards a range's contents, and asks for huge pages there.

    Pages that were already touched would otherwise stay small.
    """
    start, stop = whole_pages(address), (address + size) // _HUGE_PAGE_BYTES * _HUGE_PAGE_BYTES
    if sys.platform == "linux" and start < stop:
        for advice in (mmap.MADV_HUGEPAGE, mmap.MADV_DONTNEED):
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), advice)


def passing_array(size: int, dtype: Any) -> np.ndarray:
    """Allocates one of a stream of short-lived arrays.

    Large ones use recycled mappings, since in malloc's heap they would leave holes that add up.
    """
    nbytes = size * np.dtype(dtype).itemsize
    if nbytes < _HUGE_PAGE_BYTES:
        return np.empty(size, dtype)
    memory = _spare_memory(whole_pages(nbytes))
    array = np.frombuffer(memory, dtype, size)  # every view keeps this array alive
    weakref.finalize(array, _keep_spare, memory).atexit = False
    return array


def _spare_memory(size: int) -> mmap.mmap:
    """Reuses a spare mapping if one has this size, since clearing new pages takes as long as filling them."""
    with contextlib.suppress(IndexError):  # another thread took the last
        for _ in range(len(_spare)):
            if len(memory := _spare.popleft()) == size:
                return memory
            _spare.append(memory)
    return grown_memory(None, size)


def _keep_spare(memory: mmap.mmap) -> None:
    _spare.append(memory)
    with contextlib.suppress(IndexError):
        while sum(map(len, _spare.copy())) > _MOST_SPARE_BYTES:
            _spare.popleft()


def whole_pages(size: int) -> int:
    return -(-size // _HUGE_PAGE_BYTES) * _HUGE_PAGE_BYTES
