"""Loads the C++ core. Each piece of it has a reference implementation that takes over if it is missing."""

import functools
import importlib
import os
import warnings
from typing import Any


@functools.cache
def _load() -> Any | None:
    try:
        return importlib.import_module("slotgraph.executor.native._core")
    except ImportError as error:
        problem = f"slotgraph's native core is missing ({error}), so it runs several times slower."
        if os.environ.get("SLOTGRAPH_NATIVE") != "0":
            warnings.warn(f"{problem} Install a C++ compiler and reinstall slotgraph.", RuntimeWarning, 1)
        return None


def core() -> Any | None:
    """Returns the extension module, or None if it wasn't built or SLOTGRAPH_NATIVE=0 turns it off."""
    return module if (module := _load()) and module.setting() != "0" else None


def has_kernels() -> bool:
    """Returns whether steps may use the native kernels.

    SLOTGRAPH_NATIVE=feed turns off only those, as on an accelerator.
    """
    return (module := core()) is not None and module.setting() != "feed"
