"""Writes a checkpoint, alone or with each of a job's workers writing its own rows in parallel.

The first worker makes the folder, and commits it once the others have told it what they wrote. The messages
go by way of the coordinator, so any thread can write while the steps' collectives go on.
"""

import contextlib
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from slotgraph.executor.checkpoint import format
from slotgraph.executor.checkpoint.format import CHECKPOINT, Checkpoint, Parts, StoredBlock, part_name
from slotgraph.executor.checkpoint.tensor_reading import plainly_named
from slotgraph.executor.distributed.process_group import ALONE, Message, ProcessGroup
from slotgraph.executor.system.folders import new_content_name, upload_files
from slotgraph.executor.system.locations import is_remote, scratch_for, sync, writing
from slotgraph.executor.tables.bookkeeping import HISTORY
from slotgraph.executor.tables.rows import ArrayRows, Rows, row_blocks
from slotgraph.executor.tables.stage_rows import StageRows
from slotgraph.executor.tables.store import ResidentRows, assembled
from slotgraph.graph.errors import StorageError

Index = dict[str, list[StoredBlock]]
Blocks = Iterator[tuple[range, np.ndarray]]


def _table_blocks(table: ResidentRows, workers: ProcessGroup) -> Blocks:
    """Yields the blocks of a table that this worker writes.

    Those are its shards, or its share of a table that several workers hold whole.
    """
    store, mesh = table.store, table.store.mesh
    holders = mesh.holders if mesh.is_partial else range(workers.count)
    # Each copy of a growing table has its rows in an order of its own, so one worker writes all its parts.
    name = store.group.slices[table.place.table_slice].names[0] if store.ids else table.name
    for number, (start, stop) in enumerate(row_blocks(table.shape, format.PART_BYTES)):
        turn = zlib.crc32(name.encode()) + (0 if store.ids else number)
        if store.group.sharded and mesh.workers.count > 1:
            for places, values in store.own_rows(table.name, table.ending, start, stop):
                if len(places):
                    step = int(places[1] - places[0]) if len(places) > 1 else 1
                    yield range(start + int(places[0]), start + int(places[-1]) + 1, step), values
        elif holders[turn % len(holders)] == workers.index:
            own = store.answer(
                {"method": "range", "name": table.name, "ending": table.ending, "start": start, "stop": stop}
            )
            yield range(start, stop), assembled([own], stop - start)


def _own_blocks(rows: Rows, workers: ProcessGroup) -> Blocks:
    """Yields the blocks that this worker writes.

    Anything but a table is written by the first worker that holds it.
    """
    writer = 0
    if workers.count > 1 and isinstance(rows, ResidentRows) and rows.ending != HISTORY:
        yield from _table_blocks(rows, workers)
        return
    if workers.count > 1 and isinstance(rows, StageRows):
        writer, rows = rows.mesh.holders[0], ArrayRows(rows.array)
    if workers.index == writer:
        for start, stop in row_blocks(rows.shape, format.PART_BYTES):
            yield range(start, stop), rows.read(start, stop)


class _Part:
    """The blocks of one Orbax tree, before it is written."""

    def __init__(self, number: int) -> None:
        self.number, self.nbytes = number, 0
        self._blocks: dict[str, np.ndarray] = {}
        self._bundles: list[bytearray] = []

    def add(self, span: range, values: np.ndarray) -> StoredBlock:
        self.nbytes += values.nbytes
        within: tuple[int, ...] = ()
        if 0 < 4 * values.nbytes <= format.BUNDLE_BYTES:
            if not self._bundles or len(self._bundles[-1]) >= format.BUNDLE_BYTES:
                self._bundles.append(bytearray())
            key, bundle = f"bundle{len(self._bundles) - 1}", self._bundles[-1]
            within = len(bundle), len(bundle) + values.nbytes
            bundle += values.data
        else:
            self._blocks[key := f"block{len(self._blocks)}"] = values
        return StoredBlock(
            span.start, span.stop, self.number, key, zlib_ng.crc32(values.data), span.step, within
        )

    def save(self, folder: Path) -> None:
        from slotgraph.executor.checkpoint import orbax_io

        bundles = {f"bundle{at}": np.frombuffer(each, np.uint8) for at, each in enumerate(self._bundles)}
        if tree := self._blocks | bundles:
            orbax_io.save_tree(folder / part_name(self.number), tree)


def _write_parts(folder: Path, arrays: Mapping[str, Rows], workers: ProcessGroup) -> Index:
    index: Index = {name: [] for name in arrays}
    part = _Part(workers.index)
    for name, rows in arrays.items():
        for span, values in _own_blocks(rows, workers):
            if part.nbytes and part.nbytes + values.nbytes > format.PART_BYTES:
                part.save(folder)
                part = _Part(part.number + workers.count)
            index[name].append(part.add(span, np.ascontiguousarray(values)))
    part.save(folder)
    return index


@contextlib.contextmanager
def _reading_back(folder: Path) -> Iterator[None]:
    """Reports a failure to read a new checkpoint back as a failure to write it.

    The check runs before the checkpoint is reported, or replaces an older one.
    """
    try:
        yield
    except StorageError as error:
        raise StorageError(f"cannot write {folder}: what was written does not open. {error}") from error


def _checked_parts(local: Path, folder: Path, arrays: Mapping[str, Rows], workers: ProcessGroup) -> Index:
    try:
        index, parts = _write_parts(local, arrays, workers), Parts(local, local)
    except ValueError as error:  # how TensorStore reports a full disk
        raise OSError(str(error).partition(" [")[0]) from error
    with _reading_back(folder):
        for name, blocks in index.items():
            for block in blocks:
                parts.block(name, block)
    return index


def _manifest(arrays: Mapping[str, Rows], indexes: list[Index], data: Mapping[str, Any]) -> dict[str, Any]:
    entries = {}
    for name, rows in arrays.items():
        blocks = sorted(StoredBlock(*each) for index in indexes for each in index.get(name, ()))
        entries[name] = {"shape": rows.shape, "dtype": rows.dtype, "blocks": blocks}
    return {"arrays": entries, "data": data}


def _unless_failed(message: Message) -> Message:
    if message.get("failure"):
        raise StorageError(message["failure"])
    return message


def _write_as_first(
    folder: Path, arrays: Mapping[str, Rows], data: Mapping[str, Any], workers: ProcessGroup
) -> None:
    from slotgraph.executor.checkpoint import orbax_io

    others, content, is_invited = range(1, workers.count), new_content_name(), False
    indexes: list[Index] = []

    def fill(temporary: Path) -> None:
        nonlocal is_invited
        place = (
            content if is_remote(folder) else str(temporary.resolve().relative_to(folder.resolve().parent))
        )
        for other in others:
            workers.post(f"{folder.name}/place", other, {"place": place})
        is_invited = True
        try:
            own = _checked_parts(temporary, folder, arrays, workers)
        finally:  # keep the folder until the other workers have finished writing
            theirs = [workers.collect(f"{folder.name}/index", other) for other in others]
        indexes.extend([own, *(_unless_failed(each)["index"] for each in theirs)])

    failure = None
    try:
        with CHECKPOINT.replacing(folder, content) as new:
            with plainly_named(new.parent) as parent:
                orbax_io.commit(parent / new.name, fill)
            # After the commit, so that it lists whatever files Orbax adds.
            CHECKPOINT.write_manifest(new, _manifest(arrays, indexes, data))
            with _reading_back(folder):
                Checkpoint(new)
    except Exception as error:
        failure = str(error) or repr(error)
        raise
    finally:
        for other in others:
            workers.post(f"{folder.name}/{'outcome' if is_invited else 'place'}", other, {"failure": failure})


def _upload_own(folder: Path, place: str, arrays: Mapping[str, Rows], workers: ProcessGroup) -> Index:
    with scratch_for(folder) as scratch:
        (local := scratch / "new").mkdir()
        with plainly_named(local) as plain:
            index = _checked_parts(plain, folder, arrays, workers)
        upload_files(local, folder / place)
    return index


def _write_own(folder: Path, place: str, arrays: Mapping[str, Rows], workers: ProcessGroup) -> Index:
    with plainly_named(local := folder.resolve().parent / place) as plain:
        index = _checked_parts(plain, folder, arrays, workers)
    for part in {each.part for own in index.values() for each in own}:
        for path in (local / part_name(part)).rglob("*"):
            sync(path)
    return index


def _write_as_other(folder: Path, arrays: Mapping[str, Rows], workers: ProcessGroup) -> None:
    # The import is slow, so do it while the first worker does its own.
    from slotgraph.executor.checkpoint import orbax_io  # noqa: F401

    place = _unless_failed(workers.collect(f"{folder.name}/place", 0))["place"]
    try:
        with writing(folder):
            index = (_upload_own if is_remote(folder) else _write_own)(folder, place, arrays, workers)
        report: Message = {"index": index}
    except Exception as error:
        report = {"failure": f"worker {workers.index}: {error}"}
    workers.post(f"{folder.name}/index", 0, report)
    _unless_failed(workers.collect(f"{folder.name}/outcome", 0))


def write_checkpoint(
    folder: Path, arrays: Mapping[str, Rows], data: Mapping[str, Any], workers: ProcessGroup = ALONE
) -> None:
    """Writes a checkpoint, and returns once all of it is written.

    All `workers` must call it, and the first one's `data` is stored.
    """
    if workers.index == 0:
        _write_as_first(folder, arrays, data, workers)
    else:
        _write_as_other(folder, arrays, workers)
