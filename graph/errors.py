"""The errors that a user's mistake can cause. The command line prints them without a traceback."""

import difflib
from collections.abc import Iterable
from typing import Any


class SlotgraphError(Exception):
    """The base of every error that slotgraph raises on purpose."""


class ProgramError(SlotgraphError, ValueError):
    """A program is declared or run wrongly."""


class DataError(SlotgraphError, ValueError):
    """A feed, a file or a reader holds something that cannot be used."""


class NonFiniteError(SlotgraphError, FloatingPointError):
    """A loss or gradient was NaN or infinite. The weights are as they were before that step."""


class StorageError(SlotgraphError):
    """Something saved is missing, damaged or too new, or cannot be written where it was asked for."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Returns "; did you mean ...?" with the choice nearest to a misspelt word, or "" if none is close."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""


def check_count(
    name: str, value: Any, least: int, error: type[SlotgraphError] = DataError, *, most: int | None = None
) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise error(f"{name} must be a whole number of at least {least}, not {value!r}")
    if most is not None and value > most:
        raise error(f"{name} is {value:,}, which is over the limit of {most:,}")


def listed(names: Iterable[object], most: int = 8) -> str:
    """Joins the first few names, and counts the others."""
    every = list(map(str, names))
    return ", ".join(every[:most]) + (f" and {len(every) - most:,} more" if every[most:] else "")
