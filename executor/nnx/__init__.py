"""Flax NNX modules and JAX functions as ops. They are traced, so none of their Python is kept."""

from collections.abc import Callable
from typing import Any

from slotgraph.graph.program import Variable
from slotgraph.graph.source import fail


def flax_module(module: Any, *inputs: Variable, name: str | None = None) -> Any:
    """Adds `module(*inputs)` to the program. Returns variables, arranged as the module's results are.

    Each `nnx.Param` becomes a parameter called `NAME.PATH` that starts at the module's value; calls with
    the same `name` share them. The module itself is never changed. It must treat each example on its own.
    """
    try:
        import flax.nnx  # noqa: F401
    except ImportError:
        fail("flax_module needs Flax: pip install 'slotgraph[flax]'")
    from slotgraph.executor.nnx.modules import add_module

    return add_module(module, inputs, name)


def jax_op(function: Callable[..., Any], *inputs: Variable) -> Any:
    """Adds `function(*inputs)`, for a pure JAX function. Returns variables, arranged as its results are.

    The function must treat each example on its own. Parameters may be among the inputs, and are trained.
    """
    from slotgraph.executor.nnx.functions import add_function

    return add_function(function, inputs)
