"""Keys, which are the ids of a group's table slices with their counts of shows and clicks in a batch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from slotgraph.executor import native
from slotgraph.executor.data.tokens import mix
from slotgraph.graph.layout.groups import TableGroup


class Keys(NamedTuple):
    """Parallel arrays of keys and their counts. A key that is read but not trained has 0 shows."""

    slices: np.ndarray  # int32
    ids: np.ndarray  # uint64
    shows: np.ndarray  # float32, as are clicks
    clicks: np.ndarray

    @classmethod
    def empty(cls, size: int) -> "Keys":
        return cls(*(np.empty(size, dtype) for dtype in (np.int32, np.uint64, np.float32, np.float32)))

    @classmethod
    def of(cls, table_slice: int, ids: np.ndarray) -> "Keys":
        unseen = (np.zeros(len(ids), np.float32) for _ in range(2))
        return cls(np.full(len(ids), table_slice, np.int32), np.array(ids, np.uint64), *unseen)

    @property
    def size(self) -> int:
        return len(self.ids)

    def take(self, chosen: np.ndarray | slice) -> "Keys":
        return Keys(*(column[chosen] for column in self))

    @staticmethod
    def concat(parts: Sequence["Keys"]) -> "Keys":
        return Keys(*map(np.concatenate, zip(*parts, strict=True)))


class KeysByStep(NamedTuple):
    """Each step's distinct keys, concatenated. Those of step s are `keys[edges[s]:edges[s + 1]]`."""

    keys: Keys
    edges: np.ndarray

    @property
    def steps(self) -> int:
        return len(self.edges) - 1

    def between(self, first: int, stop: int) -> "KeysByStep":
        edges = self.edges[first : stop + 1]
        return KeysByStep(self.keys.take(slice(edges[0], edges[-1])), edges - edges[0])


def number_keys(lookups: Sequence[tuple[Keys, np.ndarray]]) -> Keys:
    """Returns the distinct keys in the order of their first appearance, with their counts added up.

    For each `(keys, positions)`, it writes each key's index among the distinct keys to `positions`.
    """
    distinct = Keys.empty(sum(keys.size for keys, _ in lookups))
    if core := native.core():
        return distinct.take(slice(core.number_keys(lookups, distinct)))
    numbers: dict[tuple[int, int], int] = {}
    distinct.shows[:] = distinct.clicks[:] = 0
    for keys, positions in lookups:
        pairs, own = zip(keys.slices.tolist(), keys.ids.tolist(), strict=True), positions[: keys.size]
        own[:] = [numbers.setdefault(pair, len(numbers)) for pair in pairs]
        distinct.slices[own], distinct.ids[own] = keys.slices, keys.ids
        np.add.at(distinct.shows, own, keys.shows)
        np.add.at(distinct.clicks, own, keys.clicks)
    return distinct.take(slice(len(numbers)))


def whole_on(group: TableGroup) -> np.ndarray:
    """Returns the device that holds all of each slice, or -1 for a slice that is sharded by row."""
    return np.array([-1 if each.owner is None else each.owner for each in group.slices], np.int32)


def owners_of(group: TableGroup, keys: Keys) -> np.ndarray:
    """Returns the device that holds each key's row in a sharded group."""
    # A growing group's raw ids may share their low bits, so they are hashed. In a fixed group, adding the
    # slice spreads the tables' first rows, which are often hot, over the devices.
    dealt = mix(keys.ids) if group.growing else keys.ids + keys.slices.astype(np.uint64)
    owners, whole = (dealt % np.uint64(group.devices)).astype(np.int32), whole_on(group)
    return owners if whole.max() < 0 else np.where(whole[keys.slices] < 0, owners, whole[keys.slices])


def fixed_rows(group: TableGroup, keys: Keys) -> np.ndarray:
    """Returns each key's row in its owner's shard of a fixed group."""
    ids = keys.ids.astype(np.int32)
    if group.sharded:
        dealt, whole = ids // group.devices, whole_on(group)
        ids = dealt if whole.max() < 0 else np.where(whole[keys.slices] < 0, dealt, ids)
    return np.array(group.first_rows, np.int32).take(keys.slices) + ids
