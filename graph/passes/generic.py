"""General passes, which do not involve tables."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from slotgraph.graph.backend import Backend
from slotgraph.graph.ir import Graph, Op
from slotgraph.graph.opdef import Role
from slotgraph.graph.ops.shapes import joins_along_first_item_axis
from slotgraph.graph.passes.editor import Editor, rewrite
from slotgraph.graph.registry import definition
from slotgraph.graph.specs import ArrayData
from slotgraph.graph.types import BATCH


def watch_gradients(graph: Graph) -> Graph:
    """Adds a `watch` op after each computed value whose gradient is fetched, so that no pass removes it."""
    targets = {op.inputs[1] for op in graph.of_kind("gradient")}
    watched = {
        name: f"{name}@watched"
        for name in targets
        if graph.producers[name].kind not in ("parameter", "table")
    }
    ops = []
    for op in graph.ops:
        # An assignment's first operand is its destination, not a use of the value.
        kept = 1 if op.kind == "assign" else 0
        ops.append(
            replace(op, inputs=op.inputs[:kept] + tuple(watched.get(name, name) for name in op.inputs[kept:]))
        )
        for name, type in zip(op.outputs, op.types, strict=True):
            if name in watched:
                ops.append(Op("watch", (name,), (watched[name],), (type,), source=op.source))
    return replace(graph, ops=tuple(ops))


def share_common_subexpressions(graph: Graph) -> Graph:
    seen: dict[Any, Op] = {}

    def rule(editor: Editor, op: Op) -> Sequence[str] | None:
        if op.kind == "identity":
            return op.inputs
        if definition(op.kind).role is not Role.PURE:
            return None
        first = seen.setdefault((op.kind, op.inputs, tuple(sorted(op.attrs.items())), op.stage), op)
        return None if first is op else first.outputs

    return rewrite(graph, rule)


def fold_constants(graph: Graph) -> Graph:
    def rule(editor: Editor, op: Op) -> Sequence[str] | None:
        operands = [editor.producers[name] for name in op.inputs]
        if definition(op.kind).role is not Role.PURE or {each.kind for each in operands} != {"constant"}:
            return None
        with np.errstate(all="ignore"):
            values = Backend().evaluate(
                op, editor.types, {each.output: each.attrs["value"].array() for each in operands}
            )
        arrays = (np.asarray(values[name], editor.types[name].dtype) for name in op.outputs)
        return [editor.add(op, "constant", [], value=ArrayData.of(array))[0] for array in arrays]

    return rewrite(graph, rule)


def _before_reshapes(editor: Editor, name: str) -> str:
    while editor.producers[name].kind == "reshape":
        name = editor.producers[name].inputs[0]
    return name


def _rejoined(editor: Editor, op: Op) -> list[str]:
    """Returns a concat's operands, with each complete run of a split's pieces replaced by its input."""
    pieces = tuple(_before_reshapes(editor, name) for name in op.inputs)
    operands, at = [], 0
    while at < len(pieces):
        split = editor.producers[pieces[at]]
        whole = split.kind == "split" and pieces[at : at + len(split.outputs)] == split.outputs
        if whole and joins_along_first_item_axis(split.type, split.attrs["axis"]):
            size = sum(editor.types[name].shape[1] for name in op.inputs[at : at + len(split.outputs)])
            operands.append(
                editor.reshaped(op, split.inputs[0], op.type.with_shape((BATCH, size, *op.type.shape[2:])))
            )
            at += len(split.outputs)
        else:
            operands.append(op.inputs[at])
            at += 1
    return operands


def simplify_shapes(graph: Graph) -> Graph:
    """Drops reshapes that cancel, and splits that a concat undoes, which clustering leaves behind."""

    def rule(editor: Editor, op: Op) -> Sequence[str] | None:
        if op.kind == "reshape":
            source = _before_reshapes(editor, op.inputs[0])
            if source != op.inputs[0] or editor.types[source] == op.type:
                return [editor.reshaped(op, source, op.type)]
        elif op.kind == "concat" and joins_along_first_item_axis(op.type, op.attrs["axis"]):
            operands = _rejoined(editor, op)
            if len(operands) == 1:
                return operands
            if len(operands) < len(op.inputs):
                return editor.add(op, "concat", operands, axis=1)
        return None

    return rewrite(graph, rule)


def take_training_branches(graph: Graph) -> Graph:
    """Unhooks what `in_training` gives only to a test clone, so that a step does not work it out."""
    if not graph.of_kind("in_training"):
        return graph
    ops = (
        replace(op, kind="identity", inputs=op.inputs[:1]) if op.kind == "in_training" else op
        for op in graph.ops
    )
    return replace(graph, ops=tuple(ops))
