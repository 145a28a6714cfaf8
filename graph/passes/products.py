"""Passes that regroup a training step's layers to reduce memory traffic.

They rearrange weights in every step, which pays off for a large batch but not for a single request.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from slotgraph.graph.ir import Graph, Op
from slotgraph.graph.passes.editor import Editor, rewrite, use_counts


def fold_scales(graph: Graph) -> Graph:
    """Moves a scale that all examples share, such as a gate, from a layer's inputs to its weights."""
    uses = use_counts(graph)

    def rule(editor: Editor, op: Op) -> Sequence[str] | None:
        product = editor.producers[op.inputs[0]] if op.kind == "layer" else op
        if product is op or product.kind != "multiply" or uses[product.output] > 1:
            return None
        for x, scale in (product.inputs, product.inputs[::-1]):
            if editor.types[x] == product.type and editor.types[scale].shape == product.type.shape[-1:]:
                weight = editor.add(
                    op, "multiply", [op.inputs[1], *editor.add(op, "reshape", [scale], shape=(-1, 1))]
                )
                return editor.add(op, "layer", [x, *weight, *op.inputs[2:]], **op.attrs)
        return None

    return rewrite(graph, rule)


def join_sibling_layers(graph: Graph) -> Graph:
    """Merges layers with the same input, such as experts or attention's projections, into one wider layer."""
    editor, siblings = Editor(graph), defaultdict[Any, list[Op]](list)
    for op in graph.of_kind("layer"):
        if not any(graph.types[name].batched for name in graph.ancestors(op.inputs[1:])):
            siblings[op.inputs[0], len(op.inputs), op.attrs["relu"], op.stage].append(op)
    for ops in siblings.values():
        if len(ops) == 1:
            continue
        first = ops[0]
        weights = zip(*(op.inputs[1:] for op in ops), strict=True)
        joined = [editor.add(first, "concat", each, axis=-1)[0] for each in weights]
        wide = editor.add(first, "layer", [first.inputs[0], *joined], **first.attrs)
        pieces = editor.add(first, "split", wide, sizes=[op.type.shape[-1] for op in ops], axis=-1)
        for op, piece in zip(ops, pieces, strict=True):
            editor.replace(op, [piece])
    return editor.finish()


def _outer_factors(editor: Editor, layer: Op) -> tuple[str, str] | None:
    """Returns the column and the row, if the layer's input is their flattened outer product."""
    flat = editor.producers[layer.inputs[0]]
    outer = editor.producers[flat.inputs[0]] if flat.kind == "reshape" else flat
    if outer.kind == "multiply" and outer.type.shape[:-2] == flat.type.shape[:-1]:
        *leading, height, width = outer.type.shape
        for column, row in (outer.inputs, outer.inputs[::-1]):
            if (editor.types[column].shape, editor.types[row].shape) == (
                (*leading, height, 1),
                (*leading, 1, width),
            ):
                return column, row
    return None


def factor_outer_products(graph: Graph) -> Graph:
    """Rewrites a layer over an outer product `a * b`, as in xDeepFM, to apply its weights to `b` first.

    It does so only if the intermediate result is then smaller.
    """
    uses = use_counts(graph)

    def rule(editor: Editor, op: Op) -> Sequence[str] | None:
        if op.kind != "layer" or uses[op.inputs[0]] > 1 or not (factors := _outer_factors(editor, op)):
            return None
        *leading, outputs = op.type.shape
        column, row = factors
        height = editor.types[column].shape[-2]
        width = editor.types[row].shape[-1]
        if outputs >= width:
            return None

        def add(kind: str, *inputs: str, **attrs: Any) -> str:
            return editor.add(op, kind, inputs, **attrs)[0]

        weight = add(
            "transpose", add("reshape", op.inputs[1], shape=(height, width, outputs)), perm=(1, 0, 2)
        )
        row, weight = add("reshape", row, shape=(*leading, width)), add("reshape", weight, shape=(width, -1))
        mapped = add("reshape", add("layer", row, weight, relu=False), shape=(*leading, height, outputs))
        result = add("sum", add("multiply", column, mapped), axis=-2, keepdim=False)
        result = add("add", result, op.inputs[2]) if op.inputs[2:] else result
        return [add("relu", result) if op.attrs["relu"] else result]

    return rewrite(graph, rule)
