"""Puts a run's training rows in each epoch's order, and holds some out if the plan says so."""

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from slotgraph.executor.data.columns import Block, values_of
from slotgraph.executor.data.datasets.computed import ComputedDataset
from slotgraph.executor.data.datasets.dataset import Dataset
from slotgraph.executor.data.datasets.spool import BUCKET_ROWS, Spool, chances
from slotgraph.executor.data.events.replay import ORDINAL
from slotgraph.executor.data.events.staleness import for_training
from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.executor.data.features.infer.order import common_keys
from slotgraph.executor.data.features.log_spec import COUNTERS
from slotgraph.executor.data.features.plan.reference import KNOWN_LABEL, TIME
from slotgraph.jobs.features.target_means import FEED, TargetSums
from slotgraph.jobs.progress import progress_bar
from slotgraph.jobs.settings.schema import Settings
from slotgraph.jobs.source import TrainingRows

if TYPE_CHECKING:  # it imports JAX, which scoring does without
    from slotgraph.executor.scope import Scope
Examples = Dataset | ComputedDataset
_NOT_FOR_TRAINING = (COUNTERS, KNOWN_LABEL, ORDINAL)  # training has counters of its own


class Streamed:
    """Reads the files in every epoch, and shuffles them within a buffer."""

    def __init__(self, plan: Settings, rows: TrainingRows) -> None:
        self._plan, self._rows = plan, rows

    @cached_property
    def _dataset(self) -> Dataset:
        plan = self._plan
        dataset = self._rows.dataset(plan.batch_size, shuffle_buffer=plan.shuffle_buffer, seed=plan.seed)
        if (plan.epochs or 0) > 1:
            dataset.expect_more_passes()
        return dataset

    def round(self, number: int) -> Examples:
        """Returns the examples that are trained on between two validations."""
        self._dataset.set_epoch(number)
        return self._dataset

    def blocks(self) -> Iterable[Block]:
        """Yields all the training examples."""
        return self._rows.blocks()

    def final_features(self) -> FittedFeatures:
        return self._rows.final_features()


class Spooled(Streamed):
    """Reads the files once, into a spool, from which every epoch takes all the rows in a new order.

    The rows with the same value of `group` stay together.
    """

    def __init__(self, plan: Settings, rows: TrainingRows, scope: "Scope", group: str | None = None) -> None:
        super().__init__(plan, rows)
        self._scope, self._group = scope, group
        self._running: tuple[int, TargetSums | None] | None = None  # the next round, and the sums before it
        self._filled: tuple[Spool, Spool] | None = None

    def _lateness(self, block: Block, ordinals: np.ndarray, units: np.ndarray) -> np.ndarray:
        """Returns the share of the log that is older than each row. Chance orders simultaneous units."""
        if self._plan.row_order == "time":
            times = values_of(block.columns[TIME]).ravel()
            older, not_later = self._times.searchsorted(times), self._times.searchsorted(times, "right")
            return (older + (not_later - older) * chances(units, self._plan.seed, 0, 1)) / len(self._times)
        shares = (ordinals + 0.5) / self._rows.size
        return 1 - shares if self._plan.row_order == "falling" else shares

    @cached_property
    def _times(self) -> np.ndarray:
        return np.sort(values_of(self._rows.sample.columns[TIME]).ravel())

    @cached_property
    def _common(self) -> np.ndarray:
        return common_keys(self._rows.copy_keys(self._rows.sample, self._plan.group_copies), self._rows.size)

    def _units(self, block: Block, ordinals: np.ndarray) -> np.ndarray:
        if self._group:
            return values_of(block.columns[self._group]).ravel().astype(np.uint64)
        if not self._plan.group_copies:
            return ordinals
        keys = self._rows.copy_keys(block, self._plan.group_copies)
        return np.where(np.isin(keys, self._common), ordinals, keys)

    @property
    def _spools(self) -> tuple[Spool, Spool]:
        """The rows to train on, and those that are held out."""
        if self._filled is None:
            collections.deque(self._spooling(), 0)
        assert self._filled
        return self._filled

    def _spooling(self) -> Iterator[Block]:
        """Fills the spools, and yields the rows to train on as they go in."""
        plan, total, share = self._plan, self._rows.size, self._plan.early_stopping_fraction or 0
        by_time = plan.row_order != "none" and not self._group
        buffer = 0 if plan.shuffle_buffer == "all" else plan.shuffle_buffer or 1
        windows = -(-total // buffer) if buffer else 1
        spread = 1 - plan.recency * (by_time and not buffer) if windows == 1 else 1 / windows
        sizes = max(total, plan.checks_per_epoch * BUCKET_ROWS), total * share
        rest, held = (Spool(size, spread, plan.seed, self._rows.layout) for size in sizes)
        with progress_bar("shuffling", total) as show:
            for block in self._rows.blocks():
                ordinals = np.arange(block.size, dtype=np.uint64) + np.uint64(rest.size + held.size)
                units = self._units(block, ordinals)
                lateness = self._lateness(block, ordinals, units)
                is_held = (lateness if by_time else chances(units, plan.seed, 0, 0)) > 1 - share
                lateness = ordinals // buffer / max(windows - 1, 1) if buffer else lateness
                held.add(block, units, lateness, is_held)
                if added := rest.add(block.without(_NOT_FOR_TRAINING), units, lateness, ~is_held):
                    yield added
                show(rest.size + held.size)
        self._filled = (rest, held) if rest.size else (held, rest)
        if not rest.size:
            yield from self.blocks()

    def _sums(self, *, stored: bool) -> TargetSums | None:
        plan = self._plan
        return (
            TargetSums(plan, self._rows.features, self._scope, stored=stored) if plan.target_means else None
        )

    def _examples(
        self, blocks: Iterable[tuple[Block, np.ndarray]], sums: TargetSums | None
    ) -> Iterator[Block]:
        for block, is_first in blocks:
            seen = {FEED: sums.add(block, is_first)} if sums else {}
            yield for_training(replace(block, columns={**block.columns, **seen}))

    def _computed(self, blocks: Callable[[], Iterable[Block]], size: int, **identity: Any) -> ComputedDataset:
        return ComputedDataset(blocks, size, self._rows.fingerprint() | identity, self._rows.summary)

    def round(self, number: int) -> Examples:
        spool, checks = self._spools[0], self._plan.checks_per_epoch
        epoch, part = divmod(number, checks)
        first, stop = (spool.buckets * each // checks for each in (part, part + 1))
        running, self._running = self._running, None
        if running and running[0] == number and part:
            sums = running[1]
        elif sums := self._sums(stored=bool(self._plan.init_from)):
            # The tables hold an earlier run's rows and all of this one's, so those are taken out again.
            sums.add_all(self.blocks() if self._plan.init_from else (), sign=-1)
            sums.add_all(block for block, _ in spool.blocks(epoch, range(first)))

        def blocks() -> Iterator[Block]:
            yield from self._examples(spool.blocks(epoch, range(first, stop)), sums)
            self._running = number + 1, sums

        return self._computed(blocks, self._plan.batch_size, round=number)

    def blocks(self) -> Iterable[Block]:
        return (block for block, _ in self._filled[0].blocks()) if self._filled else self._spooling()

    def final_features(self) -> FittedFeatures:
        if self._rows.features.spec.counters:
            _ = self._spools  # filling them takes the counters through the log
        return super().final_features()

    def held_out(self, batch_size: int) -> ComputedDataset | None:
        """Returns the held-out rows, for scoring."""
        held = self._spools[1]
        return self._computed(lambda: (each for each, _ in held.blocks()), batch_size) if held.size else None

    @contextlib.contextmanager
    def last_pass(self) -> Iterator[Examples]:
        """Yields the held-out rows to train on. They join the scope's target means after the block."""
        sums = self._sums(stored=True)
        yield self._computed(lambda: self._examples(self._spools[1].blocks(), sums), self._plan.batch_size)
        if sums:
            sums.store()
