"""Ops that work element by element, with NumPy's broadcasting around the batch axis."""

import math
from collections.abc import Callable
from itertools import zip_longest
from typing import Any

import numpy as np

from slotgraph.graph.backend import Array, Backend
from slotgraph.graph.opdef import declare, define, expect, expect_float
from slotgraph.graph.ops.inputs import constant_in
from slotgraph.graph.program import apply, program_of, variables
from slotgraph.graph.types import BATCH, TensorType, dtype_name
from slotgraph.graph.variable import Variable

Operand = Variable | float | np.ndarray


def broadcast(*types: TensorType, dtype: str) -> TensorType:
    rank = max(len(type.shape) for type in types)
    batched = [type for type in types if type.batched]
    expect(
        len({type.sequence for type in batched}) <= 1,
        "the operands' rows count different things; pool a variable-length one, use sequence_expand, "
        "or declare slots of equal lengths with aligned_with",
    )
    expect(
        all(len(type.shape) == rank for type in batched),
        "the batch axes would not line up; reshape the operands to the same number of axes",
    )
    shape = []
    for sizes in zip_longest(*(type.shape[::-1] for type in types), fillvalue=1):
        larger = set(sizes) - {1}
        expect(len(larger) <= 1, "the shapes do not broadcast")
        shape.append(larger.pop() if larger else 1)
    return TensorType(tuple(shape[::-1]), dtype, batched[0].sequence if BATCH in shape else None)


def _type_rule(accepts: str, gives: str | None) -> Callable[..., TensorType]:
    def infer(*types: TensorType) -> TensorType:
        dtype = types[0].dtype
        expect(all(type.dtype == dtype for type in types), "the dtypes differ; convert one with cast()")
        if accepts == "float":
            expect_float(*types)
        elif accepts != "any":
            expect(
                (dtype == "bool") == (accepts == "bool"), f"it takes {accepts} values; convert with cast()"
            )
        return broadcast(*types, dtype=gives or dtype)

    return infer


def as_variables(*operands: Operand) -> list[Variable]:
    """Plain operands become constants of the variables' dtype; a float among them makes all float32."""
    program = program_of(*operands)
    plain = [operand for operand in operands if not isinstance(operand, Variable)]
    given = [operand for operand in operands if isinstance(operand, Variable)]
    floats = any(np.asarray(value).dtype.kind == "f" for value in plain)
    dtype = "float32" if floats else given[0].dtype if given else None
    return [
        (cast(operand, "float32") if floats else operand)
        if isinstance(operand, Variable)
        else constant_in(program, operand, dtype)
        for operand in operands
    ]


def _unary(
    kind: str, doc: str, compute: Callable[..., Array], accepts: str = "float", **traits: Any
) -> Callable[[Variable], Variable]:
    declare(kind, _type_rule(accepts, None), compute=compute, **traits)

    def build(x: Variable) -> Variable:
        return apply(kind, x)

    build.__name__ = build.__qualname__ = kind
    build.__doc__ = doc
    return build


def _binary(
    kind: str, doc: str, accepts: str = "numeric", gives: str | None = None
) -> Callable[[Operand, Operand], Variable]:
    declare(kind, _type_rule(accepts, gives), compute=lambda b, x, y: getattr(b.xp, kind)(x, y))

    def build(x: Operand, y: Operand) -> Variable:
        operands = as_variables(x, y)
        if accepts == "float":
            operands = [cast(operand, "float32") for operand in operands]
        return apply(kind, *operands)

    build.__name__ = build.__qualname__ = kind
    build.__doc__ = doc
    return build


def _gelu(backend: Backend, x: Array) -> Array:
    return 0.5 * x * (1 + backend.xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


# relu is written so that a NaN passes through it, and its slope at 0 is 0.
relu = _unary("relu", "max(x, 0).", lambda b, x: b.xp.where(x <= 0, 0, x))
sigmoid = _unary("sigmoid", "1 / (1 + exp(-x)).", lambda b, x: b.sigmoid(x))
tanh = _unary("tanh", "The hyperbolic tangent.", lambda b, x: b.xp.tanh(x))
softsign = _unary("softsign", "x / (1 + |x|).", lambda b, x: x / (1 + abs(x)))
softplus = _unary("softplus", "log(1 + exp(x)).", lambda b, x: b.xp.logaddexp(x, 0))
silu = _unary("silu", "x * sigmoid(x).", lambda b, x: x * b.sigmoid(x))
gelu = _unary("gelu", "The Gaussian error linear unit, in its tanh form.", _gelu)
exp = _unary("exp", "e to the power x.", lambda b, x: b.xp.exp(x))
log = _unary("log", "The natural logarithm.", lambda b, x: b.xp.log(x))
log1p = _unary("log1p", "log(1 + x).", lambda b, x: b.xp.log1p(x))
sqrt = _unary("sqrt", "The square root.", lambda b, x: b.xp.sqrt(x))
square = _unary("square", "x * x.", lambda b, x: x * x, "numeric")
absolute = _unary("absolute", "|x|.", lambda b, x: abs(x), "numeric")
negative = _unary("negative", "-x.", lambda b, x: -x, "numeric")
logical_not = _unary("logical_not", "~x.", lambda b, x: ~x, "bool")
identity = _unary("identity", "x itself.", lambda b, x: x, "any")
stop_gradient = _unary(
    "stop_gradient",
    "x, as a constant to the gradient.",
    lambda b, x: b.stop_gradient(x),
    differentiable=False,
)

add = _binary("add", "x + y.")
subtract = _binary("subtract", "x - y.")
multiply = _binary("multiply", "x * y.")
divide = _binary("divide", "x / y, in float32.", "float")
power = _binary("power", "x ** y, in float32.", "float")
floor_divide = _binary("floor_divide", "x // y.")
remainder = _binary("remainder", "x % y, with the sign of y.")
maximum = _binary("maximum", "The larger of x and y, element by element.")
minimum = _binary("minimum", "The smaller of x and y, element by element.")
less = _binary("less", "x < y.", gives="bool")
less_equal = _binary("less_equal", "x <= y.", gives="bool")
equal = _binary("equal", "Whether x and y are equal, element by element.", "any", "bool")
logical_and = _binary("logical_and", "x & y.", "bool")
logical_or = _binary("logical_or", "x | y.", "bool")


@define("cast", lambda x, *, dtype: x.with_dtype(dtype))
def _cast(backend: Backend, x: Array, *, dtype: str) -> Array:
    if dtype in ("int64", "uint64") and backend.input_types[0].dtype != "bool":
        limits = np.iinfo(dtype)
        backend.check(lambda: (x >= limits.min) & (x <= limits.max), x, f"it is cast to {dtype}")
    return x.astype(backend.dtype(dtype))


def cast(x: Variable, dtype: Any) -> Variable:
    """Convert to float32, int64, uint64 or bool."""
    variables("cast", x)
    return x if x.dtype == dtype_name(dtype) else apply("cast", x, dtype=dtype_name(dtype))


def _where_type(condition: TensorType, x: TensorType, y: TensorType) -> TensorType:
    expect(condition.dtype == "bool", "the condition must be bool")
    expect(x.dtype == y.dtype, "the dtypes differ; convert one with cast()")
    return broadcast(condition, x, y, dtype=x.dtype)


declare("where", _where_type, compute=lambda b, condition, x, y: b.xp.where(condition, x, y))


def where(condition: Variable, x: Operand, y: Operand) -> Variable:
    """x where the condition holds, and y elsewhere."""
    if not isinstance(x, Variable) and not isinstance(y, Variable):
        x = constant_in(program_of(condition), x, "float32" if np.asarray(y).dtype.kind == "f" else None)
    return apply("where", condition, *as_variables(x, y))


def clip(x: Variable, min: float | None = None, max: float | None = None) -> Variable:
    """Limit x to a range."""
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)
