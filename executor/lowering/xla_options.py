"""Chooses the XLA options that a step is compiled with."""

import functools
import math
from platform import machine

import jax

from slotgraph.executor.kernels.choice import choose_kernels
from slotgraph.executor.kernels.xla import XlaKernels
from slotgraph.graph.plans.buffers import Capacities, value_buffer
from slotgraph.graph.plans.step import StepPlan

# On x86-64, XLA's default library is faster for small matrix products. From this many multiplications up, its
# older one, from oneDNN, saves about a tenth of a step.
_LARGE_PRODUCT = 1 << 24
OLDER_PRODUCTS: dict[str, str | bool] = {"xla_cpu_experimental_ynn_fusion_type": ""}
# Up to this many values, waking XLA's threads for a loop takes longer than the loop.
_SMALL_VALUE = 1 << 19


@functools.cache
def can_choose_library() -> bool:
    if jax.default_backend() != "cpu" or machine() != "x86_64":
        return False
    try:
        jax.jit(lambda: 0).lower().compile(OLDER_PRODUCTS)
    except jax.errors.JaxRuntimeError:  # the option is experimental, so a later XLA may not know it
        return False
    return True


def _wants_older_products(plan: StepPlan, capacities: Capacities, is_plain: bool) -> bool:
    if plan.product_dtype == "bfloat16":  # only the default library has bfloat16 products
        return False
    products = (
        math.prod(value_buffer(op.type, capacities).shape) * plan.graph.types[op.inputs[0]].shape[-1]
        for op in plan.dense_ops
        if op.kind == "matmul" or (op.kind == "layer" and is_plain)
    )
    return max(products, default=0) >= _LARGE_PRODUCT and can_choose_library()


def _is_small(plan: StepPlan, capacities: Capacities) -> bool:
    ops = (*plan.dense_ops, *(pull.op for pull in plan.pulls))
    types = (*(type for op in ops for type in op.types), *plan.dense_state.values())
    return all(math.prod(value_buffer(type, capacities).shape) <= _SMALL_VALUE for type in types)


def compiler_options(plan: StepPlan, capacities: Capacities, platform: str) -> dict[str, str | bool] | None:
    if platform == "gpu":
        # Otherwise autotuning would choose kernels by their timings.
        return {"xla_gpu_deterministic_ops": True}
    if platform != "cpu":
        return None
    is_plain = isinstance(choose_kernels(), XlaKernels)
    options = dict(OLDER_PRODUCTS) if _wants_older_products(plan, capacities, is_plain) else {}
    disabled = ["cse_barrier_expander"]  # this pass would drop our barriers before fusion
    if not is_plain and _is_small(plan, capacities):
        disabled.append("cpu-parallel-task-assigner")
    return options | {"xla_disable_hlo_passes": ",".join(disabled)}
