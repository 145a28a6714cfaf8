"""Ops that combine values along axes. Padding never counts in one that crosses the batch."""

import math
from collections.abc import Sequence

from slotgraph.graph.backend import Array, Backend
from slotgraph.graph.opdef import declare, define, expect, expect_float, item_axis, resolve_axis
from slotgraph.graph.types import TensorType

Axes = int | Sequence[int] | None


def resolve_axes(type: TensorType, axis: Axes) -> tuple[int, ...]:
    rank = len(type.shape)
    given = range(rank) if axis is None else [axis] if isinstance(axis, int) else axis
    return tuple(sorted({resolve_axis(each, rank) for each in given}))


def _reduced_type(x: TensorType, *, axis: Axes, keepdim: bool) -> TensorType:
    axes = resolve_axes(x, axis)
    expect(x.dtype != "bool", "it takes numeric values; convert with cast()")
    # A reduction across the batch runs on the device, where integers have only 32 bits.
    if x.batched and 0 in axes:
        expect_float(x)
    kept = (1 if at in axes else size for at, size in enumerate(x.shape) if keepdim or at not in axes)
    return x.with_shape(tuple(kept))


def reduce(
    backend: Backend, how: str, x: Array, type: TensorType, axis: Axes, keepdim: bool = False
) -> Array:
    axes = resolve_axes(type, axis)
    if not (type.batched and 0 in axes):
        return getattr(x, how)(axes, keepdims=keepdim)
    if how == "mean":
        count = backend.xp.maximum(backend.total_count(x, type), 1) * float(
            math.prod(x.shape[at] for at in axes[1:])
        )
        return reduce(backend, "sum", x, type, axes, keepdim) / backend.xp.asarray(count, x.dtype)
    neutral = {"sum": 0.0, "max": -math.inf, "min": math.inf}[how]
    partial = getattr(backend.masked(x, type, neutral), how)(axes, keepdims=keepdim, initial=neutral)
    return backend.total(partial, how)


def _declare_reduction(how: str) -> None:
    def compute(backend: Backend, x: Array, *, axis: Axes, keepdim: bool) -> Array:
        return reduce(backend, how, x, backend.input_types[0], axis, keepdim)

    declare(how, _reduced_type, compute=compute)


for _how in ("sum", "mean", "max", "min"):
    _declare_reduction(_how)


def _moments_type(x: TensorType) -> list[TensorType]:
    expect_float(x)
    expect(len(x.shape) == 3, "it needs three axes")
    return [_reduced_type(x, axis=1, keepdim=False)] * 2


@define("moments", _moments_type)
def _moments(backend: Backend, x: Array) -> tuple[Array, Array]:
    """Computes `sum(x, 1)` and `sum(square(x), 1)`, which the passes fuse into this op."""
    return backend.moments(x)


def _argmax_type(x: TensorType, *, axis: int, keepdim: bool) -> TensorType:
    return _reduced_type(x, axis=item_axis(x, axis), keepdim=keepdim).with_dtype("int64")


@define("argmax", _argmax_type)
def _argmax(backend: Backend, x: Array, *, axis: int, keepdim: bool) -> Array:
    return x.argmax(axis, keepdims=keepdim)


def _cumsum_type(x: TensorType, *, axis: int) -> TensorType:
    expect(x.dtype in ("float32", "int64"), "it takes float32 or int64; convert with cast()")
    item_axis(x, axis)
    return x


@define("cumsum", _cumsum_type)
def _cumsum(backend: Backend, x: Array, *, axis: int) -> Array:
    return backend.xp.cumsum(x, axis % x.ndim)


def _softmax_type(x: TensorType, *, axis: int) -> TensorType:
    expect_float(x)
    item_axis(x, axis)
    return x


@define("log_softmax", _softmax_type)
def _log_softmax(backend: Backend, x: Array, *, axis: int) -> Array:
    return backend.log_softmax(x, axis)


@define("softmax", _softmax_type)
def _softmax(backend: Backend, x: Array, *, axis: int) -> Array:
    return backend.softmax(x, axis)
