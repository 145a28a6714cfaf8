"""Starts one program from another's weights."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from slotgraph.executor.checkpoint.extras import Extras
from slotgraph.executor.checkpoint.format import Checkpoint
from slotgraph.executor.checkpoint.series import read_checkpoint
from slotgraph.executor.checkpoint.settling import settled
from slotgraph.executor.checkpoint.state import graph_with_state, materialized, state_of, state_types
from slotgraph.executor.export.artifact import ARTIFACT, Artifact
from slotgraph.executor.scope import Scope, scope_of
from slotgraph.executor.system.folders import format_of
from slotgraph.executor.system.locations import PathLike, as_path
from slotgraph.executor.tables.bookkeeping import ENDINGS, is_keyed
from slotgraph.executor.tables.rows import ArrayRows, Rows
from slotgraph.graph import serialization
from slotgraph.graph.errors import ProgramError
from slotgraph.graph.ir import Graph
from slotgraph.graph.ops.training import updates
from slotgraph.graph.program import Program
from slotgraph.graph.smoothing import AVERAGE

_MOST_NAMES = 8


@dataclass
class WarmStart:
    """What a warm start did, by name. `grown` tables are `loaded` too, with new rows initialised."""

    loaded: list[str] = field(default_factory=list)
    grown: list[str] = field(default_factory=list)
    initialized: list[str] = field(default_factory=list)
    left_over: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        def listed(names: list[str]) -> str:
            # Optimizer state, such as `w@moment`, would bury the weights.
            state = "optimizer state" * any("@" in name for name in names)
            names = [name for name in names if "@" not in name]
            more = f", and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
            weights = ", ".join(names[:_MOST_NAMES]) + more
            return "; ".join(filter(None, [weights, state])) or "nothing"

        titles = ("loaded", "given new rows", "initialised", "left over")
        return "\n".join(map("{}: {}".format, titles, map(listed, vars(self).values())))


@dataclass(frozen=True)
class _Extended:
    """A table that has gained rows: its stored rows, followed by newly initialised ones."""

    stored: Rows
    fresh: Rows
    dtype: str = "float32"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.fresh.shape

    def read(self, start: int, stop: int) -> np.ndarray:
        edge = min(max(self.stored.shape[0], start), stop)
        ranges = ((self.stored, start, edge), (self.fresh, edge, stop))
        return np.concatenate([rows.read(first, last) for rows, first, last in ranges if first < last])


def _take(
    graph: Graph, scope: Scope, stored: Mapping[str, Rows], skip: Collection[str], where: Path
) -> WarmStart:
    fresh, trained = state_of(graph, scope), updates(graph)
    sources, report, optimizer_fits = dict(fresh), WarmStart(), True

    def take(name: str, can_grow: bool) -> bool:
        old, new = stored.get(name), fresh[name]
        if old is None or name in skip or old.dtype != new.dtype:
            return False
        if is_keyed(name, stored) != scope.grows(name):
            return False
        if scope.grows(name):
            if fits := old.shape[1:] == new.shape[1:]:
                sources[name] = old
                report.loaded.append(name)
            return fits
        grows = can_grow and len(old.shape) == 2 and old.shape[1] == new.shape[1] and old.shape < new.shape
        if grows or old.shape == new.shape:
            sources[name] = _Extended(old, new) if grows else old
            report.loaded.append(name)
        return name in report.loaded[-1:]

    for op in graph.of_kind("parameter", "table", "state"):
        if not op.output.endswith(AVERAGE) and take(op.output, op.kind == "table"):  # averages start afresh
            if isinstance(sources[op.output], _Extended):
                report.grown.append(op.output)
            ledgers = {op.output + ending for ending in ENDINGS if op.type.keyed}
            for name in ledgers:
                sources.pop(name, None)
            sources |= {name: stored[name] for name in ledgers if name in stored}
            update = trained.get(op.output)
            slots = update.rule_slots(op.output) if update else {}
            taken = {slot for slot in slots if take(slot, op.kind == "table")}
            for name in (update.slots(op.output).keys() - taken) if update and op.type.keyed else ():
                sources[name] = ArrayRows(np.zeros((0, fresh[name].shape[1]), np.float32))
            saved = {name for name in stored if name.startswith(f"{op.output}@")} - ledgers
            optimizer_fits &= taken == set(slots) == saved
    if not report.loaded:
        raise ProgramError(f"nothing in {where} has the name and shape of one of this program's parameters")
    # A new optimizer's bias correction and schedule must start from step 0, so it doesn't take the clock.
    for op in graph.of_kind("clock") if optimizer_fits else ():
        take(op.output, False)
    scope.adopt(materialized(graph, sources, scope.placement))
    report.initialized = [name for name in state_types(graph) if name not in report.loaded]
    weights = (name for name in stored if not (Extras.owns(name) or name.endswith(ENDINGS)))
    report.left_over = [name for name in weights if name not in report.loaded]
    return report


def warm_start(
    program: Program, path: PathLike, *, skip: Collection[str] = (), scope: Scope | None = None
) -> WarmStart:
    """Loads whatever fits from a save, checkpoints or an inference model. Run the startup program first.

    State fits if it has the same name and shape; a table may also have gained rows at its end. Parameters
    named in `skip` stay as they are, with their optimizer state. Print the result to see what happened.
    """
    graph, folder, scope = graph_with_state(program), as_path(path), scope_of(program, scope)
    for name in skip:
        program.var(name)
    if format_of(folder) == ARTIFACT.name:
        return _take(graph, scope, Artifact.open(folder).arrays, skip, folder)

    def read(checkpoint: Checkpoint) -> WarmStart:
        stored = settled(serialization.from_document(checkpoint.data["program"]), checkpoint.arrays)
        return _take(graph, scope, stored, skip, checkpoint.folder)

    return read_checkpoint(folder, read)
