"""Scopes: the values of programs' state, by name."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np

from slotgraph.executor.metrics import Accumulator
from slotgraph.executor.tables.store import ArrayRows, ResidentRows, Rows, RowStore, read_all
from slotgraph.graph.errors import ProgramError, suggestion
from slotgraph.graph.ir import Graph
from slotgraph.graph.plans.layout import Place, TableGroup
from slotgraph.graph.program import Program
from slotgraph.graph.variable import Variable


class Scope:
    """Parameters, optimizer state and running metrics. Programs that use the same names share them."""

    def __init__(self) -> None:
        self.version = 0  # changes whenever state is replaced or moved, other than by a step
        self.training_metrics: dict[str, Accumulator] = {}
        self.evaluation_metrics: dict[str, Accumulator] = {}
        # Padded sizes decide the order of some sums, so exact resumption needs them. By step and batch size.
        self.capacities: dict[str, dict[int, dict[str, int]]] = {}
        self.trainable: list[Program] = []  # those that the last startup program or load was for
        self.startups: dict[str, list[object]] = {}  # the programs that have initialised each name, in order
        self.bindings: weakref.WeakKeyDictionary[Graph, dict[Any, Any]] = (
            weakref.WeakKeyDictionary()
        )  # steps, with their state
        self._rows: dict[str, Rows] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._rows

    def names(self) -> list[str]:
        """The names of all the state held."""
        return list(self._rows)

    def get(self, variable: Variable | str) -> np.ndarray:
        """A copy of a parameter, a table or optimizer state."""
        return read_all(self.rows(_name(variable)))

    def set(self, variable: Variable | str, value: Any) -> None:
        """Replace a value that a startup program or `load` has given, with an array of the same shape."""
        name = _name(variable)
        old = self.rows(name)
        array = np.array(value, old.dtype, order="C")
        if array.shape != old.shape:
            raise ProgramError(f"{name!r} has shape {list(old.shape)}, not {list(array.shape)}")
        if not np.isfinite(array).all():
            raise ProgramError(f"the value for {name!r} holds a NaN or an infinity")
        self.put(name, ArrayRows(array))

    def reset_metrics(self) -> None:
        """Start afresh the metrics that `Executor.run` accumulates."""
        self.training_metrics.clear()
        self.evaluation_metrics.clear()

    def rows(self, name: str, shape: tuple[int, ...] | None = None) -> Rows:
        """`shape` is the one that a program expects."""
        if name not in self._rows:
            raise ProgramError(
                f"{name!r} has no value yet: run the startup program (after minimize, which adds to it), "
                f"or load saved state{suggestion(name, self._rows) if shape is None else ''}"
            )
        if shape is not None and self._rows[name].shape != shape:
            raise ProgramError(
                f"{name!r} has shape {list(shape)} in this program, but {list(self._rows[name].shape)} in "
                "the scope; run this program's startup program, or give it a Scope of its own"
            )
        return self._rows[name]

    def put(self, name: str, rows: Rows) -> None:
        self._rows[name] = rows
        self._changed()

    def ready_to_train(self, programs: list[Program]) -> None:
        global _latest
        self.trainable, _latest = programs, weakref.ref(self)

    def adopt(self, other: "Scope") -> None:
        """Take over all of another scope's state at once."""
        self._rows |= other._rows
        for name in other._rows:
            self.startups.pop(name, None)
        self._changed()

    def cell(self, name: str, *, on_device: bool = True) -> ArrayRows:
        """The holder of a dense value. A step replaces its array."""
        rows = self.rows(name)
        if not (isinstance(rows, ArrayRows) and isinstance(rows.array, jax.Array) == on_device):
            value = read_all(rows)
            rows = self._rows[name] = ArrayRows(
                jax.device_put(value, may_alias=False) if on_device else value
            )
            self._changed()
        return rows

    def resident(self) -> dict[str, Place]:
        return {name: rows.place for name, rows in self._rows.items() if isinstance(rows, ResidentRows)}

    def store(self, group: TableGroup, needed: Iterable[str]) -> RowStore:
        """The group's store, built from wherever its tables are now unless the needed ones are all in it."""
        held = [self._rows[name] for name in needed]
        stores = {rows.store if isinstance(rows, ResidentRows) else None for rows in held}
        store = stores.pop()
        if stores or store is None or store.group != group:
            store = RowStore(group, self._rows)
            self._rows.update({name: ResidentRows(store, place) for name, place in group.places.items()})
            self._changed()
        return store

    def _changed(self) -> None:
        self.version += 1
        self.bindings.clear()


def _name(variable: Variable | str) -> str:
    return variable if isinstance(variable, str) else variable.name


_DEFAULT_SCOPE = Scope()
_latest: weakref.ref[Scope] | None = None
_scope = ContextVar("scope", default=_DEFAULT_SCOPE)


def latest_scope() -> Scope | None:
    """The scope in which a program was last made ready to train."""
    return _latest() if _latest else None


def global_scope() -> Scope:
    """The scope that is used where none is given."""
    return _scope.get()


def scope_of(program: Program, chosen: Scope | None) -> Scope:
    return program.scope or chosen or global_scope()


@contextlib.contextmanager
def scope_guard(scope: Scope) -> Iterator[None]:
    """Within the block, this is the global scope."""
    token = _scope.set(scope)
    try:
        yield
    finally:
        _scope.reset(token)
