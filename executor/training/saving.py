"""Saves and loads a program's state, and saves it as an inference model."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from slotgraph.executor.checkpoint.extras import Extras
from slotgraph.executor.checkpoint.format import Checkpoint
from slotgraph.executor.checkpoint.series import read_checkpoint
from slotgraph.executor.checkpoint.state import graph_with_state, program_data, restore, state_of
from slotgraph.executor.checkpoint.writing import write_checkpoint
from slotgraph.executor.distributed.process_group import notice
from slotgraph.executor.export.artifact import Chain
from slotgraph.executor.export.saving import inference_graph, save_program
from slotgraph.executor.export.with_features import extras_with
from slotgraph.executor.scope import Scope, scope_of
from slotgraph.executor.system.locations import PathLike, as_path
from slotgraph.executor.tables.rows import ArrayRows
from slotgraph.executor.training.executor import Executor, fetch_names
from slotgraph.graph import serialization
from slotgraph.graph.program import Program, Variable, default_main_program


def save(program: Program, path: PathLike, *, scope: Scope | None = None) -> None:
    """Writes a program and all its state to a folder. Only an earlier save is ever overwritten."""
    graph, scope = graph_with_state(program), scope_of(program, scope)
    state, data = state_of(graph, scope), program_data(graph, scope)
    scope.placement.workers.once(
        str(as_path(path)), lambda: write_checkpoint(as_path(path), state, data), by_first=True
    )


def load(program: Program | None, path: PathLike, *, scope: Scope | None = None) -> Program:
    """Loads saved state for a program, in place of running its startup program, and returns the program.

    `path` is a folder from `save`, one checkpoint, or a folder of them, of which the newest is taken.
    With `program=None` the saved program is used. If loading fails, nothing changes.
    """

    def read(checkpoint: Checkpoint) -> Program:
        chosen = program or Program.from_graph(serialization.from_document(checkpoint.data["program"]))
        restore(graph_with_state(chosen), checkpoint, scope_of(chosen, scope))
        return chosen

    loaded = read_checkpoint(as_path(path), read)
    scope_of(loaded, scope).declared_by |= {op.output: loaded for op in loaded.graph.of_kind("table")}
    if loaded.graph.of_kind("optimize"):
        scope_of(loaded, scope).ready_to_train([loaded])
    return loaded


def await_restore(program: Program, scope: Scope) -> None:
    """Prepares a scope for a loop over epochs that will restore the program, with no startup program run."""
    (clock,) = program.graph.of_kind("clock")
    scope.put(clock.output, ArrayRows(np.zeros(clock.type.shape, clock.type.dtype)))
    scope.declared_by |= {op.output: program for op in program.graph.of_kind("table")}


def save_persistables(executor: Executor, dirname: PathLike, main_program: Program | None = None) -> None:
    """Calls `save` on an executor's state, with Paddle's order of arguments."""
    program = main_program or default_main_program()
    save(program, dirname, scope=executor.scope_for(program))


def load_persistables(executor: Executor, dirname: PathLike, main_program: Program | None = None) -> None:
    """Calls `load` on an executor's state, with Paddle's order of arguments."""
    program = main_program or default_main_program()
    load(program, dirname, scope=executor.scope_for(program))


Variables = Sequence[Variable | str] | Variable | str


def save_inference_model(
    path: PathLike,
    feed_vars: Variables,
    fetch_vars: Variables,
    executor: Executor,
    *,
    program: Program | None = None,
    base: Chain | None = None,
    features: Any = None,
) -> None:
    """Saves a model that computes `fetch_vars` from `feed_vars`, with the executor's current weights.

    The program is that of the fetched variables unless it is given. Only an earlier model is overwritten.
    With `base`, an earlier model or a list of one and its deltas, it writes a delta from that. With
    `features`, the fitted ones that made the feeds, the model scores raw rows.
    """
    given = [fetch_vars] if isinstance(fetch_vars, Variable | str) else fetch_vars
    program = program or next(
        (each.program for each in given if isinstance(each, Variable)), default_main_program()
    )
    feeds, fetches = fetch_names(program, feed_vars), fetch_names(program, fetch_vars)
    scope = executor.scope_for(program)
    if features is not None:
        extras = extras_with(features, inference_graph(program, feeds, fetches), feeds, fetches)
    elif encoded := sorted(scope.encoded_feeds.intersection(feeds)):
        notice(f"warning: {path} will not read raw rows; for that, save it with the dataset's `features`")
        extras = Extras({"encoded_feeds": encoded})
    else:
        extras = Extras()
    save_program(path, program, feeds, fetches, scope, extras, base)
