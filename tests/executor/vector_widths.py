"""Runs the native kernels as other processors would."""

import contextlib
import os

import pytest

from slotgraph.executor import native


@contextlib.contextmanager
def using_lanes(lanes, *, emulated=False):
    """Widths that this processor lacks are emulated. SLOTGRAPH_TEST_EMULATION=1 emulates the others too."""
    if not (core := native.core()):
        pytest.skip("there is no native core")
    core.use_lanes(lanes, emulated or os.environ.get("SLOTGRAPH_TEST_EMULATION") == "1")
    try:
        yield
    finally:
        core.use_lanes(core.native_lanes)
