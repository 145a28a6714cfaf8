import contextlib

import jax
import pytest

from slotgraph.executor import native
from slotgraph.executor.kernels.cpu import NativeKernels, register_kernels
from slotgraph.executor.kernels.xla import XlaKernels
from tests.executor.vector_widths import using_lanes


@pytest.fixture(params=[16, 8, 4], ids="{} lanes".format)
def lanes(request):
    """The native kernels run with vectors of each width."""
    with using_lanes(request.param):
        yield request.param


@pytest.fixture(params=[16, 8, 4, None], ids=lambda lanes: f"{lanes} lanes" if lanes else "reference")
def lanes_or_reference(request, monkeypatch):
    """The native kernels run with vectors of each width, and then their references do."""
    monkeypatch.setenv("SLOTGRAPH_NATIVE", "1" if request.param else "0")
    with using_lanes(request.param) if request.param else contextlib.nullcontext():
        yield


@pytest.fixture(
    params=[(16, True), (16, False), (8, True), (4, False)],
    ids=lambda way: f"up to {way[0]} lanes" + ", quick loads" * way[1],
)
def both(request):
    """The native kernels, as each kind of processor runs them, and their references."""
    assert register_kernels()
    lanes, quick_loads = request.param
    before = native.core().assume_quick_loads(quick_loads)
    with using_lanes(lanes), jax.default_device(jax.devices("cpu")[0]):
        yield NativeKernels(), XlaKernels()
    native.core().assume_quick_loads(before)
