"""A plan with its XLA executables, one for each set of padded sizes, and its state in a scope."""

import functools
import hashlib
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from slotgraph.executor.distributed.collectives import connect
from slotgraph.executor.distributed.mesh import REPLICATED, SHARDED, Mesh
from slotgraph.executor.kernels.choice import choose_kernels
from slotgraph.executor.lowering.packing import pack, packed_buffer, unpack
from slotgraph.executor.lowering.step import Arrays, lower, state_specs
from slotgraph.executor.lowering.window import repeated, steps_per_call
from slotgraph.executor.lowering.xla_options import compiler_options
from slotgraph.executor.scope import Scope
from slotgraph.executor.system.timeline import Timeline
from slotgraph.executor.tables.rows import ArrayRows
from slotgraph.executor.tables.store import RowStore
from slotgraph.graph.ops.state import GLOBAL_STEP_TYPE
from slotgraph.graph.plans.buffers import Buffer, Capacities, plan_buffers
from slotgraph.graph.plans.step import BATCH_AXIS, StepPlan
from slotgraph.graph.printer import format_graph


class Results(NamedTuple):
    all_finite: Any  # whether all has been finite so far
    of_step: Callable[[int], tuple[list[Arrays], Any]]  # each micro-batch's outputs, and that step's flag


# It takes the state, a step's inputs or StackedSteps, the last flag (None at first) and a timeline.
Run = Callable[["BoundState", Any, Any, Timeline | None], Results]


class Step:
    """A plan on its devices, in one stage or several."""

    def __init__(self, plan: StepPlan, stages: Sequence[StepPlan], meshes: Sequence[Mesh]) -> None:
        self.plan, self.stages, self.meshes = plan, stages, meshes
        self.kernels = [choose_kernels(mesh.platform) for mesh in meshes]
        text = format_graph(plan.graph, sources=False) + (f"on {plan.devices}" if plan.devices > 1 else "")
        self.key = hashlib.sha256(text.encode()).hexdigest()[:16]
        self.runs: dict[Any, Run] = {}
        self.seconds_compiling = 0.0

    def ready(self, capacities: Capacities, *, stacked: bool) -> Run:
        key = frozenset(capacities.items()), stacked
        if key not in self.runs:
            started = time.perf_counter()
            self.runs[key] = self._compile(capacities, stacked)
            self.seconds_compiling += time.perf_counter() - started
        return self.runs[key]

    def _compile(self, capacities: Capacities, stacked: bool) -> Run:
        raise TypeError("use one of Step's subclasses")


class FusedStep(Step):
    """One stage and one micro-batch, so the whole step is one XLA program."""

    def __init__(self, plan: StepPlan, mesh: Mesh) -> None:
        super().__init__(plan, [plan], [mesh])

    def executable(self, capacities: Capacities, steps: int | None = None) -> Any:
        """Compiled for the buffer plan's arrays, or a stack of them, with the updated state donated."""
        plan, (mesh,), buffers = self.plan, self.meshes, plan_buffers(self.plan, capacities)
        whole_step = lower(plan, self.kernels[0])

        def step(updated: Arrays, read: Arrays, inputs: Any, all_finite: jax.Array) -> Any:
            return whole_step(
                updated, read, unpack(buffers.inputs, inputs) if mesh.size > 1 else inputs, all_finite
            )

        def abstract(spec: Any, buffer: Buffer) -> jax.ShapeDtypeStruct:
            shape = (mesh.size * buffer.shape[0], *buffer.shape[1:]) if spec == SHARDED else buffer.shape
            return jax.ShapeDtypeStruct(shape, buffer.dtype, sharding=mesh.sharding(spec))

        updated, read = state_specs(plan, written=True), state_specs(plan, written=False)
        inputs: Any = {name: abstract(REPLICATED, buffer) for name, buffer in buffers.inputs.items()}
        if mesh.size > 1:
            inputs = abstract(SHARDED, packed_buffer(buffers.inputs))
        elif steps:
            every = {name: Buffer((steps, *shape), dtype) for name, (shape, dtype) in buffers.inputs.items()}
            inputs = (
                {name: abstract(REPLICATED, each) for name, each in every.items()},
                abstract(REPLICATED, Buffer((2,), "int32")),
            )
        arguments = (
            {name: abstract(spec, buffers.updated[name]) for name, spec in updated.items()},
            {name: abstract(spec, buffers.read[name]) for name, spec in read.items()},
            inputs,
            abstract(REPLICATED, Buffer((), "bool")),
        )
        function = repeated(step, buffers.outputs, steps, self.kernels[0]) if steps else step
        mapped = mesh.mapped(
            function, (updated, read, SHARDED, REPLICATED), (updated, REPLICATED, REPLICATED)
        )
        # Accelerators would otherwise round a matrix product's float32 operands.
        with jax.default_matmul_precision("highest"):
            lowered = jax.jit(mapped, donate_argnums=0).lower(*arguments)
        return lowered.compile(compiler_options(plan, capacities))

    def _compile(self, capacities: Capacities, stacked: bool) -> Run:
        buffers, (mesh,) = plan_buffers(self.plan, capacities), self.meshes
        if mesh.workers.count > 1:
            connect(mesh.devices)
        most = steps_per_call(buffers, capacities[BATCH_AXIS]) if stacked else None
        executable, at_first = self.executable(capacities, most), mesh.copies(np.asarray(True))

        def call(state: BoundState, inputs: Any, all_finite: Any, timeline: Timeline | None) -> Results:
            given: Any
            if stacked:
                given = inputs.stack.arrays, np.array([inputs.first, inputs.first + inputs.steps], np.int32)
            else:
                given = (
                    mesh.spread([pack(buffers.inputs, own) for (own,) in inputs])
                    if mesh.size > 1
                    else inputs[0][0]
                )
            (holders,) = state.stages
            updated, outputs, all_finite = executable(
                *holders.arrays(), given, at_first if all_finite is None else all_finite
            )
            holders.commit(updated)
            if not stacked:
                return Results(all_finite, lambda _: ([outputs], all_finite))
            first, on_host = inputs.first, functools.cache(lambda: jax.tree.map(np.asarray, outputs))

            def of_step(at: int) -> tuple[list[Arrays], Any]:
                every, flags = on_host()
                return [{name: each[first + at] for name, each in every.items()}], flags[first + at]

            return Results(all_finite, of_step)

        return call


class Holders:
    """Those of one stage's state."""

    def __init__(self, plan: StepPlan, holders: Mapping[str, ArrayRows | RowStore]) -> None:
        self._updated = {name: holder for name, holder in holders.items() if name in plan.written}
        self._read = {name: holder for name, holder in holders.items() if name not in plan.written}

    def arrays(self) -> tuple[Any, Any]:
        """Those that the step replaces, and those that it only reads."""
        return (
            {name: holder.array for name, holder in self._updated.items()},
            {name: holder.array for name, holder in self._read.items()},
        )

    def commit(self, arrays: Arrays) -> None:
        for name, holder in self._updated.items():
            holder.array = arrays[name]


class BoundState:
    """The holders of a step's state. They are right for as long as the scope's version stays the same."""

    def __init__(self, step: Step, scope: Scope) -> None:
        plan = step.plan
        shapes = {name: type.shape for name, type in plan.dense_state.items()}
        shapes |= {name: (place.rows, place.width) for name, place in plan.layout.items()}
        shapes |= {plan.global_step: GLOBAL_STEP_TYPE.shape} if plan.global_step else {}
        for name, shape in shapes.items():
            scope.rows(name, shape)
        self.stores: dict[str, RowStore] = {}
        self.stages = []
        for stage, mesh in zip(step.stages, step.meshes, strict=True):
            stores = {group.name: scope.store(group.group, group.state, mesh) for group in stage.groups}
            self.stages.append(
                Holders(stage, {name: scope.cell(name, mesh) for name in stage.dense_state} | stores)
            )
            self.stores |= stores
        self.global_step = (
            scope.cell(plan.global_step, None) if plan.global_step else ArrayRows(np.zeros(2, np.int64))
        )
        self.version = scope.version
        self._growing = [group for group in plan.groups if group.group.device_rows is None]

    def table_capacities(self) -> dict[str, int]:
        return {group.rows_axis: self.stores[group.name].storages[0].capacity for group in self._growing}
