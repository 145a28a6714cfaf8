"""The dense ops that the native core runs, with their gradients."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from slotgraph.executor.kernels import Layer, Repeats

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

    parts: tuple[bool, ...]
    weight: bool
    bias: bool


def _described(parts: Sequence[Array], repeats: Sequence[Repeats]) -> list[Array]:
    return [array for part, own in zip(parts, repeats, strict=True) for array in (part, *own)]


@partial(jax.custom_vjp, nondiff_argnums=(5, 6))
def _layer(
    parts: Sequence[Array],
    repeats: Sequence[Repeats],
    count: Array,
    weight: Array,
    bias: Array | None,
    relu: bool,
    rounds: bool,
) -> Array:
    call = jax.ffi.ffi_call("slotgraph_layer", floats(len(parts[0]), weight.shape[1]))
    return call(weight, or_empty(bias), count, *_described(parts, repeats), relu=relu, rounds=rounds)


def _forward(*operands: Any) -> tuple:
    *primals, relu, rounds = operands
    parts, _, _, weight, bias = primals
    wanted = _Wanted(tuple(part.perturbed for part in parts), weight.perturbed, bool(bias and bias.perturbed))
    parts, repeats, count, weight, bias = custom_vjp_primal_tree_values(primals)
    y = _layer(parts, repeats, count, weight, bias, relu, rounds)
    return y, (wanted, y if relu else None, parts, repeats, weight, count)


def _backward(relu: bool, rounds: bool, kept: tuple, cotangent: Array) -> tuple:
    wanted, y, parts, repeats, weight, count = kept
    shapes = [
        floats(*or_empty(y).shape),
        floats(weight.shape[1] if relu or wanted.bias else 0),
        floats(*weight.shape) if wanted.weight else floats(0),
        *(floats(*part.shape) if own else floats(0) for part, own in zip(parts, wanted.parts, strict=True)),
    ]
    call = jax.ffi.ffi_call("slotgraph_layer_gradient", shapes, input_output_aliases={0: 0} if relu else {})
    _, of_bias, of_weight, *found = call(
        cotangent, or_empty(y), weight, count, *_described(parts, repeats), rounds=rounds
    )
    of_parts = [each if own else None for each, own in zip(found, wanted.parts, strict=True)]
    return of_parts, None, None, of_weight if wanted.weight else None, of_bias if wanted.bias else None


_layer.defvjp(_forward, _backward, symbolic_zeros=True)


def native_layer(layer: Layer, count: Array) -> Array:
    """Computes a dense layer on the first `count` rows."""
    leading, none = layer.parts[0].shape[:-1], Repeats(jnp.zeros((0, 0), jnp.int32), jnp.int32(0))
    parts = [each.reshape(-1, each.shape[-1]) for each in layer.parts]
    repeats = [each or none for each in layer.repeats or [None] * len(parts)]
    rows = jnp.int32(count * math.prod(leading[1:]))
    return _layer(parts, repeats, rows, layer.weight, layer.bias, layer.relu, layer.rounds).reshape(
        *leading, -1
    )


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
