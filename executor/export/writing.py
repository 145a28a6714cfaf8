"""Writes an artifact or a delta a block at a time, and checks it before it is published."""

import hashlib
import json
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from slotgraph.executor.export import stablehlo
from slotgraph.executor.export.artifact import ARTIFACT, DELTA, PROGRAM, STABLEHLO, Artifact
from slotgraph.executor.export.files import FileWriter
from slotgraph.executor.export.probe import check_scores
from slotgraph.executor.export.tables import (
    EVICTED,
    SCALES,
    StoredTable,
    TableLayer,
    encoded_blocks,
    search,
    stored_dtype,
)
from slotgraph.executor.tables.bookkeeping import IDS
from slotgraph.executor.tables.rows import ArrayRows, Rows, read_all, row_blocks
from slotgraph.graph import serialization
from slotgraph.graph.ir import Graph, Op
from slotgraph.graph.passes.batch_norm import fold_batch_norm


@dataclass(frozen=True)
class _Reordered:
    """An array's rows, read in another order."""

    values: np.ndarray
    order: np.ndarray
    dtype: str = "float32"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.values[self.order[start:stop]]


def _in_id_order(rows: Rows, listed: Rows | None, scratch: Path) -> tuple[Rows, np.ndarray]:
    """Sorts a growing table by id, and returns its rows and ids.

    The rows are reordered through a file, not in memory.
    """
    ids = read_all(listed) if listed and rows.shape[0] else np.zeros(0, np.uint64)
    if (ids[1:] > ids[:-1]).all():
        return rows, ids
    order = np.argsort(ids)
    with tempfile.TemporaryFile(dir=scratch) as spool:
        for start, stop in row_blocks(rows.shape):
            spool.write(np.ascontiguousarray(rows.read(start, stop)).data)
        spool.flush()
        return _Reordered(np.memmap(spool, np.float32, "r", shape=rows.shape), order), ids[order]


def _write_rows(
    files: FileWriter,
    name: str,
    shape: tuple[int, ...],
    dtype: np.dtype,
    blocks: Iterable[TableLayer],
    stored: bool,
) -> list[str]:
    """Writes a table's values and any scales, and returns their checksums."""
    with ExitStack() as stack:
        sinks = [stack.enter_context(files.array(name, shape, dtype, stored=stored))]
        if dtype == np.int8:
            sinks.append(stack.enter_context(files.array(name + SCALES, (shape[0], 1), "f4", stored=stored)))
        for block in blocks:
            for sink, part in zip(sinks, block, strict=False):
                sink.add(np.asarray(part))
    return [sink.checksum for sink in sinks]


def _write_changes(
    files: FileWriter, name: str, rows: Rows, ids: np.ndarray | None, earlier: StoredTable
) -> list[str]:
    """Writes a table's changed and evicted rows.

    Returns the checksums that the whole table would have had.
    """
    dtype, changed = earlier.base.values.dtype, np.zeros(rows.shape[0], bool)

    def compared(start: int, stop: int, block: TableLayer) -> TableLayer:
        own = np.arange(start, stop, dtype=np.uint64) if ids is None else ids[start:stop]
        changed[start:stop] = earlier.differs(own, block)
        return block

    blocks = (compared(*each) for each in encoded_blocks(name, rows, dtype))
    checksums = _write_rows(files, name, rows.shape, dtype, blocks, False)
    changed_ids = np.flatnonzero(changed) if ids is None else ids[changed]
    blocks = (block.take(changed[start:stop]) for start, stop, block in encoded_blocks(name, rows, dtype))
    _write_rows(files, name, (len(changed_ids), rows.shape[1]), dtype, blocks, True)
    evicted = np.zeros(0) if ids is None or earlier.ids is None else earlier.ids[search(ids, earlier.ids) < 0]
    for ending, listed in ((IDS, changed_ids), (EVICTED, evicted)):
        files.write_array(name + ending, listed.shape, np.uint64, [listed])
    return checksums


def _write_table(
    files: FileWriter, op: Op, arrays: Mapping[str, Rows], precision: str, base: Artifact | None
) -> list[str]:
    name, rows, ids, checksums = op.output, arrays[op.output], None, []
    dtype = stored_dtype(precision, op.type.shape[1])
    if op.type.keyed:
        rows, ids = _in_id_order(rows, arrays.get(name + IDS), files.folder)
        checksums.append(files.write_array(name + IDS, ids.shape, np.uint64, [ids], stored=base is None))
    if base:
        earlier = StoredTable.under(base.tables.get(name), op.type, dtype)
        return checksums + _write_changes(files, name, rows, ids, earlier)
    blocks = (block for _, _, block in encoded_blocks(name, rows, dtype))
    return checksums + _write_rows(files, name, rows.shape, dtype, blocks, True)


def _identity(graph: Graph, checksums: Mapping[str, Any], data: Mapping[str, Any]) -> str:
    """Returns a digest of everything that decides the scores. The ops' source lines are left out."""
    ops = [op | {"source": None} for op in serialization.to_document(graph)["ops"]]
    content = [ops, graph.results, checksums, data.get("features")]
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def write_artifact(
    folder: Path,
    graph: Graph,
    feeds: Sequence[str],
    arrays: Mapping[str, Rows],
    data: Mapping[str, Any] | None = None,
    *,
    precision: str = "fp32",
    base: Artifact | None = None,
) -> None:
    """Writes a graph and its weights as an artifact or, with a `base`, as a delta at the base's precision.

    `arrays` holds the weights. It and `data` may hold more, such as a fitted feature spec. The weights that
    batch norm folding replaces are kept under their own names, for a warm start.
    """
    format, precision = (DELTA, base.precision) if base else (ARTIFACT, precision)
    folded, weights = fold_batch_norm(graph, lambda name: read_all(arrays[name]))
    every = {**arrays, **{name: ArrayRows(value) for name, value in weights.items()}}
    with format.replacing(folder) as new:
        new.mkdir()
        files = FileWriter(new)
        files.write(PROGRAM, serialization.dumps(folded).encode())
        checksums: dict[str, Any] = {
            op.output: _write_table(files, op, every, precision, base) for op in folded.of_kind("table")
        }
        for name, rows in every.items():
            if name.removesuffix(IDS) not in checksums:
                blocks = (rows.read(*span) for span in row_blocks(rows.shape))
                checksums[name] = files.write_array(name, rows.shape, rows.dtype, blocks)
        manifest: dict[str, Any] = {
            side: [{"name": name, "type": str(graph.types[name])} for name in names]
            for side, names in (("feeds", feeds), ("fetches", graph.results))
        }
        manifest |= {"precision": precision, "identity": _identity(folded, checksums, data or {})}
        if base:
            manifest["base"] = base.identity
        else:
            sizes = {op.output: every[op.output].shape[0] for op in folded.of_kind("table")}
            serialized, manifest["stablehlo"] = stablehlo.export(folded, sizes, precision)
            files.write(STABLEHLO, serialized)
        manifest |= {"arrays": files.arrays, "checksums": files.checksums, "data": data or {}}
        format.write_manifest(new, manifest)
        written = (base.updated if base else Artifact.open)(new, copy=False, verify=False)
        check_scores(written, graph, arrays)
