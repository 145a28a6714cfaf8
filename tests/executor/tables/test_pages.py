"""Tables on a CPU lie in huge pages, whichever kernels run."""

from pathlib import Path

import jax
import numpy as np
import pytest

from slotgraph.executor.system.pages import renew_as_huge_pages
from slotgraph.executor.tables.storage import DeviceStorage

pytestmark = pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="the system has no huge pages"
)


def flags_of_memory_at(address):
    for line in Path("/proc/self/smaps").read_text().splitlines():
        first, *rest = line.split()
        if not first.endswith(":"):
            start, stop = (int(each, 16) for each in first.split("-"))
        elif first == "VmFlags:" and start <= address < stop:
            return rest


@pytest.mark.parametrize("setting", ["", "feed"])
def test_a_table_asks_for_them_and_keeps_its_rows_as_it_grows(setting, monkeypatch):
    monkeypatch.setenv("SLOTGRAPH_NATIVE", setting)
    storage, rows = DeviceStorage(jax.local_devices(backend="cpu")[0], 16, "t"), np.arange(0, 200_000, 1000)
    values = np.random.default_rng(0).random((len(rows), 16), np.float32)
    storage.grow(200_000, 200_000)
    storage.write(rows, values)
    storage.grow(700_000, 700_000)
    np.testing.assert_array_equal(storage.read(rows, 0, 16), values)
    assert "hg" in flags_of_memory_at(storage.in_place()[350_000].ctypes.data)


@pytest.mark.parametrize("size", [0, 100, 2 << 20, 7 << 20])
def test_the_memory_on_either_side_is_left_alone(size):
    memory, start = np.ones(12 << 20, np.uint8), (2 << 20) + 77
    renew_as_huge_pages(memory.ctypes.data + start, size)
    assert memory[:start].all()
    assert memory[start + size :].all()
