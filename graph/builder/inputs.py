"""Declares feeds and constants."""

import re
from collections.abc import Sequence
from typing import Any

from slotgraph.graph.program import Variable, constant_in, default_main_program, program_of
from slotgraph.graph.source import fail
from slotgraph.graph.types import BATCH, dtype_name

# The compiler makes names of its own with these endings.
_RESERVED = re.compile(
    r"@(GRAD|watched|counts|totals|clock|tables\d+|touched|offsets|owners|rows|positions|weights"
    r"|ids|scales|evicted|seen|history|waiting\.\w+)$"
)


def check_name(name: object) -> None:
    if not isinstance(name, str) or not name:
        fail(f"a name is some text, not {name!r}")
    if ending := _RESERVED.search(name):
        fail(f"the name {name!r} has the reserved ending {ending[0]!r}")


def data(
    name: str,
    shape: Sequence[int | None],
    dtype: Any = "float32",
    lod_level: int = 0,
    *,
    aligned_with: Variable | None = None,
) -> Variable:
    """Declares an input. `shape` starts with -1, the batch axis.

    With `lod_level=1` each example holds any number of items, each of shape `shape[1:]`. `aligned_with` names
    another such slot with the same number of items in every example, so the two can be combined.
    """
    check_name(name)
    if lod_level not in (0, 1):
        fail(f"lod_level is 0 or 1, not {lod_level!r}: nested sequences are not supported")
    sequence = name if lod_level else None
    if aligned_with is not None:
        if not (lod_level and aligned_with.lod_level):
            fail(f"to be aligned, {name!r} and {aligned_with.name!r} both need lod_level=1")
        sequence = aligned_with.type.sequence
    sizes = [BATCH if size is None else size for size in shape]
    return program_of(aligned_with).append(
        "feed", (), [name], shape=sizes, dtype=dtype_name(dtype), sequence=sequence
    )[0]


def constant(value: Any, dtype: Any = None) -> Variable:
    """Adds a constant number or array. Operators convert plain operands to constants automatically."""
    return constant_in(default_main_program(), value, dtype)
