"""Evaluates ops where a device or a micro-batch sees only a part of the batch."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from slotgraph.executor.distributed.mesh import AXIS
from slotgraph.executor.kernels import Kernels
from slotgraph.executor.lowering.backend import JaxBackend
from slotgraph.graph.backend import Array, Segments, WholeBatch
from slotgraph.graph.ir import Op
from slotgraph.graph.plans.step import BATCH_AXIS, StepPlan, axis_of
from slotgraph.graph.types import TensorType


def share_of_batch(totals: Array) -> Array:
    return totals[0, 0] / totals[1, 0]


@jax.custom_vjp
def _sum_for_all(x: Array) -> Array:
    """All-reduces a sum that every device uses alike. Its cotangents are equal, so they need no exchange."""
    return jax.lax.psum(x, AXIS)


_sum_for_all.defvjp(lambda x: (_sum_for_all(x), None), lambda _, own: (own * jax.lax.axis_size(AXIS),))


class SplitBackend(JaxBackend):
    """Evaluates ops on a part of the batch.

    Reductions across devices are exact, and a micro-batch's reduction estimates the whole batch's.
    The estimates' mean, weighted by the micro-batches' sizes, is the true sum or mean, so a loss that is
    linear in them is exact too. Where a result flows back into examples, it is the micro-batch's own.
    """

    def __init__(
        self,
        segments: Mapping[str, Segments],
        counts: Mapping[str, Array],
        plan: StepPlan,
        kernels: Kernels,
        totals: Array,
    ) -> None:
        super().__init__(segments, counts, plan.graph.seed, kernels, plan.product_dtype)
        self._plan, self._totals = plan, totals

    def _gated(self, x: Array) -> Array:
        """Stops the gradient on a device that has no examples, since it computes on zeros."""
        if self._plan.devices == 1:
            return x
        return jnp.where(self._counts[BATCH_AXIS] > 0, x, jax.lax.stop_gradient(x))

    def evaluate(
        self, op: Op, types: Mapping[str, TensorType], values: Mapping[str, Array]
    ) -> dict[str, Array]:
        shared = [
            name for name in op.inputs if op.type.batched and types[name].is_float and not types[name].batched
        ]
        return super().evaluate(op, types, {**values, **{name: self._gated(values[name]) for name in shared}})

    def total_count(self, x: Array, type: TensorType) -> Array:
        here, whole = self._totals[:, self._plan.batch_axes.index(axis_of(type))]
        if self._plan.microbatches > 1 and not self._plan.within_examples.isdisjoint(self.op.outputs):
            return here / share_of_batch(self._totals)
        return whole

    def whole_batch(self, x: Array, type: TensorType) -> WholeBatch:
        """Gathers a value's rows from all devices. In a pipeline, they are those of the micro-batch."""
        own = super().whole_batch(x, type)
        if self._plan.devices == 1:
            return own
        rows, real = jax.lax.all_gather((self.masked(x, type, 0), own.real), AXIS, tiled=True)
        return WholeBatch(
            self._gated(rows) if x.dtype.kind == "f" else rows, real, jax.lax.axis_index(AXIS) * len(x)
        )

    def total(self, partial: Array, how: str) -> Array:
        total: Any = partial
        if self._plan.devices > 1 and how != "sum":
            total = getattr(jax.lax.all_gather(total, AXIS), how)(0)
        elif self._plan.devices > 1:
            is_alike = total.dtype.kind == "f" and self._plan.within_examples.isdisjoint(self.op.outputs)
            total = _sum_for_all(total) if is_alike else jax.lax.psum(total, AXIS)
        if how == "sum" and self._plan.microbatches > 1:
            total = total / share_of_batch(self._totals)
        return self._gated(total) if self.op.type.batched else total
