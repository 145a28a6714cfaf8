"""Layers whose products, forward and backward, round their operands to bfloat16 and sum in float32."""

import jax
import jax.numpy as jnp
from jax import Array

from slotgraph.executor.kernels import Layer

_LEAST_SIZE = 16  # the fewest inputs and outputs for which a layer uses bfloat16


def is_worth_rounding(weight: Array) -> bool:
    return min(weight.shape) >= _LEAST_SIZE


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


def bfloat16_layer(layer: Layer) -> Array:
    """Computes a dense layer with bfloat16 products, through XLA."""
    x = jnp.concatenate(layer.parts, -1)
    y = _product(x.reshape(-1, x.shape[-1]), layer.weight).reshape(*x.shape[:-1], -1)
    y = y if layer.bias is None else y + layer.bias
    return jnp.where(y <= 0, 0, y) if layer.relu else y
