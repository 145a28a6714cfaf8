"""The IR proper: an immutable list of typed single-assignment ops."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from slotgraph.graph.source import SourceLine
from slotgraph.graph.types import TensorType

HOST = "cpu"


class Stage(NamedTuple):
    """A part of a pipeline. Values flow from lower numbers to higher ones."""

    number: int
    device: int | str  # a position among the pipeline's devices, or HOST


@dataclass(frozen=True, eq=False)
class Op:
    """One operation: the names that it reads and defines, its outputs' types, and its attributes."""

    kind: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    types: tuple[TensorType, ...]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    source: SourceLine | None = None
    stage: Stage | None = None

    @property
    def output(self) -> str:
        return self.outputs[0]

    @property
    def type(self) -> TensorType:
        return self.types[0]

    @property
    def dependencies(self) -> tuple[str, ...]:
        """The inputs, and the slots whose lengths shape the outputs."""
        slots = (type.sequence for type in self.types)
        return self.inputs + tuple(slot for slot in slots if slot is not None and slot not in self.outputs)


@dataclass(frozen=True, eq=False)
class Graph:
    """Ops in an order that defines each value before its uses. `results` are the values to fetch."""

    ops: tuple[Op, ...] = ()
    results: tuple[str, ...] = ()
    seed: int = 0

    @cached_property
    def types(self) -> dict[str, TensorType]:
        return {name: type for op in self.ops for name, type in zip(op.outputs, op.types, strict=True)}

    @cached_property
    def producers(self) -> dict[str, Op]:
        return {name: op for op in self.ops for name in op.outputs}

    @cached_property
    def pipelined(self) -> bool:
        return any(op.stage or op.kind == "pipeline" for op in self.ops)

    @cached_property
    def _by_kinds(self) -> dict[tuple[str, ...], tuple[Op, ...]]:
        return {}

    def of_kind(self, *kinds: str) -> tuple[Op, ...]:
        if kinds not in self._by_kinds:  # cached, since every run calls this
            self._by_kinds[kinds] = tuple(op for op in self.ops if op.kind in kinds)
        return self._by_kinds[kinds]

    def ancestors(
        self, names: Iterable[str], edges: Callable[[Op], Iterable[str]] = lambda op: op.dependencies
    ) -> set[str]:
        """Returns the given values and every value that they are computed from."""
        found = set(names)
        for op in reversed(self.ops):
            if not found.isdisjoint(op.outputs):
                found.update(edges(op))
        return found

    def rebuilt(self, ops: Iterable[Op], renames: Mapping[str, str] | None = None) -> "Graph":
        """Returns a graph of these ops in dependency order, with the uses of renamed values redirected."""
        moves = renames or {}

        def resolve(name: str) -> str:
            while name in moves:
                name = moves[name]
            return name

        moved = [
            op if moves.keys().isdisjoint(op.inputs) else replace(op, inputs=tuple(map(resolve, op.inputs)))
            for op in ops
        ]
        return replace(self, ops=_in_dependency_order(moved), results=tuple(map(resolve, self.results)))


def _in_dependency_order(ops: list[Op]) -> tuple[Op, ...]:
    producers = {name: op for op in ops for name in op.outputs}
    ordered: dict[Op, None] = {}
    entered: set[Op] = set()
    stack = ops[::-1]
    while stack:
        op = stack[-1]
        if op in entered:
            ordered[stack.pop()] = None
        else:
            entered.add(op)
            needed = (producers[name] for name in reversed(op.dependencies))
            stack.extend(producer for producer in needed if producer not in entered)
    return tuple(ordered)
