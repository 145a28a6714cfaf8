"""Several steps in one call.

A small step costs less than handing it from thread to thread. A large one's temporaries are new memory in
each call, and touching that can take as long as the step.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from slotgraph.executor.kernels.interface import Kernels
from slotgraph.executor.lowering.updates import Arrays
from slotgraph.executor.system.pages import aligned_array
from slotgraph.graph.plans.buffers import Buffer, BufferPlan
from slotgraph.graph.plans.step import BATCH_AXIS

MOST_STEPS = 16
_MOST_EXAMPLES, _MOST_BYTES = 8192, 48 << 20


def steps_per_call(buffers: BufferPlan, examples: int) -> int:
    size = buffers.bytes_by_use["inputs"] + buffers.bytes_by_use["outputs"]
    return max(min(MOST_STEPS, _MOST_EXAMPLES // examples, _MOST_BYTES // size), 1)


class Stack:
    """Room for the inputs of as many steps as one call takes."""

    def __init__(self, buffers: BufferPlan, capacities: dict[str, int]) -> None:
        self.capacities, self.most, self.filled = (
            capacities,
            steps_per_call(buffers, capacities[BATCH_AXIS]),
            0,
        )
        self.arrays = {
            name: aligned_array((self.most, *shape), dtype, np.empty)
            for name, (shape, dtype) in buffers.inputs.items()
        }

    def next(self, name: str, steps: int) -> np.ndarray:
        """An input of the steps after those that are filled."""
        return self.arrays[name][self.filled : self.filled + steps]


class StackedSteps(NamedTuple):
    stack: Stack
    first: int
    steps: int = 1


def repeated(
    step: Callable[..., Any], outputs: Mapping[str, Buffer], most: int, kernels: Kernels
) -> Callable[..., Any]:
    """The same step on a range of stacked inputs. Its outputs, and its flags, are stacked too.

    The range is not compiled in, so results don't depend on how steps fall into calls.
    """

    def steps(updated: Arrays, read: Arrays, given: tuple[Arrays, jax.Array], all_finite: jax.Array) -> Any:
        inputs, (start, stop) = given

        def body(at: jax.Array, carried: Any) -> Any:
            updated, stacked, all_finite = carried
            its_inputs = dict(zip(inputs, kernels.unstack(list(inputs.values()), at), strict=True))
            updated, own, all_finite = step(updated, read, its_inputs, all_finite)
            stacked = jax.tree.map(lambda every, one: every.at[at].set(one), stacked, (own, all_finite))
            return updated, stacked, all_finite

        empty = {name: jnp.zeros((most, *shape), dtype) for name, (shape, dtype) in outputs.items()}
        return jax.lax.fori_loop(start, stop, body, (updated, (empty, jnp.zeros(most, bool)), all_finite))

    return steps
