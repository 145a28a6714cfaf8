"""A checkpoint on disk: named arrays and plain data, in one Orbax commit.

Arrays are cut into row blocks and gathered into parts of bounded size, each an Orbax tree. So neither
saving nor restoring holds a second copy of a table. Orbax doesn't notice a flipped bit, so the manifest
has a checksum for every block.
"""

import contextlib
import math
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from zlib_ng import zlib_ng

from slotgraph.executor.checkpoint.extras import Extras
from slotgraph.executor.checkpoint.tensor_reading import opened_tree
from slotgraph.executor.system.folders import FolderFormat, content_of
from slotgraph.executor.tables.rows import Rows, row_count
from slotgraph.graph.errors import StorageError

VERSION_WITH_STEPS = 3
CHECKPOINT = FolderFormat("slotgraph-checkpoint", 1, "a checkpoint", VERSION_WITH_STEPS)
PART_BYTES = 32 << 20


class StoredBlock(NamedTuple):
    """A range of an array's rows: where in the checkpoint it lies, and its checksum."""

    start: int
    stop: int
    part: int
    key: str
    crc32: int
    step: int = 1  # the stride between its rows, since a worker's shard holds every nth


def part_name(part: int) -> str:
    return f"part-{part:05d}"


class Parts:
    """Reads a checkpoint's blocks, in any order, and verifies their checksums."""

    def __init__(self, folder: Path, content: Path) -> None:
        self._folder, self._content, self._opened = folder, content, contextlib.ExitStack()
        self._readers: dict[int, Callable[[str], np.ndarray]] = {}
        weakref.finalize(self, self._opened.close)

    def block(self, name: str, block: StoredBlock) -> np.ndarray:
        damaged = f"{self._folder} is damaged: {name!r} in {part_name(block.part)}"
        try:
            if block.part not in self._readers:
                tree = opened_tree(self._content / part_name(block.part))
                self._readers[block.part] = self._opened.enter_context(tree)
            values = np.ascontiguousarray(self._readers[block.part](block.key))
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
        self._held: dict[StoredBlock, np.ndarray] = {}

    def read(self, start: int, stop: int) -> np.ndarray:
        blocks, held = [each for each in self._blocks if each.start < stop and start < each.stop], self._held
        width, self._held = math.prod(self.shape[1:]), {}
        rows = None if len(blocks) == 1 else np.empty((max(stop - start, 0), width), self.dtype)
        for block in blocks:
            values = held.pop(block) if block in held else self._parts.block(self._name, block)
            self._held |= {block: values} if stop < block.stop else {}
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
