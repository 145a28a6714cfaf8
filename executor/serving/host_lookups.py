"""Reads a request's embeddings from the mapped tables, for a model whose dense ops XLA runs."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from slotgraph.executor import native
from slotgraph.executor.data.columns import Ragged, values_of
from slotgraph.executor.export.native.program import describe_program, describe_table
from slotgraph.executor.export.tables import StoredTable
from slotgraph.executor.inputs.host import HostBlock
from slotgraph.executor.serving.native_scorer import naming_rows, native_scorer
from slotgraph.graph.backend import Backend, Segments
from slotgraph.graph.interpreter import interpret
from slotgraph.graph.ir import Graph, Op
from slotgraph.graph.plans.step import StepPlan


class _Indexed(NamedTuple):
    """A stored table as the reference interpreter reads it."""

    table: StoredTable

    def __getitem__(self, ids: Any) -> Any:
        rows = self.table.by_id(ids.view(np.uint64).ravel()).decoded()
        return rows.reshape(*ids.shape, rows.shape[1])


class HostLookups:
    """A plan's lookups, as a program of their own whose feeds are the host's ids and weights."""

    def __init__(self, plan: StepPlan, tables: Mapping[str, StoredTable]) -> None:
        self._pulls, types = plan.pulls, plan.graph.types
        read = dict.fromkeys(name for pull in plan.pulls for name in pull.op.inputs)
        self._tables = {name: tables[name] for name in read if name in tables}
        inputs = [Op("table" if name in tables else "feed", (), (name,), (types[name],)) for name in read]
        results = tuple(name for pull in plan.pulls for name in pull.op.outputs)
        self._graph, self._native = Graph((*inputs, *(pull.op for pull in plan.pulls)), results), None
        if results and native.core():
            program = describe_program(
                self._graph, results, dict[str, np.ndarray]().__getitem__, is_optimized=True
            )
            stored = [describe_table(*each) for each in self._tables.items()]
            self._native = native_scorer({"program": program, "tables": stored})

    def run(self, host: HostBlock, start: int, stop: int) -> dict[str, np.ndarray]:
        """Returns the lookups' outputs for some of a block's examples."""
        columns: dict[str, Any] = {}
        for op in self._graph.of_kind("feed"):
            values = host.values[op.output][slice(*host.rows(op.type, start, stop))]
            values = values.view(np.uint64) if op.type.is_integer else values.astype(np.float32, copy=False)
            columns[op.output] = host.column(values, op.type, start, stop)
        for pull in self._pulls:
            for at, (_, tables, ids, _) in enumerate(pull.slots):
                rows, type = self._tables[tables[0]].type.shape[0], self._graph.types[ids]
                if rows and (outside := values_of(columns[ids]).ravel() >= rows).any():
                    raise host.outside_table(
                        pull, at, host.rows(type, start, stop)[0] * type.item_size + int(outside.argmax())
                    )
        if self._native:
            with naming_rows(lambda row: host.block.where(start + row)):
                return {name: values_of(each) for name, each in self._native.run(columns, False).items()}
        lists = (
            (self._graph.types[name].sequence, each)
            for name, each in columns.items()
            if isinstance(each, Ragged)
        )
        backend = Backend({str(slot): Segments.from_offsets(each.offsets) for slot, each in lists})
        given = {name: values_of(each) for name, each in columns.items()}
        values = interpret(
            self._graph, given | {name: _Indexed(each) for name, each in self._tables.items()}, backend
        )
        return {name: values[name] for name in self._graph.results}
