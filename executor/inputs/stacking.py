"""Preparing several steps at once, side by side in the arrays that one call takes.

It gives what the feeder and the router would give step by step, which for small batches would take about
as long as the steps. It serves plans whose steps need nothing of the host in between.
"""

from collections.abc import Mapping, Sequence
from itertools import takewhile

import numpy as np

from slotgraph.executor.data.columns import Batch
from slotgraph.executor.inputs.feeder import first_sizes, segment_inputs
from slotgraph.executor.inputs.host import HostBlock
from slotgraph.executor.inputs.padding import grown, padded, padded_batch
from slotgraph.executor.inputs.routing import Routed
from slotgraph.executor.lowering.window import MOST_STEPS, Stack, StackedSteps
from slotgraph.executor.tables.bags import deduplicate_steps
from slotgraph.graph.plans.buffers import COUNTS, BufferPlan, plan_buffers
from slotgraph.graph.plans.step import BATCH_AXIS, StepPlan, axis_of, items_axis

Counts = dict[str, np.ndarray]  # for each axis, what each step has along it


def can_stack(plan: StepPlan) -> bool:
    mapped = any(each.group.mapped for each in plan.groups)
    return not (mapped or plan.split or plan.graph.pipelined or plan.table_gradients)


def _firsts(counts: Counts) -> dict[str, int]:
    return {axis: int(each[0]) for axis, each in counts.items()}


def _fitting(counts: Counts, sizes: Mapping[str, int], steps: int) -> int:
    """How many steps come before the first that needs more room."""
    for axis, each in counts.items():
        if each.max() > sizes[axis]:
            steps = min(steps, int(np.argmax(each > sizes[axis])))
    return steps


def _fill_padded(stacked: np.ndarray, values: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> None:
    """Full steps that follow each other take one copy."""
    if stops[-1] - starts[0] == stacked.shape[0] * stacked.shape[1] and (starts[1:] == stops[:-1]).all():
        stacked[:] = values[starts[0] : stops[-1]].reshape(stacked.shape)
        return
    for own, start, stop in zip(stacked, starts.tolist(), stops.tolist(), strict=True):
        own[:] = padded(values[start:stop], len(own))


class Stacker:
    def __init__(self, plan: StepPlan, reached: Mapping[int, dict[str, int]]) -> None:
        """`reached` has the padded sizes of the last step that was launched, for each padded batch size."""
        self._plan, self._reached = plan, reached
        self._trained = [group for group in plan.groups if group.differentiated]
        self._stack: Stack | None = None
        self._buffers: BufferPlan | None = None

    def prepare(self, batches: Sequence[Batch], host: HostBlock, batch_size: int | None) -> list[Routed]:
        """The first of a block's batches, and as many of the next as fit with it. Launch them before more."""
        size = padded_batch(batches[0].size, batch_size)
        batches = list(
            takewhile(lambda each: padded_batch(each.size, batch_size) == size, batches[:MOST_STEPS])
        )
        return self._prepare(batches, host, self._reached.get(size) or first_sizes(self._plan, size))

    def _prepare(self, batches: Sequence[Batch], host: HostBlock, sizes: dict[str, int]) -> list[Routed]:
        plan = self._plan
        starts, stops = np.array([(batch.start, batch.stop) for batch in batches]).T
        spans = {BATCH_AXIS: (starts, stops)}
        spans |= {items_axis(name): (each[starts], each[stops]) for name, each in host.offsets.items()}
        counts = {items_axis(name): np.subtract(*spans[items_axis(name)][::-1]) for name in plan.sequences}
        for pull in plan.pulls:
            if pull.ids_per_example is None:
                each = (edges.tolist() for edges in spans[axis_of(pull.op.type)])
                counts[pull.ids_axis] = np.array(list(map(host.readers[pull.op].count, *each)))
        stack = self._stack_for(sizes := grown(sizes, _firsts(counts)))
        first = stack.filled
        steps = _fitting(counts, sizes, min(len(batches), stack.most - first))
        steps = self._fill_bags(stack, steps, host, spans)
        unique_rows = self._deduplicate(stack, steps)
        if (larger := grown(sizes, _firsts(unique_rows))) is not sizes:
            return self._prepare(batches, host, larger)
        steps = _fitting(unique_rows, sizes, steps)
        self._fill_values(stack, batches[:steps], host, spans)
        counts |= unique_rows | {BATCH_AXIS: stops - starts}
        stack.next(COUNTS, steps).T[:] = [counts[axis][:steps] for axis in plan.counted_axes]
        real = np.array([counts[axis][:steps] for axis in plan.batch_axes]).T[:, None, None]
        stack.filled += steps
        return [
            Routed(batch, host, batch.size, StackedSteps(stack, number), sizes, own)
            for number, (batch, own) in enumerate(zip(batches, real, strict=False), first)
        ]

    def _stack_for(self, sizes: dict[str, int]) -> Stack:
        stack, buffers = self._stack, self._buffers
        if not (stack and buffers and stack.capacities is sizes):
            unknown = {group.unique_rows_axis: 1 for group in self._trained}  # before the first step
            stack, buffers = None, plan_buffers(self._plan, unknown | sizes)
        if not stack or stack.filled == stack.most:
            stack = Stack(buffers, sizes)
        self._stack, self._buffers = stack, buffers
        return stack

    def _fill_bags(
        self, stack: Stack, steps: int, host: HostBlock, spans: Mapping[str, tuple[np.ndarray, np.ndarray]]
    ) -> int:
        """Returns how many steps come before a bad id, whose error waits until it is in the first."""
        for pull in self._plan.pulls:
            starts, stops = (each[:steps].tolist() for each in spans[axis_of(pull.op.type)])
            rows, offsets = stack.next(pull.input("rows"), steps), stack.next(pull.input("offsets"), steps)
            weights = stack.next(pull.input("weights"), steps) if pull.weighted else None
            if bad := host.readers[pull.op].fill_steps(starts, stops, rows, offsets, weights):
                steps, place = bad
                if not steps:
                    raise host.outside_table(pull, *place)
        return steps

    def _deduplicate(self, stack: Stack, steps: int) -> Counts:
        counts = {}
        for group in self._trained:
            lookups = [
                [stack.next(pull.input(what), steps) for what in ("rows", "offsets", "positions")]
                for pull in group.differentiated
            ]
            unique_rows = stack.next(group.input("touched"), steps)
            counts[group.unique_rows_axis] = np.array(deduplicate_steps(lookups, unique_rows))
        return counts

    def _fill_values(
        self,
        stack: Stack,
        batches: Sequence[Batch],
        host: HostBlock,
        spans: Mapping[str, tuple[np.ndarray, np.ndarray]],
    ) -> None:
        steps = len(batches)
        for name, values in host.transfers.items():
            if (type := self._plan.graph.types[name]).batched:
                _fill_padded(
                    stack.next(name, steps), values, *(each[:steps] for each in spans[axis_of(type)])
                )
            else:
                stack.next(name, steps)[:] = values
        for sequence in self._plan.sequences:
            for at, batch in enumerate(batches, stack.filled):
                for name, array in segment_inputs(
                    host, sequence, batch.start, batch.stop, stack.capacities
                ).items():
                    stack.arrays[name][at] = array
