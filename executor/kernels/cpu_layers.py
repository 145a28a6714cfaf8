"""The dense ops that the native core runs, with their gradients."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

LEAST_SIZE = 16  # the fewest inputs of a native layer, which is the width of the widest SIMD vector
LEAST_MOMENTS = 4  # the least width for native moments, which is that of the narrowest SIMD vector
_KEPT = 7  # values kept for each unit of a recurrent step, as in recurrent_kernels.cc


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def or_empty(array: Array | None) -> Array:
    return jnp.zeros(0, jnp.float32) if array is None else array


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Wanted:
    """Says which gradients of a layer are needed. One call computes them all, so XLA cannot drop any."""

    # The weight's rows for each part of the input, or None if it needs no gradient.
    parts: tuple[range | None, ...]
    weight: bool
    bias: bool


@partial(jax.custom_vjp, nondiff_argnums=(5,))
def native_layer(
    x: Array, parts: Sequence[Array], count: Array, weight: Array, bias: Array | None, relu: bool
) -> Array:
    """Computes a dense layer on the first `count` rows.

    `x` is the concatenation of `parts`, and its gradient goes straight to them.
    """
    call = jax.ffi.ffi_call("slotgraph_layer", floats(len(x), weight.shape[1]))
    return call(x, weight, or_empty(bias), count, relu=relu)


def _forward(*operands: Any) -> tuple:
    *primals, relu = operands
    _, parts, _, weight, bias = primals
    edges = pairwise(accumulate((part.value.shape[1] for part in parts), initial=0))
    rows = (range(*own) if part.perturbed else None for part, own in zip(parts, edges, strict=True))
    wanted = _Wanted(tuple(rows), weight.perturbed, bias is not None and bias.perturbed)
    x, parts, count, weight, bias = custom_vjp_primal_tree_values(primals)
    y = native_layer(x, parts, count, weight, bias, relu)
    return y, (wanted, y if relu else None, x, weight, count)


def _backward(relu: bool, kept: tuple, cotangent: Array) -> tuple:
    wanted, y, x, weight, count = kept
    rows = [own for own in wanted.parts if own]
    shapes = [
        floats(*or_empty(y).shape),
        floats(weight.shape[1] if relu or wanted.bias else 0),
        floats(*weight.shape) if wanted.weight else floats(0),
        *(floats(len(x), len(own)) for own in rows),
    ]
    call = jax.ffi.ffi_call("slotgraph_layer_gradient", shapes, input_output_aliases={0: 0} if relu else {})
    first_rows = np.array([own.start for own in rows], np.int64)
    _, of_bias, of_weight, *found = call(cotangent, or_empty(y), x, weight, count, first_rows=first_rows)
    of_parts = [found.pop(0) if own else None for own in wanted.parts]
    return None, of_parts, None, of_weight if wanted.weight else None, of_bias if wanted.bias else None


native_layer.defvjp(_forward, _backward, symbolic_zeros=True)


@jax.custom_vjp
def native_moments(x: Array) -> tuple[Array, Array, Array]:
    """Returns the sums of `x` and `x * x` over axis 1, and `x` itself.

    Passing `x` through lets the gradient kernel add the gradient of its other readers in the same pass.
    """
    sums, squares = jax.ffi.ffi_call("slotgraph_moments", [floats(len(x), x.shape[2])] * 2)(x)
    return sums, squares, x


def _moments_backward(x: Array, cotangents: tuple[Any, ...]) -> tuple[Array]:
    *own, later = (None if isinstance(each, SymbolicZero) else each for each in cotangents)
    of_sums, of_squares = (jnp.zeros_like(x[:, 0]) if each is None else each for each in own)
    call = jax.ffi.ffi_call("slotgraph_moments_gradient", floats(*x.shape), input_output_aliases={0: 0})
    return (call(x, of_sums, of_squares, or_empty(later)),)


native_moments.defvjp(lambda x: (native_moments(x.value), x.value), _moments_backward, symbolic_zeros=True)


@partial(jax.custom_vjp, nondiff_argnums=(4,))
def native_attention(query: Array, key: Array, value: Array, offsets: Array, window: int) -> Array:
    call = jax.ffi.ffi_call("slotgraph_attention", floats(*query.shape))
    return call(query, key, value, offsets, window=np.int64(window))


def _attention_backward(
    window: int, operands: tuple[Array, ...], cotangent: Array
) -> tuple[Array | None, ...]:
    call = jax.ffi.ffi_call("slotgraph_attention_gradient", [floats(*cotangent.shape)] * 3)
    return (*call(*operands, cotangent, window=np.int64(window)), None)


native_attention.defvjp(lambda *operands: (native_attention(*operands), operands[:4]), _attention_backward)


def _recur(*operands: Any) -> tuple[list[Array], tuple[Array, ...]]:
    *arrays, reverse = operands
    (examples, steps, _), units = arrays[0].shape, len(arrays[3])
    shapes = [floats(examples, steps, units), floats(examples, units), floats(examples, steps, _KEPT * units)]
    *results, kept = jax.ffi.ffi_call("slotgraph_recur", shapes)(*arrays, reverse=reverse)
    return results, (*arrays[:4], kept)


@partial(jax.custom_vjp, nondiff_argnums=(5,))
def native_recurrent(
    x: Array, lengths: Array, weight: Array, recurrence: Array, bias: Array, reverse: bool
) -> list[Array]:
    """Runs a GRU or an LSTM, depending on how many gates the weights have."""
    return _recur(x, lengths, weight, recurrence, bias, reverse)[0]


def _recur_backward(
    reverse: bool, kept: tuple[Array, ...], cotangents: list[Array]
) -> tuple[Array | None, ...]:
    x, _, weight, recurrence, _ = kept
    shapes = [floats(*shape) for shape in (x.shape, weight.shape, recurrence.shape, weight.shape[1:])]
    of_x, *others = jax.ffi.ffi_call("slotgraph_recur_gradient", shapes)(*kept, *cotangents, reverse=reverse)
    return of_x, None, *others


native_recurrent.defvjp(_recur, _recur_backward)
