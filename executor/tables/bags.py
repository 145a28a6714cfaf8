"""From a batch's ids to table rows, grouped in bags. This is the reference for the native version.

A bag is the ids that make one output vector. Bags go example by example, and slot by slot within one.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from slotgraph.executor import native
from slotgraph.executor.data.columns import range_indices
from slotgraph.executor.tables.keys import Keys

POOLINGS = (None, "sum", "mean", "sqrt")


class SlotIds(NamedTuple):
    """One slot of a block."""

    ids: np.ndarray  # uint64, so that a negative id is a huge one
    offsets: np.ndarray | None  # None if every row has `per_row` ids
    weights: np.ndarray | None
    per_row: int
    pooling: int  # a position in POOLINGS
    last_id: int
    base: int  # the row of id 0 or, where keys are wanted, the slice
    padding: int | None
    shows: float = 0.0  # what each id counts for
    clicks: np.ndarray | None = None  # one for each row


class BagReader(Protocol):
    def count(self, start: int, stop: int) -> int:
        """The number of ids in these rows."""

    def fill(
        self,
        start: int,
        stop: int,
        rows: np.ndarray,
        offsets: np.ndarray,
        weights: np.ndarray | None,
        keys: Keys | None,
    ) -> tuple[int, int] | None:
        """Write the bags, then empty ones. Returns the slot and position of an id outside its table.

        With `keys`, the ids go there, and `rows` only gets its padding.
        """

    def fill_steps(
        self,
        starts: Sequence[int],
        stops: Sequence[int],
        rows: np.ndarray,
        offsets: np.ndarray,
        weights: np.ndarray | None,
    ) -> tuple[int, tuple[int, int]] | None:
        """`fill` for each step along the first axis, up to one with a bad id, whose number it adds."""


class ReferenceBagReader:
    def __init__(self, slots: Sequence[SlotIds]) -> None:
        self._slots = slots

    def _bounds(self, slot: SlotIds, start: int, stop: int) -> np.ndarray:
        return (
            np.arange(start, stop + 1) * slot.per_row
            if slot.offsets is None
            else slot.offsets[start : stop + 1]
        )

    def count(self, start: int, stop: int) -> int:
        return sum(int(np.ptp(self._bounds(slot, start, stop))) for slot in self._slots)

    def fill(
        self,
        start: int,
        stop: int,
        rows: np.ndarray,
        offsets: np.ndarray,
        weights: np.ndarray | None,
        keys: Keys | None,
    ) -> tuple[int, int] | None:
        found, starts, sizes, total = [], [], [], 0
        for number, slot in enumerate(self._slots):
            bounds = self._bounds(slot, start, stop)
            span, pooling = slice(bounds[0], bounds[-1]), POOLINGS[slot.pooling]
            ids = slot.ids.ravel()[span]
            if (ids > slot.last_id).any():
                return number, int(bounds[0] + np.argmax(ids > slot.last_id))
            scale = np.ones(len(ids), np.float32)
            if pooling in ("mean", "sqrt"):
                lengths = np.repeat(np.diff(bounds), np.diff(bounds)).astype(np.float32)
                scale /= lengths if pooling == "mean" else np.sqrt(lengths)
            kept = np.ones(len(ids), bool) if slot.padding is None else ids != slot.padding
            clicks = 0 if slot.clicks is None else slot.clicks[start:stop].repeat(np.diff(bounds))
            scale = scale if slot.weights is None else scale * slot.weights.ravel()[span]
            columns = (ids.astype(np.int32) + slot.base, scale, slot.base, ids, slot.shows, clicks)
            found.append([np.broadcast_to(column, ids.shape)[kept] for column in columns])
            edges = total + np.append(0, np.cumsum(kept))[bounds - bounds[0] if pooling else slice(None)]
            shape = (stop - start, 1 if pooling else slot.per_row)
            starts.append(edges[:-1].reshape(shape))
            sizes.append(np.diff(edges).reshape(shape))
            total += int(kept.sum())
        bag_sizes = np.hstack(sizes).ravel()
        order = range_indices(np.hstack(starts).ravel(), bag_sizes)
        offsets[:] = total
        offsets[: len(bag_sizes)] = np.cumsum(bag_sizes) - bag_sizes
        for output, parts in zip((rows, weights, *(keys or ())), zip(*found, strict=True), strict=False):
            if output is not None:
                output[:total], output[total:] = np.concatenate(parts)[order], 0
        return None

    def fill_steps(
        self,
        starts: Sequence[int],
        stops: Sequence[int],
        rows: np.ndarray,
        offsets: np.ndarray,
        weights: np.ndarray | None,
    ) -> tuple[int, tuple[int, int]] | None:
        for at, (start, stop) in enumerate(zip(starts, stops, strict=True)):
            if bad := self.fill(
                start, stop, rows[at], offsets[at], None if weights is None else weights[at], None
            ):
                return at, bad
        return None


def bag_reader(slots: Sequence[SlotIds]) -> BagReader:
    core = native.core()
    return core.BagReader(slots) if core else ReferenceBagReader(slots)


def deduplicate(lookups: Sequence[tuple[np.ndarray, int, np.ndarray]], distinct: np.ndarray) -> int:
    """For each `(rows, count, positions)`, write where each row stands in `distinct`. Returns its length.

    `distinct` needs room for all the rows, and gets them in the order of their first appearance.
    """
    if core := native.core():
        return int(core.deduplicate(lookups, distinct))
    rows, firsts, inverse = np.unique(
        np.concatenate([rows[:count] for rows, count, _ in lookups]), return_index=True, return_inverse=True
    )
    order = np.argsort(firsts)
    distinct[: len(rows)] = rows[order]
    numbers = np.argsort(order)[inverse]
    for _, count, positions in lookups:
        positions[:count], positions[count:], numbers = numbers[:count], 0, numbers[count:]
    return len(rows)


def deduplicate_steps(lookups: Sequence[Sequence[np.ndarray]], distinct: np.ndarray) -> list[int]:
    """The same for each step of stacked `(rows, offsets, positions)`. `distinct` gets what fits."""
    if core := native.core():
        return list(core.deduplicate_steps(lookups, distinct))
    counts, room = [], np.empty(sum(rows.shape[1] for rows, _, _ in lookups), np.int32)
    for at, own in enumerate(distinct):
        counts.append(
            deduplicate([(rows[at], offsets[at, -1], to[at]) for rows, offsets, to in lookups], room)
        )
        own[: counts[-1]], own[counts[-1] :] = room[: counts[-1]][: len(own)], 0
    return counts
