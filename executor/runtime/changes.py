"""Records what a worker trains in a round of geo training, sends it, and merges all workers' changes."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from slotgraph.executor.distributed.mesh import Mesh
from slotgraph.executor.distributed.process_group import Message
from slotgraph.executor.inputs.window import DeviceInputs
from slotgraph.executor.tables.keys import Keys, KeysByStep, number_keys
from slotgraph.executor.tables.merging import (
    LEAST_OF_SQUARES,
    LazyColumns,
    MergedColumns,
    RowList,
    merge_changes,
    take_changes,
)
from slotgraph.executor.tables.rows import ArrayRows
from slotgraph.executor.tables.store import RowStore
from slotgraph.graph.ops.training import Update
from slotgraph.graph.plans.step import GroupPlan, StepPlan
from slotgraph.graph.smoothing import AVERAGE, STAMP

_MOST_NOTED_KEYS = 1 << 20  # how many keys may pile up before they are deduplicated again
# At twice the mean change or more, copies that reached the same optimum would overshoot it by at least as
# much as they moved.
_MOST_TIMES_THE_MEAN = 1.8


class Round(NamedTuple):
    """What all workers know of a round when it has ended."""

    steps: int  # the global step after it
    active: int  # the workers that had examples in it
    own: int  # this worker's number


def weight_scale(update: Update, trainers: Any, active: int) -> Any:
    """Returns the factor for the summed changes to a weight that `trainers` of the `active` workers trained.

    A plain step is proportional to the gradient, so the mean over all workers is the whole batch's step. An
    adaptive step is divided by the gradient's noise, which is sqrt(n) times larger in 1/n of the examples.
    """
    if not update.rule.is_adaptive:
        return 1 / active
    return np.minimum(np.sqrt(trainers), _MOST_TIMES_THE_MEAN) / trainers


class Changes(Protocol):
    """Exchanges the changes to one piece of state. In each exchange, the methods are called in this order."""

    def end_round(self) -> None:
        """Closes the round, so that whatever is noted from now on belongs to the next."""

    def merge(self, payloads: Sequence[np.ndarray], then: Round, steps: int) -> None:
        """Merges every worker's payload of the previous round into the state."""

    def header(self) -> Message:
        """Returns what the other workers must know at once. Its "words" is the size of the payload."""

    def fill(self, payload: np.ndarray, headers: Sequence[Message], ended: Round) -> None:
        """Writes this worker's changes of the round into the payload."""


class DenseChanges:
    """The changes to one dense value. It must be created before the first step that changes the value."""

    def __init__(self, name: str, plan: StepPlan, holder: ArrayRows, mesh: Mesh) -> None:
        self._holder, self._mesh, self._update = holder, mesh, plan.dense_updates.get(name)
        slots = {
            own: slot for key, each in plan.dense_updates.items() for own, slot in each.slots(key).items()
        }
        self._holds_squares = name in slots and slots[name].holds_squares
        self._is_statistic = name in plan.assignments
        # The value that all workers agree on, and this worker's as the round began.
        self._common = self._start = self._now()

    def _now(self) -> np.ndarray:
        return np.array(self._holder.array).ravel()

    def end_round(self) -> None:
        """Does nothing, since `merge` and `fill` read the value when they need it."""

    def merge(self, payloads: Sequence[np.ndarray], then: Round, steps: int) -> None:
        scale = weight_scale(self._update, then.active, then.active) if self._update else 1 / then.active
        values = self._common + np.float32(scale) * sum(payloads[1:], payloads[0])
        self._common = values = np.maximum(values, 0) if self._holds_squares else values
        if steps != then.steps:
            values = values + ((now := self._now()) - self._start)
            # Two decreases must not add up to a negative variance. A running statistic may be a variance.
            if self._holds_squares or self._is_statistic:
                least = LEAST_OF_SQUARES * np.minimum(self._common, now)
                values = np.where(least >= 0, np.maximum(values, least), values)
        self._holder.array = self._mesh.copies(values.reshape(self._holder.shape))

    def header(self) -> Message:
        return {"words": self._common.size}

    def fill(self, payload: np.ndarray, headers: Sequence[Message], ended: Round) -> None:
        self._start = self._now()
        np.subtract(self._start, self._common, out=payload)


def _columns(plan: GroupPlan) -> MergedColumns:
    places, floors, lazy = plan.group.places, np.zeros(plan.group.width, np.float32), []
    for table, update in plan.trained.items():
        for name in (name for name, slot in update.rule_slots(table).items() if slot.holds_squares):
            floors[places[name].column :][: places[name].width] = LEAST_OF_SQUARES
        if update.is_lazy:
            how, (_, _, column, width), stamps = update.smoothing, places[table], places[table + STAMP].column
            average = places[table + AVERAGE].column if how.momentum else 0
            lazy.append(
                LazyColumns(column, width, stamps, average, how.first_step, how.momentum, how.table_decay)
            )
    return MergedColumns(lazy, floors)


def _scales(plan: GroupPlan, active: int) -> np.ndarray:
    """Returns the factors for summed changes, by the number of workers that trained a row and by column.

    Optimizer state becomes the mean over those workers.
    """
    trainers, places = np.arange(1, active + 1)[:, None], plan.group.places
    scales = np.tile(1 / trainers, plan.group.width).astype(np.float32)
    for table, update in plan.trained.items():
        for _, _, column, width in (places[name] for name in (table, table + AVERAGE) if name in places):
            scales[:, column : column + width] = weight_scale(update, trainers, active)
    return scales


class RowChanges:
    """The changes to one shard of a fixed group, whose rows have the same numbers on every worker.

    A payload has the trained rows' numbers, and then their changes.
    """

    def __init__(self, store: RowStore, shard: int, plan: GroupPlan) -> None:
        self._store, self._shard, self._plan, self._columns = store, shard, plan, _columns(plan)
        self._journal = store.journal(shard)

    def note(self, window: DeviceInputs, plan: GroupPlan) -> None:
        inputs, each = window.inputs, window.inputs.parts_per_step
        if plan.group.mapped:
            keys = inputs.keys[plan][self._shard].between(window.first, window.stop).keys
            return self._note_keys(keys.take(keys.shows > 0))
        counts = inputs.packed.counts[plan.unique_rows_axis]
        rows = inputs.packed.arrays[plan.input("touched")]
        self._journal.note(
            [rows[at, : counts[at]] for at in range(window.first * each, window.stop * each, each)]
        )

    def _note_keys(self, keys: Keys) -> None:
        rows = self._store.find(self._shard, keys)
        self._journal.note([rows[rows >= 0]])

    def end_round(self) -> None:
        self._trained = self._journal.end_round()

    def _split(self, payload: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        count, width = int(payload[:1].view(np.int32)[0]), self._plan.group.width
        changes = payload[1 + count :].view(np.uint16)[: count * width].reshape(count, width)
        return payload[1 : 1 + count].view(np.int32), changes

    def _listed(self, worker: int, rows: np.ndarray, changes: np.ndarray) -> RowList:
        return RowList(rows, np.arange(len(rows), dtype=np.int32), changes)

    def merge(self, payloads: Sequence[np.ndarray], then: Round, steps: int) -> None:
        changes = [self._listed(worker, *self._split(each)) for worker, each in enumerate(payloads)]
        sent = RowList(changes[then.own].rows, self._sent.places[changes[then.own].places], self._sent.values)
        with self._journal.opened(sent, self._trained, *changes) as (table, (sent, moved, *changes)):
            scales = _scales(self._plan, then.active)
            merge_changes(table, changes, then.own, sent, moved, self._columns, scales, then.steps, steps)
        self._store.changed()

    def header(self) -> Message:
        count = len(self._trained.rows)
        return {"words": 1 + count + (count * self._plan.group.width + 1) // 2}

    def fill(self, payload: np.ndarray, headers: Sequence[Message], ended: Round) -> None:
        self._sent, payload[:1].view(np.int32)[0] = self._trained, len(self._trained.rows)
        rows, changes = self._split(payload)
        rows[:] = self._sent.rows
        with self._journal.opened(self._sent) as (table, (sent,)):
            take_changes(table, sent, self._columns, ended.steps, changes)
        self._store.changed()


def _distinct(parts: Sequence[Keys]) -> Keys:
    return number_keys([(keys, np.empty(keys.size, np.int32)) for keys in parts])


class GrowingRowChanges(RowChanges):
    """The changes to one shard of a growing group, whose rows are matched between workers by key.

    Its header lists the round's keys, starting with those of the payload's rows.
    """

    def __init__(self, store: RowStore, shard: int, plan: GroupPlan) -> None:
        super().__init__(store, shard, plan)
        self._noted = [Keys.empty(0)]

    def _note_keys(self, keys: Keys) -> None:
        super()._note_keys(keys)
        self._noted.append(keys)
        if sum(each.size for each in self._noted[1:]) > max(self._noted[0].size, _MOST_NOTED_KEYS):
            self._noted = [_distinct(self._noted)]

    def header(self) -> Message:
        keys, self._noted = _distinct(self._noted), [Keys.empty(0)]
        order = np.argsort(self._store.find(self._shard, keys).view(np.uint32))  # as unsigned, -1 sorts last
        return super().header() | keys.take(order)._asdict()

    def fill(self, payload: np.ndarray, headers: Sequence[Message], ended: Round) -> None:
        super().fill(payload, headers, ended)
        self.keys = [Keys(*(each[field] for field in Keys._fields)) for each in headers]

    def find_rows(self) -> None:
        self._rows = [self._store.find(self._shard, keys) for keys in self.keys]

    def _listed(self, worker: int, rows: np.ndarray, changes: np.ndarray) -> RowList:
        return RowList.of(self._rows[worker][: len(rows)], changes)


def changes_of(store: RowStore, plan: GroupPlan) -> list[RowChanges]:
    kind = GrowingRowChanges if store.ids else RowChanges
    return [kind(store, shard, plan) for shard in range(len(store.storages) if plan.group.sharded else 1)]


def count_keys(store: RowStore, shards: Sequence[GrowingRowChanges]) -> None:
    """Counts all workers' keys of the round on every worker, so that all admit and evict the same ids."""
    assert store.ids
    store.admit(
        [KeysByStep(keys, np.array([0, keys.size])) for keys in (_distinct(each.keys) for each in shards)]
    )
    store.ids.trim()
    store.changed()
    for each in shards:
        each.find_rows()
