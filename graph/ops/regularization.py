"""Dropout and normalisation layers."""

from dataclasses import replace
from functools import partial

import numpy as np

from slotgraph.graph.backend import Array, Backend
from slotgraph.graph.ir import Op
from slotgraph.graph.opdef import Role, define, expect, expect_float
from slotgraph.graph.ops import reductions
from slotgraph.graph.randomness import Streams, stream_key
from slotgraph.graph.types import TensorType


def _dropout_type(x: TensorType, global_step: TensorType, *, p: float) -> TensorType:
    expect_float(x)
    expect(x.batched, "it needs a batch axis")
    expect(0 <= p < 1, f"p must be at least 0 and below 1, not {p}")
    return x


def _without_dropout(op: Op) -> Op:
    return replace(op, kind="identity", inputs=op.inputs[:1], attrs={})


def _draws(backend: Backend, x: Array, global_step: Array) -> Array:
    """Draws a uniform number for each value of `x`, keyed by the op's name and the example's ordinal."""
    xp, type = backend.xp, backend.op.type
    examples, ranks = xp.arange(len(x)), xp.zeros(len(x), np.uint32)
    if type.sequence is not None:
        segments = backend.segments(type)
        examples, ranks = segments.owners, examples - segments.offsets[segments.owners]
    _, first_low, first_high = global_step
    low = examples.astype(np.uint32) + first_low
    high = (low < first_low).astype(np.uint32) + first_high
    size = type.item_size
    positions = ranks.astype(np.uint32)[:, None] * np.uint32(size) + xp.arange(size, dtype=np.uint32)
    key = stream_key(backend.seed, backend.op.output)
    streams = Streams(key, low, high, lambda words: backend.stored(words)[:, None])
    return backend.stored(streams.uniform(positions)).reshape(x.shape)


@define("dropout", _dropout_type, role=Role.OPAQUE, for_test=_without_dropout)
def _dropout(backend: Backend, x: Array, global_step: Array, *, p: float) -> Array:
    return backend.mirrored(x * (_draws(backend, x, global_step) >= p) * (1 / (1 - p)), backend.op.type)


@define("noise", partial(_dropout_type, p=0), role=Role.OPAQUE)
def _noise(backend: Backend, deviation: Array, global_step: Array) -> Array:
    """Draws uniform noise with mean 0 and these standard deviations."""
    return backend.mirrored(
        deviation * (_draws(backend, deviation, global_step) - 0.5) * 12**0.5, backend.op.type
    )


def _in_training_type(training: TensorType, otherwise: TensorType) -> TensorType:
    expect(training == otherwise, "the types differ")
    return training


def _after_training(op: Op) -> Op:
    return replace(op, kind="identity", inputs=op.inputs[1:])


@define("in_training", _in_training_type, role=Role.OPAQUE, for_test=_after_training)
def _in_training(backend: Backend, training: Array, otherwise: Array) -> Array:
    return training


def global_step_words(steps: int, examples: int) -> np.ndarray:
    """Encodes the clock for ops as three uint32: the step, and both halves of the first example's ordinal."""
    return np.array([steps, examples & 0xFFFFFFFF, examples >> 32], np.uint32)


def _batch_norm_type(
    x: TensorType, mean: TensorType, variance: TensorType, *, momentum: float, epsilon: float, training: bool
) -> tuple[TensorType, ...]:
    expect(mean == variance == TensorType(x.shape[-1:]), "its running statistics have another width")
    expect(0 <= momentum <= 1 and epsilon > 0, "momentum must lie in [0, 1], and epsilon be positive")
    return x, mean, variance


@define(
    "batch_norm", _batch_norm_type, for_test=lambda op: replace(op, attrs={**op.attrs, "training": False})
)
def _batch_norm(
    backend: Backend,
    x: Array,
    mean: Array,
    variance: Array,
    *,
    momentum: float,
    epsilon: float,
    training: bool,
) -> tuple[Array, ...]:
    if not training:
        return (x - mean) / backend.xp.sqrt(variance + epsilon), mean, variance
    type, axes = backend.input_types[0], range(x.ndim - 1)
    batch_mean = reductions.reduce(backend, "mean", x, type, axes)
    batch_variance = reductions.reduce(backend, "mean", (x - batch_mean) ** 2, type, axes)
    kept = backend.xp.where(
        backend.total_count(x, type) > 0, momentum, 1.0
    )  # a slot may have no items at all
    return (
        (x - batch_mean) / backend.xp.sqrt(batch_variance + epsilon),
        kept * mean + (1 - kept) * batch_mean,
        kept * variance + (1 - kept) * batch_variance,
    )
