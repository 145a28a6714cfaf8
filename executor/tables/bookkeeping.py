"""The bookkeeping arrays that are stored beside a growing table's rows, in the order of `NAME@ids`."""

from collections.abc import Container
from typing import NamedTuple

import numpy as np


class Ledger(NamedTuple):
    """Describes one bookkeeping array, which holds some fields of the id records, with a row for each id."""

    waiting: bool
    fields: tuple[str, ...]
    dtype: str

    def shape(self, rows: int) -> tuple[int, ...]:
        return (rows,) if len(self.fields) == 1 else (rows, len(self.fields))

    def read(self, records: np.ndarray) -> np.ndarray:
        return np.stack([records[field].astype(self.dtype) for field in self.fields], 1)


IDS, HISTORY = "@ids", "@history"
LEDGERS = {
    f"@{prefix}{what}": Ledger(bool(prefix), fields, dtype)
    for prefix in ("", "waiting.")
    for what, fields, dtype in (
        ("ids", ("id",), "uint64"),
        ("counts", ("shows", "clicks"), "float32"),
        ("seen", ("last_step", "unseen_days"), "uint32"),
    )
}
ENDINGS = (*LEDGERS, HISTORY)


def is_keyed(name: str, names: Container[str]) -> bool:
    """Returns whether `name` is a growing table or its optimizer state, given all the stored `names`."""
    return name + IDS in names or (name.rpartition("@")[0] + IDS in names and not name.endswith(HISTORY))


def format_shape(shape: tuple[int, ...], keyed: bool = False) -> str:
    sizes = ("ids" if at == 0 and (keyed or not size) else str(size) for at, size in enumerate(shape))
    return f"[{', '.join(sizes)}]"
