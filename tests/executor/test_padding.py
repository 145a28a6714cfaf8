"""Padded sizes waste little, and change seldom."""

import numpy as np

from slotgraph.executor.inputs.padding import roomy_size


def test_a_size_has_room_to_grow_and_a_large_one_wastes_little():
    for size in np.random.default_rng(0).lognormal(8, 4, 2000).astype(int).tolist():
        needed = size + size // 4
        assert needed <= roomy_size(size) <= max(8, needed * (1.25 if needed > 4096 else 1.5))


def test_sizes_that_creep_up_a_hundredfold_compile_few_times():
    capacities = [0]
    for size in range(1000, 100_000):
        if size > capacities[-1]:
            capacities.append(roomy_size(size))
    assert len(capacities) < 18
