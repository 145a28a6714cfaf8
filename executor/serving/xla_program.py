"""Runs a served model's dense ops with XLA, compiled ahead for a few padded sizes."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import jax
import numpy as np

from slotgraph.executor.data.columns import Block
from slotgraph.executor.data.python.feeds import block_from_feed
from slotgraph.executor.export.artifact import Artifact
from slotgraph.executor.inputs.host import HostBlock, HostProgram
from slotgraph.executor.kernels.choice import choose_kernels
from slotgraph.executor.lowering.backend import JaxBackend
from slotgraph.executor.lowering.xla_options import OLDER_PRODUCTS, can_choose_library
from slotgraph.executor.serving.device import on_device, serving_device
from slotgraph.executor.serving.host_lookups import HostLookups
from slotgraph.executor.serving.limits import TooLarge
from slotgraph.executor.serving.sizes import Compiling, Size
from slotgraph.executor.system.background import in_background
from slotgraph.executor.tables.rows import ArrayRows, read_all
from slotgraph.graph.analysis import mixes_examples
from slotgraph.graph.backend import Segments
from slotgraph.graph.errors import DataError, ProgramError
from slotgraph.graph.passes.computed_ids import COMPUTED
from slotgraph.graph.passes.shared_rows import read_shared_rows
from slotgraph.graph.plans.buffers import DEVICE_DTYPES
from slotgraph.graph.plans.planner import plan_step
from slotgraph.graph.plans.step import BATCH_AXIS, StepPlan, items_axis
from slotgraph.graph.types import Declared

_LEAST_TILED_ROWS = 4  # for fewer, XLA's own product beats packing the weights for the native one


def _power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


class DenseFunction:
    """A model's dense ops, compiled for each of a few padded sizes."""

    def __init__(self, plan: StepPlan, compiling: Compiling) -> None:
        # Sizes that differ only in their items are the same, unless the device sees a variable-length slot.
        distinct = {size if plan.sequences else size.examples: size for size in compiling.sizes}
        self._plan, self.sizes, self._kernels = plan, list(distinct.values()), choose_kernels()
        names = [*(name for pull in plan.pulls for name in pull.op.outputs), *plan.transfers]
        self.inputs = {name: plan.graph.types[name] for name in names}
        self.outputs = [
            name for name in plan.graph.results if name in plan.computed or name in plan.dense_state
        ]
        self._compiled: dict[Size, Any] = {}
        self._compiling: dict[Size, threading.Lock] = {}
        for size in self.sizes if compiling.wait else self.sizes[:1]:
            self.compiled(size)
        if not compiling.wait:
            in_background(self, DenseFunction.compiled, self.sizes)

    @staticmethod
    def signature(plan: StepPlan) -> Any:
        """Returns a key that is equal for plans that can share a function, whatever their tables' sizes."""
        ops = [(op.kind, op.inputs, op.outputs, op.types, dict(op.attrs)) for op in plan.dense_ops]
        pulled = [(pull.op.outputs, pull.op.types) for pull in plan.pulls]
        transfers = [(name, plan.graph.types[name]) for name in plan.transfers]
        return ops, pulled, transfers, plan.sequences, plan.graph.results, list(plan.dense_state.items())

    def compiled(self, size: Size) -> Any:
        if size not in self._compiled:
            with self._compiling.setdefault(size, threading.Lock()):
                if size not in self._compiled:
                    self._compiled[size] = self._compile(size)
        return self._compiled[size]

    def padded(
        self, size: Size, count: int, offsets: Sequence[np.ndarray], values: Mapping[str, np.ndarray]
    ) -> list[np.ndarray]:
        """Returns the arguments for `count` examples, with these offsets for each variable-length slot."""
        edges = np.zeros((len(self._plan.sequences), size.examples + 1), np.int32)
        owners = np.zeros((len(edges), size.items), np.int32)
        for at, own in enumerate(offsets):
            edges[at] = np.pad(own, (0, size.examples - count), "edge")
            owners[at, : own[-1]] = Segments.from_offsets(own).owners
        arguments = [np.array(count, np.int32), edges, owners]
        for name, type in self.inputs.items():
            rows = size.items if type.sequence else size.examples
            arguments.append(room := np.zeros((rows, *type.item_shape), DEVICE_DTYPES[type.dtype]))
            if name in values:
                room[: len(values[name])] = values[name]
        return arguments

    def _compute(self, count: Any, offsets: Any, owners: Any, *arrays: Any) -> list[jax.Array]:
        plan = self._plan
        segments = {name: Segments(offsets[at], owners[at]) for at, name in enumerate(plan.sequences)}
        counts = {items_axis(name): each.offsets[-1] for name, each in segments.items()}
        kernels = self._kernels if offsets.shape[1] - 1 >= _LEAST_TILED_ROWS else None
        backend = JaxBackend(segments, {BATCH_AXIS: count, **counts}, plan.graph.seed, kernels)
        values = dict(zip([*self.inputs, *plan.dense_state], arrays, strict=True))
        for op in plan.dense_ops:
            values |= backend.evaluate(op, plan.graph.types, values)
        return [values[name] for name in self.outputs]

    def _compile(self, size: Size) -> Any:
        """Compiles for one size and runs it once, since XLA leaves some work to the first call."""
        zeros = [np.zeros(type.shape, np.float32) for type in self._plan.dense_state.values()]
        arguments = jax.device_put([*self.padded(size, 0, [], {}), *zeros], serving_device())
        # XLA's newer product library takes over small sums too, at tens of microseconds for each.
        options = OLDER_PRODUCTS if can_choose_library() else None
        with jax.default_matmul_precision("highest"):
            compiled = jax.jit(self._compute).lower(*arguments).compile(options)
        jax.block_until_ready(compiled(*arguments))
        return compiled


class XlaProgram:
    """Runs a request's integer ops and lookups on the host, and its dense ops on JAX's first device."""

    def __init__(self, artifact: Artifact, compiling: Compiling, earlier: "XlaProgram | None") -> None:
        tables = artifact.tables
        graph, shared = read_shared_rows(artifact.graph, lambda name, ids: tables[name].by_id(ids).decoded())
        arrays = artifact.arrays | {name: ArrayRows(rows) for name, rows in shared.items()}
        plan = self._plan = plan_step(graph, graph.results)
        if not plan.graph.of_kind("feed"):
            raise ProgramError("this model's outputs depend on no feed, so it has nothing to predict from")
        self._weights = [on_device(read_all(arrays[name])) for name in plan.dense_state]
        is_same = earlier and DenseFunction.signature(earlier._plan) == DenseFunction.signature(plan)
        self._dense: DenseFunction = earlier._dense if earlier and is_same else DenseFunction(plan, compiling)
        self._host, self._lookups = HostProgram(replace(plan, groups=())), HostLookups(plan, tables)
        self._feeds = [Declared(op.output, op.type) for op in graph.of_kind("feed")]
        self._outputs = dict(zip(artifact.output_names, plan.graph.results, strict=True))
        self._only_ahead = compiling.only_ahead
        before = earlier._id_passes[: len(plan.id_passes)] if earlier else []
        self._id_passes: list[XlaProgram] = [
            XlaProgram(replace(artifact, graph=forward, arrays=arrays, data={}), compiling, same)
            for forward, same in zip_longest(plan.id_passes, before)
        ]
        self.mixes_examples: bool = mixes_examples(plan.graph) or any(
            each.mixes_examples for each in self._id_passes
        )

    def _next_piece(self, host: HostBlock, start: int) -> tuple[int, Size]:
        """Returns where the piece that begins at `start` ends, and the smallest size that holds it."""

        def items_until(stop: int) -> int:
            return max(
                (int(np.diff(host.items(name, start, stop))[0]) for name in self._plan.sequences), default=0
            )

        (examples, room), size = self._dense.sizes[-1], host.block.size
        stop = size if size - start <= examples or self.mixes_examples else start + examples
        while (items := items_until(stop)) > room and stop > start + 1 and not self.mixes_examples:
            stop = start + max(1, (stop - start) * room // items)
        for each in self._dense.sizes:
            if stop - start <= each.examples and items <= each.items:
                return stop, each
        if self._only_ahead:
            raise TooLarge(
                f"the model takes at most {examples:,} rows at once, with {room:,} items in a list, "
                f"and cannot cut {stop - start:,} with {items:,}"
            )
        return stop, Size(_power_of_two(stop - start), _power_of_two(items))

    def _run_piece(self, host: HostBlock, start: int, stop: int, size: Size) -> dict[str, np.ndarray]:
        types = self._plan.graph.types
        values = self._lookups.run(host, start, stop)
        values |= {
            name: each[slice(*host.rows(types[name], start, stop))] for name, each in host.transfers.items()
        }
        offsets = [
            host.offsets[name][start : stop + 1] - host.offsets[name][start] for name in self._plan.sequences
        ]
        arguments = self._dense.padded(size, stop - start, offsets, values)
        padded = self._dense.compiled(size)(*jax.device_put(arguments, serving_device()), *self._weights)
        outputs = {}
        for name, array in zip(self._dense.outputs, map(np.asarray, padded), strict=True):
            first, last = host.rows(types[name], start, stop)
            outputs[name] = (array[: last - first] if types[name].batched else array).astype(
                types[name].dtype
            )
        return outputs

    def run(self, feed: Any) -> dict[str, Any]:
        block: Block = block_from_feed(feed, self._feeds) if self._id_passes else feed
        for forward in self._id_passes:
            found = {name + COMPUTED: ids for name, ids in forward.run(block).items()}
            block = replace(block, columns={**block.columns, **found})
        host, start, pieces = HostBlock(self._host, block), 0, list[dict[str, np.ndarray]]()
        if self.mixes_examples and not host.block.size:
            raise DataError("the feed has no examples")
        while start < host.block.size or not pieces:
            stop, size = self._next_piece(host, start)
            pieces.append(self._run_piece(host, start, stop, size))
            start = stop
        outputs = {}
        for shown, name in self._outputs.items():
            parts = [piece[name] for piece in pieces] if name in pieces[0] else [host.values[name].copy()]
            values = np.concatenate(parts) if parts[1:] else parts[0]
            outputs[shown] = host.column(values, self._plan.graph.types[name], 0, host.block.size)
        return outputs
