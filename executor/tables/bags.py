"""Turns a batch's ids into table rows, grouped in bags. Each function has a native version.

A bag is the ids that make one output vector. Bags go example by example, and slot by slot within one.
A part is the examples that one device takes at once: a step's batch, a share of it, or a micro-batch.
"""

from collections.abc import Sequence
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np

from slotgraph.executor import native
from slotgraph.executor.data.columns import range_indices
from slotgraph.executor.tables.keys import Keys, KeysByStep, number_keys

POOLINGS = (None, "sum", "mean", "sqrt")
Span = tuple[Any, int, int]  # a bag reader, and a range of its block's rows


class SlotIds(NamedTuple):
    """One slot's ids in a block of examples, with the settings of its lookup."""

    ids: np.ndarray  # uint64, so that a negative id is a huge one
    offsets: np.ndarray | None  # None if every row has `per_row` ids
    weights: np.ndarray | None
    per_row: int
    pooling: int  # a position in POOLINGS
    last_id: int
    base: int  # the row of id 0 or, in a mapped group, the number of the table slice
    padding: int | None
    shows: float = 0.0  # the shows that each occurrence of an id adds to its count
    clicks: np.ndarray | None = None  # one for each row


class BagArrays(NamedTuple):
    """One lookup's inputs, with a row for each part of a window. Bag b is `rows[offsets[b]:offsets[b+1]]`."""

    rows: np.ndarray
    offsets: np.ndarray
    weights: np.ndarray | None
    positions: np.ndarray | None  # each row's index among the step's unique rows; None without a gradient

    def take(self, parts: int | slice) -> "BagArrays":
        return BagArrays._make(each if each is None else each[parts] for each in self)


class ReferenceBagReader:
    """Reads the bags of one lookup's slots from a block."""

    def __init__(self, slots: Sequence[SlotIds]) -> None:
        self._slots = slots

    def _bounds(self, slot: SlotIds, start: int, stop: int) -> np.ndarray:
        if slot.offsets is None:
            return np.arange(start, stop + 1) * slot.per_row
        return slot.offsets[start : stop + 1]

    def count(self, start: int, stop: int) -> int:
        return sum(int(np.ptp(self._bounds(slot, start, stop))) for slot in self._slots)

    def fill(self, start: int, stop: int, bags: BagArrays, keys: Keys) -> tuple[int, int] | None:
        """Writes the bags and keys of a range of rows, and pads them with zeros.

        Returns the slot and the position of an id that is outside its table, or None.
        """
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
        bags.offsets[:] = total
        bags.offsets[: len(bag_sizes)] = np.cumsum(bag_sizes) - bag_sizes
        for output, parts in zip((bags.rows, bags.weights, *keys), zip(*found, strict=True), strict=True):
            if output is not None:
                output[:total], output[total:] = np.concatenate(parts)[order], 0
        if bags.positions is not None:
            bags.positions[total:] = 0
        return None


def bag_reader(slots: Sequence[SlotIds]) -> Any:
    """Returns the native bag reader, or a ReferenceBagReader if there is no native core."""
    core = native.core()
    return core.BagReader(slots) if core else ReferenceBagReader(slots)


def fill_bags(
    lookups: Sequence[BagArrays],
    spans: Sequence[Sequence[Span]],
    together: int,
    distinct: Keys | None,
    threads: int = 1,
) -> tuple[list[int], tuple[int, ...] | None]:
    """Writes each lookup's bags from its span for each part, in sets of `together` parts.

    If `distinct` is given, each set's distinct keys are written to it, and the bags hold positions among
    them. Returns the edges in `distinct` of the sets that were written, and the lookup, part, slot and
    position of an id that is outside its table, or None. Without `distinct`, `threads` share the sets.
    """
    if core := native.core():
        return core.fill_bags(lookups, spans, together, distinct, threads)
    edges = [0]
    for first in range(0, len(spans[0]), together):
        found = []
        for number, part in product(range(len(lookups)), range(first, first + together)):
            (reader, start, stop), bags = spans[number][part], lookups[number].take(part)
            if bad := reader.fill(start, stop, bags, keys := Keys.empty(len(bags.rows))):
                return edges, (number, part, *bad)
            found.append((keys.take(slice(bags.offsets[-1])), bags.rows))
        own = number_keys(found) if distinct else Keys.empty(0)
        for room, column in zip(distinct or own, own, strict=True):
            room[edges[-1] :][: own.size] = column
        edges.append(edges[-1] + own.size)
    return edges, None


def deduplicate(lookups: Sequence[BagArrays], parts: int, together: int) -> list[np.ndarray]:
    """Returns the unique rows of each set of `together` parts, in the order of their first appearance.

    It also writes the lookups' `positions` among those rows.
    """
    if core := native.core():
        distinct = np.empty(parts * sum(bags.rows.shape[1] for bags in lookups), np.int32)
        edges = core.deduplicate(lookups, parts, together, distinct)
        return [distinct[start:stop] for start, stop in pairwise(edges)]
    found = []
    for first in range(0, parts, together):
        own: list[Any] = [bags.take(part) for part in range(first, first + together) for bags in lookups]
        every = np.concatenate([bags.rows[: bags.offsets[-1]] for bags in own])
        rows, firsts, inverse = np.unique(every, return_index=True, return_inverse=True)
        order = np.argsort(firsts)
        found.append(rows[order])
        numbers = np.argsort(order)[inverse]
        for bags in own:
            bags.positions[: bags.offsets[-1]], numbers = np.split(numbers, bags.offsets[-1:])
    return found


def unique_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct rows in the order of their first appearance, and each row's index among them."""
    positions = np.empty_like(rows)
    bags = BagArrays(rows[None], np.array([[0, len(rows)]], np.int32), None, positions[None])
    return deduplicate([bags], 1, 1)[0], positions


def assign_rows(
    lookups: Sequence[BagArrays], together: int, keys: KeysByStep, rows: np.ndarray, unique: np.ndarray | None
) -> list[int]:
    """Replaces the bags' positions among each step's keys by those keys' `rows`.

    A key whose row is -1 is dropped from its bag. Each part of `unique` gets the rows that its step trains,
    whose keys must come first. Returns how many rows each step trains.
    """
    if core := native.core():
        return core.assign_rows(lookups, together, rows, keys.keys.shows, keys.edges, unique)
    counts = []
    for step, (start, stop) in enumerate(pairwise(keys.edges)):
        own, parts = rows[start:stop], range(step * together, (step + 1) * together)
        for bags in (each.take(part) for each in lookups for part in parts):
            present = own[bags.rows[: bags.offsets[-1]]] >= 0
            kept = np.flatnonzero(present)
            bags.offsets[:], found = np.append(0, present.cumsum())[bags.offsets], bags.rows[kept]
            weights = None if bags.weights is None else bags.weights[kept]
            ranks = (own >= 0).cumsum()[found] - 1
            for array, values in ((bags.rows, own[found]), (bags.weights, weights), (bags.positions, ranks)):
                if array is not None:
                    array[: len(kept)], array[len(kept) :] = values, 0
        trained = own[(own >= 0) & (keys.keys.shows[start:stop] > 0)]
        counts.append(len(trained))
        if unique is not None:
            unique[parts, : len(trained)], unique[parts, len(trained) :] = trained, 0
    return counts
