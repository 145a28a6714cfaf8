"""Calling XLA with little delay: from the caller's own thread, on memory that the host goes on writing."""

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
    """XLA's threads don't survive a fork, and a call that waits for them would wait for ever."""
    return not _forked.is_set()


def serving_device() -> Any:
    """The same for every thread, since arrays of two clients don't mix."""
    with _choosing:
        return _device()


@functools.cache
def _device() -> Any:
    """JAX's CPU client hands each call to another thread, which takes longer than a small model does."""
    return synchronous_cpu_device() if jax.default_backend() == "cpu" else jax.local_devices()[0]


def on_device(array: np.ndarray) -> Any:
    """It waits for the copy, which a forked child would wait for in vain."""
    return jax.device_put(array, serving_device()).block_until_ready() if can_use_xla() else array


def as_argument(array: np.ndarray) -> Any:
    """What to pass for the array's values at each call. One that the device shares is wrapped only once."""
    if not can_use_xla():
        return array
    shared = jax.device_put(array, serving_device())
    return shared if not array.size or shared.unsafe_buffer_pointer() == array.ctypes.data else array
