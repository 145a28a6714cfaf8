"""A program's state in its logical form: by name, whatever the layout of its tables."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

from slotgraph.executor.checkpoint.format import Checkpoint
from slotgraph.executor.distributed.placement import Placement
from slotgraph.executor.scope import Scope
from slotgraph.executor.tables.bookkeeping import ENDINGS, IDS, format_shape, is_keyed
from slotgraph.executor.tables.rows import ArrayRows, Rows, read_all
from slotgraph.executor.tables.store import ResidentRows
from slotgraph.graph import serialization
from slotgraph.graph.errors import ProgramError
from slotgraph.graph.ir import Graph
from slotgraph.graph.ops.state import STATE_KINDS
from slotgraph.graph.ops.training import updates
from slotgraph.graph.plans.step import BATCH_AXIS
from slotgraph.graph.program import Program
from slotgraph.graph.types import TensorType


def state_types(graph: Graph) -> dict[str, TensorType]:
    """Returns the types of the parameters, running statistics, clock and optimizer state, by name."""
    types = {op.output: op.type for op in graph.of_kind(*STATE_KINDS)}
    for name, update in updates(graph).items():
        types |= update.slot_types(name, types[name])
    return types


def _with_ids(graph: Graph, held: Container[str], endings: Sequence[str] = ENDINGS) -> list[str]:
    tables = (op.output for op in graph.of_kind("table") if op.type.keyed)
    return [*state_types(graph), *(table + end for table in tables for end in endings if table + end in held)]


def state_of(graph: Graph, scope: Scope, *, counts: bool = True) -> dict[str, Rows]:
    """Returns a program's state by name, with its growing tables' ids.

    It includes their counts unless `counts` is false, as for inference.
    """
    types = state_types(graph)
    keyed = [(name, scope.rows(name, type.shape)) for name, type in types.items()]
    stores = {name: getattr(rows, "store", None) for name, rows in keyed if types[name].keyed}
    # Optimizer state that was left behind in another store has other ids than its table.
    if any(store is not stores.get(name.rpartition("@")[0], store) for name, store in stores.items()):
        scope.settle(graph)
    return {name: scope.rows(name) for name in _with_ids(graph, scope, ENDINGS if counts else [IDS])}


def fits(name: str, type: TensorType, stored: Mapping[str, Rows]) -> bool:
    rows, keyed = stored[name], is_keyed(name, stored)
    return ((0, *rows.shape[1:]) if keyed else rows.shape, rows.dtype) == (type.shape, type.dtype)


def differences(graph: Graph, stored: Mapping[str, Rows]) -> dict[str, str]:
    """Returns the program's state that `stored` lacks or has in another type, with the reason for each."""
    found = {}
    for name, type in state_types(graph).items():
        if name not in stored:
            found[name] = "is missing"
        elif not fits(name, type, stored):
            shape = format_shape(stored[name].shape, is_keyed(name, stored))
            found[name] = f"is {stored[name].dtype}{shape}, not {type}"
    return found


def unplaced(graph: Graph, sources: Mapping[str, Rows], placement: Placement) -> Scope:
    """Returns a new scope that reads the program's state from the sources when it is first needed."""
    scope = Scope()
    scope.placement = placement
    for name in _with_ids(graph, sources):
        scope.put(name, sources[name])
    return scope


def materialized(graph: Graph, sources: Mapping[str, Rows], placement: Placement) -> Scope:
    """Returns a new scope with the program's state read in full, and its tables loaded into their groups."""
    placement.workers.gather("loading state", {})
    scope = unplaced(graph, sources, placement)
    scope.settle(graph)
    for name in scope.names():
        if not isinstance(scope.rows(name), ResidentRows):
            scope.put(name, ArrayRows(read_all(sources[name])))
    return scope


def graph_with_state(program: Program) -> Graph:
    if not isinstance(program, Program) or not state_types(program.graph):
        raise ProgramError("expected a main program that has parameters")
    return program.graph


def program_data(graph: Graph, scope: Scope) -> dict[str, Any]:
    capacities = {step: list(sizes.values()) for step, sizes in scope.capacities.items()}
    return {"program": serialization.to_document(graph), "capacities": capacities}


def restore(graph: Graph, checkpoint: Checkpoint, scope: Scope) -> None:
    """Loads a checkpoint into the scope. All of it is read and checked before anything is replaced."""
    if problems := differences(graph, checkpoint.arrays):
        listed = "".join(f"\n  {name!r} {problem}" for name, problem in problems.items())
        raise ProgramError(
            f"{checkpoint.folder} does not fit this program; warm_start loads what does:{listed}"
        )
    scope.adopt(materialized(graph, checkpoint.arrays, scope.placement))
    for step, each in checkpoint.data["capacities"].items():
        scope.capacities[step] = {sizes[BATCH_AXIS]: sizes for sizes in each}
