"""Chooses the device on which XLA serves requests."""

import functools
import os
import threading
from typing import Any

import jax
import numpy as np

from slotgraph.executor.system.jax_private import synchronous_cpu_device
from slotgraph.graph.errors import ProgramError

_choosing = threading.Lock()
_forked = threading.Event()


def _note_fork() -> None:
    if _device.cache_info().currsize:
        _forked.set()


os.register_at_fork(after_in_child=_note_fork)


def serving_device() -> Any:
    """Returns the device that serves requests.

    All threads share it, since arrays of two clients don't mix.
    """
    if _forked.is_set():  # XLA's threads don't survive a fork, so a call would hang
        raise ProgramError(
            "this model needs XLA, which cannot run in a forked process; start it with spawn or forkserver"
        )
    with _choosing:
        return _device()


@functools.cache
def _device() -> Any:
    """Chooses the device, on a CPU a synchronous one.

    JAX's usual CPU client hands each call to another thread, which takes longer than a small model does.
    """
    return synchronous_cpu_device() if jax.default_backend() == "cpu" else jax.local_devices()[0]


def on_device(array: np.ndarray) -> Any:
    return jax.device_put(array, serving_device()).block_until_ready()
