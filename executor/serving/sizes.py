"""The sizes that XLA compiles a served model for, and what a request may cost."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

USUAL_SIZES, USUAL_ITEMS = (1, 8, 32, 64, 128, 256, 512, 1024), 16


class Size(NamedTuple):
    """A padded request size: its examples, and the items of each variable-length slot."""

    examples: int
    items: int  # in each variable-length slot


class Compiling(NamedTuple):
    """Which sizes are compiled, and when, and what a request may cost."""

    sizes: Sequence[Size]
    wait: bool = True  # otherwise all but the first are compiled in the background
    only_ahead: bool = False  # a request that needs another size is refused
    most_items: int | None = None  # in all of a request's lists

    @classmethod
    def of(cls, batch_sizes: Iterable[int], items_per_example: int, **options: Any) -> "Compiling":
        return cls(
            tuple(Size(size, size * items_per_example) for size in sorted(set(batch_sizes))), **options
        )
