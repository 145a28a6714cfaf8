"""Compiles a plan to XLA executables, one for each set of padded sizes, and binds its state in a scope."""

import functools
import hashlib
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from slotgraph.executor import native
from slotgraph.executor.distributed.collectives import connect
from slotgraph.executor.distributed.mesh import REPLICATED, SHARDED, Mesh
from slotgraph.executor.distributed.process_group import ProcessGroup
from slotgraph.executor.inputs.builder import Reached, WindowBuilder
from slotgraph.executor.inputs.host import HostProgram
from slotgraph.executor.inputs.routing import Router
from slotgraph.executor.inputs.window import MOST_STEPS, BoundBatches, DeviceInputs, HostInputs
from slotgraph.executor.kernels.choice import choose_kernels
from slotgraph.executor.kernels.cpu import NativeKernels
from slotgraph.executor.lowering.packing import Packing
from slotgraph.executor.lowering.step import state_specs
from slotgraph.executor.lowering.updates import Arrays
from slotgraph.executor.lowering.window import lower_window
from slotgraph.executor.lowering.xla_options import compiler_options
from slotgraph.executor.scope import Scope
from slotgraph.executor.system.memory import check_fits
from slotgraph.executor.system.timeline import Timeline
from slotgraph.executor.tables.rows import ArrayRows
from slotgraph.executor.tables.stage_rows import StageRows
from slotgraph.executor.tables.store import RowStore
from slotgraph.graph.ir import Graph
from slotgraph.graph.ops.state import GLOBAL_STEP_TYPE
from slotgraph.graph.passes.computed_ids import COMPUTED
from slotgraph.graph.plans.buffers import Buffer, Capacities, plan_buffers
from slotgraph.graph.plans.step import BATCH_AXIS, StepPlan
from slotgraph.graph.printer import format_graph


class Results(NamedTuple):
    """The results of a window.

    Once `of_step` has returned for the last step, no device reads the window's packed inputs any more.
    """

    all_finite: Any  # whether every loss and gradient so far has been finite
    # Returns each micro-batch's outputs, and the step's all-finite flag.
    of_step: Callable[[int], tuple[list[Arrays], Any]]


# Runs a window, given the state, the window, the previous all-finite flag (None at first) and a timeline.
Run = Callable[["BoundState", DeviceInputs, Any, Timeline | None], Results]


class Step(ABC):
    """A plan on its devices, in one stage or several, with the executables that its runs share."""

    def __init__(
        self, plan: StepPlan, stages: Sequence[StepPlan], meshes: Sequence[Mesh], replicas: ProcessGroup
    ) -> None:
        """Sets up the step. `replicas` are the workers that divide each batch with this one."""
        self.plan, self.stages, self.meshes, self.replicas = plan, stages, meshes, replicas
        self.kernels = [choose_kernels(mesh.platform) for mesh in meshes]
        for stage, mesh in zip(stages, meshes, strict=True):
            weights = sum(4 * math.prod(type.shape) for type in stage.dense_state.values())
            check_fits(
                weights,
                mesh.devices[0],
                "the dense weights and their optimizer state",
                "make the layers smaller",
            )
        is_alone = self.kernels[0].accelerated and plan.devices == 1 and not plan.graph.pipelined
        self.builder = WindowBuilder(plan, replicas, meshes[0].devices[0] if is_alone else None)
        self.router = Router(plan, replicas)
        self.most_steps = 1 if plan.graph.pipelined else MOST_STEPS  # a pipeline's host drives every step
        text = format_graph(plan.graph, sources=False) + (f"on {plan.devices}" if plan.devices > 1 else "")
        self.key = hashlib.sha256(text.encode()).hexdigest()[:16]
        self.id_passes: list[Step] = []  # the forward passes that compute ids, in the plan's order
        self.runs: dict[Any, Run] = {}
        self.seconds_compiling = 0.0

    @functools.cached_property
    def host_program(self) -> HostProgram:
        """The host program to run on each block. With computed ids, it only collects every pass's feeds."""
        if not self.id_passes:
            return self.builder.host_program
        ops = (op for step in (*self.id_passes, self) for op in step.plan.graph.of_kind("feed"))
        feeds = {op.output: op for op in ops if not op.output.endswith(COMPUTED)}
        return HostProgram(StepPlan(Graph(own := tuple(feeds.values())), {}, own, (), (), (), ()))

    def build(
        self, batches: BoundBatches, batch_size: int | None, reached: Reached, room: int, step: int
    ) -> HostInputs:
        return self.builder.build(batches, batch_size, reached, min(room, self.most_steps), step)

    def ready(self, capacities: Capacities, steps: int) -> Run:
        """Returns the compiled window for these padded sizes and this many steps, compiling it if needed."""
        key = frozenset(capacities.items()), steps
        if key not in self.runs:
            for stage, mesh in zip(self.stages, self.meshes, strict=True):
                values = f"the values of a step of {capacities[BATCH_AXIS]:,} examples"
                check_fits(
                    plan_buffers(stage, capacities).temporary_bytes,
                    mesh.devices[0],
                    values,
                    "lower the batch size",
                )
            started = time.perf_counter()
            self.runs[key] = self._compile(capacities, steps)
            self.seconds_compiling += time.perf_counter() - started
        return self.runs[key]

    @abstractmethod
    def _compile(self, capacities: Capacities, steps: int) -> Run: ...


class FusedStep(Step):
    """A plan with one stage and one micro-batch, so that a whole window is one XLA program."""

    def __init__(self, plan: StepPlan, mesh: Mesh) -> None:
        super().__init__(plan, [plan], [mesh], mesh.workers)
        # On an accelerator, a loop would wait for the host in every iteration, so steps are queued one by
        # one.
        self._loops = not self.kernels[0].accelerated

    def _publishes(self, packing: Packing, steps: int) -> bool:
        """Returns whether the step hands over its outputs before its update.

        The caller of a single step waits for them, and can then prepare the next step during the update.
        """
        return steps == 1 and bool(packing.mailbox) and isinstance(self.kernels[0], NativeKernels)

    def traced(self, capacities: Capacities, steps: int = 1) -> Any:
        """Traces the window for the buffer plan's shapes, with the updated state donated."""
        plan, (mesh,), packing = self.plan, self.meshes, Packing(self.plan, capacities)

        def abstract(spec: Any, buffer: Buffer) -> jax.ShapeDtypeStruct:
            shape = (mesh.size * buffer.shape[0], *buffer.shape[1:]) if spec == SHARDED else buffer.shape
            return jax.ShapeDtypeStruct(shape, buffer.dtype, sharding=mesh.sharding(spec))

        updated, read = state_specs(plan, written=True), state_specs(plan, written=False)
        arguments = (
            {name: abstract(spec, packing.buffers.updated[name]) for name, spec in updated.items()},
            {name: abstract(spec, packing.buffers.read[name]) for name, spec in read.items()},
            abstract(SHARDED, Buffer((steps, packing.size), "int32")),
            abstract(REPLICATED, Buffer((2,), "int32")),
            abstract(REPLICATED, Buffer((), "bool")),
        )
        specs = (updated, read, SHARDED, REPLICATED, REPLICATED), (updated, REPLICATED, REPLICATED)
        window = lower_window(
            plan, packing, self.kernels[0], publishing=self._publishes(packing, steps), looping=self._loops
        )
        # Accelerators would otherwise round a matrix product's float32 operands.
        with jax.default_matmul_precision("highest"):
            return jax.jit(mesh.mapped(window, *specs), donate_argnums=0).trace(*arguments)

    def executable(self, capacities: Capacities, steps: int = 1) -> Any:
        options = compiler_options(self.plan, capacities, self.meshes[0].platform)
        return self.traced(capacities, steps).lower().compile(options)

    def _compile(self, capacities: Capacities, steps: int) -> Run:
        (mesh,) = self.meshes
        if mesh.size > 1 and jax.process_count() > 1:
            connect(mesh.devices)
        executable, at_first = self.executable(capacities, steps), mesh.copies(np.asarray(True))
        packing = Packing(self.plan, capacities)
        core = native.core() if self._publishes(packing, steps) else None
        bounds = functools.cache(lambda first, stop: mesh.copies(np.array([first, stop], np.int32)))

        def call(state: BoundState, window: DeviceInputs, all_finite: Any, _: Timeline | None) -> Results:
            (arrays,), packed = state.stages, window.inputs.packed.words[:, :, 0].swapaxes(0, 1)
            if core:
                (mailbox := packed[0, 0, packing.mailbox[0] :])[0] = 0
            # The whole window is sent in one transfer, while the devices work on the previous one.
            if (pinned := window.inputs.packed.pinned) is not None:
                words = jax.device_put(pinned, pinned.sharding.with_memory_kind("device"))
            else:
                words = packed[0] if mesh.size == 1 and self._loops else mesh.spread(list(packed))
            all_finite, queued = at_first if all_finite is None else all_finite, {}
            for first in range(window.first, window.stop, steps if self._loops else 1):
                updated, queued[first], all_finite = executable(
                    *arrays.current(), words, bounds(first, window.stop), all_finite
                )
                arrays.commit(updated)
            if not self._loops:
                jax.copy_to_host_async(queued)
            on_host: dict[int, Any] = {}

            def of_step(step: int) -> tuple[list[Arrays], Any]:
                first, at = (window.first, step) if self._loops else (step, 0)
                outputs, flags = queued[first]
                while core and not flags.is_ready():
                    if core.wait_for_mail(mailbox):
                        return packing.read_mail(packed[0, 0])
                if first not in on_host:
                    # Reading waits for one device alone. The others may still be reading `packed` in place.
                    flags.block_until_ready()
                    on_host[first] = (
                        np.asarray(flags),
                        {name: np.asarray(each) for name, each in outputs.items()},
                    )
                return [{name: each[at] for name, each in on_host[first][1].items()}], on_host[first][0][at]

            return Results(all_finite, of_step)

        return call


class StageState:
    """One stage's arrays, split into updated and read-only."""

    def __init__(self, plan: StepPlan, holders: Mapping[str, ArrayRows | StageRows | RowStore]) -> None:
        self._updated = {name: holder for name, holder in holders.items() if name in plan.written}
        self._read = {name: holder for name, holder in holders.items() if name not in plan.written}

    def current(self) -> tuple[Any, Any]:
        """Returns the arrays that the step replaces, and those that it only reads."""
        updated = {name: holder.array for name, holder in self._updated.items()}
        return updated, {name: holder.array for name, holder in self._read.items()}

    def commit(self, arrays: Arrays) -> None:
        for name, holder in self._updated.items():
            holder.array = arrays[name]


class BoundState:
    """A step's state in a scope. It is valid for as long as the scope's version stays the same."""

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
            dense = {name: scope.cell(name, mesh) for name in stage.dense_state}
            self.stages.append(StageState(stage, dense | stores))
            self.stores |= stores
        name = plan.global_step or ""
        self.global_step = scope.cell(name, None) if name else ArrayRows(np.zeros(2, np.int64))
        self.id_passes: list[BoundState] = [BoundState(each, scope) for each in step.id_passes]
        self.version = scope.version
        self._growing = [group for group in plan.groups if group.group.device_rows is None]

    def table_capacities(self) -> dict[str, int]:
        return {group.rows_axis: self.stores[group.name].storages[0].capacity for group in self._growing}
