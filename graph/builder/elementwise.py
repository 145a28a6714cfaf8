"""Builds elementwise ops and activations."""

from collections.abc import Callable

import numpy as np

from slotgraph.graph.program import (
    Operand,
    Variable,
    apply,
    as_variables,
    combine,
    constant_in,
    program_of,
    variables,
)
from slotgraph.graph.source import fail


def _unary_builder(kind: str, doc: str) -> Callable[[Variable], Variable]:
    def build(x: Variable) -> Variable:
        return apply(kind, x)

    build.__name__ = build.__qualname__ = kind
    build.__doc__ = doc
    return build


def _binary_builder(kind: str, doc: str) -> Callable[[Operand, Operand], Variable]:
    def build(x: Operand, y: Operand) -> Variable:
        return combine(kind, x, y)

    build.__name__ = build.__qualname__ = kind
    build.__doc__ = doc
    return build


relu = _unary_builder("relu", "Returns max(x, 0).")
sigmoid = _unary_builder("sigmoid", "Returns 1 / (1 + exp(-x)).")
tanh = _unary_builder("tanh", "Returns the hyperbolic tangent.")
softsign = _unary_builder("softsign", "Returns x / (1 + |x|).")
softplus = _unary_builder("softplus", "Returns log(1 + exp(x)).")
silu = _unary_builder("silu", "Returns x * sigmoid(x).")
erf = _unary_builder("erf", "Returns the error function of x.")
exp = _unary_builder("exp", "Returns e to the power x.")
log = _unary_builder("log", "Returns the natural logarithm.")
log1p = _unary_builder("log1p", "Returns log(1 + x).")
sqrt = _unary_builder("sqrt", "Returns the square root.")
square = _unary_builder("square", "Returns x * x.")
negative = _unary_builder("negative", "Returns -x.")
logical_not = _unary_builder("logical_not", "Returns ~x.")
stop_gradient = _unary_builder("stop_gradient", "Returns x, and lets no gradient flow back through it.")
add = _binary_builder("add", "Returns x + y.")
subtract = _binary_builder("subtract", "Returns x - y.")
multiply = _binary_builder("multiply", "Returns x * y.")
divide = _binary_builder("divide", "Returns x / y, in float32.")
power = _binary_builder("power", "Returns x ** y, in float32.")
maximum = _binary_builder("maximum", "Returns the larger of x and y, element by element.")
minimum = _binary_builder("minimum", "Returns the smaller of x and y, element by element.")
less = _binary_builder("less", "Returns x < y.")
less_equal = _binary_builder("less_equal", "Returns x <= y.")
equal = _binary_builder("equal", "Returns whether x and y are equal, element by element.")
logical_and = _binary_builder("logical_and", "Returns x & y.")
logical_or = _binary_builder("logical_or", "Returns x | y.")


def abs(x: Variable) -> Variable:
    """Returns the absolute value."""
    return apply("absolute", x)


def pow(x: Operand, y: Operand) -> Variable:
    """Returns x ** y, in float32."""
    return power(x, y)


def gelu(x: Variable, approximate: bool = True) -> Variable:
    """Applies the Gaussian error linear unit: the tanh approximation, or exactly if `approximate=False`."""
    return apply("gelu", x) if approximate else 0.5 * x * (1.0 + erf(x * 0.5**0.5))


def leaky_relu(x: Variable, negative_slope: float = 0.01) -> Variable:
    """Returns x where it is positive, and `negative_slope * x` elsewhere."""
    return where(variables("leaky_relu", x)[0] > 0, x, x * negative_slope)


def prelu(x: Variable, weight: Variable) -> Variable:
    """Applies a leaky ReLU with a learned slope: a single value, or one for each index of axis 1."""
    variables("prelu", x, weight)
    if weight.shape not in ((1,), x.shape[1:2]):
        fail(
            f"prelu({x.name}: {x.type}): its weight is {weight.type}, not one value or one for each of axis 1"
        )
    return where(x > 0, x, x * weight.reshape([*weight.shape, *[1] * (len(x.shape) - 2)]))


def where(condition: Variable, x: Operand, y: Operand) -> Variable:
    """Returns x where the condition holds, and y elsewhere."""
    if not isinstance(x, Variable) and not isinstance(y, Variable):
        x = constant_in(program_of(condition), x, "float32" if np.asarray(y).dtype.kind == "f" else None)
    return apply("where", condition, *as_variables(x, y))


def clip(x: Variable, min: float | None = None, max: float | None = None) -> Variable:
    """Limits x to a range."""
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)
