"""Several steps in one call.

A small step costs less than handing it from thread to thread. A large one's temporaries are new memory in
each call, and touching that can take as long as the step.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from slotgraph.executor.lowering.updates import Arrays
from slotgraph.executor.pages import aligned_array
from slotgraph.graph.plans.buffers import Buffer, BufferPlan

MOST_STEPS = 16
_MOST_EXAMPLES, _MOST_BYTES = 8192, 48 << 20


def steps_per_call(buffers: BufferPlan, examples: int) -> int:
    size = buffers.bytes_by_use["inputs"] + buffers.bytes_by_use["outputs"]
    return max(min(MOST_STEPS, _MOST_EXAMPLES // examples, _MOST_BYTES // size), 1)


def repeated(step: Callable[..., Any], outputs: Mapping[str, Buffer], most: int) -> Callable[..., Any]:
    """The same step on the first `count` of stacked inputs. Its outputs, and its flags, are stacked too.

    The count is not compiled in, so results don't depend on how steps fall into calls.
    """

    def steps(updated: Arrays, read: Arrays, given: tuple[Arrays, jax.Array], healthy: jax.Array) -> Any:
        inputs, count = given

        def body(at: jax.Array, carried: Any) -> Any:
            updated, stacked, healthy = carried
            updated, own, healthy = step(
                updated, read, {name: each[at] for name, each in inputs.items()}, healthy
            )
            stacked = jax.tree.map(lambda every, one: every.at[at].set(one), stacked, (own, healthy))
            return updated, stacked, healthy

        empty = {name: jnp.zeros((most, *shape), dtype) for name, (shape, dtype) in outputs.items()}
        return jax.lax.fori_loop(0, count, body, (updated, (empty, jnp.zeros(most, bool)), healthy))

    return steps


def stacked(
    buffers: Mapping[str, Buffer], steps: Sequence[Mapping[str, np.ndarray]], most: int
) -> tuple[dict[str, np.ndarray], np.int32]:
    arrays = {}
    for name, buffer in buffers.items():
        arrays[name] = aligned_array((most, *buffer.shape), buffer.dtype, np.empty)
        np.concatenate([inputs[name][None] for inputs in steps], out=arrays[name][: len(steps)])
    return arrays, np.int32(len(steps))
