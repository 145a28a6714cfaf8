"""Calls XLA with low latency: on the caller's own thread, and on host buffers that are reused."""

import functools
import os
import threading
from typing import Any

import jax
import numpy as np

from slotgraph.executor.system.jax_private import synchronous_cpu_device

_choosing = threading.Lock()
_forked = threading.Event()


def _note_fork() -> None:
    if _device.cache_info().currsize:
        _forked.set()


os.register_at_fork(after_in_child=_note_fork)


def can_use_xla() -> bool:
    """Returns False in a process forked after XLA started.

    XLA's threads don't survive a fork, so a call would hang.
    """
    return not _forked.is_set()


def serving_device() -> Any:
    """Returns the device that serves requests.

    All threads share it, since arrays of two clients don't mix.
    """
    with _choosing:
        return _device()


@functools.cache
def _device() -> Any:
    """Chooses the device, on a CPU a synchronous one.

    JAX's usual CPU client hands each call to another thread, which takes longer than a small model does.
    """
    return synchronous_cpu_device() if jax.default_backend() == "cpu" else jax.local_devices()[0]


def on_device(array: np.ndarray) -> Any:
    """Copies an array to the serving device.

    It waits for the copy, which would never finish in a forked child.
    """
    return jax.device_put(array, serving_device()).block_until_ready() if can_use_xla() else array


def as_argument(array: np.ndarray) -> Any:
    """Returns what to pass at each call for this buffer's current values.

    That is a device array if the device shares its memory, and otherwise the buffer itself.
    """
    if not can_use_xla():
        return array
    shared = jax.device_put(array, serving_device())
    return shared if not array.size or shared.unsafe_buffer_pointer() == array.ctypes.data else array
