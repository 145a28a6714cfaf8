"""Runs a pipeline: a thread for each device works through its schedule, and one update ends the batch."""

import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import jax
import numpy as np

from slotgraph.executor.distributed.mesh import SHARDED, Mesh
from slotgraph.executor.distributed.process_group import ProcessGroup
from slotgraph.executor.inputs.window import DeviceInputs
from slotgraph.executor.lowering.packing import Packing
from slotgraph.executor.lowering.stage import StagePrograms
from slotgraph.executor.lowering.updates import Arrays
from slotgraph.executor.runtime.compiled import BoundState, Results, Run, Step
from slotgraph.executor.system.timeline import Timeline
from slotgraph.graph.plans.buffers import Capacities
from slotgraph.graph.plans.stages import StagePass, StagePlan, prerequisite, schedule_tasks
from slotgraph.graph.plans.step import StepPlan

Checked = tuple[Any, Any]  # a stage's squared norms of its gradients, and whether all else is finite


class Pipeline(Step):
    """A plan that runs in stages or micro-batches. Its windows have one step."""

    def __init__(
        self, plan: StepPlan, plans: Sequence[StagePlan], meshes: Sequence[Mesh], replicas: ProcessGroup
    ) -> None:
        super().__init__(plan, [each.step for each in plans], meshes, replicas)
        self.plans = plans
        self.devices = [each.step.stage.device for each in plans if each.step.stage]
        schedule = next((op.attrs["schedule"] for op in plan.graph.of_kind("pipeline")), "1F1B")
        self.schedule = schedule if plan.loss else None
        self.threads = ThreadPoolExecutor(len(set(self.devices)), "slotgraph-stage")

    def _batch(self, *arguments: Any) -> "StagedBatch":
        return StagedBatch(self, *arguments)

    def _compile(self, capacities: Capacities, steps: int) -> Run:
        each = zip(self.plans, self.meshes, self.kernels, strict=True)
        packing = Packing(self.plan, capacities)
        programs, fresh = [StagePrograms(*stage, capacities, packing) for stage in each], True

        def call(
            state: BoundState, window: DeviceInputs, all_finite: Any, timeline: Timeline | None
        ) -> Results:
            nonlocal fresh
            started = time.perf_counter()
            # A CPU reads its inputs in place, and the update may run after the host has refilled the window.
            batch = self._batch(programs, state, window.inputs.packed.words[0].copy(), timeline)
            outputs, all_finite = batch.run(all_finite is None or bool(all_finite))
            self.seconds_compiling += fresh * (time.perf_counter() - started)
            fresh = False
            return Results(all_finite, lambda _: (outputs, all_finite))

        return call


class _Abandoned(Exception):
    """Another stage has failed."""


class _StageWork:
    """What one stage holds during a batch."""

    def __init__(self, state: Arrays) -> None:
        self.state = state
        self.packed: list[jax.Array] = []
        self.kept: dict[int, list[jax.Array]] = {}  # activations, by micro-batch in flight
        self.received: dict[int, Arrays] = defaultdict(dict)
        self.cotangents: dict[int, dict[str, list[jax.Array]]] = defaultdict(lambda: defaultdict(list))
        self.fetched: Arrays = {}
        self.sums: Arrays = {}
        self.vectors: list[Arrays] = []
        self.checked: list[Any] = []
        self.reduced: Any = None


class StagedBatch:
    """Runs one batch through the stages. No state changes until all are done, so a failure loses none."""

    def __init__(
        self,
        pipeline: Pipeline,
        programs: Sequence[StagePrograms],
        state: BoundState,
        inputs: np.ndarray,  # packed, by device and micro-batch
        timeline: Timeline | None,
    ) -> None:
        self._pipeline, self._programs, self._state, self._inputs = pipeline, programs, state, inputs
        self._timeline, self._microbatches = timeline, len(inputs[0])
        self._work: list[_StageWork] = []
        for each, mesh in zip(state.stages, pipeline.meshes, strict=True):
            updated, read = each.current() if mesh.is_here else ({}, {})
            self._work.append(_StageWork(updated | read))
        self._outputs: list[Arrays] = [{} for _ in inputs[0]]
        self._done: set[StagePass | None] = {None}
        self._progress, self._failed = threading.Condition(), False

    def run(self, all_finite: bool) -> tuple[list[Arrays], Any]:
        if self._timeline:
            self._timeline.name_tracks(self._pipeline.devices)
        self._run_stages()
        reduced = {stage: work.reduced for stage, work in enumerate(self._work) if work.reduced}
        for _, _, outputs in reduced.values():
            self._outputs[0] |= outputs
        checks = self._of_all_stages({stage: checked for stage, (_, checked, _) in reduced.items()})
        norms = np.sum([np.asarray(norms) for norms, _ in checks], 0, np.float32)
        all_finite = all_finite and all(finite for _, finite in checks) and bool(np.isfinite(norms).all())
        for stage, (changes, _, _) in reduced.items():
            holders, packed = self._state.stages[stage], self._work[stage].packed[0]
            if updated := holders.current()[0]:
                (updated,) = self._programs[stage].apply(
                    updated, packed, changes, norms, np.bool_(all_finite)
                )
                holders.commit(updated)
        return self._outputs, np.bool_(all_finite)

    def _run_stages(self) -> None:
        pipeline = self._pipeline
        orders = schedule_tasks(pipeline.devices, self._microbatches, pipeline.schedule)
        futures = [pipeline.threads.submit(self._work_through, tasks) for tasks in orders.values()]
        wait(futures)
        for error in (future.exception() for future in futures):
            if error is not None and not isinstance(error, _Abandoned):
                raise error

    def _of_all_stages(self, checks: dict[int, Checked]) -> list[Checked]:
        return list(checks.values())

    def _work_through(self, tasks: Sequence[StagePass]) -> None:
        try:
            for task in tasks:
                self._perform(task)
            for stage in sorted({task.stage for task in tasks}):
                self._reduce(stage)
        except BaseException:
            with self._progress:
                self._failed = True
                self._progress.notify_all()
            raise

    def _perform(self, task: StagePass) -> None:
        if not task.backward:
            self._load(task)
        with self._progress:
            needed = prerequisite(task, len(self._work))
            self._progress.wait_for(lambda: self._failed or needed in self._done)
            if self._failed:
                raise _Abandoned
        began, name = time.perf_counter(), "backward" if task.backward else "forward"
        try:
            self._backward(task) if task.backward else self._forward(task)
        except Exception as error:
            error.add_note(
                f"in the {name} pass of stage {self._number(task.stage)}, micro-batch {task.microbatch}"
            )
            raise
        self._note(task.stage, f"{name} {task.microbatch}", began, microbatch=task.microbatch)
        with self._progress:
            self._done.add(task)
            self._progress.notify_all()

    def _number(self, stage: int) -> int:
        own = self._pipeline.stages[stage].stage
        return own.number if own else 0

    def _note(self, stage: int, name: str, began: float, **arguments: int) -> None:
        if self._timeline:
            number, kept = self._number(stage), self._work[stage].kept
            self._timeline.span(self._pipeline.devices[stage], name, began, stage=number, **arguments)
            held = sum(each.nbytes for arrays in kept.values() for each in arrays)
            self._timeline.counter(f"stage {number} activations", bytes=held)

    def _load(self, task: StagePass) -> None:
        """Puts a micro-batch's inputs on the devices, and does the setup that needs no other stage."""
        programs, work = self._programs[task.stage], self._work[task.stage]
        mesh = self._pipeline.meshes[task.stage]
        work.packed.append(mesh.spread(list(self._inputs[:, task.microbatch, None])))
        if task.microbatch == 0:
            if any(group.group.sharded for group in self._pipeline.stages[task.stage].groups):
                (work.fetched,) = programs.fetch_rows(work.state, work.packed[0])
            if self._pipeline.stages[task.stage].dense_updates:
                (work.sums,) = programs.zeros(work.state)

    def _moved(self, values: Any, stage: int) -> Any:
        return jax.device_put(values, self._pipeline.meshes[stage].sharding(SHARDED))

    def _forward(self, task: StagePass) -> None:
        (stage, number, _), work = task, self._work[task.stage]
        received = self._moved(work.received.pop(number, {}), stage)
        results = self._programs[stage].forward(work.state, work.packed[number], work.fetched, received)
        sent, outputs, work.kept[number], checked = jax.block_until_ready(results)
        work.checked.append(checked)
        with self._progress:
            self._outputs[number] |= outputs
            for plan, later in zip(self._pipeline.plans, self._work, strict=True):
                if own := {name: sent[name] for name, origin in plan.receives.items() if origin == stage}:
                    later.received[number] |= own

    def _backward(self, task: StagePass) -> None:
        (stage, number, _), work = task, self._work[task.stage]
        cotangents = self._moved(dict(work.cotangents.pop(number, {})), stage)
        kept = work.kept.pop(number)
        results = self._programs[stage].backward(work.state, work.packed[number], kept, cotangents, work.sums)
        returned, work.sums, vectors, outputs = jax.block_until_ready(results)
        work.vectors.append(vectors)
        with self._progress:
            self._outputs[number] |= outputs
            for name, cotangent in returned.items():
                sender = self._work[self._pipeline.plans[stage].receives[name]]
                sender.cotangents[number][name].append(cotangent)

    def _reduce(self, stage: int) -> None:
        work, plan, began = self._work[stage], self._pipeline.plan, time.perf_counter()
        if plan.loss or plan.assignments:
            vectors = work.vectors or [{}] * self._microbatches
            reduced = self._programs[stage].reduce(work.packed, work.sums, vectors, work.checked)
            work.reduced = jax.block_until_ready(reduced)
            self._note(stage, "sum gradients", began)
