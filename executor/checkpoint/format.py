"""A checkpoint on disk: named arrays and plain data, in one Orbax commit.

Arrays are cut into row blocks and gathered into parts of bounded size, each an Orbax tree. So neither
saving nor restoring holds a second copy of a table. Orbax doesn't notice a flipped bit, so the manifest
has a checksum for every block.
"""

import contextlib
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from slotgraph.executor.folders import FolderFormat
from slotgraph.executor.tables.store import Rows, row_blocks
from slotgraph.graph.errors import StorageError

CHECKPOINT = FolderFormat("slotgraph-checkpoint", 1, "a checkpoint")
PART_BYTES = 32 << 20
_ORBAX_MARKERS = ("_CHECKPOINT_METADATA", "commit_success.txt")


class StoredBlock(NamedTuple):
    start: int
    stop: int
    part: int
    key: str
    crc32: int


def _part_name(part: int) -> str:
    return f"part-{part:05d}"


@contextlib.contextmanager
def _tree_handler() -> Iterator[Any]:
    arrays = ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)
    registry = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, arrays), (jax.Array, ocp.type_handlers.ArrayHandler(array_metadata_store=None))
    )
    # Trained weights hardly compress, and trying takes several times longer than writing.
    handler = ocp.PyTreeCheckpointHandler(use_compression=False, type_handler_registry=registry)
    with contextlib.closing(handler):
        yield handler


def _write_parts(folder: Any, arrays: Mapping[str, Rows]) -> dict[str, Any]:
    index: dict[str, Any] = {}
    tree: dict[str, np.ndarray] = {}
    part = 0

    def flush() -> None:
        nonlocal tree, part
        if tree:
            directory = folder / _part_name(part)
            directory.mkdir()
            with _tree_handler() as handler:
                handler.save(directory, args=ocp.args.PyTreeSave(tree))
                handler.finalize(directory)
            tree, part = {}, part + 1

    for name, rows in arrays.items():
        blocks = []
        for start, stop in row_blocks(rows.shape, PART_BYTES):
            values = np.ascontiguousarray(rows.read(start, stop))
            if sum(each.nbytes for each in tree.values()) + values.nbytes > PART_BYTES:
                flush()
            blocks.append(StoredBlock(start, stop, part, f"block{len(tree)}", zlib.crc32(values.data)))
            tree[blocks[-1].key] = values
        index[name] = {"shape": rows.shape, "dtype": rows.dtype, "blocks": blocks}
    flush()
    return index


class _Handler(ocp.CheckpointHandler):
    def save(self, directory: Any, args: "_Contents") -> None:
        index = _write_parts(directory, args.arrays)
        CHECKPOINT.write_manifest(Path(directory), {"arrays": index, "data": args.data}, also=_ORBAX_MARKERS)

    def restore(self, directory: Any, args: Any = None) -> "Checkpoint":
        return Checkpoint(Path(directory))


@ocp.args.register_with_handler(_Handler, for_save=True, for_restore=True)
@dataclass
class _Contents(ocp.args.CheckpointArgs):
    arrays: Mapping[str, Rows]
    data: Mapping[str, Any]


def write_checkpoint(folder: Path, arrays: Mapping[str, Rows], data: Mapping[str, Any]) -> None:
    with (
        CHECKPOINT.replacing(folder) as new,
        contextlib.closing(ocp.Checkpointer(_Handler())) as checkpointer,
    ):
        try:
            checkpointer.save(new, args=_Contents(arrays, data))
        except ValueError as error:  # how TensorStore reports a full disk
            raise OSError(str(error).partition(" [")[0]) from error


class _Parts:
    """Reads blocks, and checks each. It keeps the last part, which may hold many small arrays."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._last: tuple[int, Any] | None = None

    def block(self, name: str, block: StoredBlock) -> np.ndarray:
        damaged = f"{self._folder} is damaged: {name!r} in {_part_name(block.part)}"
        try:
            if self._last is None or self._last[0] != block.part:
                self._last = None
                with _tree_handler() as handler:
                    self._last = (
                        block.part,
                        handler.restore(epath.Path(self._folder.resolve()) / _part_name(block.part)),
                    )
            values = np.ascontiguousarray(self._last[1][block.key])
            intact = zlib.crc32(values.data) == block.crc32
        except Exception as error:  # damage can surface anywhere in Orbax and TensorStore
            raise StorageError(f"{damaged} cannot be read ({str(error).partition(' [')[0][:200]})") from error
        if not intact:
            raise StorageError(f"{damaged} does not match its checksum")
        return values


class StoredRows:
    """An array of a checkpoint. Read in order, it holds one block at a time."""

    def __init__(self, parts: _Parts, name: str, entry: Mapping[str, Any]) -> None:
        self.shape: tuple[int, ...] = tuple(entry["shape"])
        self.dtype: str = entry["dtype"]
        self._parts, self._name = parts, name
        self._blocks = [StoredBlock(*fields) for fields in entry["blocks"]]
        self._held: dict[StoredBlock, np.ndarray] = {}

    def read(self, start: int, stop: int) -> np.ndarray:
        pieces = []
        for block in self._blocks:
            if block.start < stop and start < block.stop:
                values = (
                    self._held.pop(block) if block in self._held else self._parts.block(self._name, block)
                )
                self._held = {block: values} if stop < block.stop else {}
                values = values.view(self.dtype).reshape(block.stop - block.start, -1)
                pieces.append(values[max(start - block.start, 0) : stop - block.start])
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


class Checkpoint:
    """An opened checkpoint. Its arrays are read, and checked, when they are asked for."""

    def __init__(self, folder: Path) -> None:
        manifest, parts = CHECKPOINT.read_manifest(folder), _Parts(folder)
        self.folder = folder
        self.data: dict[str, Any] = manifest["data"]
        self.arrays = {name: StoredRows(parts, name, entry) for name, entry in manifest["arrays"].items()}
