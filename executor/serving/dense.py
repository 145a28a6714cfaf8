"""The part of a served model that XLA runs: one function, compiled ahead for a few padded sizes."""

import threading
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from slotgraph.executor.kernels.choice import choose_kernels
from slotgraph.executor.lowering.backend import JaxBackend
from slotgraph.executor.lowering.xla_options import OLDER_PRODUCTS, can_choose_library
from slotgraph.executor.serving.device import as_argument, can_use_xla, serving_device
from slotgraph.executor.serving.gathering import Buffers, Gathering
from slotgraph.executor.system.background import in_background
from slotgraph.executor.system.pages import aligned_array
from slotgraph.graph.backend import Backend, Segments
from slotgraph.graph.plans.buffers import DEVICE_DTYPES
from slotgraph.graph.plans.step import BATCH_AXIS, StepPlan, items_axis
from slotgraph.graph.types import BATCH, TensorType

USUAL_SIZES, USUAL_ITEMS = (1, 8, 32, 64, 128, 256, 512, 1024), 16
_LEAST_TILED_ROWS = 4  # for fewer, XLA's own product beats packing the weights for the native one


class Size(NamedTuple):
    """A padded request size: its examples, and the items of each variable-length slot."""

    examples: int
    items: int  # in each variable-length slot


class Compiling(NamedTuple):
    """Which sizes are compiled, and when, and what a request may cost."""

    sizes: Sequence[Size]
    wait: bool = True  # otherwise all but the first are compiled in the background
    only_ahead: bool = False  # a request that needs another size is refused
    most_items: int | None = None  # in all of a request's lists

    @classmethod
    def of(cls, batch_sizes: Iterable[int], items_per_example: int, **options: Any) -> "Compiling":
        return cls(
            tuple(Size(size, size * items_per_example) for size in sorted(set(batch_sizes))), **options
        )


class Packed(NamedTuple):
    """Values that lie side by side in one float32 argument, since each argument costs microseconds."""

    type: TensorType
    columns: dict[str, int]  # the first column of each value


class Workspace(NamedTuple):
    """The arguments of one call.

    Values that an earlier call left in the padding are masked like any padding.
    """

    buffers: Any  # as the gatherer takes them
    examples: np.ndarray  # the number of examples that are not padding
    others: list[np.ndarray]
    arguments: tuple[Any, ...]


class Compiled(NamedTuple):
    """The executable for one size, with the workspaces that no request is using."""

    size: Size
    run: Any
    idle: list[Workspace]  # threads pop and append, each of which is atomic


def _packed(plan: StepPlan) -> list[Packed]:
    types = plan.graph.types
    matrices = [Packed(types[name], {name: 0}) for pull in plan.pulls for name in pull.op.outputs]
    floats = [name for name in plan.transfers if types[name].is_float]
    for sequence in dict.fromkeys(types[name].sequence for name in floats):
        columns, width = {}, 0
        for name in floats:
            if types[name].sequence == sequence:
                columns[name], width = width, width + types[name].item_size
        matrices.append(Packed(TensorType((BATCH, width), sequence=sequence), columns))
    return matrices


def signature(plan: StepPlan) -> Any:
    """Returns a key for a plan's dense function.

    Plans with equal keys can share compiled functions, whatever their tables' sizes.
    """
    ops = [(op.kind, op.inputs, op.outputs, op.types, dict(op.attrs)) for op in plan.dense_ops]
    transfers = [(name, plan.graph.types[name]) for name in plan.transfers]
    return ops, _packed(plan), transfers, plan.sequences, plan.graph.results, list(plan.dense_state.items())


class DenseFunction:
    """A model's dense ops, compiled for each of a few padded sizes."""

    def __init__(self, plan: StepPlan, compiling: Compiling) -> None:
        # Sizes that differ only in their items are the same, unless the device sees a variable-length slot.
        sizes = (
            compiling.sizes
            if plan.sequences
            else list({size.examples: size for size in compiling.sizes}.values())
        )
        self._plan, self.sizes, self._kernels = plan, sizes, choose_kernels()
        self.gathering = Gathering()
        self.matrices = _packed(plan)
        self.others = [name for name in plan.transfers if not plan.graph.types[name].is_float]
        self.outputs = [
            name for name in plan.graph.results if name in plan.computed or name in plan.dense_state
        ]
        self._compiled: dict[Size, Compiled] = {}
        self._compiling: dict[Size, threading.Lock] = {}
        self._interpreted: dict[Size, Compiled] = {}
        for size in sizes if compiling.wait else ():
            self.compiled(size)
        if not compiling.wait and can_use_xla():
            in_background(self, DenseFunction.compiled, sizes)

    def compiled(self, size: Size) -> Compiled:
        if not can_use_xla():
            return self._interpreted.setdefault(size, Compiled(size, self._interpret, []))
        if size not in self._compiled:
            with self._compiling.setdefault(size, threading.Lock()):
                if size not in self._compiled:
                    self._compiled[size] = self._compile(size)
        return self._compiled[size]

    def workspace(self, size: Size) -> Workspace:
        def room(type: TensorType) -> np.ndarray:
            rows = size.items if type.sequence else size.examples
            return aligned_array((rows, *type.item_shape), DEVICE_DTYPES[type.dtype])

        slots, count = len(self._plan.sequences), aligned_array((), np.int32)
        segments = (aligned_array((slots, length), np.int32) for length in (size.examples + 1, size.items))
        buffers = Buffers([room(each.type) for each in self.matrices], *segments)
        others = [room(self._plan.graph.types[name]) for name in self.others]
        arguments = (count, buffers.offsets, buffers.owners, *buffers.matrices, *others)
        return Workspace(self.gathering.workspace(buffers), count, others, tuple(map(as_argument, arguments)))

    def _inputs(self, arrays: Sequence[Any]) -> dict[str, Any]:
        types = self._plan.graph.types
        values = dict(zip([*self.others, *self._plan.dense_state], arrays[len(self.matrices) :], strict=True))
        for packed, matrix in zip(self.matrices, arrays, strict=False):
            for name, column in packed.columns.items():
                own = matrix.reshape(len(matrix), -1)[:, column : column + types[name].item_size]
                values[name] = own.reshape(-1, *types[name].item_shape)
        return values

    def _outputs(self, backend: Backend, values: dict[str, Any]) -> list[Any]:
        for op in self._plan.dense_ops:
            values |= backend.evaluate(op, self._plan.graph.types, values)
        return [values[name] for name in self.outputs]

    def _compute(self, count: Any, offsets: Any, owners: Any, *arrays: Any) -> list[jax.Array]:
        plan = self._plan
        segments = {name: Segments(offsets[at], owners[at]) for at, name in enumerate(plan.sequences)}
        counts = {items_axis(name): each.offsets[-1] for name, each in segments.items()}
        kernels = self._kernels if offsets.shape[1] - 1 >= _LEAST_TILED_ROWS else None
        backend = JaxBackend(segments, {BATCH_AXIS: count, **counts}, plan.graph.seed, kernels)
        return self._outputs(backend, self._inputs(arrays))

    def _interpret(self, count: Any, offsets: Any, owners: Any, *arrays: Any) -> list[np.ndarray]:
        """Does what `_compute` does in NumPy, on the unpadded rows, for a forked process that lacks XLA."""
        plan, values = self._plan, self._inputs(list(map(np.asarray, arrays)))
        segments = {
            name: Segments.from_offsets(offsets[at, : count + 1]) for at, name in enumerate(plan.sequences)
        }
        for name, value in values.items():
            if (type := plan.graph.types[name]).batched:
                values[name] = value[: segments[type.sequence].offsets[-1] if type.sequence else count]
        with np.errstate(all="ignore"):
            return self._outputs(Backend(segments, seed=plan.graph.seed), values)

    def _compile(self, size: Size) -> Compiled:
        """Compiles for one size and runs it once, since XLA leaves some work to the first call."""
        workspace = self.workspace(size)
        zeros = [np.zeros(type.shape, np.float32) for type in self._plan.dense_state.values()]
        arguments = jax.device_put([*workspace.arguments, *zeros], serving_device())
        # XLA's newer product library takes over small sums too, at tens of microseconds for each.
        options = OLDER_PRODUCTS if can_choose_library() else None
        with jax.default_matmul_precision("highest"):
            run = jax.jit(self._compute).lower(*arguments).compile(options)
        jax.block_until_ready(run(*arguments))
        return Compiled(size, run, [workspace])
