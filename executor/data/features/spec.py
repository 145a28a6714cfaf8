"""Defines the feature spec: plain, declarative data that says what to make of each column."""

import collections
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeAlias
from zoneinfo import ZoneInfo

from pydantic import (
    AfterValidator,
    Field,
    FiniteFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from slotgraph.executor.data.features.log_spec import HIDDEN, USER_KEY, Counters, Histories, Join
from slotgraph.executor.data.features.plan.times import ORDER, Part, checked_format
from slotgraph.executor.data.features.strict import AnyFormat, Strict
from slotgraph.executor.distributed.process_group import notice
from slotgraph.graph.errors import DataError, listed, suggestion

Scalar: TypeAlias = bool | int | float | str
TimeFormat: TypeAlias = Annotated[str, AfterValidator(lambda format: checked_format(format) and format)]
# How training wrote a column's values. In the order of the native core's Notation.
Notation: TypeAlias = Literal["boolean", "local_time", "offset_time"]
VERSION = 3
MOST_CLASSES = 1024
_VOCABULARY_OPTIONS = ["min_count", "stand_ins", "max_size", "unknown_rows"]


class _Feature(Strict):
    """What every feature has: a name, and the column that it reads."""

    name: str
    column: str | None = None
    at_prediction: Scalar | None = None
    dim: Annotated[int, Field(gt=0, le=1 << 16)] | None = None  # embedding width, if not the model's

    @property
    def source(self) -> str:
        return self.column or self.name

    @property
    def sources(self) -> list[str]:
        return [self.source]


class IdFeature(_Feature):
    """A feature whose values become keys, which `encoding` maps to the rows of an embedding table."""

    ragged: ClassVar[bool] = False

    encoding: Literal["vocabulary", "hash", "raw"] = "vocabulary"
    # Values seen once are the best stand-ins for those never seen, so they train the unknown rows.
    min_count: PositiveInt = 2
    stand_ins: bool | None = None  # whether the values seen just `min_count` times train those rows too
    max_size: PositiveInt | None = None
    unknown_rows: PositiveInt = 1
    rows: Annotated[int, Field(ge=2, lt=2**63)] | None = None
    table: str | None = None

    @property
    def table_name(self) -> str:
        return self.table or self.name

    @property
    def table_options(self) -> tuple[Any, ...]:
        fitted = (getattr(self, option) for option in _VOCABULARY_OPTIONS)
        return (self.encoding, self.rows, self.dim, *fitted)

    @model_validator(mode="after")
    def _options_apply(self) -> Self:
        unused = ["rows"] if self.encoding == "vocabulary" else _VOCABULARY_OPTIONS
        self._refuse_set(unused, f"with encoding {self.encoding!r}")
        return self


class Categorical(IdFeature):
    """One id for each example."""

    kind: Literal["categorical"] = "categorical"
    missing: Scalar | None = None


class Sequence(IdFeature):
    """A list of ids for each example, perhaps weighted."""

    ragged: ClassVar[bool] = True

    kind: Literal["sequence"] = "sequence"
    separator: Annotated[str, Field(min_length=1)] = " "
    max_length: PositiveInt | None = None
    weights: str | None = None
    weight_separator: Annotated[str, Field(min_length=1)] | None = None  # for items such as tag:0.5
    log_weights: bool | None = None

    @property
    def sources(self) -> list[str]:
        return [self.source, self.weights] if self.weights else [self.source]

    @property
    def weights_name(self) -> str | None:
        return f"{self.name}_weight" if self.weights or self.weight_separator else None

    @model_validator(mode="after")
    def _one_source_of_weights(self) -> Self:
        if self.weights:
            self._refuse_set(["weight_separator"], "beside `weights`")
        if not self.weights_name:
            self._refuse_set(["log_weights"], "without weights")
        return self


class Text(IdFeature):
    """Free text, as the ids of its tokens."""

    ragged: ClassVar[bool] = True

    kind: Literal["text"] = "text"
    encoding: Literal["vocabulary", "hash"] = "vocabulary"
    # Many, so that two texts that share a new word still overlap, and others don't.
    unknown_rows: PositiveInt = 1 << 14
    max_length: PositiveInt | None = None


class Time(IdFeature):
    """One id for a part of a time, such as its hour."""

    kind: Literal["time"] = "time"
    encoding: Literal["vocabulary", "hash"] = "vocabulary"
    part: Part
    format: TimeFormat | None = None
    timezone: str | None = None

    @field_validator("format")
    @classmethod
    def _has_parts(cls, format: str | None) -> str | None:
        if format == ORDER:
            raise ValueError(f"numbers in the format {ORDER!r} have no hour or weekday")
        return format

    @field_validator("timezone")
    @classmethod
    def _known_zone(cls, zone: str | None) -> str | None:
        try:
            return zone and ZoneInfo(zone).key
        except (KeyError, ValueError, OSError):
            raise ValueError(f"{zone!r} is not a time zone, such as Europe/Paris") from None


class Cross(IdFeature):
    """An id for each combination of raw columns' values and other features' ids."""

    kind: Literal["cross"] = "cross"
    encoding: Literal["vocabulary", "hash"] = "vocabulary"
    columns: list[str] = []
    features: list[str] | None = None

    @property
    def sources(self) -> list[str]:
        return self.columns

    @model_validator(mode="after")
    def _reads_columns(self) -> Self:
        self._refuse_set(["column", "at_prediction"], "on a cross, which reads `columns` and `features`")
        if len(self.columns) + len(self.features or ()) < 2:
            raise ValueError("a cross needs at least 2 items in `columns` and `features` together")
        return self


class Numeric(_Feature):
    """A numeric feature, which gives dense values or, with `buckets`, ids."""

    kind: Literal["numeric"] = "numeric"
    log: bool = False
    standardize: bool = False
    buckets: Annotated[int, Field(ge=2)] | list[FiniteFloat] | None = None
    width: PositiveInt = 1
    separator: Annotated[str, Field(min_length=1)] = " "
    missing: list[Scalar] | None = None  # further values that stand for a missing one, in this column

    @model_validator(mode="after")
    def _options_apply(self) -> Self:
        if self.buckets is not None:
            self._refuse_set(["log", "standardize", "width"], "with buckets")
        else:
            self._refuse_set(["dim"], "without buckets")
        if self.width == 1:
            self._refuse_set(["separator"], "with a width of 1")
        if isinstance(self.buckets, list) and self.buckets != sorted(set(self.buckets)):
            raise ValueError("the boundaries in 'buckets' must rise")
        return self


Feature: TypeAlias = Categorical | Sequence | Text | Time | Cross | Numeric


class Label(Strict):
    """A label. It is written as a column's name, or as a mapping with options."""

    name: str
    column: str | None = None
    kind: Literal["binary", "number", "class"] = "binary"
    classes: Annotated[list[Scalar], Field(min_length=2, max_length=MOST_CLASSES)] | None = None  # or fitted
    positive: Scalar | Annotated[list[Scalar], Field(min_length=1)] | None = None

    @property
    def positives(self) -> list[Scalar]:
        return (
            self.positive
            if isinstance(self.positive, list)
            else []
            if self.positive is None
            else [self.positive]
        )

    @property
    def source(self) -> str:
        return self.column or self.name

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, data: Any) -> Any:
        return {"name": data} if isinstance(data, str | int) else data

    @model_validator(mode="after")
    def _options_apply(self) -> Self:
        if self.kind != "binary":
            self._refuse_set(["positive"], f"on a label that is a {self.kind}")
        if self.kind != "class":
            self._refuse_set(["classes"], "unless the label's `kind` is class")
        return self


class TimeColumn(Strict):
    """The column that says when each example happened. Written as its name, or as a mapping."""

    column: str
    format: TimeFormat | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, data: Any) -> Any:
        return {"column": data} if isinstance(data, str | int) else data


def _with_time_parts(feature: Any) -> list[Any]:
    """Expands a time feature that names no `part` into one feature for each of its `parts`."""
    if not isinstance(feature, Mapping) or feature.get("kind") != "time" or "part" in feature:
        return [feature]
    shared = {"column": (name := feature.get("name"))} | dict(feature)
    parts = shared.pop("parts", ["hour", "weekday"])
    return [
        shared | {"name": f"{name}_{part}", "part": part}
        for part in (parts if isinstance(parts, list) else [parts])
    ]


class FeatureSpec(Strict):
    """What to make of a data set's columns: its features, labels, weight, group and id."""

    features: Annotated[list[Annotated[Feature, Field(discriminator="kind")]], Field(min_length=1)]
    labels: list[Label] = []
    weight: str | None = None
    group: str | None = None
    id: str | None = None
    position: str | None = None  # the feature that says where an item was shown
    format: AnyFormat | None = None
    time: TimeColumn | None = None
    missing: list[Scalar] | None = None  # further values that stand for a missing one
    joins: list[Join] | None = None
    histories: Histories | None = None
    counters: Counters | None = None
    version: Literal[1, 2, 3] = 3  # of the rules by which cells become keys and numbers
    # Fitting takes these two from the training data, so that other formats are read in the same way.
    null_words: bool | None = None  # whether words such as NA are missing values
    notations: dict[str, Notation] | None = None  # by column

    @field_validator("features", mode="before")
    @classmethod
    def _expanded(cls, features: Any) -> Any:
        return (
            [each for given in features for each in _with_time_parts(given)]
            if isinstance(features, list | tuple)
            else features
        )

    @property
    def group_name(self) -> str | None:
        """Returns the name of the group's output, which gains `_group` if a feature has the column's name."""
        is_taken = self.group and any(feature.name == self.group for feature in self.features)
        return f"{self.group}_group" if is_taken else self.group

    @property
    def own_features(self) -> list[Feature]:
        """Returns the features from the log's own columns, without those that histories and counters add."""
        added = (USER_KEY, self.histories.name) if self.histories else ()
        return [each for each in self.features if each.name not in added and not each.name.startswith(HIDDEN)]

    @property
    def reads_events(self) -> bool:
        """Whether a row's inputs depend on the log's earlier rows."""
        return bool(self.histories or self.counters)

    def parts_of(self, feature: Feature) -> list[Feature]:
        """Returns the features that a cross combines, or [] for any other feature."""
        names = feature.features if isinstance(feature, Cross) else None
        return [next(each for each in self.features if each.name == name) for name in names or ()]

    def with_rules_of(self, earlier: "FeatureSpec") -> "FeatureSpec":
        """Returns this spec with the earlier one's rules for keys, so that each value keeps its row."""
        if earlier.version < 3:
            notice(
                f"keeping the earlier run's rules for values (version {earlier.version}), by which 007 is 7, "
                "2.10 is 2.1 and NA is missing; to tell those apart, train once without --init-from"
            )
            return self.model_copy(update={"version": earlier.version, "null_words": None, "notations": None})
        known = {name for feature in earlier.features for name in feature.sources}
        notations = {name: each for name, each in (self.notations or {}).items() if name not in known}
        null_words = False if earlier.null_words is False else self.null_words
        return self.model_copy(
            update={"null_words": null_words, "notations": notations | (earlier.notations or {})}
        )

    def is_ragged(self, feature: Feature) -> bool:
        return any(getattr(each, "ragged", False) for each in (feature, *self.parts_of(feature)))

    @classmethod
    def of(cls, spec: "FeatureSpec | Mapping[str, Any]") -> "FeatureSpec":
        """Validates a mapping such as `to_json` gives. A mistake raises a DataError."""
        try:
            return cls.model_validate(spec)
        except ValidationError as error:
            first = error.errors()[0]
            place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])
            raise DataError(f"feature spec{place}: {first['msg'].removeprefix('Value error, ')}") from None

    def to_json(self) -> dict[str, Any]:
        # Defaults are written out too, so that a later release's defaults can't change a stored spec.
        return self.model_dump(mode="json", exclude_none=True)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.version < 3:
            self._refuse_set(["null_words", "notations"], "before version 3")
        names = [part.name for part in (*self.features, *self.labels)]
        names += [f.weights_name for f in self.features if isinstance(f, Sequence) and f.weights_name]
        for name, count in collections.Counter(
            [*names, *filter(None, [self.weight, self.group_name, self.id])]
        ).items():
            if count > 1:
                raise ValueError(
                    f"{count} outputs are named {name!r}; give a feature another `name`, with `column`"
                )
        tables: dict[str, IdFeature] = {}
        for feature in self.features:
            if isinstance(feature, IdFeature):
                first = tables.setdefault(feature.table_name, feature)
                if first.table_options != feature.table_options:
                    raise ValueError(f"{first.name!r} and {feature.name!r} share a table but not its options")
        for feature in self.features:
            if isinstance(feature, Numeric) and feature.name in tables:
                raise ValueError(f"{feature.name!r} names both a numeric feature and a shared table")
        for label in self.labels:
            if label.kind == "number" and label.name in tables:
                raise ValueError(f"{label.name!r} names both a label that is a number and a shared table")
        return self

    @model_validator(mode="after")
    def _references_hold(self) -> Self:
        by_name = {feature.name: feature for feature in self.features}
        for cross in (feature for feature in self.features if isinstance(feature, Cross)):
            for name in cross.features or ():
                if (part := by_name.get(name)) is None:
                    raise ValueError(
                        f"{cross.name!r} crosses {name!r}, which is no feature{suggestion(name, by_name)}"
                    )
                if isinstance(part, Cross) or (isinstance(part, Numeric) and part.buckets is None):
                    raise ValueError(
                        f"{cross.name!r} cannot cross {name!r}: give numbers `buckets`, "
                        "and list a cross's own parts"
                    )
        position = by_name.get(self.position or "")
        if self.position and not (isinstance(position, Categorical) and position.encoding == "vocabulary"):
            raise ValueError(
                f"the position, {self.position!r}, must be a categorical feature with a vocabulary"
            )
        for key, count in collections.Counter(join.name for join in self.joins or ()).items():
            if count > 1:
                raise ValueError(f"{count} tables are joined by {key!r}; put their columns in one file")
        if not self.time and (self.counters or any(join.time for join in self.joins or ())):
            raise ValueError("counters, and a joined table with times, need the examples' `time` (--time)")
        return self

    @property
    def outline(self) -> str:
        """The first few features and the labels, on one line."""
        features = listed(f"{each.name} ({each.kind})" for each in self.own_features)
        return f"{features} -> {listed(each.name for each in self.labels) or 'no label'}"

    def __repr__(self) -> str:
        return f"FeatureSpec({self.outline})"

    def __str__(self) -> str:
        """Describes the spec, with one line for each role and for each set of features treated alike."""
        lines = [f"format: {_options(self.format.to_json(), 'name')}"] if self.format else []
        lines += [
            f"label: {_options(label.model_dump(exclude_defaults=True), 'name')}" for label in self.labels
        ]
        lines += [
            f"{role}: {getattr(self, role)}"
            for role in ("weight", "group", "id", "position")
            if getattr(self, role)
        ]
        lines += [f"joined by {join.name}: {', '.join(join.columns or ())}" for join in self.joins or ()]
        alike: dict[str, list[str]] = {}
        for feature in self.features:
            options = {"kind": feature.kind} | feature.model_dump(exclude_defaults=True, exclude={"name"})
            if isinstance(feature, IdFeature) and feature.encoding == "vocabulary":
                options["min_count"] = feature.min_count
            if isinstance(feature, Time):
                del options["part"]
            if isinstance(feature, Categorical) and feature.name == f"{feature.column}_id":
                del options["column"]
            if options.get("weights") == f"{feature.name}_value":
                options["weights"] = "*_value"
            alike.setdefault(_options(options, "kind"), []).append(feature.name)
        return "\n".join(lines + [f"{how}: {', '.join(names)}" for how, names in alike.items()])


def _options(options: Mapping[str, Any], head: str) -> str:
    rest = [
        f"{len(value)} {key}" if isinstance(value, list) and len(value) > 8 else f"{key}={value!r}"
        for key, value in options.items()
        if key != head
    ]
    return options[head] + (f" ({', '.join(rest)})" if rest else "")
