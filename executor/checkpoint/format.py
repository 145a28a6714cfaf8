"""A checkpoint on disk: named arrays and plain data, in one Orbax commit.

Arrays are cut into row blocks and gathered into parts of bounded size, each an Orbax tree. So neither
saving nor restoring holds a second copy of a table. Orbax doesn't notice a flipped bit, so the manifest
has a checksum for every block. Small blocks share a bundle of bytes, as each Orbax array costs a millisecond.
"""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from zlib_ng import zlib_ng

from slotgraph.executor.checkpoint.extras import Extras
from slotgraph.executor.checkpoint.tensor_reading import opened_tree
from slotgraph.executor.system.folders import FolderFormat, content_of
from slotgraph.executor.tables.rows import Rows, row_count
from slotgraph.graph.errors import StorageError

CHECKPOINT = FolderFormat("slotgraph-checkpoint", 4, "a checkpoint", 4)
PART_BYTES, BUNDLE_BYTES = 32 << 20, 1 << 20
_BUNDLES_KEPT = 16  # a table and its optimizer state are read together, from different bundles


class StoredBlock(NamedTuple):
    """A range of an array's rows: where in the checkpoint it lies, and its checksum."""

    start: int
    stop: int
    part: int
    key: str
    crc32: int
    step: int = 1  # the stride between its rows, since a worker's shard holds every nth
    within: Sequence[int] = ()  # where its bytes start and stop, if the key is a bundle's


def part_name(part: int) -> str:
    return f"part-{part:05d}"


def _part_reader(content: Path, opened: contextlib.ExitStack) -> Callable[[int, str], np.ndarray]:
    tree_of = functools.cache(lambda part: opened.enter_context(opened_tree(content / part_name(part))))
    return lambda part, key: np.ascontiguousarray(tree_of(part)(key))


class Parts:
    """Reads a checkpoint's blocks, in any order, and verifies their checksums."""

    def __init__(self, folder: Path, content: Path) -> None:
        self._folder, self._read = folder, _part_reader(content, opened := contextlib.ExitStack())
        self._bundle = functools.lru_cache(_BUNDLES_KEPT)(self._read)
        weakref.finalize(self, opened.close)

    def block(self, name: str, block: StoredBlock) -> np.ndarray:
        damaged = f"{self._folder} is damaged: {name!r} in {part_name(block.part)}"
        try:
            if block.within:
                values = self._bundle(block.part, block.key)[slice(*block.within)].copy()
            else:
                values = self._read(block.part, block.key)
            intact = zlib_ng.crc32(values.data) == block.crc32
        except Exception as error:  # damage can surface anywhere in TensorStore
            raise StorageError(f"{damaged} cannot be read ({str(error).partition(' [')[0][:200]})") from error
        if not intact:
            raise StorageError(f"{damaged} does not match its checksum")
        return values


class StoredRows:
    """An array of a checkpoint. Read in order, it holds one range of rows at a time."""

    def __init__(self, parts: Parts, name: str, entry: Mapping[str, Any]) -> None:
        self.shape: tuple[int, ...] = tuple(entry["shape"])
        self.dtype: str = entry["dtype"]
        self._parts, self._name = parts, name
        self._blocks = [StoredBlock(*fields) for fields in entry["blocks"]]
        self._held: dict[tuple[int, int], np.ndarray] = {}  # by the block's start and stop

    def read(self, start: int, stop: int) -> np.ndarray:
        blocks, held = [each for each in self._blocks if each.start < stop and start < each.stop], self._held
        width, self._held = math.prod(self.shape[1:]), {}
        rows = None if len(blocks) == 1 else np.empty((max(stop - start, 0), width), self.dtype)
        for block in blocks:
            values = held.pop(block[:2]) if block[:2] in held else self._parts.block(self._name, block)
            self._held |= {block[:2]: values} if stop < block.stop else {}
            first, last = (max(-((block.start - edge) // block.step), 0) for edge in (start, stop))
            own = values.view(self.dtype).reshape(-1, width)[first:last]
            if rows is None:
                return own
            rows[block.start + first * block.step - start :: block.step][: len(own)] = own
        assert rows is not None
        return rows


class Checkpoint:
    """An opened checkpoint. Its arrays are read, and checked, when they are asked for."""

    def __init__(self, folder: Path) -> None:
        manifest = CHECKPOINT.read_manifest(folder)
        self.folder, parts = folder, Parts(folder, content_of(folder, manifest))
        self.data: dict[str, Any] = manifest["data"]
        self.arrays: dict[str, Rows] = {
            name: StoredRows(parts, name, entry) for name, entry in manifest["arrays"].items()
        }
        for name, entry in manifest["arrays"].items():
            blocks = (StoredBlock(*fields) for fields in entry["blocks"])
            if sum(len(range(each.start, each.stop, each.step)) for each in blocks) != row_count(
                entry["shape"]
            ):
                raise StorageError(f"{folder} is damaged: it does not hold all the rows of {name!r}")
        self.extras = Extras(self.data, self.arrays)
