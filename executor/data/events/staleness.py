"""Gives some training examples the counters of an older state, as a server that gets no events would.

The model then learns from the state's age how far to trust it, and what to fall back on.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise, starmap

import numpy as np
from ml_dtypes import bfloat16

from slotgraph.executor.data.columns import Block, values_of
from slotgraph.executor.data.datasets.spool import chances
from slotgraph.executor.data.events.counted_rows import Rows
from slotgraph.executor.data.events.counters import CounterState, columns_of_feed
from slotgraph.executor.data.features.log_spec import COUNTERS
from slotgraph.executor.data.features.plan.reference import TIME

# A column like the counters' feed, in which some rows are stale. It is most of what training spools, so it
# holds the bits of bfloat16.
STALE = "@stale"
_PARTS = 64  # of the log. The youngest snapshot is the state at the start of an example's part
_PARTS_BETWEEN_COPIES = (8, 32)
# Of the examples, for each snapshot from the youngest on, and then for a state with no events at all.
_SHARES = (0.06, 0.06, 0.06, 0.02)


class Snapshots:
    """Copies of a state that lag behind it as it goes through a log of so many rows."""

    def __init__(self, state: CounterState, rows: int) -> None:
        self._state, self._part_rows, self._done = state, -(-rows // _PARTS), 0
        self._copies: dict[int, tuple[int, CounterState]] = {}  # by their period, with when they were made
        self._nothing = CounterState(state.spec)
        self._needs_no_label = np.array([not each.is_delayed for each in columns_of_feed(state.spec)])

    def _snapshots(self) -> list[CounterState]:
        for period in _PARTS_BETWEEN_COPIES:
            turn = self._done // self._part_rows // period
            if period not in self._copies or self._copies[period][0] != turn:
                self._copies[period] = turn, self._state.copy()
        return [self._state, *(each for _, each in self._copies.values()), self._nothing]

    def beside(self, advance: Callable[[Rows], np.ndarray], rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Returns a part's counters from `advance`, which moves the state on, and its STALE column."""
        ordinals = np.arange(self._done, self._done + rows.size, dtype=np.uint64)
        kinds = np.cumsum(_SHARES).searchsorted(chances(ordinals))
        chosen = [np.flatnonzero(kinds == kind) for kind in range(len(_SHARES))]
        stale = [state.read(rows.take(own)) for state, own in zip(self._snapshots(), chosen, strict=True)]
        mixed = (fresh := advance(rows)).astype(bfloat16)
        for own, values in zip(chosen, stale, strict=True):
            # Every other one stands for a log that goes on without labels.
            values[::2] = np.where(self._needs_no_label, fresh[own[::2]], values[::2])
            mixed[own] = values
        self._done += rows.size
        return fresh, mixed.view(np.uint16)

    def parts(self, block: Block) -> Iterator[Block]:
        """Cuts a block that is in order of time, but never between simultaneous rows."""
        times, count = values_of(block.columns[TIME]).ravel(), max(round(block.size / self._part_rows), 1)
        edges = np.unique([*times.searchsorted(times[:: -(-block.size // count)]), block.size])
        return starmap(block.slice, pairwise(edges.tolist()))


def for_training(block: Block) -> Block:
    """Replaces a block's counters with those of which some are stale, if it has any."""
    if STALE not in block.columns:
        return block
    counters = values_of(block.columns[STALE]).view(bfloat16).astype(np.float32)
    return replace(block, columns={**block.columns, COUNTERS: counters})
