"""Brings decayed and averaged weights up to date for every reader other than the training step."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from slotgraph.executor.tables.rows import Rows, read_all
from slotgraph.graph.ir import Graph
from slotgraph.graph.ops.training import updates
from slotgraph.graph.smoothing import AVERAGE, STAMP, Smoothing, steps_since


@dataclass(frozen=True)
class _Settled:
    """Reads a weight's average, or else the weight itself, with each row caught up on the steps it missed."""

    weight: Rows
    average: Rows | None
    stamps: Rows | None  # a dense weight misses no step
    smoothing: Smoothing
    now: int
    dtype: str = "float32"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weight.shape

    def read(self, start: int, stop: int) -> np.ndarray:
        weight, how = self.weight.read(start, stop), self.smoothing
        steps = np.zeros(1)
        if self.stamps:
            steps = steps_since(self.stamps.read(start, stop), np.int32(self.now)).astype(np.float64)
        if self.average is None:
            return how.decayed(np, steps, weight).astype(np.float32)
        # One step more, so that the latest weight counts too.
        average = how.averaged(np, steps + 1, weight, self.average.read(start, stop))
        return (average / how.total_share(self.now + 1)).astype(np.float32)


def is_smoothed(graph: Graph) -> bool:
    return any(op.attrs.get("smoothing") for op in graph.of_kind("optimize"))


def settled(graph: Graph, state: Mapping[str, Rows]) -> dict[str, Rows]:
    """Returns the state with each weight replaced by its up-to-date average, and without averages and stamps.

    It reads `state` lazily and changes nothing, so training never depends on when the weights are read.
    """
    found = dict(state)
    if not is_smoothed(graph):
        return found
    steps = int(read_all(state[graph.of_kind("clock")[0].output])[0])
    smoothings = {
        name: update.smoothing for name, update in updates(graph).items() if update.smoothing_slots(name)
    }
    statistics = (op.output for op in graph.of_kind("state") if op.output + AVERAGE in state)
    for name, how in ({name: next(iter(smoothings.values())) for name in statistics} | smoothings).items():
        average, stamps = state.get(name + AVERAGE), state.get(name + STAMP)
        for slot in (name + AVERAGE, name + STAMP):
            if slot not in graph.types:
                found.pop(slot, None)
        how = how if stamps else replace(how, table_decay=0.0)
        found[name] = _Settled(state[name], average, stamps, how, steps - how.first_step)
    return found
