"""Calling XLA with little delay: from the caller's own thread, on memory that the host goes on writing."""

import functools
from typing import Any

import jax
import numpy as np


@functools.cache
def serving_device() -> Any:
    """JAX's CPU client hands each call to another thread, which takes longer than a small model does.

    Only a global setting turns that off, so predictors have a client of their own, where jaxlib allows it.
    """
    if jax.default_backend() != "cpu":
        return jax.local_devices()[0]
    try:
        from jaxlib.xla_client import make_cpu_client

        client: Any = make_cpu_client(asynchronous=False, num_devices=1)
        return client.local_devices()[0]
    except (ImportError, TypeError):
        return jax.local_devices()[0]


def as_argument(array: np.ndarray) -> Any:
    """What to pass for the array's values at each call. One that the device shares is wrapped only once."""
    shared = jax.device_put(array, serving_device())
    return shared if not array.size or shared.unsafe_buffer_pointer() == array.ctypes.data else array
