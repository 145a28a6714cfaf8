"""The pass for ranking, which moves all that depends on the context alone out of the candidates' batch.

Models concatenate their fields early, so few ops read the context alone. But a product with concatenated
fields, or a sum over them, splits into a context term and a candidate term, and the first is the same for
every candidate.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from slotgraph.graph.analysis import feed_derived
from slotgraph.graph.ir import Graph, Op
from slotgraph.graph.ops.reductions import resolve_axes
from slotgraph.graph.passes.editor import Editor, fixed_weight, rewrite
from slotgraph.graph.registry import definition
from slotgraph.graph.specs import ArrayData
from slotgraph.graph.types import BATCH, TensorType

CONTEXT = "@context"  # the weight through which the candidates' graph reads the context's result
_WHOLE = (None, None, None)  # the index key for a whole axis, ":"


class ContextSplit(NamedTuple):
    """A graph split in two.

    `context` takes one example, and gives the row that `candidates` reads as CONTEXT.

    What cannot be moved, such as attention to a history's items, still reads the context's feeds.
    """

    context: Graph | None  # None if nothing can be moved
    candidates: Graph


class _Parts(NamedTuple):
    """A concatenated value, split along an axis into the context's entries and the candidate's own."""

    axis: int
    is_shared: tuple[bool, ...]  # for each entry
    shared: str | None
    own: str | None


def _candidates_values(graph: Graph, context: Collection[str]) -> set[str]:
    own = {op.output for op in graph.of_kind("feed")} - set(context)
    for op in graph.ops:
        if not own.isdisjoint(op.dependencies):
            own.update(op.outputs)
    return own


def _constant(editor: Editor, origin: Op, value: np.ndarray) -> str:
    return editor.add(origin, "constant", [], value=ArrayData.of(value))[0]


class _Separator:
    """A rewrite rule that tracks concatenated values, and splits their sums and products in two."""

    def __init__(self, graph: Graph, context: Collection[str]) -> None:
        self._editor, self._op = Editor(graph), graph.ops[0]
        self._own = _candidates_values(graph, context)
        self._parts: dict[str, _Parts] = {}

    def __call__(self, editor: Editor, op: Op) -> Sequence[str] | None:
        self._editor, self._op = editor, op
        if op.output not in self._own or op.type.sequence or len(op.outputs) > 1:
            return None
        if parts := self._followed(op):
            self._parts[op.output] = parts
            return None
        result = self._regrouped(op) if op.kind == "add" else self._reduced(op)
        return None if result is None else [result]

    def _add(self, kind: str, inputs: Sequence[str], **attrs: object) -> str:
        (name,) = self._editor.add(self._op, kind, inputs, **attrs)
        if not self._own.isdisjoint(inputs):
            self._own.add(name)
        return name

    def _entries(self, name: str, axis: int, parts: _Parts, shared: bool) -> str:
        """Selects the entries of an unbatched value that line up with the `shared` or the own part."""
        if axis < 0 or self._editor.types[name].shape[axis] == 1:
            return name
        places = np.flatnonzero(np.equal(parts.is_shared, shared))
        return self._add("take", [name, _constant(self._editor, self._op, places)], axis=axis)

    def _followed(self, op: Op) -> _Parts | None:
        types = self._editor.types
        if op.kind == "concat":
            return self._joined(op.inputs, op.attrs["axis"] % len(op.type.shape))
        with_rows = [name for name in op.inputs if types[name].batched]
        found = [self._parts[name] for name in with_rows if name in self._parts]
        if len(found) < len(with_rows) or len({parts[:2] for parts in found}) != 1:
            return None
        if op.kind == "reshape":
            return self._reshaped(found[0], types[op.inputs[0]], op.type)
        looks_up = op.kind == "take" and with_rows == [op.inputs[1]]
        cuts_later_axes = op.kind == "index" and set(op.attrs["key"][: found[0].axis + 1]) == {_WHOLE}
        if not (looks_up or cuts_later_axes or definition(op.kind).elementwise):
            return None

        def side(shared: bool) -> str:
            def operand(name: str) -> str:
                if name in with_rows:
                    return str(self._parts[name].shared if shared else self._parts[name].own)
                axis = found[0].axis - len(op.type.shape) + len(types[name].shape)
                return name if looks_up else self._entries(name, axis, found[0], shared)

            return self._add(op.kind, list(map(operand, op.inputs)), **op.attrs)

        return found[0]._replace(shared=side(True), own=side(False))

    def _joined(self, names: Sequence[str], axis: int) -> _Parts | None:
        pieces = []
        for name in names:
            size, known = self._editor.types[name].shape[axis], self._parts.get(name)
            if known and known.axis == axis:
                pieces.append(known)
            elif name in self._own:
                pieces.append(_Parts(axis, (False,) * size, None, name))
            else:
                pieces.append(_Parts(axis, (True,) * size, name, None))
        if not (shared := [piece.shared for piece in pieces if piece.shared]):
            return None
        sides = shared, [piece.own for piece in pieces if piece.own]
        joined = (self._add("concat", side, axis=axis) if side[1:] else side[0] for side in sides)
        return _Parts(axis, sum((piece.is_shared for piece in pieces), ()), *joined)

    def _reshaped(self, parts: _Parts, before: TensorType, after: TensorType) -> _Parts | None:
        """Tracks parts through a reshape in which each entry of axis 1 becomes a whole number of entries."""
        if parts.axis != 1 or len(after.shape) < 2 or after.shape[1] % before.shape[1]:
            return None
        is_shared = tuple(np.repeat(parts.is_shared, after.shape[1] // before.shape[1]).tolist())
        shape = (BATCH, -1, *after.shape[2:])
        return _Parts(1, is_shared, *(self._add("reshape", [str(side)], shape=shape) for side in parts[2:]))

    def _reduced(self, op: Op) -> str | None:
        if op.kind not in ("sum", "matmul") or not (parts := self._parts.get(op.inputs[0])):
            return None
        type, sides = self._editor.types[op.inputs[0]], ((str(parts.own), False), (str(parts.shared), True))
        if op.kind == "sum" and parts.axis in resolve_axes(type, op.attrs["axis"]):
            return self._add("add", [self._add("sum", [side], **op.attrs) for side, _ in sides])
        weight = self._editor.types[op.inputs[-1]]
        if op.kind == "matmul" and parts.axis == len(type.shape) - 1 and not weight.batched:
            rows = len(weight.shape) - 2
            products = [
                self._add("matmul", [side, self._entries(op.inputs[1], rows, parts, shared)])
                for side, shared in sides
            ]
            return self._add("add", products)
        return None

    def _regrouped(self, op: Op) -> str | None:
        """Rewrites (own + shared) + shared, as with a bias, to own + (shared + shared)."""
        first, last = self._editor.producers[op.inputs[0]], op.inputs[1]
        if first.kind != "add" or last in self._own or first.inputs[1] in self._own or first.type != op.type:
            return None
        return self._add("add", [first.inputs[0], self._add("add", [first.inputs[1], last])])


def _movable_uses(graph: Graph, own: set[str]) -> dict[Op, list[str]]:
    """Returns, for each of the candidates' ops, the float context values that can be computed once for it."""
    derived, types = feed_derived(graph), graph.types
    # The host computes these from feeds alone, so they cannot read the context's result.
    for_ids = graph.ancestors(name for name in own & derived if types[name].is_integer)
    uses = {}
    for op in graph.ops:
        rows = [name for name in op.inputs if types[name].batched and not types[name].sequence]
        if op.output not in for_ids and not own.isdisjoint(rows):
            uses[op] = [name for name in rows if name not in own and types[name].is_float]
    return uses


def _for_each_row(editor: Editor, origin: Op, value: str, like: str) -> str:
    """Broadcasts `value` to the rows of `like`, using a `where` whose condition is always true."""
    column = editor.add(origin, "reshape", [like], shape=(BATCH, -1))
    column = editor.add(origin, "index", column, key=(_WHOLE, (0, 1, None)))
    column = editor.add(origin, "reshape", column, shape=(BATCH, *[1] * len(editor.types[value].shape)))
    column = editor.add(origin, "cast", column, dtype="float32")
    return editor.add(origin, "where", [_constant(editor, origin, np.array(True)), value, *column])[0]


def _context_graph(graph: Graph, moved: Sequence[str]) -> Graph:
    editor, origin = Editor(graph), graph.producers[moved[0]]
    rows = [editor.add(origin, "reshape", [name], shape=(BATCH, -1))[0] for name in moved]
    return editor.finish(editor.add(origin, "concat", rows, axis=1))


def split_context(graph: Graph, context: Collection[str]) -> ContextSplit:
    """Splits a graph into a context graph and a candidates graph.

    `context` names the feeds that all examples share. No example's result may depend on the others.
    """
    graph = rewrite(graph, _Separator(graph, context))
    own = _candidates_values(graph, context)
    uses = _movable_uses(graph, own)
    if not (moved := list(dict.fromkeys(name for names in uses.values() for name in names))):
        return ContextSplit(None, graph)
    shapes = [graph.types[name].item_shape for name in moved]
    sizes = list(map(math.prod, shapes))
    given = fixed_weight("parameter", CONTEXT, (sum(sizes),))
    editor = Editor(replace(graph, ops=(given, *graph.ops)))
    pieces = zip(moved, editor.add(given, "split", [CONTEXT], sizes=sizes, axis=0), shapes, strict=True)
    values = {name: editor.add(given, "reshape", [piece], shape=shape)[0] for name, piece, shape in pieces}
    for op, names in uses.items():
        if names:
            like = next(name for name in op.inputs if name in own and not graph.types[name].sequence)
            broadcasts = definition(op.kind).elementwise
            read = {
                name: values[name] if broadcasts else _for_each_row(editor, op, values[name], like)
                for name in names
            }
            editor.replace(
                op, editor.add(op, op.kind, [read.get(name, name) for name in op.inputs], **op.attrs)
            )
    return ContextSplit(_context_graph(graph, moved), editor.finish())
