"""Calls the native scorer, and turns its failures into errors that name the row."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from slotgraph.executor import native
from slotgraph.executor.data.columns import Ragged
from slotgraph.executor.native.description import described
from slotgraph.executor.serving.limits import TooLarge
from slotgraph.executor.system.limits import usable_cores
from slotgraph.graph.errors import DataError, StorageError

_ERRORS = {1: DataError, 2: StorageError, 3: TooLarge}  # by the native core's Failure::Kind
_MOST_ITEMS = 2**31 - 1


class NativeFailure(Exception):
    """What the native scorer raises: a kind, a message, and a row or -1."""


def native_scorer(document: dict[str, Any], most_items: int | None = None) -> Any:
    """Loads what executor/export/native describes. The native core must be there."""
    core = native.core()
    assert core
    most = min(most_items or _MOST_ITEMS, _MOST_ITEMS)
    try:
        return core.Scorer(
            described({"identity": "", **document}), Ragged, NativeFailure, most, usable_cores() - 1
        )
    except RuntimeError as error:
        raise StorageError(str(error)) from None


def error_for(failure: NativeFailure, where: Callable[[int], str]) -> Exception:
    kind, message, row = failure.args
    return _ERRORS[kind](message if row < 0 else f"{where(row)}: {message}")


@contextmanager
def naming_rows(where: Callable[[int], str]) -> Iterator[None]:
    try:
        yield
    except NativeFailure as failure:
        raise error_for(failure, where) from None
