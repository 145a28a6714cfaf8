"""Computes on the host, for each step, the ids that a whole batch shares, such as sampled negatives."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from slotgraph.executor.inputs.host import slot_plans
from slotgraph.executor.tables.bags import SlotIds, bag_reader
from slotgraph.graph.backend import Backend
from slotgraph.graph.interpreter import interpret
from slotgraph.graph.ir import Op
from slotgraph.graph.ops.regularization import global_step_words
from slotgraph.graph.plans.step import StepPlan
from slotgraph.graph.source import fail


class StepIds(NamedTuple):
    """One step's shared ids. It stands in for a HostBlock of one row, from which the shared lookups read."""

    readers: dict[Op, Any]


class SharedIds:
    """Computes each step's shared ids. The dense function draws the same ids again if it needs them."""

    def __init__(self, plan: StepPlan) -> None:
        self._plan, self._slots = plan, [(pull, slot_plans(plan, pull)) for pull in plan.shared_pulls]
        needed = plan.graph.ancestors(slot.ids for pull in plan.shared_pulls for slot in pull.slots)
        self._graph = replace(
            plan.graph, ops=tuple(op for op in plan.graph.ops if not needed.isdisjoint(op.outputs))
        )
        self._constants = {op.output: op.attrs["value"].array() for op in self._graph.of_kind("constant")}
        self._always = None if self._graph.of_kind("clock") else self._drawn(0)

    def at(self, step: int) -> StepIds:
        return self._always or self._drawn(step)

    def _drawn(self, step: int) -> StepIds:
        clock = {op.output: global_step_words(step, 0) for op in self._graph.of_kind("clock")}
        values, readers = interpret(self._graph, self._constants | clock, Backend(seed=self._graph.seed)), {}
        for pull, plans in self._slots:
            slots = []
            for slot, own in zip(pull.slots, plans, strict=True):
                ids = np.array(values[slot.ids], order="C").ravel()
                rows = self._plan.graph.types[slot.tables[0]].shape[0]
                outside = ids[ids.view(np.uint64) >= rows]
                if len(outside):
                    fail(
                        f"id {outside[0]} is outside the table {slot.tables[0]!r}, of {rows:,} rows",
                        pull.op.source,
                    )
                slots.append(SlotIds._make((ids.view(np.uint64)[None], None, None, *own.constants, None)))
            readers[pull.op] = bag_reader(slots)
        return StepIds(readers)
