"""Converts what a user feeds (lists, arrays, frames, Arrow tables) to columns, without rounding ids."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from slotgraph.executor.data.columns import Batch, Block, Column, Ragged, Slot, same_signedness
from slotgraph.graph.errors import DataError, suggestion
from slotgraph.graph.types import TensorType

_DTYPES = {name: np.dtype(name) for name in ("float32", "int64", "uint64", "bool")}


class _Unusable(Exception):
    """What is wrong with a value; the caller adds the variable's name."""


def block_from_feed(feed: Any, variables: Sequence[Slot]) -> Block:
    """Takes the variables' columns from a mapping, frame, table or batch.

    Arrays that already have the right type are not copied.
    """
    origin = None
    if isinstance(feed, Batch):
        feed = feed.block.slice(feed.start, feed.stop)
    if isinstance(feed, Block):
        feed, origin = feed.columns, feed.origin
    given = columns_by_name(feed)
    columns: dict[str, Column] = {}
    for variable in variables:
        if variable.name not in given:
            others = set(map(str, given)) - {variable.name for variable in variables}
            raise DataError(f"the feed has no {variable.name!r}{suggestion(variable.name, others)}")
        columns[variable.name] = to_column(given[variable.name], variable)
    sizes = {len(column): name for name, column in columns.items()}
    if len(sizes) > 1:
        counts = ", ".join(f"{name!r} has {size}" for size, name in sizes.items())
        raise DataError(f"the feed's columns differ in their number of examples: {counts}")
    return Block(columns, next(iter(sizes), 0), origin)


def name_of(key: Any) -> str:
    """Returns a dict's key as a column name. A string enum gives its value, without its class name."""
    return str.__str__(key) if isinstance(key, str) else str(key)


def with_text_keys(given: Mapping[Any, Any]) -> dict[str, Any]:
    return {name_of(key): value for key, value in given.items()}


def columns_by_name(feed: Any) -> Mapping[str, Any]:
    if isinstance(feed, Mapping):
        return feed
    if hasattr(feed, "columns") and hasattr(type(feed), "to_arrow"):  # Polars
        feed = feed.to_arrow()
    if hasattr(feed, "column_names"):
        names, columns = list(feed.column_names), feed.columns
    elif hasattr(feed, "columns") and hasattr(feed, "items"):
        names, columns = [str(name) for name in feed.columns], [column for _, column in feed.items()]
    else:
        raise DataError(
            f"a feed is a dict by name, a data frame or an Arrow table, not {type(feed).__name__}"
        )
    if len(set(names)) < len(names):
        raise DataError(f"the feed has two columns named {max(names, key=names.count)!r}")
    return dict(zip(names, columns, strict=True))


def check_dicts(rows: Sequence[Any]) -> None:
    if not all(isinstance(row, dict | Mapping) for row in rows):
        raise DataError("rows are a list of dicts, a dict of columns, a data frame or an Arrow table")


def to_column(value: Any, variable: Slot) -> Column:
    try:
        if type(value) is np.ndarray:
            pass
        elif type(value).__module__.startswith("pyarrow"):
            value = _from_arrow(value)
        elif hasattr(value, "to_numpy"):
            value = value.to_numpy()
        if variable.type.sequence is not None:
            return _ragged(value, variable.type)
        return _dense(value, variable.type)
    except _Unusable as problem:
        raise DataError(f"the feed for {variable.name!r} ({variable.type}) {problem}") from None


def _from_arrow(array: Any) -> Column:
    if hasattr(array, "combine_chunks"):
        array = array.combine_chunks()
    if array.null_count:
        raise _Unusable(f"has a missing value at position {array.is_null().index(True).as_py()}")
    if not hasattr(array, "flatten"):
        return array.to_numpy(zero_copy_only=False)
    items = _from_arrow(array.flatten())
    if isinstance(items, Ragged):
        items = _rectangle(items)
    return Ragged.from_lengths(items, array.value_lengths().to_numpy())


def _rectangle(column: Ragged) -> np.ndarray:
    lengths = column.lengths
    width = int(lengths[0]) if len(lengths) else 0
    if np.any(lengths != width):
        raise _Unusable(_UNEVEN)
    return column.values.reshape(len(column), width, *column.values.shape[1:])


_UNEVEN = "has rows of different lengths; declare a variable-length slot with lod_level=1"


def _dense(value: Any, type: TensorType) -> np.ndarray:
    if isinstance(value, Ragged):
        value = _rectangle(value)
    return _shaped(_typed(value, type.dtype), type)


def _ragged(value: Any, type: TensorType) -> Ragged:
    if isinstance(value, Ragged):
        values, offsets = _dense(value.values, type), _typed(value.offsets, "int64")
        ends = offsets[[0, -1]].tolist() if offsets.ndim == 1 and len(offsets) else None
        if ends != [0, len(values)] or np.any(offsets[1:] < offsets[:-1]):
            raise _Unusable(f"has offsets that don't rise from 0 to its {len(values)} values")
        return Ragged(values, offsets.view(np.int64))
    if not isinstance(value, list | tuple):
        value = np.asarray(value)
        if value.ndim == 0:
            raise _Unusable("is a single value, not a list for each example")
        if value.dtype != object:
            return _equal_lengths(value, type)
    if len(value) and all(isinstance(row, np.ndarray) and row.ndim for row in value):
        rows = [_dense(row, type) for row in value]
        return Ragged.from_lengths(np.concatenate(same_signedness(str(type.sequence), rows)), _lengths(rows))
    lists = [row if hasattr(row, "__len__") and getattr(row, "shape", None) != () else [row] for row in value]
    return Ragged.from_lengths(_dense([item for row in lists for item in row], type), _lengths(lists))


def _lengths(rows: Sequence[Any]) -> np.ndarray:
    return np.fromiter(map(len, rows), np.int64, len(rows))


def _equal_lengths(array: np.ndarray, type: TensorType) -> Ragged:
    """Converts a rectangular array for a variable-length slot. Its second axis holds each example's items."""
    if array.ndim == 1 or array.shape[1:] == type.item_shape:
        array = array[:, None]
    count, length = array.shape[:2]
    values = _dense(array.reshape(count * length, *array.shape[2:]), type)
    return Ragged(values, np.arange(count + 1, dtype=np.int64) * length)


def _shaped(array: np.ndarray, type: TensorType) -> np.ndarray:
    if array.ndim and array.shape[1:] == type.item_shape:
        return array
    single_values = array.ndim and type.item_size == 1 and array.size == len(array)
    if single_values or array.shape[:1] == (0,):
        return array.reshape(len(array), *type.item_shape)
    raise _Unusable(f"has shape {list(array.shape)}, not [{', '.join(['n', *map(str, type.item_shape)])}]")


def _typed(value: Any, dtype: str) -> np.ndarray:
    if type(value) is np.ndarray and value.dtype is _DTYPES[dtype] and value.flags.c_contiguous:
        return value
    array = _array(value, exact=dtype != "float32")
    if array.dtype.kind not in "biuf":
        raise _Unusable(f"holds {array.dtype.name} values, not numbers")
    if dtype == "float32":
        array = _floats(array)
    elif dtype == "bool":
        _refuse(array, (array != 0) & (array != 1), "which is neither true nor false")
        array = array.astype(bool, copy=False)
    else:
        array = _integers(array, signed=dtype == "int64")
    return np.asarray(array, order="C")


def _array(value: Any, exact: bool) -> np.ndarray:
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
    try:
        array = np.asarray(value)
    except ValueError:
        raise _Unusable(_UNEVEN) from None
    # NumPy converts a list that mixes small and huge integers to float64, which rounds them.
    rounded = exact and array.dtype.kind == "f" and isinstance(value, list | tuple)
    if array.dtype != object and not rounded:
        return array.astype(np.float32) if array.dtype.name == "bfloat16" else array
    items = np.array(value, object).ravel().tolist()
    for item in items:
        if not isinstance(item, numbers.Number | np.bool_):
            raise _Unusable(f"holds {item!r}, which is not a number")
    if not exact:
        return np.array([float(min(max(item, -1e308), 1e308)) for item in items]).reshape(array.shape)
    return _exact_integers(items).reshape(array.shape)


def _exact_integers(items: list[Any]) -> np.ndarray:
    _integers(np.array([item for item in items if not isinstance(item, numbers.Integral)], float), True)
    whole = [int(item) for item in items]
    low, high = min(whole, default=0), max(whole, default=0)
    if high >= 2**64 or low < -(2**63):
        raise _Unusable(f"holds {high if high >= 2**64 else low}, which doesn't fit in 64 bits")
    if low < 0 and high >= 2**63:
        raise _Unusable(f"holds both {low} and {high}, and no 64-bit type fits both")
    return np.array(whole, np.uint64 if high >= 2**63 else np.int64)


def _floats(array: np.ndarray) -> np.ndarray:
    if array.dtype == np.float32:
        return array
    with np.errstate(over="ignore"):
        narrow = array.astype(np.float32)
    _refuse(array, np.isinf(narrow) & np.isfinite(array), "which overflows float32")
    return narrow


def _integers(array: np.ndarray, signed: bool) -> np.ndarray:
    if array.dtype.kind == "f":
        _refuse(array, ~np.isfinite(array) | (array != np.floor(array)), "which is not a whole number")
        exact_below = 2.0 ** (np.finfo(array.dtype).nmant + 1)
        _refuse(array, np.abs(array) >= exact_below, f"which {array.dtype} may have rounded; feed integers")
    if array.dtype.kind == "u" and array.itemsize == 8:
        return array.astype(np.uint64, copy=False)
    array = array.astype(np.int64, copy=False)
    if signed:
        return array
    _refuse(array, array < 0, "which is negative")
    return array.view(np.uint64)


def _refuse(array: np.ndarray, bad: np.ndarray, why: str) -> None:
    if bad.any():
        raise _Unusable(f"holds {array[bad].flat[0]}, {why}")
