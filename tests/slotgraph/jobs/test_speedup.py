"""The estimate of what several workers gain, against what benchmarks/scale/scaling.py measures."""

import numpy as np
import pytest

import slotgraph as sg
from slotgraph.executor.data.columns import Block
from slotgraph.jobs.run.speedup import advice, speedup


@pytest.mark.parametrize(
    ("hidden", "examples", "measured"),
    [((), 4096, 0.91), ((400, 400, 400), 1024, 1.33), ((400,) * 3, 2**18, 1.63)],
)
def test_the_estimate_is_near_the_measurement(hidden, examples, measured, program):
    rng = np.random.default_rng(0)
    ids = {f"f{at}": rng.zipf(1.15, (2**17, 1)) % 384_615 for at in range(26)}
    x = sg.concat([sg.nn.embedding(sg.data(name, [-1, 1], "int64"), [384_615, 17]) for name in ids])
    for size in hidden:
        x = sg.nn.fc(x, size)
    gain = speedup(program.graph, Block(ids, 2**17), examples, workers=2, cores=1)
    assert gain == pytest.approx(measured, rel=0.2)
    assert bool(advice(gain, 2, None)) == (measured < 1)
