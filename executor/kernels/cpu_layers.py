"""The dense ops that the native core runs, with their gradients."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

LEAST_SIZE = 16  # of a layer's inputs: the widest vector
_KEPT = 7  # values for each unit of a recurrent step, as in recurrent_kernels.cc


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def or_empty(array: Array | None) -> Array:
    return jnp.zeros(0, jnp.float32) if array is None else array


def _product(
    left: Array,
    right: Array,
    count: Array,
    bias: Array | None = None,
    *,
    transposed: str = "",
    relu: bool = False,
    rows: range | None = None,
) -> Array:
    """`rows` are those of `right` that count."""
    first, second, rows = transposed == "left", transposed == "right", rows or range(len(right))
    call = jax.ffi.ffi_call(
        "slotgraph_multiply", floats(left.shape[first], len(rows) if second else right.shape[1])
    )
    options = {
        "transpose_left": first,
        "transpose_right": second,
        "relu": relu,
        "first_row": np.int64(rows.start),
    }
    return call(left, right, or_empty(bias), count, **options)


@partial(jax.custom_vjp, nondiff_argnums=(5,))
def native_layer(
    x: Array, parts: Sequence[Array], count: Array, weight: Array, bias: Array | None, relu: bool
) -> Array:
    """Of the first `count` rows. `x` is the `parts` side by side, and its gradient goes straight to them."""
    return _product(x, weight, count, bias, relu=relu)


def _forward(
    x: Array, parts: Sequence[Array], count: Array, weight: Array, bias: Array | None, relu: bool
) -> tuple:
    y = _product(x, weight, count, bias, relu=relu)
    return y, (x, [part[:0] for part in parts], count, weight, bias, y if relu else None)


def _backward(relu: bool, kept: tuple, cotangent: Array) -> tuple:
    x, parts, count, weight, bias, y = kept
    of_bias = None
    if relu or bias is not None:
        shapes = [floats(*or_empty(y).shape), floats(cotangent.shape[1])]
        call = jax.ffi.ffi_call(
            "slotgraph_before_activation", shapes, input_output_aliases={0: 0} if relu else {}
        )
        earlier, of_bias = call(cotangent, or_empty(y))
        cotangent = earlier if relu else cotangent
    edges = pairwise(accumulate((part.shape[1] for part in parts), initial=0))
    of_parts = [_product(cotangent, weight, count, transposed="right", rows=range(*own)) for own in edges]
    of_weight = _product(x, cotangent, count, transposed="left")
    return None, of_parts, None, of_weight, None if bias is None else of_bias


native_layer.defvjp(_forward, _backward)


@jax.custom_vjp
def native_moments(x: Array) -> tuple[Array, Array]:
    sums, squares = jax.ffi.ffi_call("slotgraph_moments", [floats(len(x), x.shape[2])] * 2)(x)
    return sums, squares


def _moments_backward(x: Array, cotangents: tuple[Array, Array]) -> tuple[Array]:
    call = jax.ffi.ffi_call("slotgraph_moments_gradient", floats(*x.shape), input_output_aliases={0: 0})
    return (call(x, *cotangents),)


native_moments.defvjp(lambda x: (native_moments(x), x), _moments_backward)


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
    """The number of gates tells a GRU from an LSTM."""
    return _recur(x, lengths, weight, recurrence, bias, reverse)[0]


def _recur_backward(
    reverse: bool, kept: tuple[Array, ...], cotangents: list[Array]
) -> tuple[Array | None, ...]:
    x, _, weight, recurrence, _ = kept
    shapes = [floats(*shape) for shape in (x.shape, weight.shape, recurrence.shape, weight.shape[1:])]
    of_x, *others = jax.ffi.ffi_call("slotgraph_recur_gradient", shapes)(*kept, *cotangents, reverse=reverse)
    return of_x, None, *others


native_recurrent.defvjp(_recur, _recur_backward)
