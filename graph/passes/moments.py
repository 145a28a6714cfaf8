"""The pass that fuses the two sums of a factorization machine."""

import functools
from collections.abc import Mapping, Sequence

from slotgraph.graph.ir import Graph, Op
from slotgraph.graph.ops.reductions import resolve_axes
from slotgraph.graph.passes.editor import Editor
from slotgraph.graph.types import BATCH, TensorType

_FEW_PARTS = 4


def _sums_fields(graph: Graph, op: Op) -> bool:
    type = graph.types[op.inputs[0]]
    return type.is_float and len(type.shape) == 3 and resolve_axes(type, op.attrs["axis"]) == (1,)


def scaled_vectors(types: Mapping[str, TensorType], op: Op) -> tuple[str, str] | None:
    """Returns the values and the vectors, if each field is a value times a vector that all examples share."""
    for values, vectors in (op.inputs, op.inputs[::-1]) if op.kind == "multiply" else ():
        given, shared = types[values], types[vectors]
        if given.shape == (BATCH, op.type.shape[1], 1) and shared.shape == op.type.shape[1:]:
            return values, vectors
    return None


def _moments(editor: Editor, origin: Op, fields: str) -> Sequence[str]:
    """Adds the fields' sum and sum of squares, if possible without concatenating or multiplying them out."""
    op = editor.producers[fields]

    def add(kind: str, *inputs: str) -> str:
        return editor.add(origin, kind, inputs)[0]

    is_here = op.stage == origin.stage and op.type.batched
    if is_here and op.kind == "concat" and op.attrs["axis"] % 3 == 1 and len(op.inputs) <= _FEW_PARTS:
        parts = zip(*(_moments(editor, origin, part) for part in op.inputs), strict=True)
        return [functools.reduce(functools.partial(add, "add"), sums) for sums in parts]
    if is_here and (scaled := scaled_vectors(editor.types, op)):
        values, vectors = editor.reshaped(origin, scaled[0], op.type.with_shape(op.type.shape[:2])), scaled[1]
        return [add("matmul", values, vectors), add("matmul", add("square", values), add("square", vectors))]
    return editor.add(origin, "moments", [fields])


def fuse_moments(graph: Graph) -> Graph:
    """Fuses a sum over fields and the sum of their squares into one op, which reads the fields once."""
    editor = Editor(graph)
    sums = {op.inputs[0]: op for op in graph.of_kind("sum") if _sums_fields(graph, op)}
    for square in graph.of_kind("square"):
        (fields,) = square.inputs
        pair = [sums[name] for name in (fields, square.output) if name in sums]
        if len(pair) == 2 and pair[0].stage == pair[1].stage:
            del sums[fields], sums[square.output]
            for op, value in zip(pair, _moments(editor, pair[0], fields), strict=True):
                editor.replace(op, [editor.reshaped(op, value, op.type)])
    return editor.finish()
