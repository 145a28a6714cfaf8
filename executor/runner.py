"""The one runner: it launches prepared batches on the devices and reads their results."""

from typing import Any

import jax
import numpy as np

from slotgraph.executor.compiled import BoundState, Step
from slotgraph.executor.feed.columns import Batch
from slotgraph.executor.feeder import Feeder, Prepared
from slotgraph.executor.interrupts import uninterrupted
from slotgraph.executor.lowering.diagnosis import first_non_finite
from slotgraph.executor.lowering.step import StepTrace
from slotgraph.executor.metrics import ACCUMULATORS, Accumulator
from slotgraph.executor.parallel.meetings import lost_worker
from slotgraph.executor.parallel.sharing import shared_batch
from slotgraph.executor.parallel.timeline import Timeline
from slotgraph.executor.results import Call, Launched
from slotgraph.executor.routing import Router
from slotgraph.executor.scope import Scope
from slotgraph.graph.errors import NonFiniteError
from slotgraph.graph.ops.state import STATE_KINDS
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
        self._healthy: Any = None
        self._gathering: Call | None = None
        self._dispatched = 0
        # The host works on a mapped table between any two steps.
        plan = step.plan
        self._always_singly = (
            plan.split or plan.graph.pipelined or any(each.group.mapped for each in plan.groups)
        )

    def prepare_feed(self, feed: Any) -> Prepared:
        batch, host = self.feeder.bind(feed)
        if self.workers.count > 1 and batch.share is None:
            batch = shared_batch(self.workers, batch)
        return self.feeder.prepare(batch, host)

    def launch(self, prepared: Prepared, batch_size: int | None = None, *, singly: bool = True) -> Launched:
        """Unless `singly`, the step may wait for others, until `dispatch`."""
        if self.state.version != self.scope.version:  # a callback has set or moved some state
            self.state = BoundState(self.step, self.scope)
        plan, state, size = self.step.plan, self.state, prepared.capacities[BATCH_AXIS]
        before = state.clock.array
        steps, examples = before.tolist()
        with uninterrupted(needed=bool(prepared.requests)):
            reached = self._capacities.get(size, {})
            routed = self._router.route(prepared, batch_size, state.stores, reached, (steps, examples))
        run = self.step.ready(
            routed.capacities | state.table_capacities(), singly=singly or self._always_singly
        )
        if self._gathering and self._gathering.run is not run:
            self.dispatch()
        call = self._gathering = self._gathering or Call(run)
        after = np.array([steps + 1, examples + routed.size], np.int64)
        call.steps.append(launched := Launched(plan, routed, call, len(call.steps), before, after))
        self._capacities[size] = routed.capacities
        # The first calls are short, so that the device doesn't wait for many batches to start.
        if len(call.steps) >= min(run.most_steps, self._dispatched):
            self.dispatch()
        state.clock.array = after
        return launched

    def dispatch(self) -> None:
        with uninterrupted():
            call, self._gathering = self._gathering, None
            if call and call.steps:
                steps, call.steps = call.steps, []
                self._dispatched += len(steps)
                self.state.clock.array = steps[0].clock_before  # in case it fails
                call.results = call.run.call(
                    self.state, [each.routed.inputs for each in steps], self._healthy, self._timeline
                )
                self._healthy, self.state.clock.array = call.results.healthy, steps[-1].clock_after

    def wait(self, launched: Launched) -> None:
        """For a step that has been dispatched."""
        assert launched.call.results
        try:
            launched.outputs, flag = launched.call.results.of_step(launched.number)
            healthy = np.asarray(flag)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if self.workers.count == 1:
                raise
            raise lost_worker(error) from None
        if not healthy:
            self.state.clock.array, self._gathering = launched.clock_before, None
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
        plan, batch = self.step.plan, launched.routed.prepared.batch
        finite = plan.loss not in launched.outputs[0] or np.isfinite(launched.rows(str(plan.loss))).all()
        what = "a gradient or running statistic" if finite else "the loss"
        step = f"step {launched.clock_before[0] + 1}" if plan.clock else "this step"
        message = (
            f"{what} was NaN or infinite at {step}{_place(batch)}. "
            "The weights are as they were before that step."
        )
        if plan.devices > 1 or plan.graph.pipelined:
            return f"{message} To find the op, run with debug=True on one device, without a pipeline."
        if not self._debug:
            return f"{message} Run with debug=True to find the op."
        updated, read = self.state.stages[0].arrays()
        inputs = {name: jax.numpy.asarray(array) for name, array in launched.routed.inputs[0][0].items()}
        return f"{message} {first_non_finite(StepTrace(plan, self.step.kernels[0], updated | read, inputs))}"


def _place(batch: Batch) -> str:
    return f", on the batch that starts at {batch.block.where(batch.start)}" if batch.block.origin else ""
