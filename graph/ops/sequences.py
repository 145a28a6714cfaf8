"""Ops on variable-length slots. Such a value holds all examples' items end to end."""

from slotgraph.graph.backend import Array, Backend, along_rows
from slotgraph.graph.opdef import define, expect, expect_float
from slotgraph.graph.types import BATCH, TensorType

LINEAR_POOLS = ("sum", "mean", "sqrt")
_POOLS = (*LINEAR_POOLS, "max", "first", "last")


def _expect_sequence(x: TensorType) -> None:
    expect(x.sequence is not None, "it needs a variable-length value, from data(..., lod_level=1)")


def _segment_reduce(backend: Backend, how: str, x: Array, type: TensorType) -> Array:
    segments = backend.segments(type)
    count = len(segments.lengths)
    owners = backend.masked(segments.owners, type, count)  # padding belongs to no example
    return (backend.segment_max if how == "max" else backend.segment_sum)(x, owners, count)


def _picked(backend: Backend, x: Array, positions: Array, present: Array) -> Array:
    """Gathers the op's result from `positions`. Padding rows gather the same items as the first row."""
    return backend.items_at(x, *(backend.mirrored(each, backend.op.type) for each in (positions, present)))


def pool(backend: Backend, x: Array, type: TensorType, how: str) -> Array:
    xp, segments = backend.xp, backend.segments(type)
    present = segments.lengths > 0
    if how in ("first", "last"):
        return backend.items_at(
            x, segments.offsets[:-1] if how == "first" else segments.offsets[1:] - 1, present
        )
    pooled = _segment_reduce(backend, how, x, type)
    if how == "max":
        return xp.where(along_rows(present, x), pooled, 0)
    lengths = along_rows(xp.maximum(segments.lengths, 1), x).astype(x.dtype)
    return pooled if how == "sum" else pooled / (lengths if how == "mean" else xp.sqrt(lengths))


def _pool_type(x: TensorType, *, pool_type: str) -> TensorType:
    _expect_sequence(x)
    expect(pool_type in _POOLS, f"pool_type {pool_type!r} is not one of {', '.join(_POOLS)}")
    if pool_type not in ("first", "last"):
        expect_float(x)
    return TensorType(x.shape, x.dtype)


@define("sequence_pool", _pool_type)
def _sequence_pool(backend: Backend, x: Array, *, pool_type: str) -> Array:
    return backend.mirrored(pool(backend, x, backend.input_types[0], pool_type), backend.op.type)


def _softmax_type(x: TensorType) -> TensorType:
    _expect_sequence(x)
    expect_float(x)
    return x


@define("sequence_softmax", _softmax_type)
def _sequence_softmax(backend: Backend, x: Array) -> Array:
    type = backend.op.type
    owners = backend.segments(type).owners
    largest = backend.stop_gradient(pool(backend, x, type, "max"))[owners]
    weights = backend.xp.exp(backend.masked(x - largest, type, 0))
    totals = backend.items_at(pool(backend, weights, type, "sum"), owners)
    return backend.mirrored(weights / backend.masked(totals, type, 1), type)


def _expand_type(x: TensorType, *, sequence: str) -> TensorType:
    expect(x.batched and x.sequence is None, "it repeats a value that has one row for each example")
    return TensorType(x.shape, x.dtype, sequence)


@define("sequence_expand", _expand_type)
def _sequence_expand(backend: Backend, x: Array, *, sequence: str) -> Array:
    return backend.items_at(x, backend.segments(backend.op.type).owners)


def _length_type(x: TensorType) -> TensorType:
    _expect_sequence(x)
    return TensorType((BATCH, 1), "int64")


@define("sequence_length", _length_type)
def _sequence_length(backend: Backend, x: Array) -> Array:
    return backend.mirrored(backend.segments(backend.input_types[0]).lengths[:, None], backend.op.type)


def _pad_type(x: TensorType, *, maxlen: int, from_end: bool = False) -> TensorType:
    _expect_sequence(x)
    return TensorType((BATCH, maxlen, *x.item_shape), x.dtype)


@define("sequence_pad", _pad_type)
def _sequence_pad(backend: Backend, x: Array, *, maxlen: int, from_end: bool = False) -> Array:
    offsets = backend.segments(backend.input_types[0]).offsets
    starts, stops = offsets[:-1, None], offsets[1:, None]
    positions = (stops - maxlen if from_end else starts) + backend.xp.arange(maxlen)
    present = positions >= starts if from_end else positions < stops
    return _picked(backend, x, positions, present)


def _window_type(x: TensorType, *, size: int) -> TensorType:
    _expect_sequence(x)
    return x.with_shape((BATCH, size, *x.item_shape))


@define("sequence_window", _window_type)
def _sequence_window(backend: Backend, x: Array, *, size: int) -> Array:
    offsets, owners = backend.segments(backend.op.type)
    positions = backend.xp.arange(len(x))[:, None] + backend.xp.arange(size) - size // 2
    present = (positions >= offsets[owners][:, None]) & (positions < offsets[owners + 1][:, None])
    return _picked(backend, x, positions, present)


def _position_type(x: TensorType) -> TensorType:
    _expect_sequence(x)
    return TensorType((BATCH, 1), "int64", x.sequence)


@define("sequence_position", _position_type)
def _sequence_position(backend: Backend, x: Array) -> Array:
    offsets, owners = backend.segments(backend.op.type)
    return backend.mirrored((backend.xp.arange(len(x)) - offsets[owners])[:, None], backend.op.type)


def _take_type(x: TensorType, positions: TensorType) -> TensorType:
    _expect_sequence(x)
    expect(positions.is_integer and positions.shape == (BATCH, 1), "a position is one integer for each row")
    return TensorType(x.shape, x.dtype, positions.sequence)


@define("sequence_take", _take_type)
def _sequence_take(backend: Backend, x: Array, positions: Array) -> Array:
    offsets, type = backend.segments(backend.input_types[0]).offsets, backend.op.type
    starts, stops = offsets[:-1], offsets[1:]
    if type.sequence:
        starts, stops = (each[backend.segments(type).owners] for each in (starts, stops))
    places = starts + positions[:, 0].astype(starts.dtype)
    return _picked(backend, x, places, (places >= starts) & (places < stops))


def _attention_type(
    query: TensorType, key: TensorType, value: TensorType, *, heads: int, window: int
) -> TensorType:
    _expect_sequence(query)
    expect_float(query)
    expect(
        query == key == value and len(query.shape) == 2, "it takes three vectors of one width for each item"
    )
    expect(heads > 0 and query.shape[1] % heads == 0, f"the width does not divide among {heads} heads")
    expect(isinstance(window, int) and window > 0, f"the window is at least 1, unlike {window!r}")
    return query


@define("sequence_attention", _attention_type)
def _sequence_attention(backend: Backend, *operands: Array, heads: int, window: int) -> Array:
    type = backend.op.type
    query, key, value = (each.reshape(len(each), heads, type.shape[1] // heads) for each in operands)
    attended = backend.attention(query * query.shape[2] ** -0.5, key, value, window)
    return backend.mirrored(attended.reshape(len(query), type.shape[1]), type)
