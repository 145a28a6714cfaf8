"""Runs a pipeline whose stages are workers. Each runs its own tasks, and swaps results between rounds."""

import json
from collections.abc import Iterator
from itertools import combinations
from typing import Any

import numpy as np

from slotgraph.executor.data.columns import checksum_of
from slotgraph.executor.distributed.collectives import connect
from slotgraph.executor.distributed.process_group import Message
from slotgraph.executor.inputs.builder import Reached
from slotgraph.executor.inputs.window import BoundBatches, HostInputs
from slotgraph.executor.runtime.compiled import Run
from slotgraph.executor.runtime.pipeline import Checked, Pipeline, StagedBatch
from slotgraph.graph.errors import DataError
from slotgraph.graph.plans.buffers import Capacities
from slotgraph.graph.plans.stages import StagePass, schedule_rounds

_TOPIC = "passing a micro-batch on"


class WorkerPipeline(Pipeline):
    """A pipeline across workers. Each prepares the whole step's inputs, so all agree on the padded sizes."""

    def worker_of(self, stage: int) -> int:
        """Returns the worker that handles this worker's examples in a stage."""
        return self.meshes[stage].holders[self.replicas.index]

    def build(
        self, batches: BoundBatches, batch_size: int | None, reached: Reached, room: int, step: int
    ) -> HostInputs:
        """Checks that all stages have the same examples, and builds their inputs.

        Otherwise one stage's activations would be paired with the labels of other examples.
        """
        (batch, host), job = batches[0], self.meshes[0].workers
        own = {"checksum": checksum_of(host.block.slice(batch.start, batch.stop))}
        everyones = job.gather("beginning a step", own)
        for worker, theirs in enumerate(everyones):
            if theirs != everyones[first := worker % self.replicas.count]:
                raise DataError(
                    f"workers {first} and {worker} are stages of one pipeline, but have different examples; "
                    "give them the same files or feeds, in the same order"
                )
        return super().build(batches, batch_size, reached, room, step)

    def _batch(self, *arguments: Any) -> StagedBatch:
        return _WorkerBatch(self, *arguments)

    def _compile(self, capacities: Capacities, steps: int) -> Run:
        """Connects the workers and then compiles, since a connection would time out during a compilation."""
        job = self.meshes[0].workers
        job.gather("connecting the stages", {})
        for pair in combinations(sorted(set(map(self.worker_of, range(len(self.meshes))))), 2):
            if job.index in pair:
                job.among(pair)
        for mesh in (mesh for mesh in self.meshes if mesh.is_here and len(mesh.holders) > 1):
            connect(mesh.devices)
        return super()._compile(capacities, steps)


class _WorkerBatch(StagedBatch):
    """One batch in a pipeline of workers. All follow one order of tasks and swaps, so none can deadlock.

    Each worker uses one thread. Another stage's `_StageWork` serves as the outbox for that stage.
    """

    _pipeline: WorkerPipeline

    def _run_stages(self) -> None:
        pipeline, job = self._pipeline, self._pipeline.meshes[0].workers
        for tasks in schedule_rounds(len(self._work), self._microbatches, pipeline.schedule):
            for task in (task for task in tasks if pipeline.meshes[task.stage].is_here):
                self._perform(task)
            self._done.update(tasks)
            links = {link for task in tasks for link in self._links(task)}
            for pair in sorted(pair for pair in links if len(pair) == 2 and job.index in pair):
                other = 1 - pair.index(job.index)
                messages = [self._outbox(worker) if at == other else {} for at, worker in enumerate(pair)]
                self._take_in(job.among(pair).exchange(_TOPIC, messages)[other])
        for stage in (stage for stage, mesh in enumerate(pipeline.meshes) if mesh.is_here):
            self._reduce(stage)

    def _links(self, task: StagePass) -> Iterator[tuple[int, ...]]:
        """Returns the sorted pairs of the task's worker and each worker that it sends values to."""
        plans = self._pipeline.plans
        if task.backward:
            others = [
                origin
                for name, origin in plans[task.stage].receives.items()
                if name in plans[task.stage].returned
            ]
        else:
            others = [stage for stage, plan in enumerate(plans) if task.stage in plan.receives.values()]
        return (tuple(sorted(set(map(self._pipeline.worker_of, (task.stage, other))))) for other in others)

    def _outbox(self, worker: int) -> Message:
        """Removes the activations and gradients that are waiting for a worker, and returns them as a message.

        Each value's key says where it goes, and it holds a row for each of this worker's devices.
        """
        own = next(mesh for mesh in self._pipeline.meshes if mesh.is_here)
        values: Message = {}
        for stage, work in enumerate(self._work):
            if self._pipeline.worker_of(stage) == worker:
                for number, received in work.received.items():
                    values |= {
                        json.dumps([stage, number, name, None]): each for name, each in received.items()
                    }
                for number, cotangents in work.cotangents.items():
                    for name, parts in cotangents.items():
                        values |= {
                            json.dumps([stage, number, name, at]): each for at, each in enumerate(parts)
                        }
                work.received.clear()
                work.cotangents.clear()
        return {place: np.stack(own.pieces(value)) for place, value in values.items()}

    def _take_in(self, message: Message) -> None:
        for place, pieces in message.items():
            stage, number, name, cotangent = json.loads(place)
            value, work = self._pipeline.meshes[stage].spread(list(pieces)), self._work[stage]
            if cotangent is None:
                work.received[number][name] = value
            else:
                work.cotangents[number][name].append(value)

    def _of_all_stages(self, checks: dict[int, Checked]) -> list[Checked]:
        """Gathers every stage's checks, and also its outputs, from the first of each stage's replicas."""
        own: Message = {}
        if not self._pipeline.replicas.index:
            for stage, (norms, finite) in checks.items():
                own |= {f"norms/{stage}/": np.asarray(norms), f"finite/{stage}/": np.asarray(finite)}
            for number, outputs in enumerate(self._outputs):
                own |= {f"output/{number}/{name}": np.asarray(value) for name, value in outputs.items()}
        told: Message = {}
        for message in self._pipeline.meshes[0].workers.gather("ending a step", own):
            told |= message
        for key, value in told.items():
            kind, microbatch, name = key.split("/", 2)
            if kind == "output":
                self._outputs[int(microbatch)][name] = value
        stages = (stage for stage in range(len(self._work)) if f"norms/{stage}/" in told)
        return [(told[f"norms/{stage}/"], told[f"finite/{stage}/"]) for stage in stages]
