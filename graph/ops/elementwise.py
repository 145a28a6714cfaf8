"""Ops that work element by element, with NumPy's broadcasting around the batch axis."""

import math
from collections.abc import Callable
from itertools import zip_longest
from typing import Any

import numpy as np

from slotgraph.graph.backend import Array, Backend
from slotgraph.graph.opdef import declare, define, expect, expect_float
from slotgraph.graph.types import BATCH, TensorType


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


def _unary(kind: str, compute: Callable[..., Array], accepts: str = "float", **traits: Any) -> None:
    declare(kind, _type_rule(accepts, None), compute=compute, elementwise=True, **traits)


def _binary(kind: str, accepts: str = "numeric", gives: str | None = None) -> None:
    declare(
        kind, _type_rule(accepts, gives), compute=lambda b, x, y: getattr(b.xp, kind)(x, y), elementwise=True
    )


def _gelu(backend: Backend, x: Array) -> Array:
    return 0.5 * x * (1 + backend.xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


# relu is written so that a NaN passes through it, and its slope at 0 is 0.
_unary("relu", lambda b, x: b.xp.where(x <= 0, 0, x))
_unary("sigmoid", lambda b, x: b.sigmoid(x))
_unary("tanh", lambda b, x: b.xp.tanh(x))
_unary("softsign", lambda b, x: x / (1 + abs(x)))
_unary("softplus", lambda b, x: b.softplus(x))
_unary("silu", lambda b, x: x * b.sigmoid(x))
_unary("gelu", _gelu)
_unary("erf", lambda b, x: b.erf(x))
_unary("exp", lambda b, x: b.xp.exp(x))
_unary("log", lambda b, x: b.xp.log(x))
_unary("log1p", lambda b, x: b.xp.log1p(x))
_unary("sqrt", lambda b, x: b.xp.sqrt(x))
_unary("square", lambda b, x: x * x, "numeric")
_unary("absolute", lambda b, x: abs(x), "numeric")
_unary("negative", lambda b, x: -x, "numeric")
_unary("logical_not", lambda b, x: ~x, "bool")
_unary("identity", lambda b, x: x, "any")
_unary("stop_gradient", lambda b, x: b.stop_gradient(x), differentiable=False)
_binary("add")
_binary("subtract")
_binary("multiply")
_binary("divide", "float")
_binary("power", "float")
_binary("floor_divide")
_binary("remainder")
_binary("maximum")
_binary("minimum")
_binary("less", gives="bool")
_binary("less_equal", gives="bool")
_binary("equal", "any", "bool")
_binary("logical_and", "bool")
_binary("logical_or", "bool")


@define("cast", lambda x, *, dtype: x.with_dtype(dtype), elementwise=True)
def _cast(backend: Backend, x: Array, *, dtype: str) -> Array:
    if dtype in ("int64", "uint64") and backend.input_types[0].dtype != "bool":
        limits = np.iinfo(dtype)
        backend.check(lambda: (x >= limits.min) & (x <= limits.max), x, f"it is cast to {dtype}")
    return x.astype(backend.dtype(dtype))


def _where_type(condition: TensorType, x: TensorType, y: TensorType) -> TensorType:
    expect(condition.dtype == "bool", "the condition must be bool")
    expect(x.dtype == y.dtype, "the dtypes differ; convert one with cast()")
    return broadcast(condition, x, y, dtype=x.dtype)


declare(
    "where", _where_type, compute=lambda b, condition, x, y: b.xp.where(condition, x, y), elementwise=True
)
