"""The C++ core. Each piece of it has a reference that takes over when it is missing."""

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
    """The extension module; None if it wasn't built, or SLOTGRAPH_NATIVE=0 asks for the references."""
    return module if (module := _load()) and module.setting() != "0" else None


def has_kernels() -> bool:
    """SLOTGRAPH_NATIVE=feed keeps the core out of the step, as on an accelerator."""
    return (module := core()) is not None and module.setting() != "feed"
