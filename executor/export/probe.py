"""Checks a written artifact's scores against its training program's, on a few made-up examples.

Both are interpreted on the host, with only the rows that the examples need, so one worker can do it alone.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from slotgraph.executor.data.tokens import mix
from slotgraph.executor.export.artifact import Artifact
from slotgraph.executor.export.tables import StoredTable, TableLayer
from slotgraph.executor.system import exported_functions
from slotgraph.executor.tables.bookkeeping import IDS
from slotgraph.executor.tables.rows import Rows, read_all
from slotgraph.graph.backend import Array, Backend, Segments
from slotgraph.graph.errors import StorageError
from slotgraph.graph.interpreter import interpret
from slotgraph.graph.ir import Graph

_OFFSETS = np.array([0, 2, 2, 5, 6])
_TOLERANCE = 1e-4  # of an output's largest value; folded weights are rounded to float32


class _Unchecked(Backend):
    """A backend that accepts any value, since the probe's examples are made up."""

    def check(self, test: Callable[[], Array], x: Array, rule: str) -> None:
        """Does nothing, since made-up values need not be valid labels or classes."""

    def call_exported(self, name: str, code: bytes, inputs: Sequence[Array]) -> list[Array]:
        return list(map(np.asarray, exported_functions.call(name, code, *inputs)))


class _Sample:
    """A table that hashes any number to one of its rows, so that made-up ids read trained rows."""

    def __init__(self, size: int, width: int, read: Callable[[int], np.ndarray]) -> None:
        self._size, self._width, self._read = size, width, read

    def __getitem__(self, ids: np.ndarray) -> np.ndarray:
        if not self._size:
            return np.zeros((*ids.shape, self._width))
        places, inverse = np.unique(mix(ids.astype(np.uint64).ravel()) % self._size, return_inverse=True)
        rows = np.concatenate([self._read(int(place)) for place in places])
        return rows[inverse].reshape(*ids.shape, self._width).astype(np.float64)


def _samples(name: str, arrays: Mapping[str, Rows], written: StoredTable) -> tuple[_Sample, _Sample]:
    """Returns matching samples of the source table, rounded as it is stored, and of the written table."""
    rows = arrays[name]

    def source(place: int) -> np.ndarray:
        return TableLayer.encoded(name, rows.read(place, place + 1), written.base.values.dtype).decoded()

    def stored(place: int) -> np.ndarray:
        id = arrays[name + IDS].read(place, place + 1) if written.type.keyed else [place]
        return written.by_id(np.asarray(id, np.uint64).ravel()).decoded()

    size, width = rows.shape
    return _Sample(size, width, source), _Sample(size, width, stored)


def _scores(graph: Graph, arrays: Mapping[str, Rows], given: Mapping[str, Array]) -> list[np.ndarray]:
    dense = {
        op.output: read_all(arrays[op.output]).astype(float) for op in graph.of_kind("parameter", "state")
    }
    slots = (op.type.sequence for op in graph.of_kind("feed") if op.type.sequence)
    backend = _Unchecked(dict.fromkeys(slots, Segments.from_offsets(_OFFSETS)), float_dtype=np.float64)
    with np.errstate(all="ignore"):
        values = interpret(graph, {**given, **dense}, backend)
    return [np.asarray(values[name], np.float64) for name in graph.results]


def check_scores(written: Artifact, graph: Graph, arrays: Mapping[str, Rows]) -> None:
    rng, feeds = np.random.default_rng(0), {}
    for op in graph.of_kind("feed"):
        shape = (_OFFSETS[-1] if op.type.sequence else len(_OFFSETS) - 1, *op.type.item_shape)
        made_up = rng.random(shape) if op.type.is_float else rng.integers(4, size=shape).astype(op.type.dtype)
        feeds[op.output] = made_up
    samples = {name: _samples(name, arrays, table) for name, table in written.tables.items()}
    expected = _scores(graph, arrays, feeds | {name: pair[0] for name, pair in samples.items()})
    found = _scores(written.graph, written.arrays, feeds | {name: pair[1] for name, pair in samples.items()})
    for name, trained, saved in zip(graph.results, expected, found, strict=True):
        scale = np.abs(trained[np.isfinite(trained)]).max(initial=1)
        if not (close := np.isclose(saved, trained, 0, _TOLERANCE * scale, equal_nan=True)).all():
            raise StorageError(
                f"the model was not saved: it gave {saved[~close][0]} for {name!r}, "
                f"where the training program gives {trained[~close][0]}"
            )
