"""Reads a step's results for the whole batch, by joining the parts' outputs and removing their padding."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from slotgraph.executor.data.columns import Batch, Column, Ragged, concat_columns, values_of
from slotgraph.executor.inputs.window import DeviceInputs
from slotgraph.executor.lowering.updates import Arrays
from slotgraph.executor.runtime.compiled import Results
from slotgraph.graph.plans.step import StepPlan, axis_of


class RowGradient(NamedTuple):
    """A table's gradient: the touched ids in increasing order, and a row for each."""

    ids: np.ndarray
    rows: np.ndarray


@dataclass(eq=False)
class StepResult:
    """One step of a window that has been launched."""

    plan: StepPlan
    window: DeviceInputs
    step: int  # its index among the window's inputs
    size: int  # the number of examples that the mesh takes
    job_size: int  # the size of the whole job's batch; in geo training, `size` is one worker's share of it
    results: Results
    global_step: tuple[int, int]  # the steps and examples before it
    outputs: list[Arrays] = field(default_factory=list)  # of each micro-batch, once it has been waited for

    @property
    def batch(self) -> Batch:
        return self.window.inputs.batches[self.step].batch

    def rows(self, name: str) -> np.ndarray:
        """Returns a value for the whole batch, without padding. It may be a view, so copy it to keep it."""
        plan, counts, type = self.plan, self.window.inputs.counts[self.step], self.plan.graph.types[name]
        if name not in self.outputs[0]:
            if self.window.inputs.headers:
                columns = [each[f"values/{self.step}/{name}"] for each in self.window.inputs.headers]
                return values_of(concat_columns(name, columns))
            batch, host = self.window.inputs.batches[self.step]
            return host.values[name][slice(*host.rows(type, batch.start, batch.stop))]
        values = [np.asarray(outputs[name]) for outputs in self.outputs]
        if not type.batched:
            if len(values) == 1 or not type.is_float:
                return values[0]
            summed = plan.graph.producers[name].kind == "gradient"
            shares = np.ones(len(values)) if summed else counts[..., 0].sum(0) / max(self.size, 1)
            return np.asarray(np.tensordot(shares, np.array(values), 1), np.float32)
        real = counts[..., plan.batch_axes.index(axis_of(type))]
        if not plan.split:
            return values[0][: real[0, 0]]
        by_device = [each.reshape(plan.devices, -1, *type.item_shape) for each in values]
        parts = [by_device[number][device, :count] for (device, number), count in np.ndenumerate(real)]
        return np.concatenate(parts)

    def column(self, name: str) -> Column:
        """Returns a value as users get it: a copy, in its declared type."""
        type, rows, batch = self.plan.graph.types[name], self.rows(name), self.batch
        rows = rows.astype(type.dtype if rows.dtype == np.int32 else rows.dtype)
        if type.sequence and self.window.inputs.headers:
            lengths = [each[f"lengths/{self.step}/{name}"] for each in self.window.inputs.headers]
            return Ragged.from_lengths(rows, np.concatenate(lengths))
        return self.window.inputs.batches[self.step].host.column(rows, type, batch.start, batch.stop)

    def row_gradient(self, name: str) -> RowGradient:
        table = self.plan.table_gradients[name]
        type = self.plan.graph.types[table]
        dtype = np.uint64 if type.keyed else np.int64
        if table not in self.plan.touching:
            return RowGradient(np.zeros(0, dtype), np.zeros((0, type.shape[1]), np.float32))
        trained = self.window.gradient_keys[self.plan.touching[table]][self.step - self.window.first]
        table_slice = self.plan.layout[table].table_slice
        gradients = np.asarray(self.outputs[0][name]).reshape(len(trained), -1, type.shape[1])
        own = [np.flatnonzero(keys.slices == table_slice) for keys in trained]
        ids = np.concatenate([keys.ids[at] for keys, at in zip(trained, own, strict=True)])
        rows = np.concatenate([each[at] for each, at in zip(gradients, own, strict=True)])
        order = np.argsort(ids)
        return RowGradient(ids[order].astype(dtype), rows[order])
