"""The types of a job's values, each of which also takes its shorter spellings."""

import datetime
import os
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

from slotgraph.executor.data.features.log_spec import Counter
from slotgraph.executor.system.credentials import redacted
from slotgraph.executor.system.locations import is_remote
from slotgraph.graph.ops.lookups import MOST_CROSS_BITS

AUTO, STRONG = "auto", "strong"  # the rules that choose target means
_USUAL_BITS = 18


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _text(value: Any) -> Any:
    """A job is stored and printed, so its URLs are held without their credentials."""
    value = str(value) if is_remote(value) else os.fspath(value) if isinstance(value, os.PathLike) else value
    return redacted(value) if isinstance(value, str) else value


def _with_file_as_text(join: dict[str, Any]) -> dict[str, Any]:
    return join | {"file": _text(join["file"])} if "file" in join else join


def _written(value: Any) -> Any:
    """YAML reads a date as an object."""
    return str(value) if isinstance(value, datetime.date) else value


def as_section(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) or callable(value) else value


Text = Annotated[str, BeforeValidator(_text)]
Texts = Annotated[list[Text], BeforeValidator(_listed)]
Scalars = Annotated[list[bool | int | float | str], BeforeValidator(_listed)]
Time = Annotated[str, BeforeValidator(_written)]
Labels = Annotated[list[str | dict[str, Any]], BeforeValidator(_listed)]
Joins = Annotated[
    list[Annotated[dict[str, Any], AfterValidator(_with_file_as_text)]], BeforeValidator(_listed)
]
Named = Annotated[dict[str, Any], BeforeValidator(as_section)]


def _as_file(value: Any) -> Any:
    return value if isinstance(value, Mapping) else {"file": value}


class Pretrained(pydantic.BaseModel):
    """The vectors that a table starts from. Written as their file, or as a mapping."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid")

    file: Text
    frozen: bool = False
    format: Named | None = None


PretrainedEntry = Annotated[Pretrained, BeforeValidator(_as_file)]


def _as_features(value: Any) -> Any:
    return value if isinstance(value, Mapping | TargetMean) else {"features": value}


class TargetMean(pydantic.BaseModel):
    """The label's mean for each id of a feature, or for each combination of several features' ids."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    PREFIX: ClassVar[str] = "target_mean."  # of their tables

    features: Annotated[tuple[str, ...], BeforeValidator(_listed), Field(min_length=1)]
    bits: Annotated[int, Field(ge=1, le=MOST_CROSS_BITS)] = _USUAL_BITS  # of a combination's table

    @pydantic.model_validator(mode="after")
    def _bits_apply(self) -> Self:
        if len(self.features) == 1 and self.bits != _USUAL_BITS:
            raise ValueError("`bits` has no effect on one feature, which has a row for each id")
        return self

    @property
    def table(self) -> str:
        """The name of its table. It holds `bits`, so that a warm start loads no rows of another hash."""
        return self.PREFIX + "*".join(self.features) + f":{self.bits}" * (len(self.features) > 1)

    @property
    def written(self) -> Any:
        return {"features": list(self.features), "bits": self.bits} if self.features[1:] else self.features[0]


parsed_means = pydantic.TypeAdapter(
    list[Annotated[TargetMean, BeforeValidator(_as_features)]]
).validate_python


def _checked_means(value: Any) -> Any:
    """Returns them as plain data, which a run can store."""
    if value in (AUTO, STRONG):
        return value
    means = parsed_means(_listed(value))
    if len({mean.features for mean in means}) < len(means):
        raise ValueError("each may be listed once")
    return [mean.written for mean in means]


WrittenMeans = Annotated[Any, BeforeValidator(_checked_means)]


def parsed_counters(value: Any) -> list[Counter]:
    return [Counter.model_validate(each) for each in _listed(value)]


def _checked_counters(value: Any) -> Any:
    """Returns them as plain data, which a run can store."""
    return [each.model_dump(exclude_defaults=True) for each in parsed_counters(value)]


WrittenCounters = Annotated[Any, BeforeValidator(lambda value: value and _checked_counters(value))]


def as_texts(given: Any) -> list[str]:
    """Returns one name or path, or several, as a list."""
    is_single = isinstance(given, str) or not isinstance(given, Iterable)
    return [_text(each) for each in ([given] if is_single else given)]
