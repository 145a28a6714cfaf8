"""How the workers of a job keep in step: one strategy for each pass, or for each `Executor.run`."""

from collections.abc import Sequence
from dataclasses import dataclass

from slotgraph.executor.data.columns import Batch, BatchSource, Column
from slotgraph.executor.data.workers.sharing import SharedSource
from slotgraph.executor.distributed.process_group import ProcessGroup
from slotgraph.executor.inputs.window import BoundBatch, DeviceInputs
from slotgraph.executor.metrics.base import Accumulator
from slotgraph.executor.runtime.compiled import BoundState, Step
from slotgraph.executor.runtime.geo import Rounds
from slotgraph.executor.runtime.pooling import in_job_order, pool_capacities, pool_metrics
from slotgraph.executor.scope import Scope, merge_copies
from slotgraph.graph.ir import Graph


@dataclass
class PassSums:
    """The loss and the metrics that a pass has added up."""

    loss: float
    examples: int
    accumulators: dict[str, Accumulator]


class Lockstep:
    """The strategy in which workers take each step together, on one state, and each sees every result.

    A single worker uses it too.
    """

    agrees_after_each_step = True  # so a checkpoint may be taken after any step

    def __init__(self, scope: Scope) -> None:
        self._scope, self._job = scope, scope.placement.workers

    def for_scoring(self) -> "Lockstep":
        """Returns the strategy for a forward pass on the same batches."""
        return self

    def source(self, dataset: BatchSource, graph: Graph, *, whole_batches: bool) -> SharedSource:
        return SharedSource(dataset, self._scope.placement.replicas(graph), whole_batches=whole_batches)

    def sharers(self, step: Step) -> ProcessGroup:
        """Returns the workers among which each batch is divided."""
        return step.replicas

    def own_batch(self, batch: Batch) -> Batch:
        """Returns the part of a batch that this worker's step is given."""
        return batch

    def own_size(self, batch_size: int) -> int:
        return batch_size

    def shares(self, batches: Sequence[BoundBatch], sizes: Sequence[int]) -> list[tuple[int, int]]:
        """Returns, for each of the job's batches, how many examples precede this step's, and its size."""
        return [(0, size) for size in sizes]

    def before_routing(self) -> None:
        """Is called before a window's ids get their rows."""

    def before_running(self, step: Step, state: BoundState, window: DeviceInputs) -> None:
        """Is called after a window's ids have their rows, and before the window runs."""

    @property
    def steps_to_exchange(self) -> int | None:
        """The steps that are left until the workers exchange their changes, if they ever do."""
        return None

    def exchange_if_due(self, sums: PassSums | None = None) -> None:
        """Is called when no step is in flight."""

    def before_adding(self, sums: PassSums) -> None:
        """Is called before a step's results are added to the sums."""

    def end_pass(self, sums: PassSums) -> None:
        """Leaves every worker with the same state, and with the whole job's sums."""

    def in_job_order(self, name: str, column: Column, sizes: Sequence[int]) -> Column:
        """Returns all the workers' rows of a fetched value. `sizes` says how many each step gave here."""
        return column


class OwnCopies(Lockstep):
    """Each worker has a copy of the state, and scores its share of each batch."""

    agrees_after_each_step = False
    _is_pooled = True  # the sums are the whole job's, and every worker has them

    def source(self, dataset: BatchSource, graph: Graph, *, whole_batches: bool) -> SharedSource:
        return SharedSource(dataset, self._job, whole_batches=whole_batches, own_share=True)

    def sharers(self, step: Step) -> ProcessGroup:
        return self._job

    def own_batch(self, batch: Batch) -> Batch:
        return batch.own_share()

    def own_size(self, batch_size: int) -> int:
        return -(-batch_size // self._job.count)

    def shares(self, batches: Sequence[BoundBatch], sizes: Sequence[int]) -> list[tuple[int, int]]:
        shares = (batch.share for batch, _ in batches)
        return [(sum(share.sizes[: self._job.index]), sum(share.sizes)) for share in shares if share]

    def before_adding(self, sums: PassSums) -> None:
        if self._is_pooled and self._job.index:  # the first worker keeps what was pooled
            sums.loss, sums.examples = 0.0, 0
            sums.accumulators.clear()
        self._is_pooled = False

    def _pool(self, sums: PassSums) -> None:
        if not self._is_pooled:
            everyones = self._job.gather("adding up the loss", {"loss": sums.loss, "examples": sums.examples})
            sums.loss = sum(each["loss"] for each in everyones)
            sums.examples = sum(each["examples"] for each in everyones)
            pool_metrics(self._job, sums.accumulators)
            self._is_pooled = True

    def end_pass(self, sums: PassSums) -> None:
        self._pool(sums)
        pool_capacities(self._scope)

    def in_job_order(self, name: str, column: Column, sizes: Sequence[int]) -> Column:
        return in_job_order(self._job, name, column, sizes)


class Geo(OwnCopies):
    """Each worker trains its copy, and they merge their changes after each round of steps."""

    def for_scoring(self) -> Lockstep:
        return OwnCopies(self._scope)

    def before_routing(self) -> None:
        self._scope.rounds = self._scope.rounds or Rounds(self._scope)

    def before_running(self, step: Step, state: BoundState, window: DeviceInputs) -> None:
        self._scope.rounds.note(step, state, window)

    @property
    def steps_to_exchange(self) -> int | None:
        return self._scope.rounds.steps_left if self._scope.rounds else self._scope.placement.sync_every

    def exchange_if_due(self, sums: PassSums | None = None) -> None:
        if self.steps_to_exchange == 0:
            self._scope.rounds.exchange()
        if sums and not self._scope.rounds:  # the copies agree, so a checkpoint may follow
            self._pool(sums)

    def end_pass(self, sums: PassSums) -> None:
        merge_copies(self._scope)
        super().end_pass(sums)


def synchronisation(scope: Scope, *, trains: bool, whole_batches: bool = False) -> Lockstep:
    """Returns the strategy for a scope. A worker with a copy of the state scores `whole_batches` alone."""
    if scope.placement.copies == 1 or (whole_batches and not trains):
        return Lockstep(scope)
    return Geo(scope) if trains else OwnCopies(scope)
