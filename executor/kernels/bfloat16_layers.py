"""Layers whose products, forward and backward, round their operands to bfloat16 and sum in float32."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array

from slotgraph.graph.ir import Op
from slotgraph.graph.types import TensorType

_LEAST_SIZE = 16  # the fewest inputs and outputs for which a layer uses bfloat16


def is_worth_rounding(op: Op, types: Mapping[str, TensorType]) -> bool:
    return op.kind == "layer" and min(types[op.inputs[1]].shape) >= _LEAST_SIZE


def _dot(x: Array, y: Array) -> Array:
    # On a CPU, XLA has its fast product only for operands that need no transposing.
    x, y = jax.lax.optimization_barrier((x, y))
    return jnp.dot(x, y, precision=jax.lax.Precision.DEFAULT, preferred_element_type=jnp.float32)


def _forward(x: Array, weight: Array) -> tuple[Array, tuple[Array, Array]]:
    rounded = x.astype(jnp.bfloat16), weight.astype(jnp.bfloat16)
    return _dot(*rounded), rounded


def _backward(rounded: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    (x, weight), cotangent = rounded, cotangent.astype(jnp.bfloat16)
    return _dot(cotangent, weight.T), _dot(x.T, cotangent)


@jax.custom_vjp
def _product(x: Array, weight: Array) -> Array:
    return _forward(x, weight)[0]


_product.defvjp(_forward, _backward)


def bfloat16_layer(x: Array, weight: Array, *others: Array, relu: bool, parts: int = 0) -> Array:
    """Computes a dense layer with bfloat16 products.

    `others` holds the bias, if there is one, and then `parts` pieces of `x`, which are not used.
    """
    y = _product(x.reshape(-1, len(weight)), weight).reshape(*x.shape[:-1], -1)
    y = y + others[0] if len(others) > parts else y
    return jnp.where(y <= 0, 0, y) if relu else y
