"""The one runner: it launches prepared batches on the device and reads their results."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from slotgraph.executor.compiled import BoundState, CompiledStep
from slotgraph.executor.feeder import Feeder, Prepared
from slotgraph.executor.interrupts import uninterrupted
from slotgraph.executor.lowering.diagnosis import first_non_finite
from slotgraph.executor.lowering.step import Arrays, StepTrace
from slotgraph.executor.metrics import ACCUMULATORS, Accumulator
from slotgraph.executor.scope import Scope
from slotgraph.graph.errors import NonFiniteError
from slotgraph.graph.ops.regularization import clock_words
from slotgraph.graph.ops.state import STATE_KINDS
from slotgraph.graph.plans.buffers import CLOCK
from slotgraph.graph.plans.step import BATCH_AXIS, axis_of


class RowGradient(NamedTuple):
    """A table's gradient: the touched ids in increasing order, and a row for each."""

    ids: np.ndarray
    rows: np.ndarray


@dataclass(frozen=True)
class Launched:
    """A step that the device may still be working on."""

    prepared: Prepared
    inputs: Mapping[str, np.ndarray]
    outputs: Arrays
    healthy: jax.Array
    clock_before: Any


class Runner:
    def __init__(
        self,
        step: CompiledStep,
        state: BoundState,
        scope: Scope,
        accumulators: dict[str, Accumulator],
        *,
        debug: bool,
    ) -> None:
        self.step, self.state, self.scope = step, state, scope
        self.accumulators, self._debug = accumulators, debug
        self._capacities = scope.capacities.setdefault(step.key, {})
        self.feeder = Feeder(step.plan, list(self._capacities.values()))
        self._healthy: Any = np.True_

    def launch(self, prepared: Prepared) -> Launched:
        if self.state.version != self.scope.version:  # a callback has set or moved some state
            self.state = BoundState(self.step.plan, self.scope)
        executable, clock = self.step.executable(prepared.capacities), self.state.clock
        before = clock.array
        steps, examples = before.tolist()
        inputs = (
            prepared.inputs | {CLOCK: clock_words(steps, examples)}
            if self.step.plan.clock
            else prepared.inputs
        )
        with uninterrupted():
            updated, outputs, self._healthy = executable(*self.state.arrays(), inputs, self._healthy)
            self.state.commit(updated)
            self._capacities[prepared.capacities[BATCH_AXIS]] = prepared.capacities
            clock.array = np.array([steps + 1, examples + prepared.batch.size], np.int64)
        return Launched(prepared, inputs, outputs, self._healthy, before)

    def wait(self, launched: Launched) -> None:
        if not np.asarray(launched.healthy):
            self.state.clock.array = launched.clock_before
            raise NonFiniteError(self._explain(launched))

    def count(self, launched: Launched) -> None:
        """Add a finished step to the metrics."""
        for op in self.step.plan.metrics:
            if op.output not in self.accumulators:
                self.accumulators[op.output] = ACCUMULATORS[op.attrs["metric"]]()
            operands = (self._rows(launched, name).copy() for name in op.inputs)
            self.accumulators[op.output].add(dict(zip(op.attrs["operands_are"], operands, strict=True)))

    def value(self, launched: Launched, name: str) -> Any:
        """A value as users get it: theirs to keep, whatever later steps do."""
        plan, prepared = self.step.plan, launched.prepared
        kind, type = plan.graph.producers[name].kind, plan.graph.types[name]
        if kind in STATE_KINDS:
            return self.scope.get(name)
        if kind == "metric":
            return np.array(self.accumulators[name].value())
        if name in plan.table_gradients:
            return self._row_gradient(launched, name)
        rows = self._rows(launched, name)
        rows = rows.astype(type.dtype if rows.dtype == np.int32 else rows.dtype)
        return prepared.host.column(rows, type, prepared.batch.start, prepared.batch.stop)

    def _rows(self, launched: Launched, name: str) -> np.ndarray:
        type, prepared = self.step.plan.graph.types[name], launched.prepared
        if name in launched.outputs:
            padded = np.asarray(launched.outputs[name])
            return padded[: prepared.counts[axis_of(type)]] if type.batched else padded
        return prepared.host.values[name][
            slice(*prepared.host.rows(type, prepared.batch.start, prepared.batch.stop))
        ]

    def _row_gradient(self, launched: Launched, name: str) -> RowGradient:
        plan = self.step.plan
        table = plan.table_gradients[name]
        if table not in plan.touching:
            return RowGradient(
                np.zeros(0, np.int64), np.zeros((0, plan.graph.types[table].shape[1]), np.float32)
            )
        group, place = plan.touching[table], plan.layout[table]
        touched = launched.inputs[f"{group.name}@touched"][: launched.prepared.counts[group.touched_axis]]
        ids = touched.astype(np.int64) - place.first_row
        own = np.flatnonzero((ids >= 0) & (ids < place.rows))
        order = own[np.argsort(ids[own])]
        return RowGradient(ids[order], np.asarray(launched.outputs[name])[order])

    def _explain(self, launched: Launched) -> str:
        plan, batch = self.step.plan, launched.prepared.batch
        loss = launched.outputs.get(plan.loss or "")
        what = "a gradient or running statistic" if loss is None or np.isfinite(loss).all() else "the loss"
        step = f"step {launched.clock_before[0] + 1}" if plan.clock else "this step"
        place = (
            f", on the batch that starts at {batch.block.where(batch.start)}" if batch.block.origin else ""
        )
        message = (
            f"{what} was NaN or infinite at {step}{place}. The weights are as they were before that step."
        )
        if not self._debug:
            return f"{message} Run with debug=True to find the op."
        updated, read = self.state.arrays()
        inputs = {name: jax.numpy.asarray(array) for name, array in launched.inputs.items()}
        return f"{message} {first_non_finite(StepTrace(plan, self.step.kernels, updated | read, inputs))}"
