import jax
import pytest

from slotgraph.executor import native
from slotgraph.executor.kernels.cpu import NativeKernels, register_kernels
from slotgraph.executor.kernels.xla import XlaKernels


@pytest.fixture(
    params=[(16, True), (16, False), (8, True), (4, False)],
    ids=lambda way: f"up to {way[0]} lanes" + ", quick loads" * way[1],
)
def both(request):
    """The native kernels, as each kind of processor runs them, and their references."""
    assert register_kernels()
    lanes, quick_loads = request.param
    native.core().limit_lanes(lanes)
    before = native.core().assume_quick_loads(quick_loads)
    with jax.default_device(jax.devices("cpu")[0]):
        yield NativeKernels(), XlaKernels()
    native.core().limit_lanes(16)
    native.core().assume_quick_loads(before)
