"""Op attributes are plain data: numbers, text, tuples, and the frozen records defined through `Spec`."""

import base64
import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from slotgraph.graph.errors import ProgramError
from slotgraph.graph.source import fail

_RECORDS: dict[str, type["Spec"]] = {}


@dataclass(frozen=True)
class Spec:
    """A record that an op may hold. Its class and field names are part of the stored format."""

    def __init_subclass__(cls) -> None:
        # A user's subclass would be code, which a saved program can't carry.
        if cls.__module__.startswith("slotgraph.graph."):
            _RECORDS[cls.__name__] = cls

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, plain(getattr(self, field.name)))
        self.check()

    def check(self) -> None:
        """Raises ProgramError if a field's value is invalid."""

    def require(self, holds: bool, rule: str) -> None:
        if not holds:
            fail(f"{self}: {rule}")


@dataclass(frozen=True, repr=False)
class ArrayData(Spec):
    """An array's value, hashable and storable."""

    dtype: str
    shape: tuple[int, ...]
    base64: str

    @classmethod
    def of(cls, array: np.ndarray) -> "ArrayData":
        little = array.astype(array.dtype.newbyteorder("<"), copy=False)
        return cls(array.dtype.name, array.shape, base64.b64encode(little.tobytes()).decode())

    def array(self) -> np.ndarray:
        dtype = np.dtype(self.dtype).newbyteorder("<")
        return np.frombuffer(base64.b64decode(self.base64), dtype).astype(self.dtype).reshape(self.shape)

    def __repr__(self) -> str:
        if math.prod(self.shape) > 8:
            return f"<{self.dtype}{list(self.shape)}>"
        return np.array2string(self.array(), separator=", ").replace("\n", "")


def plain(value: Any) -> Any:
    """Returns the hashable form of an attribute."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, list | tuple):
        return tuple(plain(item) for item in value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if _RECORDS.get(type(value).__name__) is type(value):
        return value
    fail(f"a program holds plain data only, not a {type(value).__name__}")


def to_json(value: Any) -> Any:
    if isinstance(value, Spec):
        fields = {field.name: to_json(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return {"record": type(value).__name__, **fields}
    return [to_json(item) for item in value] if isinstance(value, tuple) else value


def from_json(value: Any) -> Any:
    if isinstance(value, dict):
        if value["record"] not in _RECORDS:
            raise ProgramError(f"unknown record {value['record']!r}")
        fields = {name: from_json(item) for name, item in value.items() if name != "record"}
        return _RECORDS[value["record"]](**fields)
    return tuple(from_json(item) for item in value) if isinstance(value, list) else value
