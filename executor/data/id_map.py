"""Gives each distinct uint64 key the next row number."""

import numpy as np

from slotgraph.executor import native


class IdMap:
    """The reference for the native core's id_map.h. Keys are flat, contiguous uint64 arrays."""

    def __init__(self) -> None:
        self._rows: dict[int, int] = {}

    def insert(self, keys: np.ndarray) -> np.ndarray:
        """Returns each key's row. New keys get the next rows, in order of first appearance."""
        return np.array([self._rows.setdefault(key, len(self._rows)) for key in keys.tolist()], np.int64)

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Returns each key's row, or -1 for an unknown key."""
        return np.array([self._rows.get(key, -1) for key in keys.tolist()], np.int64)

    def keys(self) -> np.ndarray:
        """Returns the keys in row order."""
        return np.array(list(self._rows), np.uint64)

    def __len__(self) -> int:
        return len(self._rows)


def new_id_map() -> IdMap:
    core = native.core()
    return core.IdMap() if core else IdMap()
