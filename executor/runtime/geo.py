"""Geo training: each worker trains a copy of the state, and they merge their changes after each round.

A round's changes travel during the next round, and are merged at its end. Now and then the workers wait for
them instead. That leaves all copies the same, bit for bit, so a checkpoint is then an ordinary one.
"""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from slotgraph.executor.data.datasets.pass_hooks import end_passes, pass_enders
from slotgraph.executor.inputs.window import DeviceInputs
from slotgraph.executor.runtime.changes import Changes, DenseChanges, Round, changes_of, count_keys
from slotgraph.executor.runtime.compiled import BoundState, Step
from slotgraph.executor.runtime.pooling import gather_parts, pool_capacities
from slotgraph.executor.scope import Scope
from slotgraph.executor.system.interrupts import uninterrupted
from slotgraph.executor.tables.rows import ArrayRows
from slotgraph.executor.tables.store import RowStore

ROUNDS_TO_AGREEMENT = 4


class Rounds:
    """Tracks a scope's rounds of geo training, from its first step until all copies agree again."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._workers = scope.placement.workers
        self._length = scope.placement.sync_every or 1
        self._dense: dict[str, DenseChanges] = {}
        self._tables: dict[RowStore, list[Any]] = {}  # the changes of each shard
        self._steps = self._rounds = self._examples = 0
        self._merge_earlier: Callable[[], None] | None = None
        end_passes()  # ends any other scope's rounds, as the workers have room for one transfer at a time
        pass_enders.append(self.agree)

    @property
    def steps_left(self) -> int:
        """The number of steps that are left in this round."""
        return self._length - self._steps

    def note(self, step: Step, state: BoundState, window: DeviceInputs) -> None:
        """Records the state that a window will change. Call it after routing, and before the window runs."""
        for stage, mesh in zip(step.stages, step.meshes, strict=True):
            for name in sorted(stage.written.intersection(stage.dense_state).difference(self._dense)):
                cell = self._scope.cell(name, mesh)
                assert isinstance(cell, ArrayRows)  # a geo worker holds all its stages
                self._dense[name] = DenseChanges(name, stage, cell, mesh)
        for group in (group for group in step.plan.groups if group.trained and group.differentiated):
            if (store := state.stores[group.name]) not in self._tables:
                self._tables[store] = changes_of(store, group)
            for shard in self._tables[store]:
                shard.note(window, group)
        self._examples += int(window.inputs.counts[window.first : window.stop, ..., 0].sum())
        self._steps, self._global_step = self._steps + window.stop - window.first, state.global_step

    def _parts(self) -> list[Changes]:
        return [*self._dense.values(), *(shard for shards in self._tables.values() for shard in shards)]

    def _end_round(self) -> None:
        for part in self._parts():
            part.end_round()
        merge, self._merge_earlier = self._merge_earlier, None
        if merge:
            merge()

    def _send(self) -> None:
        workers, parts, steps = self._workers, self._parts(), int(self._global_step.array[0])
        own = {str(number): part.header() for number, part in enumerate(parts)}
        topic = f"exchanging {len(parts)} kinds of changes after step {steps}"
        *headers, sizes = gather_parts(workers, topic, own | {"round": {"examples": self._examples}}).values()
        ended = Round(steps, sum(each["examples"] > 0 for each in sizes), workers.index)
        edges = [[0, *accumulate(each[at]["words"] for each in headers)] for at in range(workers.count)]

        def split(words: np.ndarray, worker: int) -> list[np.ndarray]:
            return [words[start:stop] for start, stop in pairwise(edges[worker])]

        def fill(words: np.ndarray) -> None:
            for part, payload, its_headers in zip(parts, split(words, workers.index), headers, strict=True):
                part.fill(payload, its_headers, ended)

        def merge() -> None:
            for part, *payloads in zip(parts, *map(split, wait(), range(workers.count)), strict=True):
                part.merge(payloads, ended, int(self._global_step.array[0]))

        wait = workers.send_ahead(max(each[-1] for each in edges), fill)
        for store in (store for store in self._tables if store.ids):
            count_keys(store, self._tables[store])
        self._merge_earlier, self._rounds, self._steps, self._examples = merge, self._rounds + 1, 0, 0

    def exchange(self) -> None:
        """Merges the previous round's changes, and sends this round's. No step may be in flight."""
        if self._rounds + 1 == ROUNDS_TO_AGREEMENT:
            return self.agree()
        with uninterrupted():
            self._end_round()
            self._send()

    def agree(self) -> None:
        """Exchanges and merges all outstanding changes, so that all copies are the same."""
        self._scope.rounds = None
        pass_enders.remove(self.agree)
        with uninterrupted():
            if self._steps:
                self._end_round()
                self._send()
            self._end_round()
            pool_capacities(self._scope)
