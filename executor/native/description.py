"""Describes things to the native core's description.h, as JSON that refers to arrays by number."""

import json
from typing import Any, NamedTuple

import numpy as np


class Described(NamedTuple):
    """A JSON document, and the contiguous arrays and native id maps that it refers to."""

    json: str
    arrays: list[Any]


def described(document: Any) -> Described:
    """Serialises plain data, in which arrays and id maps may stand anywhere. They are not copied."""
    arrays: list[Any] = []
    numbers: dict[int, int] = {}

    def refer(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if id(value) not in numbers:
            numbers[id(value)] = len(arrays)
            is_array = isinstance(value, np.ndarray)
            arrays.append(np.ascontiguousarray(value).reshape(-1).view(np.uint8) if is_array else value)
        return numbers[id(value)]

    return Described(json.dumps(document, default=refer, separators=(",", ":")), arrays)
