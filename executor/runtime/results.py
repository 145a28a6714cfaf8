"""Reading a step's results: the parts' outputs joined, without their padding, for the whole batch."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from slotgraph.executor.data.columns import Column, Ragged, concat_columns, values_of
from slotgraph.executor.inputs.routing import Routed
from slotgraph.executor.lowering.step import Arrays
from slotgraph.executor.runtime.compiled import Results, Run
from slotgraph.graph.plans.step import StepPlan, axis_of


class RowGradient(NamedTuple):
    """A table's gradient: the touched ids in increasing order, and a row for each."""

    ids: np.ndarray
    rows: np.ndarray


@dataclass
class Call:
    """Steps that go to the devices together. They have results once they have been dispatched."""

    run: Run
    steps: list["Launched"] = field(default_factory=list)
    results: Results | None = None


@dataclass(eq=False)
class Launched:
    """A step that the devices may still be working on."""

    plan: StepPlan
    routed: Routed
    call: Call
    number: int  # in its call
    global_step: tuple[int, int]  # the steps and examples before it
    outputs: list[Arrays] = field(default_factory=list)  # of each micro-batch, once it has been waited for

    @property
    def global_step_after(self) -> tuple[int, int]:
        return self.global_step[0] + 1, self.global_step[1] + self.routed.size

    def rows(self, name: str) -> np.ndarray:
        """It may be a view."""
        plan, counts, type = self.plan, self.routed.counts, self.plan.graph.types[name]
        if name not in self.outputs[0]:
            if self.routed.shown:
                return values_of(concat_columns(name, [each[f"values/{name}"] for each in self.routed.shown]))
            batch, host = self.routed.batch, self.routed.host
            return host.values[name][slice(*host.rows(type, batch.start, batch.stop))]
        values = [np.asarray(outputs[name]) for outputs in self.outputs]
        if not type.batched:
            if len(values) == 1 or not type.is_float:
                return values[0]
            summed = plan.graph.producers[name].kind == "gradient"
            shares = np.ones(len(values)) if summed else counts[..., 0].sum(0) / self.routed.size
            return np.asarray(np.tensordot(shares, np.array(values), 1), np.float32)
        real = counts[..., plan.batch_axes.index(axis_of(type))]
        if not plan.split:
            return values[0][: real[0, 0]]
        by_device = [each.reshape(plan.devices, -1, *type.item_shape) for each in values]
        return np.concatenate(
            [by_device[number][device, :count] for (device, number), count in np.ndenumerate(real)]
        )

    def column(self, name: str) -> Column:
        """The user's to keep, whatever later steps do."""
        type, rows, batch = self.plan.graph.types[name], self.rows(name), self.routed.batch
        rows = rows.astype(type.dtype if rows.dtype == np.int32 else rows.dtype)
        if type.sequence and self.routed.shown:
            return Ragged.from_lengths(
                rows, np.concatenate([each[f"lengths/{name}"] for each in self.routed.shown])
            )
        return self.routed.host.column(rows, type, batch.start, batch.stop)

    def row_gradient(self, name: str) -> RowGradient:
        table = self.plan.table_gradients[name]
        type = self.plan.graph.types[table]
        dtype = np.uint64 if type.keyed else np.int64
        if table not in self.plan.touching:
            return RowGradient(np.zeros(0, dtype), np.zeros((0, type.shape[1]), np.float32))
        unique_rows, table_slice = (
            self.routed.unique_rows[self.plan.touching[table]],
            self.plan.layout[table].table_slice,
        )
        gradients = np.asarray(self.outputs[0][name]).reshape(len(unique_rows), -1, type.shape[1])
        own = [np.flatnonzero(keys.slices == table_slice) for keys in unique_rows]
        ids = np.concatenate([keys.ids[at] for keys, at in zip(unique_rows, own, strict=True)])
        rows = np.concatenate([each[at] for each, at in zip(gradients, own, strict=True)])
        order = np.argsort(ids)
        return RowGradient(ids[order].astype(dtype), rows[order])
