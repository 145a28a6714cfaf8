"""Launches windows on the devices, and collects their steps' results in order."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import jax
import numpy as np

from slotgraph.executor.data.columns import Batch, slice_column
from slotgraph.executor.data.workers.sharing import shared_batch
from slotgraph.executor.distributed.collectives import lost_worker
from slotgraph.executor.inputs.host import HostBlock
from slotgraph.executor.inputs.window import BoundBatch, DeviceInputs, HostInputs
from slotgraph.executor.lowering.diagnosis import first_non_finite
from slotgraph.executor.lowering.step import StepTrace
from slotgraph.executor.metrics.base import Accumulator
from slotgraph.executor.metrics.registry import ACCUMULATORS
from slotgraph.executor.runtime.compiled import BoundState, Step
from slotgraph.executor.runtime.results import StepResult
from slotgraph.executor.runtime.synchronisation import Lockstep
from slotgraph.executor.scope import Scope
from slotgraph.executor.system.interrupts import uninterrupted
from slotgraph.executor.system.timeline import Timeline
from slotgraph.graph.errors import NonFiniteError
from slotgraph.graph.ops.state import STATE_KINDS
from slotgraph.graph.passes.computed_ids import COMPUTED
from slotgraph.graph.plans.step import BATCH_AXIS


class Runner:
    """Runs one compiled step on a scope's state, for the length of a pass or of one `Executor.run`."""

    def __init__(
        self,
        step: Step,
        state: BoundState,
        scope: Scope,
        accumulators: dict[str, Accumulator],
        sync: Lockstep,
        *,
        debug: bool,
        timeline: Timeline | None = None,
    ) -> None:
        self.step, self._state, self.scope = step, state, scope
        self.accumulators, self._debug, self._timeline = accumulators, debug, timeline
        self.workers, self.sync = step.replicas, sync
        self._is_alone = step.meshes[0].workers.count == 1
        self.in_flight: deque[StepResult] = deque()  # launched, but not yet waited for
        self._capacities = scope.capacities.setdefault(step.key, {})
        self._all_finite: Any = None

    @property
    def state(self) -> BoundState:
        if self._state.version != self.scope.version:  # a callback has set or moved some state
            self._state = BoundState(self.step, self.scope)
        return self._state

    def bind(self, feed: Any) -> BoundBatch:
        """Turns a feed into one batch. A program without feeds still takes one step."""
        host = HostBlock(self.step.host_program, feed)
        share = feed.share if isinstance(feed, Batch) else None
        batch = Batch(host.block, 0, host.block.size if host.block.columns else 1, None, share)
        sharers = self.sync.sharers(self.step)
        if share and len(share.sizes) != sharers.count:  # a user's loop divides it among all the workers
            batch = replace(batch, share=None)
        if not batch.share and sharers.count > 1:
            batch = shared_batch(sharers, batch)
        return BoundBatch(self.sync.own_batch(batch), host)

    def prepare(self, batches: Sequence[BoundBatch], batch_size: int | None, room: int) -> HostInputs:
        """Builds the inputs of up to `room` of the first batches. Launch them all before preparing more."""
        if self.step.id_passes:
            batches, room = [self._with_computed_ids(*batches[0], batch_size)], 1
        batch_size = batch_size and self.sync.own_size(batch_size)
        step = int(self.state.global_step.array[0])
        return self.step.build(batches, batch_size, self._capacities, room, step)

    def _with_computed_ids(self, batch: Batch, host: HostBlock, batch_size: int | None) -> BoundBatch:
        """Adds the computed ids to a batch, by running their forward passes. No step may be in flight."""
        block = batch.block.slice(batch.start, batch.stop)
        columns = {**block.columns, **host.block.slice(batch.start, batch.stop).columns}

        def bound(step: Step) -> BoundBatch:
            own = replace(block, columns=dict(columns))
            return BoundBatch(
                replace(batch, block=own, start=0, stop=own.size), HostBlock(step.builder.host_program, own)
            )

        for graph, step, state in zip(
            self.step.plan.id_passes, self.step.id_passes, self.state.id_passes, strict=True
        ):
            forward = Runner(step, state, self.scope, {}, self.sync.for_scoring(), debug=False)
            clock = state.global_step.array
            try:
                forward.launch(forward.prepare([bound(step)], batch_size, 1), 0, 1)
            finally:
                forward.state.global_step.array = clock  # so that the step has the same dropout
            result = forward.finish()
            # Each worker gets all the workers' rows, whether or not its batch holds theirs.
            first = (
                sum(batch.share.sizes[: self.workers.index])
                if batch.share and result.size > batch.size
                else 0
            )
            for name, own in zip(graph.results, step.plan.graph.results, strict=True):
                columns[name + COMPUTED] = slice_column(result.column(own), first, first + batch.size)
        return bound(self.step)

    def steps_that_fit(self, inputs: HostInputs, first: int, stop: int) -> int:
        return self.step.router.steps_that_fit(inputs, first, stop, self.state.stores)

    def launch(self, inputs: HostInputs, first: int, stop: int) -> None:
        """Queues these steps as one window. The global step advances at once, since it schedules saves."""
        state, window = self.state, DeviceInputs(inputs, first, stop, {}, [])
        (steps, examples), results = state.global_step.array.tolist(), None
        sizes = inputs.counts[first:stop, ..., 0].sum((1, 2)).tolist()
        shares = self.sync.shares(inputs.batches[first:stop], sizes)
        starts = list(accumulate((size for _, size in shares), initial=examples))
        clocks = [(steps + at, starts[at] + earlier) for at, (earlier, _) in enumerate(shares)]
        self.sync.before_routing()
        try:
            with uninterrupted(needed=bool(inputs.keys)):
                self.step.router.route(window, state.stores, clocks)
            run = self.step.ready(inputs.capacities | state.table_capacities(), inputs.packed.shape[0])
            with uninterrupted():
                self.sync.before_running(self.step, state, window)
                # A false flag keeps steps without examples from changing anything, as it does after a NaN.
                results = run(state, window, self._all_finite if sizes[0] else np.False_, self._timeline)
                self._all_finite = results.all_finite if sizes[0] else self._all_finite
                self._capacities[inputs.capacities[BATCH_AXIS]] = inputs.capacities
                for at, (size, (_, whole)) in enumerate(zip(sizes, shares, strict=True)):
                    before = steps + at, starts[at]
                    self.in_flight.append(
                        StepResult(self.step.plan, window, first + at, size, whole, results, before)
                    )
                state.global_step.array = np.array([steps + len(sizes), starts[-1]], np.int64)
        finally:
            if results is None and self._is_alone:  # a worker that fails alone ends the job
                self._undo(window, first)

    @staticmethod
    def _undo(window: DeviceInputs, first: int) -> None:
        with uninterrupted():
            for undo in window.undo:
                undo(first - window.first)

    def finish(self) -> StepResult:
        """Waits for the oldest step in flight, and adds its results to the metrics."""
        result = self.in_flight[0]
        try:
            result.outputs, flag = result.results.of_step(result.step)
            all_finite = bool(flag) or not result.size
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            self.in_flight.clear()
            raise error if self._is_alone else lost_worker(error) from None
        # The later steps changed no weights, so their changes to the id maps are undone too.
        if not all_finite:
            windows = {id(each.window): each.window for each in self.in_flight}.values()
            self.in_flight.clear()
            self.state.global_step.array = np.array(result.global_step, np.int64)
            for window in reversed(windows):
                self._undo(window, result.step + 1 if window is result.window else window.first)
            raise NonFiniteError(self._explain(result))
        self.in_flight.popleft()
        if result.step + 1 == result.window.inputs.steps:
            self.step.builder.recycle(result.window.inputs)
        for op in self.step.plan.metrics:
            if op.output not in self.accumulators:
                self.accumulators[op.output] = ACCUMULATORS[op.attrs["metric"]]()
            operands = (result.rows(name).copy() for name in op.inputs)
            self.accumulators[op.output].add(dict(zip(op.attrs["operands_are"], operands, strict=True)))
        return result

    def value(self, result: StepResult, name: str) -> Any:
        """Returns a fetched value as users get it, which later steps will not change."""
        kind = self.step.plan.graph.producers[name].kind
        if kind in STATE_KINDS:
            return self.scope.get(name)
        if kind == "metric":
            return np.array(self.accumulators[name].value())
        return result.row_gradient(name) if name in self.step.plan.table_gradients else result.column(name)

    def _explain(self, result: StepResult) -> str:
        plan, batch = self.step.plan, result.batch
        finite = plan.loss not in result.outputs[0] or np.isfinite(result.rows(str(plan.loss))).all()
        what = "a gradient or running statistic" if finite else "the loss"
        step = f"step {result.global_step[0] + 1}" if plan.global_step else "this step"
        step += (
            f", on the batch that starts at {batch.block.where(batch.start)}" if batch.block.origin else ""
        )
        message = f"{what} was NaN or infinite at {step}. The weights are as they were before that step."
        if plan.devices > 1 or plan.graph.pipelined:
            how = "" if self._debug else " with debug=True"
            return f"{message} To find the op, run{how} on one device, without a pipeline."
        if not self._debug:
            return f"{message} Run with debug=True to find the op."
        (updated, read), inputs = self.state.stages[0].current(), result.window.inputs
        words, at = jax.device_put((inputs.packed.words[:, 0, 0], np.int32(result.step)))
        arrays = inputs.packed.packing.unpack(words, at, self.step.kernels[0])
        return f"{message} {first_non_finite(StepTrace(plan, self.step.kernels[0], updated | read, arrays))}"
