"""Packs a step's inputs into one row of 4-byte words, since each transfer to a device has a fixed cost."""

import math
from itertools import accumulate
from typing import Any

import jax
import numpy as np
from jax import Array

from slotgraph.executor.kernels import Kernels
from slotgraph.graph.plans.buffers import Capacities, plan_buffers
from slotgraph.graph.plans.step import StepPlan

_MAILBOX_WORDS = 1 << 13


class Packing:
    """The layout of a step's inputs in the packed row. A bool takes a whole word."""

    def __init__(self, plan: StepPlan, capacities: Capacities) -> None:
        self.buffers = plan_buffers(plan, capacities)
        self._inputs = inputs = self.buffers.inputs
        self._dtypes = [np.dtype("int32" if dtype == "bool" else dtype) for _, dtype in inputs.values()]
        *self._starts, self.size = accumulate((math.prod(shape) for shape, _ in inputs.values()), initial=0)
        # A mailbox follows the inputs: a word that says if it is full, the all-finite flag, and small
        # outputs.
        sizes = [1, 1, *(math.prod(shape) for shape, _ in self.buffers.outputs.values())]
        self.mailbox: list[int] = []
        if plan.devices == 1 and plan.written and sum(sizes) <= _MAILBOX_WORDS:
            *self.mailbox, self.size = accumulate(sizes, initial=self.size)

    def views(self, packed: np.ndarray) -> dict[str, np.ndarray]:
        """Returns a view of each input across all packed rows, for the host to fill."""
        each = zip(self._inputs.items(), self._starts, self._dtypes, strict=True)
        return {
            name: packed[:, start : start + math.prod(shape)].view(dtype).reshape(len(packed), *shape)
            for (name, (shape, _)), start, dtype in each
        }

    def unpack(self, packed: Array, at: Array, kernels: Kernels) -> dict[str, Array]:
        """Returns the inputs in row `at`. It runs on the device."""
        shapes = list(map(jax.ShapeDtypeStruct, (shape for shape, _ in self._inputs.values()), self._dtypes))
        arrays = zip(self._inputs.items(), kernels.unpack(packed, at, self._starts, shapes), strict=True)
        return {name: array.astype(dtype) for (name, (_, dtype)), array in arrays}

    def read_mail(self, row: np.ndarray) -> tuple[list[dict[str, Any]], bool]:
        """Returns copies of the outputs that a step has published in its mailbox, and its all-finite flag."""
        each = zip(self.buffers.outputs.items(), self.mailbox[2:], strict=True)
        outputs = {name: np.ndarray(*buffer, row, 4 * start).copy() for (name, buffer), start in each}
        return [outputs], bool(row.view(np.uint8)[4 * self.mailbox[1]])
