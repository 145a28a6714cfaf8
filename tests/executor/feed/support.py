"""Stand-ins and shorthands that the feed's tests share."""

import os
from dataclasses import dataclass
from pathlib import Path

import pytest

from slotgraph.executor.feed.columns import Ragged
from slotgraph.graph.types import TensorType


@dataclass
class Var:
    name: str
    type: TensorType
    program: object = None


def var(name, dtype="int64", width=1, ragged=False):
    return Var(name, TensorType((-1, width), dtype, name if ragged else None))


def plain(column):
    """A column as a list with a flat list of values for each example."""
    if isinstance(column, Ragged):
        return Ragged(column.values.reshape(len(column.values)), column.offsets).tolist()
    return column.reshape(len(column), -1).tolist()


def examples(batches):
    """Every column of every batch, joined into lists."""
    joined = {}
    for batch in batches:
        for name in batch:
            joined.setdefault(name, []).extend(plain(batch[name]))
    return joined


def real_data(name):
    if "SLOTGRAPH_DATA" not in os.environ:
        pytest.skip("SLOTGRAPH_DATA doesn't name a folder of real data")
    return Path(os.environ["SLOTGRAPH_DATA"]) / name
