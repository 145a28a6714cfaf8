"""Value types: an element type, a shape, and what the leading axis counts."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from slotgraph.graph.errors import ProgramError

BATCH = -1
DTYPES = ("float32", "int64", "uint64", "bool")


@dataclass(frozen=True)
class TensorType:
    """A value's shape and dtype.

    A leading -1 counts examples or, if `sequence` names a variable-length slot, that slot's items. A `keyed`
    value, such as a growing table, has a row for each id that it has seen, and is declared with 0 rows.
    """

    shape: tuple[int, ...]
    dtype: str = "float32"
    sequence: str | None = None
    keyed: bool = False

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise ProgramError(f"dtype {self.dtype!r} is not one of {', '.join(DTYPES)}")
        if not all(isinstance(size, int) for size in self.shape):
            raise ProgramError(f"shape {list(self.shape)} is not valid: sizes are whole numbers")
        if any(size < 1 for size in self.item_shape[self.keyed :]):
            raise ProgramError(
                f"shape {list(self.shape)} is not valid: sizes are positive, and only the first may be -1"
            )
        if self.sequence is not None and not self.batched:
            raise ProgramError(f"a variable-length shape starts with -1, unlike {list(self.shape)}")

    @property
    def batched(self) -> bool:
        return self.shape[:1] == (BATCH,)

    @cached_property
    def item_shape(self) -> tuple[int, ...]:
        """The shape without the batch axis, if there is one."""
        return self.shape[1:] if self.batched else self.shape

    @property
    def item_size(self) -> int:
        return math.prod(self.item_shape)

    @property
    def is_float(self) -> bool:
        return self.dtype == "float32"

    @property
    def is_integer(self) -> bool:
        return self.dtype in ("int64", "uint64")

    def with_shape(self, shape: tuple[int, ...]) -> "TensorType":
        sequence = self.sequence if shape[:1] == (BATCH,) else None
        return TensorType(shape, self.dtype, sequence, self.keyed and shape[:1] == (0,))

    def with_dtype(self, dtype: str) -> "TensorType":
        return replace(self, dtype=dtype)

    def __str__(self) -> str:
        leading = "batch" if self.sequence is None else f"items({self.sequence})"
        sizes = ({BATCH: leading, 0: "ids"}.get(size, str(size)) for size in self.shape)
        return f"{self.dtype}[{', '.join(sizes)}]"


def dtype_name(dtype: object) -> str:
    """Returns the IR's name for a dtype given as text or a NumPy type. int32 is widened, losslessly."""
    try:
        name = np.dtype(dtype).name  # type: ignore[call-overload]
    except TypeError:
        return str(dtype)
    return "int64" if name == "int32" else str(name)


class Declared(NamedTuple):
    """A variable's name and type, independent of any program."""

    name: str
    type: TensorType
