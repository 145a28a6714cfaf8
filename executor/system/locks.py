"""File locks that end with the process that took them, however it ends and whatever it has forked."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

_descriptors: set[int] = set()


class Held(Exception):
    """Someone else has the lock."""


def _drop_in_child() -> None:
    """Lets go of the locks that a forked child shares with its parent.

    Its descriptors are pointed at /dev/null rather than closed, since it may close them itself.
    """
    for descriptor in _descriptors:
        nothing = os.open(os.devnull, os.O_RDONLY)
        os.dup2(nothing, descriptor, inheritable=False)
        os.close(nothing)


os.register_at_fork(after_in_child=_drop_in_child)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[bool]:
    """Locks a file for the block, or raises Held. Yields False on a file system that has no locks."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
    _descriptors.add(descriptor)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            has_locks = True
        except BlockingIOError:
            raise Held from None
        except OSError:
            has_locks = False
        # The last holder may have deleted the file meanwhile, and a lock on that keeps nobody out.
        if not (path.exists() and os.path.samestat(os.fstat(descriptor), path.stat())):
            raise Held
        yield has_locks
    finally:
        _descriptors.discard(descriptor)
        os.close(descriptor)
