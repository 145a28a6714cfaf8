"""Passes that turn many embeddings into a few wide lookups."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from slotgraph.graph.analysis import feed_derived, loss_of, reaching
from slotgraph.graph.ir import Graph, Op
from slotgraph.graph.layout.groups import Layout
from slotgraph.graph.ops.lookups import Bag, Slot, slots_of
from slotgraph.graph.ops.reductions import resolve_axes
from slotgraph.graph.ops.sequences import LINEAR_POOLS
from slotgraph.graph.passes.editor import Editor, rewrite


def _add_lookup(editor: Editor, origin: Op, slots: Sequence[Slot[str]]) -> tuple[str, ...]:
    operands = [name for slot in slots for name in slot.operands]
    return editor.add(origin, "lookup", operands, bags=[slot.bag for slot in slots])


def _slot(embedding: Op, pool: str | None = None, weights: str | None = None) -> Slot[str]:
    table, ids = embedding.inputs
    return Slot(Bag(pool, embedding.attrs["padding_idx"], weights is not None), (table,), ids, weights)


def _pooling(editor: Editor, op: Op) -> str | None:
    """Returns how the op pools each example's vectors into one, if it does."""
    if op.kind not in ("sequence_pool", "sum", "mean"):
        return None
    vectors = editor.types[op.inputs[0]]
    if op.kind == "sequence_pool":
        how = op.attrs["pool_type"]
        return how if how in LINEAR_POOLS and len(vectors.shape) == 2 else None
    over_ids = len(vectors.shape) == 3 and resolve_axes(vectors, op.attrs["axis"]) == (1,)
    return op.kind if over_ids and vectors.batched and vectors.sequence is None else None


def fuse_lookup_with_pooling(graph: Graph) -> Graph:
    """Turns each embedding into a lookup, fused with its pooling and with any weights that come from feeds.

    A fused lookup never stores a vector for each id.
    """
    derived = feed_derived(graph)

    def fuse(editor: Editor, op: Op) -> Sequence[str] | None:
        pool = _pooling(editor, op)
        if pool is None:
            return None
        source = editor.producers[op.inputs[0]]
        one_per_id = source.type.with_shape((*source.type.shape[:-1], 1))
        readings: list[tuple[str, str | None]] = [(op.inputs[0], None)]
        if source.kind == "multiply":
            pairs = (source.inputs, source.inputs[::-1])
            readings = [(x, w) for x, w in pairs if w in derived and editor.types[w] == one_per_id]
        for vectors, weights in readings:
            embedding = editor.producers[vectors]
            if embedding.kind == "embedding" and embedding.type == source.type:
                (pooled,) = _add_lookup(editor, embedding, [_slot(embedding, pool, weights)])
                return [editor.reshaped(op, pooled, op.type)]
        return None

    def convert(editor: Editor, op: Op) -> Sequence[str] | None:
        if op.kind != "embedding":
            return None
        return [editor.reshaped(op, _add_lookup(editor, op, [_slot(op)])[0], op.type)]

    return rewrite(rewrite(graph, fuse), convert)


def _lookups(graph: Graph) -> list[tuple[Op, Slot[str], bool]]:
    """Returns each one-slot lookup, and whether a gradient reaches it.

    Lookups that differ in this are never merged.
    """
    reached = reaching(graph, loss_of(graph))
    return [
        (op, slots_of(op.inputs, op.attrs["bags"])[0], op.output in reached) for op in graph.of_kind("lookup")
    ]


def merge_tables(graph: Graph, layout: Layout) -> Graph:
    """Merges lookups of the same ids in tables that lie side by side, so that each row is read once."""
    alike: dict[Any, dict[str, list[Op]]] = defaultdict(lambda: defaultdict(list))
    for op, slot, reached in _lookups(graph):
        place = layout[slot.tables[0]]
        alike[slot._replace(tables=()), place.group, place.table_slice, reached][slot.tables[0]].append(op)
    editor = Editor(graph)
    for (slot, *_), readers in alike.items():
        tables = tuple(sorted(readers, key=lambda table: layout[table].column))
        if sum(map(len, readers.values())) > 1:
            outputs = _add_lookup(editor, readers[tables[0]][0], [slot._replace(tables=tables)])
            for table, output in zip(tables, outputs, strict=True):
                for op in readers[table]:
                    editor.replace(op, [output])
    return editor.finish()


def cluster_lookups(graph: Graph, layout: Layout) -> Graph:
    """Merges the lookups of all slots that read the same columns of a group."""
    alike: dict[Any, list[tuple[Op, Slot[str]]]] = defaultdict(list)
    for op, slot, reached in _lookups(graph):
        columns = tuple(layout[table].column for table in slot.tables)
        alike[layout[slot.tables[0]].group, columns, op.type.batched, op.type.sequence, reached].append(
            (op, slot)
        )
    editor = Editor(graph)
    for members in alike.values():
        if len(members) > 1:
            ops, slots = zip(*members, strict=True)
            sizes = [op.type.shape[1] for op in ops]
            wholes = _add_lookup(editor, ops[0], slots)
            parts = [editor.add(ops[0], "split", [whole], sizes=sizes, axis=1) for whole in wholes]
            for op, pieces in zip(ops, zip(*parts, strict=True), strict=True):
                editor.replace(op, pieces)
    return editor.finish()
