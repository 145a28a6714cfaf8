"""Tells whether JAX would compute on an accelerator. It imports JAX only if a plugin for one is installed."""

import functools
import importlib.util
import os


@functools.cache
def has_accelerator() -> bool:
    has_plugin = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
    if not has_plugin or os.environ.get("JAX_PLATFORMS") == "cpu":
        return False
    import jax

    return jax.default_backend() != "cpu"
