"""The one runner: it launches prepared batches on the devices and reads their results."""

from typing import Any, cast

import jax
import numpy as np

from slotgraph.executor.data.columns import Batch
from slotgraph.executor.data.sharing import shared_batch
from slotgraph.executor.distributed.collectives import lost_worker
from slotgraph.executor.inputs.feeder import Feeder, Prepared
from slotgraph.executor.inputs.routing import Routed, Router
from slotgraph.executor.inputs.stacking import Stacker
from slotgraph.executor.lowering.diagnosis import first_non_finite
from slotgraph.executor.lowering.step import StepTrace
from slotgraph.executor.lowering.window import StackedSteps
from slotgraph.executor.metrics.base import Accumulator
from slotgraph.executor.metrics.registry import ACCUMULATORS
from slotgraph.executor.runtime.compiled import BoundState, Step
from slotgraph.executor.runtime.results import Call, Launched
from slotgraph.executor.scope import Scope
from slotgraph.executor.system.interrupts import uninterrupted
from slotgraph.executor.system.timeline import Timeline
from slotgraph.graph.errors import NonFiniteError
from slotgraph.graph.ops.regularization import global_step_words
from slotgraph.graph.ops.state import STATE_KINDS
from slotgraph.graph.plans.buffers import GLOBAL_STEP
from slotgraph.graph.plans.step import BATCH_AXIS


class Runner:
    def __init__(
        self,
        step: Step,
        state: BoundState,
        scope: Scope,
        accumulators: dict[str, Accumulator],
        *,
        debug: bool,
        timeline: Timeline | None = None,
    ) -> None:
        self.step, self.state, self.scope = step, state, scope
        self.accumulators, self._debug, self._timeline = accumulators, debug, timeline
        self.workers = step.meshes[0].workers
        self._capacities = scope.capacities.setdefault(step.key, {})
        self.feeder = Feeder(step.plan, list(self._capacities.values()), self.workers.count)
        self._router = Router(step.plan, self.feeder, self.workers)
        self.stacker = Stacker(step.plan, self._capacities)
        self._all_finite: Any = None
        self._gathering: Call | None = None
        self._dispatched = 0

    def prepare_feed(self, feed: Any) -> Prepared:
        batch, host = self.feeder.bind(feed)
        if self.workers.count > 1 and batch.share is None:
            batch = shared_batch(self.workers, batch)
        return self.feeder.prepare(batch, host)

    def launch(self, prepared: Prepared, batch_size: int | None = None) -> Launched:
        """A step in a call of its own."""
        state, size = self._current_state(), prepared.capacities[BATCH_AXIS]
        with uninterrupted(needed=bool(prepared.requests)):
            reached = self._capacities.get(size, {})
            routed = self._router.route(prepared, batch_size, state.stores, reached, self._global_step())
        self._gathering = Call(self.step.ready(routed.capacities | state.table_capacities(), stacked=False))
        launched = self._join(self._gathering, routed)
        self.dispatch()
        return launched

    def queue(self, routed: Routed) -> Launched:
        """A stacked step. It may wait for the next ones of its stack, until `dispatch`."""
        stack, number, _ = cast(StackedSteps, routed.inputs)
        call = self._gathering
        if not call or call.steps[0].routed.inputs[0] is not stack:
            self.dispatch()
            call = self._gathering = Call(self.step.ready(routed.capacities, stacked=True))
        launched = self._join(call, routed)
        self._set_global_step(launched.global_step_after)  # already, since saves fall due by it
        # The first calls are short, so that the device doesn't wait for many batches to start.
        if number + 1 == stack.most or len(call.steps) >= self._dispatched:
            self.dispatch()
        return launched

    def _current_state(self) -> BoundState:
        if self.state.version != self.scope.version:  # a callback has set or moved some state
            self.state = BoundState(self.step, self.scope)
        return self.state

    def _global_step(self) -> tuple[int, int]:
        return tuple(self._current_state().global_step.array.tolist())

    def _set_global_step(self, global_step: tuple[int, int]) -> None:
        self._current_state().global_step.array = np.array(global_step, np.int64)

    def _join(self, call: Call, routed: Routed) -> Launched:
        self._capacities[routed.capacities[BATCH_AXIS]] = routed.capacities
        call.steps.append(
            launched := Launched(self.step.plan, routed, call, len(call.steps), self._global_step())
        )
        return launched

    def dispatch(self) -> None:
        with uninterrupted():
            call, self._gathering = self._gathering, None
            if not (call and call.steps):
                return
            steps, call.steps = call.steps, []
            inputs = steps[0].routed.inputs
            if isinstance(inputs, StackedSteps):
                inputs = inputs._replace(steps=len(steps))
                if self.step.plan.global_step:
                    inputs.stack.arrays[GLOBAL_STEP][inputs.first :][: len(steps)] = [
                        global_step_words(*each.global_step) for each in steps
                    ]
            self._dispatched += len(steps)
            self._set_global_step(steps[0].global_step)  # in case it fails
            call.results = call.run(self.state, inputs, self._all_finite, self._timeline)
            self._all_finite = call.results.all_finite
            self._set_global_step(steps[-1].global_step_after)

    def wait(self, launched: Launched) -> None:
        """For a step that has been dispatched."""
        assert launched.call.results
        try:
            launched.outputs, flag = launched.call.results.of_step(launched.number)
            all_finite = bool(flag)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if self.workers.count == 1:
                raise
            raise lost_worker(error) from None
        if not all_finite:
            self._set_global_step(launched.global_step)
            self._gathering = None
            raise NonFiniteError(self._explain(launched))

    def count(self, launched: Launched) -> None:
        """Add a finished step to the metrics."""
        for op in self.step.plan.metrics:
            if op.output not in self.accumulators:
                self.accumulators[op.output] = ACCUMULATORS[op.attrs["metric"]]()
            operands = (launched.rows(name).copy() for name in op.inputs)
            self.accumulators[op.output].add(dict(zip(op.attrs["operands_are"], operands, strict=True)))

    def value(self, launched: Launched, name: str) -> Any:
        """A value as users get it: theirs to keep, whatever later steps do."""
        kind = self.step.plan.graph.producers[name].kind
        if kind in STATE_KINDS:
            return self.scope.get(name)
        if kind == "metric":
            return np.array(self.accumulators[name].value())
        return (
            launched.row_gradient(name) if name in self.step.plan.table_gradients else launched.column(name)
        )

    def _explain(self, launched: Launched) -> str:
        plan, batch = self.step.plan, launched.routed.batch
        finite = plan.loss not in launched.outputs[0] or np.isfinite(launched.rows(str(plan.loss))).all()
        what = "a gradient or running statistic" if finite else "the loss"
        step = f"step {launched.global_step[0] + 1}" if plan.global_step else "this step"
        message = (
            f"{what} was NaN or infinite at {step}{_place(batch)}. "
            "The weights are as they were before that step."
        )
        if plan.devices > 1 or plan.graph.pipelined:
            return f"{message} To find the op, run with debug=True on one device, without a pipeline."
        if not self._debug:
            return f"{message} Run with debug=True to find the op."
        updated, read = self.state.stages[0].arrays()
        assert isinstance(launched.routed.inputs, list)
        inputs = {name: jax.numpy.asarray(array) for name, array in launched.routed.inputs[0][0].items()}
        return f"{message} {first_non_finite(StepTrace(plan, self.step.kernels[0], updated | read, inputs))}"


def _place(batch: Batch) -> str:
    return f", on the batch that starts at {batch.block.where(batch.start)}" if batch.block.origin else ""
