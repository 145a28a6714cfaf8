"""Takes a log of any size and order through its events, so that each row gets what was known at its time.

The rows are sorted on disk: by user for their histories, and by time for their counters.
"""

import contextlib
import math
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from slotgraph.executor.data.columns import Block, values_of
from slotgraph.executor.data.datasets.computed import ComputedDataset
from slotgraph.executor.data.datasets.dataset import QueueDataset
from slotgraph.executor.data.datasets.in_memory import InMemoryDataset
from slotgraph.executor.data.datasets.spool import BUCKET_ROWS, SortedRows, chances
from slotgraph.executor.data.events.counted_rows import Rows
from slotgraph.executor.data.events.counters import CounterState
from slotgraph.executor.data.events.event_log import IS_LAST, EventLog, log_features
from slotgraph.executor.data.events.histories import EVENTS, Events
from slotgraph.executor.data.events.staleness import STALE, Snapshots
from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.executor.data.features.log_spec import COUNTERS, HIDDEN, USER_KEY
from slotgraph.executor.data.features.plan.cells import MISSING_KEY
from slotgraph.executor.data.features.plan.reference import TIME
from slotgraph.executor.data.rows import is_table
from slotgraph.executor.distributed.process_group import notice
from slotgraph.executor.system.limits import usable_cores

ORDINAL = "@ordinal"  # a row's number in the log's own order
STARTING = "@start/"  # starts the names of the state that a run began with, which it needs to resume
_FOLDED = (COUNTERS, EVENTS)
_DAY, _TIMES_OF_A_BLOCK = 86_400, 256


def _column(block: Block, name: str) -> np.ndarray:
    return values_of(block.columns[name]).ravel()


def folded_states(features: FittedFeatures, prefix: str | tuple[str, ...] = _FOLDED) -> dict[str, np.ndarray]:
    """Returns the arrays of the features' counters and histories, or those whose names start so."""
    return {name: state for name, state in features.states.items() if name.startswith(prefix)}


def without_states(features: FittedFeatures, prefix: str | tuple[str, ...]) -> FittedFeatures:
    if not (dropped := folded_states(features, prefix)):
        return features
    return FittedFeatures(
        features.spec, {name: each for name, each in features.states.items() if name not in dropped}
    )


def at_start(features: FittedFeatures) -> FittedFeatures:
    """Returns a run's features as they were before its log was folded into them."""
    if not features.spec.reads_events:
        return features
    starting = {name.removeprefix(STARTING): each for name, each in folded_states(features, STARTING).items()}
    return without_states(features, (*_FOLDED, STARTING)).with_states(starting)


def read_rows(features: FittedFeatures, data: Any, **reading: Any) -> QueueDataset | InMemoryDataset:
    """Returns a dataset of files or of a table. `reading` goes to its `init`."""
    dataset = InMemoryDataset() if is_table(data) else QueueDataset()
    dataset.init(BUCKET_ROWS, features=features, **reading)
    dataset.load_into_memory(data) if isinstance(dataset, InMemoryDataset) else dataset.set_filelist(data)
    return dataset


def blocks_of(dataset: Any) -> Generator[Block, None, None]:
    """Yields all the rows in order, even where workers would share them."""
    with contextlib.closing(dataset.batches()) as batches:
        yield from (batch.block.slice(batch.start, batch.stop) for batch in batches)


@dataclass(frozen=True)
class Selection:
    """Some of a log's rows. The others are events all the same."""

    rows: tuple[int, int | None] = (0, None)
    period: tuple[float, float] | None = None
    last: bool | None = None  # only each user's last rows, or only the others
    has_history: bool = True  # False takes a user's only event too, unless the model was trained on it

    def mask(self, block: Block, is_last: np.ndarray | None = None) -> np.ndarray:
        ordinals, times = _column(block, ORDINAL), _column(block, TIME)
        start, stop = self.period or (-math.inf, math.inf)
        is_chosen = (ordinals >= self.rows[0]) & (times >= start) & (times < stop)
        if self.rows[1] is not None:
            is_chosen &= ordinals < self.rows[1]
        if self.last is not None:
            is_chosen &= (_column(block, IS_LAST) if is_last is None else is_last) == self.last
        return is_chosen

    def of(self, blocks: Iterable[Block]) -> Iterator[Block]:
        for block in blocks:
            if (is_chosen := self.mask(block)).any():
                yield block if is_chosen.all() else block.take(np.flatnonzero(is_chosen))

    def in_order(self, log: EventLog) -> np.ndarray:
        """Returns the chosen rows' numbers, by user and by time."""
        is_last = log.is_last if self.has_history else log.is_last | (log.is_latest & ~log.was_stored)
        return log.order[(self.mask(log.rows, is_last) & log.is_example)[log.order]]


class Replay:
    """Goes on from a stored state through rows that come in order of time.

    A row before the stored watermark would see its own future there. It sees only this log's earlier rows.
    """

    def __init__(self, stored: CounterState, pool: ThreadPoolExecutor, horizon: float) -> None:
        """Rows after the `horizon` are no events."""
        self._stored, self._pool, self._horizon = stored, pool, horizon
        self.state, self._afresh = stored.copy(), CounterState(stored.spec)
        self.early_rows = self.distant_rows = 0

    def advance(self, rows: Rows) -> np.ndarray:
        """Returns what each row sees, and adds those that have not been counted."""
        stop = int(rows.times.searchsorted(self._horizon, "right"))
        rows, distant = rows.take(slice(stop)), rows.take(slice(stop, None))
        early = int(rows.times.searchsorted(self._stored.watermark))
        self.early_rows += early
        self.distant_rows += distant.size
        seen = self.state.advance(self._stored.uncounted(rows), rows.take(slice(early, None)), self._pool)
        if not (early or distant.size):
            return seen
        old = rows.take(slice(early))
        return np.concatenate([self._afresh.advance(old, old, self._pool), seen, self.state.read(distant)])


def _shown(seconds: float) -> str:
    return str(np.datetime64(int(seconds), "s"))


def _user_places(block: Block) -> np.ndarray:
    users = _column(block, USER_KEY)
    return chances(np.where(users == MISSING_KEY, _column(block, ORDINAL).view(np.uint64), users))


class Log:
    """A log's encoded rows, sorted on disk."""

    def __init__(
        self, features: FittedFeatures, data: Any, *, named: str | None = None, **reading: Any
    ) -> None:
        """Reads files or a table. The features' counters and histories are those to go on from."""
        self.features, self.size, self._some_times = features, 0, list[np.ndarray]()
        period = (-math.inf, math.inf) if features.spec.time else None
        dataset = read_rows(log_features(features, named=named).within(period), data, **reading)
        self._rows: Iterable[Block] = self._numbered(blocks_of(dataset))
        if features.spec.histories:
            self._by_user = SortedRows(self._rows, _user_places)
            self._rows = _WithHistories(self)
        if features.spec.counters:
            self._rows = SortedRows(self._rows, lambda block: _column(block, TIME))
        self.summary, self.fingerprint = dataset.summary, dataset.fingerprint()
        self._final_counters: CounterState | None = None

    def _numbered(self, blocks: Iterable[Block]) -> Iterator[Block]:
        for block in blocks:
            ordinals, self.size = np.arange(self.size, self.size + block.size), self.size + block.size
            if self.features.spec.counters:
                self._some_times.append(_column(block, TIME)[:: -(-block.size // _TIMES_OF_A_BLOCK)].copy())
            yield replace(block, columns={**block.columns, ORDINAL: ordinals[:, None]})

    def _horizon(self) -> float:
        """Returns the latest plausible time. One mistyped year must not set the watermark."""
        first, last = np.quantile(np.concatenate(self._some_times), [0.01, 0.99], method="lower")
        return float(last + max(last - first, _DAY))

    def by_user(self) -> Iterator[EventLog]:
        """Yields all the rows in parts, each of which has all of its users' rows."""
        return (EventLog(self.features, block) for block in self._by_user)

    def uncounted(self) -> Generator[Block, None, None]:
        """Yields the rows with their histories but no counters: in order of time, if they are to get any."""
        yield from self._rows

    def blocks(self, *, negatives_kept: float = 1.0, trains: bool = False) -> Generator[Block, None, None]:
        """Yields the rows with their histories and counters. To train on, they get STALE counters too."""
        if not (stored := self.features.counter_state):
            yield from self._rows
            return
        with ThreadPoolExecutor(usable_cores()) as pool:
            replay = Replay(stored, pool, horizon := self._horizon() if trains else math.inf)
            snapshots = Snapshots(replay.state, self.size)
            for block in chain.from_iterable(map(snapshots.parts, self._rows)) if trains else self._rows:
                rows = Rows.of(block, stored.spec, negatives_kept)
                columns = {name: each for name, each in block.columns.items() if not name.startswith(HIDDEN)}
                if trains:
                    columns[COUNTERS], columns[STALE] = snapshots.beside(replay.advance, rows)
                else:
                    columns[COUNTERS] = replay.advance(rows)
                yield replace(block, columns=columns)
        self._final_counters = replay.state
        if replay.distant_rows:
            notice(
                f"warning: {replay.distant_rows:,} rows are after {_shown(horizon)}, "
                "far later than the others, so the counters leave them out"
            )
        if replay.early_rows:
            notice(
                f"{replay.early_rows:,} of {self.size:,} rows are older than the stored counters, which go "
                f"up to {_shown(stored.watermark)}, so they see only the earlier rows of these files"
            )

    def final_features(self) -> FittedFeatures:
        """Returns the features with the state after the whole log. Counters need a pass of `blocks`."""
        features, histories = self.features, self.features.spec.histories
        states = {STARTING + name: each for name, each in folded_states(features).items()}
        if features.spec.counters:
            assert self._final_counters
            states |= self._final_counters.to_states()
        if histories:
            parts = [
                log.events.latest(histories.length, histories.delay, keeps_seen=histories.retrieves)
                for log in self.by_user()
            ]
            if stored := features.events:
                parts.append(
                    stored.take(~np.isin(stored.users, np.concatenate([each.users for each in parts])))
                )
            states |= Events.joined(parts).to_states()
        return without_states(features, _FOLDED).with_states(states)

    def dataset(self, selection: Selection, batch_size: int) -> ComputedDataset | None:
        """Returns the chosen rows in the log's own order, or None if there are none."""
        rows = SortedRows(selection.of(self.blocks()), lambda block: _column(block, ORDINAL))
        identity = self.fingerprint | {"selection": str(selection)}
        return ComputedDataset(rows.__iter__, batch_size, identity, self.summary) if rows.size else None


@dataclass
class _WithHistories:
    """Every row of a log, with its history, as often as it is iterated."""

    log: Log

    def __iter__(self) -> Iterator[Block]:
        return (block for each in self.log.by_user() for block in each.examples(each.order))
