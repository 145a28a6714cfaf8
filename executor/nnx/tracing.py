"""Traces a function to a flat list of JAX primitives, and finds each value's batch axis.

The function is traced for two batch sizes. An axis that differs between the traces is the batch's, and any
other difference means that its result for one example depends on the size of its batch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from slotgraph.graph.errors import ProgramError
from slotgraph.graph.plans.buffers import DEVICE_DTYPES
from slotgraph.graph.types import TensorType

_BATCH_SIZES = (101, 103)
_CALLS = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "remat2": "jaxpr",
    "checkpoint": "jaxpr",
}


class ExampleShape(NamedTuple):
    """A value's shape for a batch of one example."""

    sizes: tuple[int, ...]
    batch_axis: int | None
    dtype: Any


class Traced(NamedTuple):
    """A value that is computed when the program runs, as opposed to a NumPy array that is known now."""

    number: int
    aval: Any


Operand = Traced | np.ndarray


class Equation(NamedTuple):
    """One JAX primitive, with its operands and results."""

    name: str
    params: dict[str, Any]
    operands: list[Operand]
    results: list[Traced]


def _rule_source(equation: Any) -> str:
    """Returns the name and the file of a function that has a custom derivative rule."""
    return str(equation.params["call_jaxpr"].jaxpr.debug_info.func_src_info)


class _Flattener:
    """Inlines a jaxpr's nested calls into one list of primitives."""

    def __init__(self) -> None:
        self.steps: list[Equation] = []
        self._numbers = count()

    def slots(self, variables: Sequence[Any]) -> list[Traced]:
        return [Traced(next(self._numbers), variable.aval) for variable in variables]

    def inline(self, closed: Any, arguments: Sequence[Operand]) -> list[Operand]:
        jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        known = dict(zip(jaxpr.constvars, map(_known, constants), strict=True))
        known |= dict(zip(jaxpr.invars, arguments, strict=True))

        def read(atom: Any) -> Any:
            return np.asarray(atom.val, atom.aval.dtype) if hasattr(atom, "val") else known[atom]

        for equation in jaxpr.eqns:
            results = self._equation(equation, [read(atom) for atom in equation.invars])
            known.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _equation(self, equation: Any, operands: list[Operand]) -> Sequence[Operand]:
        name = equation.primitive.name
        if name == "custom_jvp_call":
            # JAX's own derivative rules agree with their functions, so they can be dropped. A user's may not.
            source = _rule_source(equation)
            if str(Path(jax.__file__).parent) not in source:
                raise ProgramError(f"its custom_jvp rule for {source} cannot be stored in a program")
            name = "relu" if source.startswith("relu at") else name  # relu's slope at 0 is not max's
        if name in _CALLS:
            return self.inline(equation.params[_CALLS[name]], operands)
        results = self.slots(equation.outvars)
        self.steps.append(
            Equation(name, {**equation.params, "primitive": equation.primitive}, operands, results)
        )
        return results


def _known(value: Any) -> np.ndarray:
    if jax.dtypes.issubdtype(getattr(value, "dtype", np.float32), jax.dtypes.prng_key):
        raise ProgramError("it draws random numbers, which only nnx.Dropout may do")
    return np.asarray(value)


@dataclass(frozen=True)
class Trace:
    """A traced function: its arguments, primitives and results."""

    arguments: list[Traced]
    steps: list[Equation]
    results: list[Operand]
    structure: Any  # of the results


def _flattened(call: Callable[..., Any], arguments: Sequence[Any]) -> Trace:
    """Traces a function for arguments of these shapes, and inlines its nested calls."""
    closed, results = jax.make_jaxpr(call, return_shape=True)(*arguments)
    flattener = _Flattener()
    slots = flattener.slots(closed.jaxpr.invars)
    outputs = flattener.inline(closed, slots)
    return Trace(slots, flattener.steps, outputs, jax.tree.structure(results))


def shapes_on_device(types: Sequence[TensorType], batch_size: Any) -> list[Any]:
    shapes = (((batch_size, *type.item_shape) if type.batched else type.shape, type.dtype) for type in types)
    return [jax.ShapeDtypeStruct(shape, DEVICE_DTYPES[dtype]) for shape, dtype in shapes]


def _alike(first: Sequence[Operand], second: Sequence[Operand]) -> bool:
    return len(first) == len(second) and all(
        isinstance(b, Traced) and a.number == b.number
        if isinstance(a, Traced)
        else not isinstance(b, Traced) and np.array_equal(a, b, equal_nan=True)
        for a, b in zip(first, second, strict=True)
    )


def _shape(first: Any, second: Any, made_by: str) -> ExampleShape:
    axes = [axis for axis, (a, b) in enumerate(zip(first.shape, second.shape, strict=True)) if a != b]
    sizes = list(first.shape)
    for axis in axes:
        sizes[axis] //= _BATCH_SIZES[0]
        if len(axes) > 1 or [first.shape[axis], second.shape[axis]] != [
            sizes[axis] * n for n in _BATCH_SIZES
        ]:
            raise ProgramError(f"its {made_by!r} mixes the examples of a batch")
    return ExampleShape(tuple(sizes), axes[0] if axes else None, first.dtype)


def trace(function: Callable[..., Any], types: Sequence[TensorType]) -> tuple[Trace, dict[int, ExampleShape]]:
    """Returns the function's trace, and each traced value's shape by its number."""
    first, second = (_flattened(function, shapes_on_device(types, size)) for size in _BATCH_SIZES)
    pairs = zip(first.arguments, second.arguments, strict=True)
    shapes = {a.number: _shape(a.aval, b.aval, "input") for a, b in pairs}
    for step, other in zip(first.steps, second.steps, strict=False):
        if step.name != other.name or not _alike(step.operands, other.operands):
            raise ProgramError(f"its {step.name!r} depends on the size of the batch, so it mixes examples")
        for a, b in zip(step.results, other.results, strict=True):
            shapes[a.number] = _shape(a.aval, b.aval, step.name)
    if not _alike(first.results, second.results):
        raise ProgramError("what it computes depends on the size of the batch")
    return first, shapes
