"""Adds a pure JAX function to a program: as our own ops if they can express it, or else as StableHLO."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from slotgraph.executor.nnx.primitives import ir_dtype
from slotgraph.executor.nnx.tracing import shapes_on_device, trace
from slotgraph.executor.nnx.translation import add_trace
from slotgraph.executor.system import exported_functions
from slotgraph.graph.errors import ProgramError
from slotgraph.graph.program import Program, Variable, program_guard, program_of, variables
from slotgraph.graph.source import fail
from slotgraph.graph.specs import ArrayData
from slotgraph.graph.types import TensorType

_PROBE_ROWS = 5


def _row_by_row(function: Callable[..., Any], types: Sequence[TensorType]) -> Callable[..., list[Any]]:
    """Wraps a function to run on one example at a time.

    Neither padding nor the way a batch is cut can then change a result.
    """

    def one(*inputs: Any) -> list[Any]:
        results = function(*(x[None] if type.batched else x for x, type in zip(inputs, types, strict=True)))
        return [each[0] for each in jax.tree.leaves(results)]

    return jax.vmap(one, tuple(0 if type.batched else None for type in types))


def _probed(function: Callable[..., Any], types: Sequence[TensorType]) -> Any:
    """Runs a function on a few made-up examples, checks that it doesn't mix them, and returns its results."""
    rng = np.random.default_rng(0)
    inputs = [
        jax.numpy.asarray(
            rng.uniform(0.1, 0.9, each.shape) if type.is_float else rng.integers(2, size=each.shape),
            each.dtype,
        )
        for type, each in zip(types, shapes_on_device(types, _PROBE_ROWS), strict=True)
    ]
    results = jax.jit(function)(*inputs)
    together = jax.tree.leaves(results)
    if not together or any(each.shape[:1] != (_PROBE_ROWS,) for each in together):
        raise ProgramError("the first axis of each result must be the batch's")
    for whole, alone in zip(together, jax.jit(_row_by_row(function, types))(*inputs), strict=True):
        if whole.shape != alone.shape or not np.allclose(whole, alone, 1e-3, 1e-5, equal_nan=True):
            raise ProgramError("it mixes the examples of a batch")
    return results


def _add_exported(
    program: Program, name: str, function: Callable[..., Any], inputs: Sequence[Variable]
) -> Any:
    types = [x.type for x in inputs]
    structure: Any
    leaves, structure = jax.tree.flatten(_probed(function, types))
    results = [(each.shape[1:], ir_dtype(each.dtype)) for each in leaves]
    arguments = shapes_on_device(types, *jax.export.symbolic_shape("batch"))
    try:
        code = exported_functions.serialized(name, _row_by_row(function, types), arguments)
    except (ValueError, NotImplementedError) as error:
        raise ProgramError(f"JAX cannot store it with its gradient: {str(error).splitlines()[0]}") from None
    stored = ArrayData.of(np.frombuffer(code, np.uint8))
    return structure.unflatten(
        program.append("jax_function", inputs, name=name, code=stored, results=results)
    )


def add_function(function: Callable[..., Any], inputs: Sequence[Variable]) -> Any:
    program, name = program_of(*variables("jax_op", *inputs)), getattr(function, "__name__", "function")
    if len({x.type.sequence for x in inputs if x.type.batched}) != 1:
        fail(f"jax_op({name}): it needs inputs with a batch axis, whose rows all count the same thing")
    try:
        traced = trace(function, [x.type for x in inputs])
        with program_guard(trial := program.clone()):  # so that a failure leaves nothing behind
            add_trace(trial, *traced, inputs)
    except ProgramError:
        try:
            return _add_exported(program, name, function, inputs)
        except ProgramError as error:
            fail(f"jax_op({name}): " + str(error).partition("\n  at ")[0])
    return add_trace(program, *traced, inputs)
