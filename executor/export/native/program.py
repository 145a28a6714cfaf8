"""Lowers a graph to the description that the native core's scoring/program runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from slotgraph.executor.export.native.arrays import NativeArrays, NativeBackend, type_code
from slotgraph.executor.export.onnx_arrays import Inexpressible, Node
from slotgraph.executor.export.symbolic import Symbolic
from slotgraph.executor.export.tables import StoredTable, TableLayer
from slotgraph.executor.tables.bags import POOLINGS
from slotgraph.graph.analysis import feed_derived, mixes_examples
from slotgraph.graph.backend import Segments
from slotgraph.graph.errors import ProgramError
from slotgraph.graph.ir import Graph, Op
from slotgraph.graph.ops.lookups import cross_multiplier, outside_table, slots_of, vectors_per_row
from slotgraph.graph.passes import optimize
from slotgraph.graph.passes.computed_ids import COMPUTED, feed_computed_ids
from slotgraph.graph.printer import format_op
from slotgraph.graph.types import TensorType

_MOST_AXES = 8


class NotNative(ProgramError):
    """A program has an op that only XLA can run."""


def describe_table(name: str, table: StoredTable, layers: Sequence[TableLayer] | None = None) -> Any:
    """Describes a table. Given `layers` are a patch over the rows of the version before."""
    rows, width = table.type.shape
    return {
        "name": name,
        "width": width,
        "value_bytes": table.base.values.itemsize,
        "last_id": (rows or 2**64) - 1,
        "layers": [each._asdict() for each in layers or table.layers],
        "is_patch": layers is not None,
    }


class _Tracer:
    """Turns each op of some graphs into nodes."""

    def __init__(self, read_weight: Callable[[str], np.ndarray]) -> None:
        self.xp, self._read_weight = NativeArrays(), read_weight
        self.rows = self.xp.fresh([None, 0], np.float32)
        self.slots: dict[str, Segments] = {}
        self.feeds: dict[str, tuple[TensorType, Symbolic]] = {}
        self.ops: list[list[Node]] = []
        self.slot_of: dict[str, str] = {}  # by handle
        self.given: dict[str, Symbolic] = {}  # the weights, and the ids that earlier graphs computed
        self._sizes = {None: len(self.rows)} | dict[str | None, int]()

    def _feed(self, name: str, type: TensorType) -> Symbolic:
        if name not in self.feeds:
            value = self.xp.fresh((self._sizes.get(type.sequence), *type.item_shape), type.dtype)
            if type.sequence and type.sequence not in self.slots:
                owners = self.xp.fresh([None], np.int64)
                self.slots[type.sequence] = Segments(self.xp.fresh([None], np.int64), owners)
                self._sizes[type.sequence] = len(owners)
            self.feeds[name] = type, value
        return self.feeds[name][1]

    def _lookup(self, op: Op, graph: Graph, values: Mapping[str, Symbolic]) -> list[Symbolic]:
        slots, outputs = slots_of(op.inputs, op.attrs["bags"]), []
        for part, type in enumerate(op.types):
            inputs: list[Symbolic] = []
            reads, texts, column = [], [], 0

            for bag, tables, ids, weights in slots:
                of_ids = graph.types[ids]
                read = {
                    "table": tables[part],
                    "pooling": POOLINGS.index(bag.pool),
                    "padding": bag.padding_idx,
                }
                operands = {
                    "ids": values[ids],
                    "weights": values[weights] if weights else None,
                    "offsets": self.slots[of_ids.sequence].offsets if of_ids.sequence else None,
                }
                for role, operand in operands.items():
                    read[role] = -1 if operand is None else len(inputs)
                    inputs += [] if operand is None else [operand]
                reads.append(read | {"per_row": of_ids.item_size, "column": column})
                texts.append(outside_table(graph, ids, tables[part]))
                column += vectors_per_row(bag, of_ids) * type.shape[2]
            attrs = {"row": type.shape[1:], "reads": reads, "texts": texts}
            outputs.append(self.xp.node("Lookup", inputs, (), np.float32, **attrs))
        return outputs

    def _outputs(self, op: Op, graph: Graph, backend: NativeBackend, values: dict[str, Any]) -> list[Any]:
        xp = self.xp
        inputs: Any = [values.get(name) for name in op.inputs]
        match op.kind:
            case "feed":
                return [self.given[op.output] if op.output in self.given else self._feed(op.output, op.type)]
            case "parameter" | "state":
                if op.output not in self.given:
                    self.given[op.output] = xp.constant(self._read_weight(op.output))
                return [self.given[op.output]]
            case "lookup":
                return self._lookup(op, graph, values)
            case "cross":
                bits = op.attrs["bits"]
                return [xp.node("Cross", inputs, (), np.int64, by=cross_multiplier(bits), mask=2**bits - 1)]
            case "layer":
                return [xp.matmul(inputs[0], inputs[1], next(iter(inputs[2:]), None), op.attrs["relu"])]
            case "relu":
                return [xp.relu(*inputs)]
        return list(backend.evaluate(op, graph.types, values).values())

    def trace(self, graph: Graph) -> list[Symbolic]:
        """Traces an optimised graph, and returns its results."""
        backend, values = NativeBackend(self.xp, self.slots), dict[str, Any]()
        backend.checked = feed_derived(graph)
        for op in (op for op in graph.ops if op.kind != "table"):
            try:
                outputs = self._outputs(op, graph, backend, values)
                if self.xp.most_axes > _MOST_AXES:
                    raise Inexpressible(f"a value of over {_MOST_AXES} axes")
            except Inexpressible as error:
                problem = f"the native scorer cannot run {error}, which this op needs:\n  {format_op(op)}"
                raise NotNative(problem) from None
            # An op's sizes must not be measured on another's inner values, which ranking may have only once.
            for name, type, value in zip(op.outputs, op.types, outputs, strict=True):
                shape = (self._sizes[type.sequence], *type.item_shape) if type.batched else type.shape
                values[name] = replace(value, shape=shape, dtype=np.dtype(type.dtype))
                if type.sequence:
                    self.slot_of[value.handle] = type.sequence
            self.ops.append(self.xp.nodes)
            self.xp.nodes = []
        return [values[name] for name in graph.results]


def _needed(ops: Sequence[Sequence[Node]], used: set[str]) -> list[list[Node]]:
    """Keeps the checks, and the nodes that the `used` values need. It adds what those read to `used`."""
    kept: list[list[Node]] = []
    for nodes in reversed(ops):
        kept.append([])
        for node in reversed(nodes):
            if node.kind == "Check" or node.outputs[0] in used:
                kept[-1].insert(0, node)
                used.update(node.inputs)
    return [nodes for nodes in reversed(kept) if nodes]


def describe_program(
    graph: Graph,
    names: Sequence[str],
    read_weight: Callable[[str], np.ndarray],
    *,
    is_optimized: bool = False,
) -> dict[str, Any]:
    """Describes the program that computes a graph's results, as the outputs with these `names`."""
    tracer, (graph, id_passes) = _Tracer(read_weight), feed_computed_ids(graph)
    for forward in id_passes:
        ids = tracer.trace(optimize(forward)[0])
        tracer.given |= {name + COMPUTED: own for name, own in zip(forward.results, ids, strict=True)}
    results = tracer.trace(graph if is_optimized else optimize(graph)[0])
    if not tracer.feeds:
        raise ProgramError("this model's outputs depend on no feed, so it has nothing to predict from")
    used, numbers, slots = {each.handle for each in results}, dict[str, int](), list(tracer.slots)

    def number(value: Symbolic | str) -> int:
        return numbers.setdefault(value if isinstance(value, str) else value.handle, len(numbers))

    def declared(name: str, type: TensorType, value: Symbolic) -> dict[str, Any]:
        slot = slots.index(type.sequence) if type.sequence else None
        traits = {"dtype": type.dtype, "shape": type.item_shape, "is_batched": type.batched}
        return {"name": name, "slot": slot, "value": number(value), **traits}

    def node(kind: str, inputs: Sequence[str], outputs: Sequence[str], attrs: Mapping[str, Any]) -> Any:
        lists = {key: attrs[key] for key in ("reads", "texts") if key in attrs}
        plain = [int(each) for key in attrs if key not in lists for each in np.ravel(attrs[key]).tolist()]
        places = {"inputs": list(map(number, inputs)), "output": number(outputs[0])}
        return {"kind": kind, "attributes": plain, **places, **lists}

    def constant(handle: str, array: np.ndarray) -> Any:
        code = type_code(array.dtype)
        stored = array.astype(("f4", "i8", "u8")[code], copy=False)
        return {"value": number(handle), "type": code, "shape": array.shape, "array": stored}

    types = [graph.types[name] for name in graph.results]
    program = {
        "mixes_examples": any(map(mixes_examples, [*id_passes, graph])),
        "rows": number(tracer.rows),
        "slots": [
            {"offsets": number(offsets), "owners": number(owners)}
            for offsets, owners in tracer.slots.values()
        ],
        "feeds": [declared(name, *feed) for name, feed in tracer.feeds.items()],
        "outputs": list(map(declared, names, types, results)),
        "ops": [[node(*each) for each in nodes] for nodes in _needed(tracer.ops, used)],
        "constants": [constant(*each) for each in tracer.xp.constants.items() if each[0] in used],
    }
    of_values = (tracer.slot_of.get(handle) for handle in numbers)
    return program | {"slot_of": [slots.index(slot) if slot else -1 for slot in of_values]}
