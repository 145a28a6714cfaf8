"""A step's inputs as one row of 4-byte words, since every transfer to a device costs more than its bytes."""

import math
from itertools import accumulate

import jax
import numpy as np

from slotgraph.executor.kernels.interface import Kernels
from slotgraph.graph.plans.buffers import Capacities, plan_buffers
from slotgraph.graph.plans.step import StepPlan


class Packing:
    """Where each input lies in the row. A bool takes a whole word."""

    def __init__(self, plan: StepPlan, capacities: Capacities) -> None:
        self.buffers, self.counted_axes = plan_buffers(plan, capacities), plan.counted_axes
        self._inputs = inputs = self.buffers.inputs
        self._dtypes = [np.dtype("int32" if dtype == "bool" else dtype) for _, dtype in inputs.values()]
        *self._starts, self.size = accumulate((math.prod(shape) for shape, _ in inputs.values()), initial=0)

    def views(self, packed: np.ndarray) -> dict[str, np.ndarray]:
        """For the host to fill: each input of every row."""
        each = zip(self._inputs.items(), self._starts, self._dtypes, strict=True)
        return {
            name: packed[:, start : start + math.prod(shape)].view(dtype).reshape(len(packed), *shape)
            for (name, (shape, _)), start, dtype in each
        }

    def unpack(self, packed: jax.Array, at: jax.Array, kernels: Kernels) -> dict[str, jax.Array]:
        """On the device: the inputs in one row."""
        shapes = list(map(jax.ShapeDtypeStruct, (shape for shape, _ in self._inputs.values()), self._dtypes))
        arrays = zip(self._inputs.items(), kernels.unpack(packed, at, self._starts, shapes), strict=True)
        return {name: array.astype(dtype) for (name, (_, dtype)), array in arrays}
