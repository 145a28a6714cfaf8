"""Anonymous memory that grows without a second copy, and goes straight back to the system when freed."""

import contextlib
import mmap


def grown_memory(old: mmap.mmap | None, size: int) -> mmap.mmap:
    """`size` bytes that start with the old ones."""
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
