"""A plan with its XLA executables, one for each set of padded sizes, and its state in a scope."""

import hashlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from slotgraph.executor.lowering.kernels import Kernels
from slotgraph.executor.lowering.step import Arrays, lower
from slotgraph.executor.lowering.xla_options import compiler_options
from slotgraph.executor.scope import Scope
from slotgraph.executor.tables.store import ArrayRows, RowStore
from slotgraph.graph.ops.state import CLOCK_TYPE
from slotgraph.graph.plans.buffers import Buffer, Capacities, plan_buffers
from slotgraph.graph.plans.step import StepPlan
from slotgraph.graph.printer import format_graph


def _abstract(buffers: Mapping[str, Buffer]) -> dict[str, jax.ShapeDtypeStruct]:
    return {name: jax.ShapeDtypeStruct(*buffer) for name, buffer in buffers.items()}


class CompiledStep:
    def __init__(self, plan: StepPlan, kernels: Kernels) -> None:
        self.plan, self.kernels = plan, kernels
        self.key = hashlib.sha256(format_graph(plan.graph, sources=False).encode()).hexdigest()[:16]
        self.executables: dict[tuple[tuple[str, int], ...], Any] = {}

    def executable(self, capacities: Capacities) -> Any:
        """Compiled for the buffer plan's arrays, with the updated state donated."""
        key = tuple(capacities.items())
        if key not in self.executables:
            buffers = plan_buffers(self.plan, capacities)
            step = jax.jit(lower(self.plan, self.kernels), donate_argnums=0)
            arguments = map(_abstract, (buffers.updated, buffers.read, buffers.inputs))
            # Accelerators would otherwise round a matrix product's float32 operands.
            with jax.default_matmul_precision("highest"):
                lowered = step.lower(*arguments, jax.ShapeDtypeStruct((), bool))
            self.executables[key] = lowered.compile(compiler_options(self.plan, capacities))
        return self.executables[key]


class BoundState:
    """The holders of a step's state. They are right for as long as the scope's version stays the same."""

    def __init__(self, plan: StepPlan, scope: Scope) -> None:
        shapes = {name: type.shape for name, type in plan.dense_state.items()}
        shapes |= {name: (place.rows, place.width) for name, place in plan.layout.items()}
        shapes |= {plan.clock: CLOCK_TYPE.shape} if plan.clock else {}
        for name, shape in shapes.items():
            scope.rows(name, shape)
        holders: dict[str, ArrayRows | RowStore] = {name: scope.cell(name) for name in plan.dense_state}
        holders |= {group.name: scope.store(group.group, group.state) for group in plan.groups}
        self._updated = {name: holder for name, holder in holders.items() if name in plan.written}
        self._read = {name: holder for name, holder in holders.items() if name not in plan.written}
        self.clock = (
            scope.cell(plan.clock, on_device=False) if plan.clock else ArrayRows(np.zeros(2, np.int64))
        )
        self.version = scope.version

    def arrays(self) -> tuple[Any, Any]:
        """Those that the step replaces, and those that it only reads."""
        return (
            {name: holder.array for name, holder in self._updated.items()},
            {name: holder.array for name, holder in self._read.items()},
        )

    def commit(self, arrays: Arrays) -> None:
        for name, holder in self._updated.items():
            holder.array = arrays[name]
