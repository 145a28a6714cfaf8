"""Exports an artifact as an ONNX model, by running its ops on arrays that record standard nodes."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx import TensorProto, ValueInfoProto, helper, numpy_helper

from slotgraph.executor.export.artifact import Artifact
from slotgraph.executor.export.encoder import encoder_bytes, encoder_path, read_encoder
from slotgraph.executor.export.onnx_arrays import OPSET, Inexpressible, Node, OnnxArrays
from slotgraph.executor.export.symbolic import Symbolic, SymbolicBackend, varies
from slotgraph.executor.export.tables import SCALES, StoredTable
from slotgraph.executor.system.locations import delete_remote, is_remote, publish, scratch_for, writing
from slotgraph.executor.system.permissions import keep_permissions
from slotgraph.executor.tables.bookkeeping import IDS
from slotgraph.executor.tables.rows import read_all, row_blocks
from slotgraph.graph.backend import Array, ScanStep, Segments
from slotgraph.graph.errors import ProgramError, StorageError
from slotgraph.graph.ir import Op
from slotgraph.graph.passes.editor import prune
from slotgraph.graph.printer import format_op
from slotgraph.graph.types import TensorType

_PRODUCER, _IR_VERSION = "slotgraph", 8
INLINE_BYTES = 1 << 20  # a larger weight goes to the data file
_ALIGNMENT = 1 << 16  # so that a runtime can map it on any system

# Ops that ONNX has itself, and that runtimes fuse. Our definitions would give the same values, more slowly.
_BUILT_IN: dict[str, Callable[..., Symbolic]] = {
    "relu": lambda xp, x: xp.relu(x),
    "softmax": lambda xp, x, *, axis: xp.elementwise("Softmax", x, axis=axis),
}


def _described(value: Symbolic, leading: str | None = None) -> ValueInfoProto:
    shape = [
        (leading if not axis else None) if varies(size) else size for axis, size in enumerate(value.shape)
    ]
    return helper.make_tensor_value_info(value.handle, helper.np_dtype_to_tensor_dtype(value.dtype), shape)


def _proto(node: Node) -> onnx.NodeProto:
    types: dict[str, Any] = {
        key: helper.np_dtype_to_tensor_dtype(each)
        for key, each in node.attrs.items()
        if isinstance(each, np.dtype)
    }
    return helper.make_node(node.kind, node.inputs, node.outputs, **node.attrs | types)


class _Backend(SymbolicBackend):
    """Evaluates ops as ONNX nodes."""

    def count(self, x: Array, type: TensorType) -> Array:
        return self.xp.sizes(x.shape[:1]).reshape(())

    def segment_sum(self, x: Array, owners: Array, count: int) -> Array:
        return self.xp.scattered(x, owners, count, "add", 0)

    def segment_max(self, x: Array, owners: Array, count: int) -> Array:
        return self.xp.scattered(x, owners, count, "max", -np.inf)

    def erf(self, x: Array) -> Array:
        return self.xp.elementwise("Erf", x)

    def top_positions(self, x: Array, k: int) -> Array:
        values, positions = (self.xp.fresh((*x.shape[:-1], k), dtype) for dtype in (x.dtype, np.int64))
        inputs = [x.handle, self.xp.asarray([k]).handle]
        self.xp.nodes.append(Node("TopK", inputs, [values.handle, positions.handle], {}))
        return positions

    def call_exported(self, name: str, code: bytes, inputs: Sequence[Array]) -> list[Array]:
        raise Inexpressible(f"the JAX function {name!r}")

    def scan(self, step: ScanStep, state: Any, inputs: Sequence[Any], reverse: bool) -> tuple[Any, Array]:
        xp, outer = self.xp, self.xp.nodes
        xp.nodes = []
        before = tuple(xp.fresh(each.shape, each.dtype) for each in state)
        given = tuple(xp.fresh(each.shape[1:], each.dtype) for each in inputs)
        after, output = step(before, given)
        ins, outs = (list(map(_described, each)) for each in ((*before, *given), (*after, output)))
        body, xp.nodes = helper.make_graph(list(map(_proto, xp.nodes)), "step", ins, outs), outer
        last = tuple(xp.fresh(each.shape, each.dtype) for each in state)
        outputs = xp.fresh((len(inputs[0]), *output.shape), output.dtype)
        attrs = {
            "body": body,
            "num_scan_inputs": len(inputs),
            "scan_input_directions": [int(reverse)] * len(inputs),
            "scan_output_directions": [int(reverse)],
        }
        names = ([each.handle for each in side] for side in ((*state, *inputs), (*last, outputs)))
        outer.append(Node("Scan", next(names), next(names), attrs))
        return last, outputs


def _segments(xp: OnnxArrays, offsets: Symbolic, items: Symbolic) -> Segments:
    """Derives each item's example from the offsets, by counting the examples that end at or before it."""
    room = len(xp.concatenate([xp.arange(len(items)), xp.asarray([0])], 0))
    ends = offsets[1:]
    marks = xp.scattered(ends * 0 + 1, ends, room, "add", 0)
    owners = xp.node("CumSum", [marks[:-1], 0], [len(items)], np.int64)
    return Segments(offsets, owners)


class _Weights:
    """Stores the exported model's weights."""

    def __init__(self, xp: OnnxArrays, data: BinaryIO, location: str) -> None:
        self._xp, self._data, self._location = xp, data, location
        self.external: list[TensorProto] = []

    def add(self, name: str, shape: tuple[int, ...], dtype: Any, blocks: Iterable[Any]) -> Symbolic:
        value = self._xp.fresh(shape, dtype, f"@{name}")
        if np.prod(shape) * value.dtype.itemsize <= INLINE_BYTES:
            whole = np.concatenate([np.zeros(0, dtype), *map(np.ravel, blocks)]).reshape(shape)
            self._xp.constants[value.handle] = whole
            return value
        start = self._data.seek(-self._data.tell() % _ALIGNMENT, os.SEEK_CUR)
        length = sum(self._data.write(np.ascontiguousarray(block).data) for block in blocks)
        type = helper.np_dtype_to_tensor_dtype(value.dtype)
        tensor = TensorProto(
            name=value.handle, dims=shape, data_type=type, data_location=TensorProto.EXTERNAL
        )
        for key, entry in {"location": self._location, "offset": start, "length": length}.items():
            tensor.external_data.add(key=key, value=str(entry))
        self.external.append(tensor)
        return value


class _Table:
    """A stored table that adds ONNX lookups when it is indexed."""

    def __init__(self, name: str, table: StoredTable, weights: _Weights) -> None:
        rows, self._width = table.shape
        self._keyed, self._values, self._scales, self._ids = table.type.keyed, None, None, None
        if not rows:
            return
        spans, base = list(row_blocks(table.shape)), table.base
        self._values = weights.add(
            name, table.shape, base.values.dtype, (table.block(*at).values for at in spans)
        )
        if base.scales is not None:
            self._scales = weights.add(
                name + SCALES, (rows, 1), "f4", (table.block(*at).scales for at in spans)
            )
        if (ids := table.ids) is not None:
            flipped = ((ids[slice(*at)] ^ np.uint64(1 << 63)).view(np.int64) for at in spans)
            self._ids = weights.add(name + IDS, (rows,), np.int64, flipped)

    def _search(self, ids: Symbolic, known: Symbolic) -> tuple[Symbolic, Symbolic]:
        """Returns each id's row, and whether the id was found, by an unrolled binary search."""
        xp, left = ids.xp, len(known)
        wanted, rows = xp.ordered(ids.astype(np.uint64)), xp.zeros(ids.shape, np.int64)
        while left > 1:
            middle, left = rows + left // 2, left - left // 2
            rows = xp.where(xp.take(known, middle) <= wanted, middle, rows)
        return rows, xp.take(known, rows) == wanted

    def __getitem__(self, ids: Symbolic) -> Symbolic:
        xp = ids.xp
        if self._values is None:
            return xp.zeros((*ids.shape, self._width), np.float32)
        rows, found = (xp.signed(ids), None) if self._ids is None else self._search(ids, self._ids)
        vectors = xp.take(self._values, rows).astype(np.float32)
        if self._scales is not None:
            vectors = vectors * xp.take(self._scales, rows)
        return vectors if found is None else vectors * found[..., None]


def _refusing_negatives(xp: OnnxArrays, ids: Sequence[Symbolic]) -> Symbolic:
    """Returns a zero whose computation fails if any id is negative.

    Gather alone would count such an id from the table's end.
    """
    alike = defaultdict(list)
    for each in ids:
        alike[each.shape[1:]].append(xp.signed(each))
    flat = xp.concatenate([xp.concatenate(parts, 0).reshape(-1) for parts in alike.values()], 0)
    negatives = (flat < 0).astype(np.int64).sum(0)
    return xp.node("Gather", [np.zeros(1, np.int64), negatives], (), np.int64, name="ids_are_not_negative")


def _evaluate(backend: _Backend, op: Op, types: Mapping[str, TensorType], values: dict[str, Any]) -> None:
    try:
        if op.kind in _BUILT_IN:
            values[op.output] = _BUILT_IN[op.kind](backend.xp, values[op.inputs[0]], **op.attrs)
        else:
            values |= backend.evaluate(op, types, values)
    except Inexpressible as error:
        raise ProgramError(f"ONNX cannot express {error}, which this op needs:\n  {format_op(op)}") from None


def _model(artifact: Artifact, data: BinaryIO, location: str) -> onnx.ModelProto:
    xp, graph = OnnxArrays(), prune(artifact.graph)
    weights, inputs, segments = _Weights(xp, data, location), [], {}
    values: dict[str, Any] = {}
    lengths: dict[str | None, int] = {}
    for name, type in ((op.output, op.type) for op in artifact.graph.of_kind("feed")):
        value = values[name] = xp.fresh((lengths.get(type.sequence), *type.item_shape), type.dtype, name)
        lengths[type.sequence] = len(value)
        inputs.append(_described(value, _leading(type)))
        if type.sequence == name:
            inputs.append(_described(offsets := xp.fresh([None], np.int64, f"{name}@offsets"), "batch + 1"))
            segments[name] = _segments(xp, offsets, value)
    for op in graph.of_kind("parameter", "state"):
        values[op.output] = weights.add(
            op.output, op.type.shape, "f4", [read_all(artifact.arrays[op.output])]
        )
    values |= {name: _Table(name, table, weights) for name, table in artifact.tables.items()}
    backend = _Backend(xp, segments)
    for op in graph.ops:
        if op.output not in values:
            _evaluate(backend, op, graph.types, values)
    fetched = dict(zip(artifact.output_names, graph.results, strict=True))
    results = [values[name] for name in fetched.values()]
    bounded = {op.inputs[1]: None for op in graph.of_kind("embedding") if not graph.types[op.inputs[0]].keyed}
    if bounded:
        zero = _refusing_negatives(xp, [values[name] for name in bounded])
        results[0] = results[0] + zero.astype(results[0].dtype)
    outputs = []
    for (shown, name), result in zip(fetched.items(), results, strict=True):
        output = xp.fresh(result.shape, result.dtype, f"{shown}@output" if shown in artifact.feeds else shown)
        xp.nodes.append(Node("Identity", [result.handle], [output.handle], {}))
        outputs.append(_described(output, _leading(graph.types[name])))
    nodes, used = _needed(list(map(_proto, xp.nodes)), {each.name for each in outputs})
    constants = [numpy_helper.from_array(array, name) for name, array in xp.constants.items() if name in used]
    constants += [each for each in weights.external if each.name in used]
    return helper.make_model(
        helper.make_graph(nodes, _PRODUCER, inputs, outputs, constants),
        producer_name=_PRODUCER,
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
    )


def _leading(type: TensorType) -> str:
    return "batch" if type.sequence is None else f"items({type.sequence})"


def _needed(nodes: Sequence[onnx.NodeProto], used: set[str]) -> tuple[list[onnx.NodeProto], set[str]]:
    kept = []
    for node in reversed(nodes):
        if not used.isdisjoint(node.output):
            kept.append(node)
            inner = (each for attribute in node.attribute for each in attribute.g.node)
            used = used.union(node.input, *(each.input for each in inner))
    return kept[::-1], used


def _check_replaceable(path: Path, data: Path, encoder: Path) -> None:
    """Refuses to overwrite anything but an ONNX model that slotgraph wrote, and that model's own files."""
    own_data = False
    if path.exists():
        try:
            model = onnx.load_model_from_string(path.read_bytes())
        except Exception:  # protobuf's own errors, and the system's
            model = onnx.ModelProto()
        if model.producer_name != _PRODUCER:
            raise StorageError(f"will not overwrite {path}: it is not an ONNX model that slotgraph wrote")
        own_data = any(
            entry.value == data.name for each in model.graph.initializer for entry in each.external_data
        )
    if data.exists() and not own_data:
        raise StorageError(f"will not overwrite {data}: it is not the data of {path.name}")
    try:
        if encoder.exists():
            read_encoder(encoder)
    except StorageError as error:
        raise StorageError(f"will not overwrite {encoder}: {error}") from None


def write_onnx(artifact: Artifact, path: Path) -> None:
    """Writes an artifact as an ONNX model.

    Large weights go to `PATH.data`, and fitted features to `PATH.features`.
    """
    data, encoder = path.with_name(f"{path.name}.data"), encoder_path(path)
    _check_replaceable(path, data, encoder)
    with writing(path), scratch_for(path) as scratch:
        new, new_data, new_encoder = scratch / "model", scratch / "data", scratch / "features"
        with new_data.open("wb") as stream:
            model = _model(artifact, stream, data.name)
        new.write_bytes(model.SerializeToString())
        features, inputs = artifact.features, model.graph.input
        new_encoder.write_bytes(encoder_bytes(features, [each.name for each in inputs]) if features else b"")
        for file, place in ((new, path), (new_data, data), (new_encoder, encoder)):
            if not is_remote(path):  # now, as the old files are deleted before the new ones are published
                keep_permissions(place if place.exists() else path, file)
        earlier = [each for each in (data, encoder) if each.exists()]
        # Delete the old model first, so that no reader finds it beside new files.
        for old in [path, *earlier] if earlier and path.exists() else earlier:
            (delete_remote if is_remote(old) else Path.unlink)(old)
        for file, place in ((new_data, data), (new_encoder, encoder)):
            if file.stat().st_size:
                publish(file, place)
        publish(new, path)
