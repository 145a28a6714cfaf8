"""Gives results as the kind of data frame that the caller uses."""

import math
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from typing import Any

import numpy as np
import pyarrow as pa


def frame_of(columns: Iterable[tuple[str, Any]], like: Any = None) -> Any:
    """Returns a Polars frame or an Arrow table if `like` is one, and else a pandas frame, if it can.

    A pandas frame keeps the index of one that has as many rows. A name that is taken gets an underscore.
    """
    named: dict[str, Any] = {}
    for name, values in columns:
        while name in named:
            name += "_"
        named[name] = values
    table, library = pa.table(named), type(like).__module__.partition(".")[0]
    if library == "polars":
        return type(like)(table)
    if library == "pyarrow" or not find_spec("pandas"):
        return table
    frame = table.to_pandas()
    return frame.set_axis(like.index) if library == "pandas" and len(like) == len(frame) else frame


def frame_of_rows(rows: list[dict[str, Any]], like: Any = None) -> Any:
    names = dict.fromkeys(name for row in rows for name in row)
    return frame_of(((name, [row.get(name) for row in rows]) for name in names), like)


def scores_frame(scores: Mapping[str, np.ndarray], like: Any = None) -> Any:
    """Returns a column for each output. One with several values in a row holds lists."""
    flat = {name: each.reshape(len(each), math.prod(each.shape[1:])) for name, each in scores.items()}
    return frame_of(
        ((name, each[:, 0] if each.shape[1] == 1 else list(each)) for name, each in flat.items()), like
    )
