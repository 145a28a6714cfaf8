"""Finds the regions of a step's ops that run faster in SIMD lanes than in XLA."""

from collections import defaultdict
from collections.abc import Sequence

from slotgraph.executor.kernels.cpu_layers import LEAST_SIZE
from slotgraph.graph.ir import Graph, Op
from slotgraph.graph.types import TensorType

REGION = "region"
_MOST_VALUES = 1 << 14  # in one example's tensor, which for 16 examples is the size of an L2 cache
_MOST_IN_REGION = 1 << 18  # values in a whole region, which bounds the time to compile it
_MOST_WEIGHTS = 128  # in a layer; with more, the dense layer kernel is faster
_MOVING = {"reshape", "concat", "split", "index"}
# XLA fuses these well, and they only join a region that has other work.
_ELEMENTWISE = {
    *("add", "subtract", "multiply", "divide", "maximum", "minimum"),
    *("negative", "absolute", "square", "sqrt"),
    *("exp", "log", "log1p", "relu", "sigmoid", "tanh", "softsign", "silu", "gelu", "stop_gradient"),
    *("less", "less_equal", "equal", "logical_and", "logical_or", "logical_not", "where"),
}
_CROSSING = {"sum", "mean", "max", "min", "softmax", "log_softmax", "transpose", "take", "matmul", "layer"}


def _fits(type: TensorType) -> bool:
    return type.dtype in ("float32", "bool") and 0 < type.item_size <= _MOST_VALUES


def _can_run(op: Op, graph: Graph) -> bool:
    inputs = [graph.types[name] for name in op.inputs]
    if op.kind not in _MOVING | _ELEMENTWISE | _CROSSING or not op.type.batched:
        return False
    if op.kind == "take" and graph.producers[op.inputs[1]].kind == "constant":
        inputs.pop()
    is_wide_layer = (
        op.kind == "layer" and inputs[1].shape[0] >= LEAST_SIZE and inputs[1].item_size > _MOST_WEIGHTS
    )
    return all(map(_fits, (*inputs, *op.types))) and not is_wide_layer


def _connected(ops: Sequence[Op]) -> list[list[Op]]:
    groups: list[list[Op]] = []
    for op in ops:
        read = [each for each in groups if any(name in op.inputs for other in each for name in other.outputs)]
        groups = [each for each in groups if each not in read]
        groups.append([*(other for each in read for other in each), op])
    return groups


class _Partition:
    """Groups ops into regions. Each region stays within one level, so no path leaves it and comes back.

    An op's level is the most times that a path to it goes from an unfusable op to a fusable one.
    """

    def __init__(self, ops: Sequence[Op], graph: Graph) -> None:
        self._graph, self._ops = graph, ops
        self._readers: dict[str, set[Op | None]] = defaultdict(set, {name: {None} for name in graph.results})
        for op in graph.ops:
            for name in op.inputs:
                self._readers[name].add(op)

    def _region(self, body: Sequence[Op]) -> Op:
        made = [name for op in body for name in op.outputs]
        read = dict.fromkeys(name for op in body for name in op.inputs if name not in made)
        constants = [op for name in read if (op := self._graph.producers[name]).kind == "constant"]
        inputs = tuple(name for name in read if self._graph.producers[name] not in constants)
        outputs = tuple(name for name in made if not self._readers[name].issubset(body))
        types = tuple(self._graph.types[name] for name in outputs)
        return Op(REGION, inputs, outputs, types, {"body": (*constants, *body)}, body[0].source)

    def _only_moves(self, op: Op, inside: Sequence[Op]) -> bool:
        """Returns whether an op is a reshape, or a concatenation of which the region computes under half."""
        if op.kind != "concat":
            return op.kind == "reshape"
        made = (name for name in op.inputs if self._graph.producers[name] in inside)
        return 2 * sum(self._graph.types[name].item_size for name in made) < op.type.item_size

    def _fused(self, group: Sequence[Op]) -> list[Op]:
        """Fuses a connected group of ops into regions, where that pays.

        Ops that only move values in or out stay outside, where the values need no transposing into lanes.
        """
        inside, before, after = list(group), list[Op](), list[Op]()
        for op in group:
            is_first = not any(self._graph.producers[name] in inside for name in op.inputs)
            is_read_outside = any(not self._readers[name].issubset(inside) for name in op.outputs)
            if is_first and op.kind not in _CROSSING and (is_read_outside or op.kind == "reshape"):
                before.append(inside.pop(inside.index(op)))
        for op in reversed(inside):
            if self._only_moves(op, inside) and self._readers[op.output].isdisjoint(inside):
                after.insert(0, inside.pop(inside.index(op)))
        if (before or after) and (len(parts := _connected(inside)) > 1 or after):
            return [*before, *(op for part in parts for op in self._fused(part)), *after]
        crossing = (self._graph.types[op.inputs[0]].item_size for op in inside if op.kind in _CROSSING)
        if max(crossing, default=0) <= 1 or sum(op.type.item_size for op in inside) > _MOST_IN_REGION:
            return list(group)
        return [*before, self._region(inside), *after]

    def ordered(self) -> list[Op]:
        levels: dict[Op, int] = {}
        fusable = {op for op in self._ops if _can_run(op, self._graph)}
        for op in self._ops:
            earlier = (each for name in op.inputs if (each := self._graph.producers[name]) in levels)
            after = [levels[each] + (op in fusable and each not in fusable) for each in earlier]
            levels[op] = max([0 if op.type.batched else -1, *after])
        found = []
        for level in sorted(set(levels.values())):
            own = [op for op in self._ops if levels[op] == level]
            for group in _connected([op for op in own if op in fusable]):
                found += self._fused(group)
            found += [op for op in own if op not in fusable]
        return found


def with_regions(ops: Sequence[Op], graph: Graph) -> list[Op]:
    """Returns the ops with regions fused, in an order that defines each value before its uses."""
    return _Partition(ops, graph).ordered()
