"""A program's state in its logical form: by name, whatever the layout of its tables."""

import os
from collections.abc import Mapping
from pathlib import Path

from slotgraph.executor.scope import Scope, scope_of
from slotgraph.executor.tables.store import ArrayRows, Rows, read_all
from slotgraph.graph import serialization
from slotgraph.graph.errors import ProgramError, StorageError
from slotgraph.graph.ir import Graph
from slotgraph.graph.ops.state import STATE_KINDS
from slotgraph.graph.ops.training import updates
from slotgraph.graph.plans.step import plan_step
from slotgraph.graph.program import Program
from slotgraph.graph.types import TensorType

PathLike = str | os.PathLike[str]


def state_types(graph: Graph) -> dict[str, TensorType]:
    """Parameters, running statistics, the clock, and optimizer state."""
    types = {op.output: op.type for op in graph.of_kind(*STATE_KINDS)}
    for name, update in updates(graph).items():
        types |= update.slot_types(name, types[name])
    return types


def state_of(graph: Graph, scope: Scope) -> dict[str, Rows]:
    return {name: scope.rows(name, type.shape) for name, type in state_types(graph).items()}


def differences(graph: Graph, stored: Mapping[str, Rows]) -> dict[str, str]:
    """The program's state that `stored` cannot give, with the reason."""
    found = {}
    for name, type in state_types(graph).items():
        if name not in stored:
            found[name] = "is missing"
        elif (stored[name].shape, stored[name].dtype) != (type.shape, type.dtype):
            found[name] = f"is {stored[name].dtype}{list(stored[name].shape)}, not {type}"
    return found


def materialized(graph: Graph, sources: Mapping[str, Rows]) -> Scope:
    """A new scope with the program's state read in full, its tables straight into their places."""
    scope, names = Scope(), state_types(graph)
    for name in names:
        scope.put(name, sources[name])
    for group in plan_step(graph, [op.output for op in graph.of_kind("embedding")]).groups:
        scope.store(group.group, group.state)
    resident = scope.resident()
    for name in (name for name in names if name not in resident):
        scope.put(name, ArrayRows(read_all(sources[name])))
    return scope


def _graph_with_state(program: Program) -> Graph:
    if not isinstance(program, Program) or not state_types(program.graph):
        raise ProgramError("the first argument must be a main program that has parameters")
    return program.graph


def save(program: Program, path: PathLike, *, scope: Scope | None = None) -> None:
    """Write a program and all its state to a folder. Only an earlier save is ever overwritten."""
    from slotgraph.executor.checkpoint.format import write_checkpoint  # Orbax takes a second to import

    graph = _graph_with_state(program)
    write_checkpoint(
        Path(path), state_of(graph, scope_of(program, scope)), {"program": serialization.to_document(graph)}
    )


def load(program: Program | None, path: PathLike, *, scope: Scope | None = None) -> Program:
    """Give a program the state in a folder from `save`, in place of running its startup program.

    With `program=None` the saved program is used. Returns the program. If loading fails, nothing changes.
    """
    from slotgraph.executor.checkpoint.format import Checkpoint

    checkpoint = Checkpoint(Path(path))
    program = program or Program.from_graph(serialization.from_document(checkpoint.data["program"]))
    graph = _graph_with_state(program)
    if problems := differences(graph, checkpoint.arrays):
        listed = "".join(f"\n  {name!r} {problem}" for name, problem in problems.items())
        raise StorageError(f"{path} does not fit this program:{listed}")
    scope_of(program, scope).adopt(materialized(graph, checkpoint.arrays))
    return program
