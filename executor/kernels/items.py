"""Gathers and sums the items of variable-length slots. Each of the two is the other's gradient."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from slotgraph.executor.kernels import Kernels


def _rows(x: Array) -> Array:
    return x.reshape(len(x), math.prod(x.shape[1:]))


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _take(kernels: Kernels, count: int, x: Array, positions: Array) -> Array:
    return kernels.take_items(x, positions)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _sum(kernels: Kernels, count: int, x: Array, positions: Array) -> Array:
    return kernels.combine_items(x, positions, count, largest=False)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _largest(kernels: Kernels, count: int, x: Array, positions: Array) -> Array:
    return kernels.combine_items(x, positions, count, largest=True)


def _largest_backward(
    kernels: Kernels, count: int, kept: tuple[Array, ...], given: Array
) -> tuple[Array, None]:
    """Computes the gradient of a segment maximum. Items that tie for the maximum share it equally."""
    x, positions, largest = kept
    is_largest = (x == _take(kernels, count, largest, positions)).astype(x.dtype)
    share = given / jnp.maximum(_sum(kernels, count, is_largest, positions), 1)
    return is_largest * _take(kernels, count, share, positions), None


_take.defvjp(lambda *all: (_take(*all), all[3]), lambda *all: (_sum(*all[:2], all[3], all[2]), None))
_sum.defvjp(lambda *all: (_sum(*all), all[3]), lambda *all: (_take(*all[:2], all[3], all[2]), None))
_largest.defvjp(lambda *all: (result := _largest(*all), (*all[2:], result)), _largest_backward)


def take_items(kernels: Kernels, x: Array, positions: Array) -> Array:
    """Gathers the rows of `x` at these positions, differentiably. A negative position gives zeros."""
    taken = _take(kernels, len(x), _rows(x), positions.ravel().astype(jnp.int32))
    return taken.reshape(*positions.shape, *x.shape[1:])


def combine_items(kernels: Kernels, x: Array, owners: Array, count: int, *, largest: bool) -> Array:
    return (_largest if largest else _sum)(kernels, count, _rows(x), owners).reshape(count, *x.shape[1:])
