"""Draws the initial values of a growing group's new rows, for all its slices at once."""

from dataclasses import dataclass

import numpy as np

from slotgraph.executor import native
from slotgraph.executor.tables.keys import Keys
from slotgraph.graph.initializers import Constant, Draw
from slotgraph.graph.layout.groups import TableGroup
from slotgraph.graph.randomness import stream_key


@dataclass(frozen=True)
class _DrawForSlices(Draw):
    """A random draw for rows of several table slices at once. Its `key` has a row for each slice."""

    slices: np.ndarray

    def uniform(self, part: int = 0) -> np.ndarray:
        if (core := native.core()) is None:
            return Draw(self.key[self.slices].T[..., None], self.shape, self.rows).uniform(part)
        values = np.empty(self.shape, np.float32)
        core.draw_rows(self.key, self.slices, self.rows, part * self.width, values)
        return values


class FreshRows:
    """Draws new rows of a growing group. A row's values depend only on its table and its id."""

    def __init__(self, group: TableGroup) -> None:
        assert group.growing
        self._constants = np.zeros(group.width, np.float32)
        self._drawn = []
        for part, initializer in enumerate(group.growing.initializers):
            place = group.places[group.slices[0].names[part]]
            columns = slice(place.column, place.column + place.width)
            if isinstance(initializer, Constant):
                self._constants[columns] = initializer.value
            else:
                keys = np.array([stream_key(group.growing.seed, each.names[part]) for each in group.slices])
                self._drawn.append((initializer, columns, keys))

    def __call__(self, keys: Keys) -> np.ndarray:
        rows = np.empty((keys.size, len(self._constants)), np.float32)
        rows[:] = self._constants
        for initializer, columns, stream_keys in self._drawn:
            shape = (keys.size, columns.stop - columns.start)
            rows[:, columns] = initializer.sample(_DrawForSlices(stream_keys, shape, keys.ids, keys.slices))
        return rows
