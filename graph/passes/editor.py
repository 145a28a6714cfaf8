"""The editor through which passes change a graph."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from slotgraph.graph.ir import Graph, Op
from slotgraph.graph.opdef import Role
from slotgraph.graph.registry import definition, infer_types
from slotgraph.graph.specs import plain
from slotgraph.graph.types import TensorType


def prune(graph: Graph) -> Graph:
    """Drops every op that no effect or result needs."""
    effects = {op for op in graph.ops if definition(op.kind).role is Role.EFFECT}
    live = graph.ancestors([*graph.results, *(name for op in effects for name in op.inputs)])
    return replace(
        graph, ops=tuple(op for op in graph.ops if op in effects or not live.isdisjoint(op.outputs))
    )


def use_counts(graph: Graph) -> Counter[str]:
    """Counts how often each value is read or fetched."""
    return Counter([*graph.results, *(name for op in graph.ops for name in op.inputs)])


def fixed_weight(kind: str, name: str, shape: tuple[int, ...]) -> Op:
    """Declares a frozen "parameter" or "table" whose value a pass supplies."""
    traits = {"shape": shape, "learning_rate": 1.0, "regularizer": None, "trainable": False}
    return Op(kind, (), (name,), (TensorType(shape),), traits)


class Editor:
    """Adds ops and redirects uses. `finish` drops the ops that are left unused."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.types = dict(graph.types)
        self.producers = dict(graph.producers)
        self._added: list[Op] = []
        self._moves: dict[str, str] = {}
        self._counters: Counter[str] = Counter()

    def add(self, origin: Op, kind: str, inputs: Sequence[str], /, **attrs: Any) -> tuple[str, ...]:
        """Adds an op with the source line and the stage of `origin`, and returns its outputs."""
        attrs = {name: plain(value) for name, value in attrs.items()}
        types = infer_types(kind, [self.types[name] for name in inputs], attrs)
        outputs = tuple(self._fresh(kind) for _ in types)
        op = Op(kind, tuple(inputs), outputs, types, attrs, origin.source, origin.stage)
        self._added.append(op)
        self.types.update(zip(op.outputs, types, strict=True))
        self.producers.update(dict.fromkeys(op.outputs, op))
        return op.outputs

    def reshaped(self, origin: Op, name: str, type: TensorType) -> str:
        return name if self.types[name] == type else self.add(origin, "reshape", [name], shape=type.shape)[0]

    def replace(self, op: Op, values: Sequence[str]) -> None:
        self._moves.update(zip(op.outputs, values, strict=True))

    def current(self, op: Op) -> Op:
        """Returns the op with the replacements so far applied to its inputs."""
        if self._moves.keys().isdisjoint(op.inputs):
            return op
        moved = replace(op, inputs=tuple(self._moves.get(name, name) for name in op.inputs))
        self.producers.update(dict.fromkeys(op.outputs, moved))
        return moved

    def finish(self, results: Sequence[str] | None = None) -> Graph:
        graph = self.graph if results is None else replace(self.graph, results=tuple(results))
        is_changed = self._added or self._moves
        return prune(graph.rebuilt([*graph.ops, *self._added], self._moves) if is_changed else graph)

    def _fresh(self, kind: str) -> str:
        while True:
            name = f"{kind}.{self._counters[kind]}"
            self._counters[kind] += 1
            if name not in self.types:
                return name


def rewrite(graph: Graph, rule: Callable[[Editor, Op], Sequence[str] | None]) -> Graph:
    """Calls `rule` on each op in turn. It returns values that replace the op's outputs, or None."""
    editor = Editor(graph)
    for op in graph.ops:
        values = rule(editor, editor.current(op))
        if values is not None:
            editor.replace(op, values)
    return editor.finish()
