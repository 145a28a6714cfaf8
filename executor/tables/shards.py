"""Routes a sharded group's keys to their owners, and their rows back. Each function has a native version."""

from typing import NamedTuple

import numpy as np

from slotgraph.executor import native
from slotgraph.executor.tables.keys import Keys, KeysByStep, owners_of, whole_on
from slotgraph.graph.layout.groups import TableGroup


class ByOwner(NamedTuple):
    """Keys that are sorted into runs: by the device that owns them, then by the asker that requests them."""

    keys: Keys
    sizes: np.ndarray  # of the runs, by owner and asker
    owners: np.ndarray  # each key's owner, in the keys' original order
    ranks: np.ndarray  # each key's index in its run, in the same order


def sort_by_owner(group: TableGroup, asked: KeysByStep) -> ByOwner:
    """Sorts keys by owner. Each of `asked`'s steps counts as one asker."""
    (keys, edges), shape = asked, (group.devices, asked.steps)
    owners, ranks = np.empty((2, keys.size), np.int32)
    if core := native.core():
        found = ByOwner(Keys.empty(keys.size), np.zeros(shape, np.int64), owners, ranks)
        core.sort_by_owner(keys, edges, whole_on(group), bool(group.growing), *found)
        return found
    owners[:] = owners_of(group, keys)
    runs = owners * asked.steps + np.arange(asked.steps).repeat(np.diff(edges))
    order, sizes = np.argsort(runs, kind="stable"), np.bincount(runs, minlength=shape[0] * shape[1])
    ranks[order] = np.arange(keys.size) - (sizes.cumsum() - sizes)[runs[order]]
    return ByOwner(keys.take(order), sizes.reshape(shape), owners, ranks)


def fill_single_bags(places: np.ndarray, values: np.ndarray, rows: np.ndarray, offsets: np.ndarray) -> None:
    """Writes a bag of one row, `values[place]`, for each place. It is empty if the place or value is -1."""
    if core := native.core():
        return core.fill_single_bags(places, values, rows, offsets)
    values = np.append(values, -1)[places]
    offsets[:], present = np.append(0, (values >= 0).cumsum()), values[values >= 0]
    rows[: len(present)], rows[len(present) :] = present, 0
