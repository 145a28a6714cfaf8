"""A window of steps as one JAX function.

A small step costs less than handing it from thread to thread. A large step's temporaries are new memory in
each call, and touching that can take as long as the step. So one call runs several steps.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from slotgraph.executor.kernels import Kernels
from slotgraph.executor.kernels.cpu import NativeKernels
from slotgraph.executor.lowering.packing import Packing
from slotgraph.executor.lowering.step import lower_step
from slotgraph.executor.lowering.updates import Arrays
from slotgraph.graph.plans.buffers import COUNTS, Buffer
from slotgraph.graph.plans.step import StepPlan


def _stacked(plan: StepPlan, name: str, buffer: Buffer, steps: int) -> Array:
    """Returns zeros to hold an output for every step, with room for all devices' rows if it has rows."""
    table, shape = plan.table_gradients.get(name), buffer.shape
    if plan.touching[table].group.sharded if table else plan.graph.types[name].batched:
        shape = (plan.devices * shape[0], *shape[1:])
    return jnp.zeros((steps, *shape), buffer.dtype)


def lower_window(
    plan: StepPlan, packing: Packing, kernels: Kernels, *, publishing: bool, looping: bool
) -> Callable[..., Any]:
    """Returns a window of steps as a JAX function.

    It maps `(state to update, state to read, packed inputs, [first, stop], all_finite)` to the new state,
    each step's outputs and all-finite flag, and the last flag. The range of steps is not compiled in, so
    results don't depend on where windows end.

    A `publishing` step hands the host its outputs before its update, so that the two overlap. Without
    `looping`, the function runs only the first step, and returns only its outputs.
    """
    step, buffers = lower_step(plan, kernels), packing.buffers

    def window(updated: Arrays, read: Arrays, packed: Array, steps: Array, all_finite: Array) -> Any:
        def publish(inputs: Arrays, outputs: Arrays, all_finite: Array) -> Array:
            # The host may refill `packed` once it has mail, so the inputs must have been read by then.
            values = [all_finite, *map(outputs.__getitem__, buffers.outputs), inputs[COUNTS]]
            return NativeKernels().publish(packed, packing.mailbox, values) if publishing else all_finite

        def body(at: Array, carried: Any) -> Any:
            updated, stacked, all_finite = carried
            inputs = packing.unpack(packed, at, kernels)
            updated, own, all_finite = step(updated, read, inputs, all_finite, publish)
            stacked = jax.tree.map(lambda every, one: every.at[at].set(one), stacked, (own, all_finite))
            return updated, stacked, all_finite

        if not looping:
            updated, own, all_finite = step(
                updated, read, packing.unpack(packed, steps[0], kernels), all_finite, publish
            )
            return updated, jax.tree.map(lambda one: one[None], (own, all_finite)), all_finite
        outputs = {name: _stacked(plan, name, each, len(packed)) for name, each in buffers.outputs.items()}
        carried = updated, (outputs, jnp.zeros(len(packed), bool)), all_finite
        return jax.lax.fori_loop(steps[0], steps[1], body, carried)

    return window
