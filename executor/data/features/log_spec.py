"""The parts of a feature spec that look beyond an example's own row: joins, histories and counters."""

import math
import re
from collections.abc import Mapping
from datetime import timedelta
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, model_validator

from slotgraph.executor.data.features.strict import AnyFormat, Strict

USER_KEY = "@user"  # the feature by which a row finds its user's stored events. No model reads it
COUNTERS = "@counters"  # the feed that holds them all. It starts the names of their stored arrays too
# These start the names of the features that only counters read: a raw key, a number, and whether it is there.
HIDDEN = "@counted:"
HIDDEN_KEY, HIDDEN_VALUE, HIDDEN_PRESENCE = HIDDEN + "key:", HIDDEN + "value:", HIDDEN + "value:has:"
NEVER = "never"
_UNITS = {"ms": 1e-3, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


def seconds_in(duration: str) -> float:
    """Parses a duration such as 90s, 15m, 3h, 2d or `never`."""
    if duration in (NEVER, "0"):
        return math.inf if duration == NEVER else 0.0
    if not (match := re.fullmatch(rf"(\d{{1,12}}(?:\.\d+)?) ?({'|'.join(_UNITS)})", duration, re.ASCII)):
        raise ValueError("a duration is a number with a unit, such as 90s, 15m, 3h or 2d")
    return float(match[1]) * _UNITS[match[2]]


def _written(duration: Any) -> Any:
    return f"{duration.total_seconds():f}s" if isinstance(duration, timedelta) else duration


def _checked_delay(duration: str) -> str:
    if seconds_in(duration) == math.inf:
        raise ValueError("labels must be known at some time")
    return duration


def _checked_period(duration: str) -> str:
    if not seconds_in(duration):
        raise ValueError("it must be longer than 0")
    return duration


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Delay: TypeAlias = Annotated[str, BeforeValidator(_written), AfterValidator(_checked_delay)]
Period: TypeAlias = Annotated[str, BeforeValidator(_written), AfterValidator(_checked_period)]
Names: TypeAlias = Annotated[list[str], BeforeValidator(_listed)]


class Join(Strict):
    """A side table, whose row for an example's key gives the example more columns."""

    key: str | Annotated[list[str], Field(min_length=1)]
    file: str | None = None  # fitted features hold the table itself instead
    file_key: str | list[str] | None = None  # the key's name there, if it has another
    time: str | None = None  # the table's column that says from when each row holds
    format: AnyFormat | None = None
    columns: list[str] | None = None  # as features call them; by default, all that they read

    @staticmethod
    def parsed(text: str) -> dict[str, Any]:
        """Reads a key as the command line writes it, such as `shop,item=sku@valid_from`."""
        key, time = (text, None) if "@" not in text[1:] else text.rsplit("@", 1)
        parts = [each.partition("=") for each in key.split(",")]
        keys, file_keys = [name for name, _, _ in parts], [own or name for name, _, own in parts]
        found = {
            "key": keys if keys[1:] else keys[0],
            "file_key": file_keys != keys and file_keys,
            "time": time,
        }
        return {name: value for name, value in found.items() if value}

    @property
    def keys(self) -> list[str]:
        return list(_listed(self.key))

    @property
    def name(self) -> str:
        return ",".join(self.keys)

    @property
    def file_keys(self) -> list[str]:
        return list(_listed(self.file_key or self.key))

    @property
    def file_columns(self) -> list[str]:
        """Returns the table's columns by which its rows are found."""
        return [*self.file_keys, self.time] if self.time else self.file_keys

    @model_validator(mode="after")
    def _keys_pair_up(self) -> Self:
        if len(self.file_keys) != len(self.keys):
            raise ValueError("`file_key` must name as many columns as `key`")
        return self


class Histories(Strict):
    """The columns that make a log one of events, each of which gets its user's earlier items."""

    user: str
    item: str  # a feature's name
    length: PositiveInt
    retrieves: bool = False  # the model finds each user's best items
    label_delay: Delay | None = None  # if only positive rows are events

    @property
    def name(self) -> str:
        """Returns the name of the history feature, and of the column in which a request may supply it."""
        return f"{self.item}_history"

    @property
    def delay(self) -> float:
        return seconds_in(self.label_delay or "0")


class Counter(Strict):
    """What the earlier events with an example's key say. Written as its key, or as a mapping.

    At each half-life it gives their number, the label's mean and the means of `mean_of`. It also gives the
    time since the last event and the last positive, and whether each of `same` equals that positive's.
    """

    key: Names = []  # features or columns. With none, every event has the same key
    half_lives: (
        Annotated[list[Period], BeforeValidator(_listed), Field(min_length=1, max_length=16)] | None
    ) = None
    mean_of: Names = []
    same: Names = []
    labels_only: bool = False  # it counts an event only once its label is known, and gives no times

    @model_validator(mode="before")
    @classmethod
    def _from_key(cls, data: Any) -> Any:
        return data if isinstance(data, Mapping | Counter) else {"key": data}

    @property
    def own_values(self) -> list[str]:
        """Returns the columns that it reads of the example itself."""
        return [*self.key, *self.same]

    def __str__(self) -> str:
        parts = [" ".join(self.half_lives or ())]
        parts += [f"mean of {name}" for name in self.mean_of] + [f"same {name}" for name in self.same]
        parts += ["labels only"] if self.labels_only else []
        return f"{'*'.join(self.key) or 'the whole log'} ({'; '.join(parts)})"


class Counters(Strict):
    """A model's counters, with what they need to know of its first label."""

    label_delay: Delay
    expiry: Period  # after which an idle key is forgotten
    keys: list[Counter]
    label: Literal["binary", "number"] | None = None
    moments: tuple[float, float, float]  # the label's mean and deviation, and the examples in a mean's prior

    @property
    def inputs(self) -> list[str]:
        """Returns the hidden features that they read."""
        keys = (HIDDEN_KEY + name for each in self.keys for name in each.own_values)
        values = (prefix + name for name in self.averaged for prefix in (HIDDEN_VALUE, HIDDEN_PRESENCE))
        return [*dict.fromkeys(keys), *values]

    @property
    def averaged(self) -> list[str]:
        return list(dict.fromkeys(name for each in self.keys for name in each.mean_of))

    @property
    def compared(self) -> list[str]:
        return list(dict.fromkeys(name for each in self.keys for name in each.same))
