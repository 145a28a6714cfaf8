"""Scopes: the values of programs' state, by name."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from slotgraph.executor.data.datasets.pass_hooks import active_observer
from slotgraph.executor.distributed.mesh import REPLICATED, Mesh
from slotgraph.executor.distributed.placement import Placement, default_placement
from slotgraph.executor.metrics.base import Accumulator
from slotgraph.executor.system.interrupts import uninterrupted
from slotgraph.executor.tables.bookkeeping import ENDINGS, IDS, format_shape, is_keyed
from slotgraph.executor.tables.loading import fill
from slotgraph.executor.tables.rows import ArrayRows, Rows, read_all
from slotgraph.executor.tables.stage_rows import StageRows
from slotgraph.executor.tables.store import ResidentRows, RowStore
from slotgraph.executor.tables.table import Table
from slotgraph.graph.errors import ProgramError, suggestion
from slotgraph.graph.ir import Graph
from slotgraph.graph.layout.groups import Place, TableGroup
from slotgraph.graph.plans.planner import plan_step
from slotgraph.graph.program import Program, Variable


class Scope:
    """Parameters, optimizer state and running metrics. Programs that use the same names share them."""

    def __init__(self) -> None:
        self.version = 0  # changes whenever state is replaced or moved, other than by a step
        self.training_metrics: dict[str, Accumulator] = {}
        self.evaluation_metrics: dict[str, Accumulator] = {}
        # Padded sizes decide the order of some sums, so exact resumption needs them. By step and batch size.
        self.capacities: dict[str, dict[int, dict[str, int]]] = {}
        self.trainable: list[Program] = []  # the programs that the last startup run or load prepared
        self.startups: dict[str, list[object]] = {}  # the programs that have initialised each name, in order
        self.bindings = weakref.WeakKeyDictionary[Graph, dict[Any, Any]]()  # compiled steps, with their state
        self.declared_by: dict[str, Program] = {}  # for a table that no step has given a place yet
        self.encoded_feeds: set[str] = set()  # the feeds that fitted features made in training
        self.rounds: Any = None  # in geo training, for as long as the workers' copies differ
        self._rows: dict[str, Rows] = {}
        self._placement: Placement | None = None

    @property
    def placement(self) -> Placement:
        """The placement that an executor last asked for, or else the job's default."""
        return self._placement or default_placement()

    @placement.setter
    def placement(self, placement: Placement) -> None:
        if placement != self._placement:
            merge_copies(self)
            self._placement = placement
            self._changed()

    def __contains__(self, name: object) -> bool:
        return name in self._rows

    def names(self) -> list[str]:
        """Returns the names of all the state held."""
        return list(self._rows)

    def get(self, variable: Variable | str) -> np.ndarray:
        """Returns a copy of a parameter, a table or optimizer state."""
        return read_all(self.rows(_name(variable)))

    def set(self, variable: Variable | str, value: Any) -> None:
        """Replaces a value that a startup program or `load` has given, with an array of the same shape."""
        name = _name(variable)
        old = self.rows(name)
        if self.grows(name):
            raise ProgramError(f"the rows of {name!r} stand for ids; write them with Scope.table(...).write")
        array = np.array(value, old.dtype, order="C")
        if array.shape != old.shape:
            raise ProgramError(f"{name!r} has shape {list(old.shape)}, not {list(array.shape)}")
        if not np.isfinite(array).all():
            raise ProgramError(f"the value for {name!r} holds a NaN or an infinity")
        if self.begin_change("setting a value"):
            self.put(name, ArrayRows(array))

    def begin_change(self, what: str) -> bool:
        """Prepares for a change by the user, and returns whether to make it.

        It is skipped if a resumed run has already restored its result. Workers wait for each other here,
        since one may still be reading the others' shards.
        """
        merge_copies(self)
        self.placement.workers.gather(what, {})
        observer = active_observer.get()
        return not (observer and observer.repeats_change(self))

    def table(self, variable: Variable | str) -> Table:
        """Returns a handle to a table's rows by id, and to its statistics."""
        name = _name(variable)

        def resident() -> ResidentRows:
            if not isinstance(self.rows(name), ResidentRows) and name in self.declared_by:
                self.settle(self.declared_by[name].graph)
            rows = self.rows(name)
            if not isinstance(rows, ResidentRows) or rows.ending:
                raise ProgramError(f"{name!r} is not an embedding table")
            return rows

        resident()
        return Table(name, resident, self.begin_change)

    def shrink(self, max_unseen_days: int | None = None) -> int:
        """Ends a day for every growing table, as its `Retention` says. Returns the number of rows dropped."""
        if max_unseen_days is not None and not max_unseen_days >= 0:
            raise ProgramError(f"max_unseen_days must not be negative, unlike {max_unseen_days}")
        if not self.begin_change("shrinking"):
            return 0
        names = [name.removesuffix(IDS) for name in self._rows if name.endswith(IDS)]
        tables = [self.table(name) for name in names if self.rows(name).shape[0]]
        before = sum(self.rows(table.name).shape[0] for table in tables)
        slices: dict[RowStore, set[int]] = {}
        for rows in (self._rows[table.name] for table in tables):
            if isinstance(rows, ResidentRows):
                slices.setdefault(rows.store, set()).add(rows.place.table_slice)
        with uninterrupted():
            for store, own in slices.items():
                store.shrink(sorted(own), max_unseen_days)
        return before - sum(self.rows(table.name).shape[0] for table in tables)

    def reset_metrics(self) -> None:
        """Resets the metrics that `Executor.run` accumulates."""
        self.training_metrics.clear()
        self.evaluation_metrics.clear()

    def rows(self, name: str, shape: tuple[int, ...] | None = None) -> Rows:
        """Returns a value as `Rows`. If `shape` is given, the value must have that shape."""
        if name not in self._rows:
            raise ProgramError(
                f"{name!r} has no value yet: run the startup program (after minimize, which adds to it), "
                f"or load saved state{suggestion(name, self._rows) if shape is None else ''}"
            )
        own = self._rows[name].shape
        if shape is not None and ((0, *own[1:]) if self.grows(name) else own) != shape:
            raise ProgramError(
                f"{name!r} has shape {format_shape(shape)} in this program, but "
                f"{format_shape(own, self.grows(name))} in the scope; "
                "run this program's startup program, or give it a Scope of its own"
            )
        return self._rows[name]

    def grows(self, name: str) -> bool:
        """Returns whether the name is a growing table, or the optimizer state of one."""
        return is_keyed(name, self._rows)

    def put(self, name: str, rows: Rows) -> None:
        """Replaces the value, and drops its id metadata."""
        merge_copies(self)
        for ending in ENDINGS if name + IDS in self._rows else ():
            self._rows.pop(name + ending, None)
        self._rows[name] = rows
        self._changed()

    def ready_to_train(self, programs: list[Program]) -> None:
        global _latest
        self.trainable, _latest = programs, weakref.ref(self)

    def adopt(self, other: "Scope") -> None:
        """Takes over all of another scope's state at once."""
        for name, rows in other._rows.items():
            self.put(name, rows)
            self.startups.pop(name, None)
        self._rows |= other._rows
        self._changed()

    def cell(self, name: str, mesh: Mesh | None) -> ArrayRows | StageRows:
        """Returns the holder of a dense value, placed on the mesh or on the host.

        A step replaces its array.
        """
        rows = self.rows(name)
        if mesh and mesh.is_partial:
            if not (isinstance(rows, StageRows) and rows.mesh == mesh):
                rows = self._rows[name] = StageRows(name, read_all(rows), mesh)
                self._changed()
            return rows
        wanted = mesh and mesh.sharding(REPLICATED)
        if not (isinstance(rows, ArrayRows) and getattr(rows.array, "sharding", None) == wanted):
            value = read_all(rows)
            rows = self._rows[name] = ArrayRows(mesh.copies(value) if mesh else value)
            self._changed()
        return rows

    def resident(self) -> dict[str, Place]:
        """Returns the place of each table that is already stored under the current placement."""
        placement = self.placement
        tables = {name: rows for name, rows in self._rows.items() if isinstance(rows, ResidentRows)}
        placed = {name: rows for name, rows in tables.items() if rows.store.placement == placement}
        return {name: rows.place for name, rows in placed.items() if not rows.ending}

    def store(self, group: TableGroup, needed: Iterable[str], mesh: Mesh) -> RowStore:
        """Returns the group's store.

        Unless one already holds all the `needed` state, it builds one from the current values.
        """
        held = [self._rows[name] for name in needed]
        stores = {rows.store if isinstance(rows, ResidentRows) else None for rows in held}
        store = stores.pop()
        wanted = group, mesh, self.placement
        if stores or store is None or (store.group, store.mesh, store.placement) != wanted:
            if any(isinstance(rows, ResidentRows) for rows in held):
                merge_copies(self)
            store = RowStore(group, mesh, self.placement)
            fill(store, self._rows)
            self._rows.update(store.residents())
            self._changed()
        return store

    def settle(self, graph: Graph) -> None:
        """Moves all of a program's tables into the groups that it reads them from."""
        lookups = [op.output for op in graph.of_kind("embedding")]
        for group in plan_step(graph, lookups, self.resident(), self.placement.cluster(graph)).groups:
            self.store(group.group, group.state, self.placement.mesh(graph, group.group.stage))

    def _changed(self) -> None:
        self.version += 1
        self.bindings.clear()


def merge_copies(scope: Scope) -> None:
    """Merges what the workers have trained, in geo training. All workers must call it."""
    if scope.rounds:
        scope.rounds.agree()


def _name(variable: Variable | str) -> str:
    return variable if isinstance(variable, str) else variable.name


_DEFAULT_SCOPE = Scope()
_latest: weakref.ref[Scope] | None = None
_scope = ContextVar("scope", default=_DEFAULT_SCOPE)


def latest_scope() -> Scope | None:
    """Returns the scope in which a program was last made ready to train."""
    return _latest() if _latest else None


def global_scope() -> Scope:
    """Returns the scope that is used where none is given."""
    return _scope.get()


def scope_of(program: Program, chosen: Scope | None) -> Scope:
    return program.scope or chosen or global_scope()


@contextlib.contextmanager
def scope_guard(scope: Scope) -> Iterator[None]:
    """Makes this the global scope within the block."""
    token = _scope.set(scope)
    try:
        yield
    finally:
        _scope.reset(token)
