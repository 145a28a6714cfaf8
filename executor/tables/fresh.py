"""The first values of a growing group's new rows, for all its bands at once."""

import numpy as np

from slotgraph.executor.tables.keys import Keys
from slotgraph.executor.tables.rows import DRAW_VALUES, row_blocks
from slotgraph.graph.initializers import Constant, Draw
from slotgraph.graph.plans.groups import TableGroup
from slotgraph.graph.randomness import stream_key


class FreshRows:
    def __init__(self, group: TableGroup) -> None:
        assert group.growing
        self._constants = np.zeros(group.width, np.float32)
        self._drawn = []
        for part, initializer in enumerate(group.growing.initializers):
            place = group.places[group.bands[0].names[part]]
            columns = slice(place.column, place.column + place.width)
            if isinstance(initializer, Constant):
                self._constants[columns] = initializer.value
            else:
                keys = np.array([stream_key(group.growing.seed, band.names[part]) for band in group.bands])
                self._drawn.append((initializer, columns, keys.T.copy()))

    def __call__(self, keys: Keys) -> np.ndarray:
        rows = np.empty((keys.size, len(self._constants)), np.float32)
        rows[:] = self._constants
        for initializer, columns, stream_keys in self._drawn:
            shape = (keys.size, columns.stop - columns.start)
            for start, stop in row_blocks(shape, 4 * DRAW_VALUES):
                draw = Draw(stream_keys[:, keys.bands[start:stop], None], shape, keys.ids[start:stop])
                rows[start:stop, columns] = initializer.sample(draw)
        return rows
