"""Lowers a spec to a flat list of steps, which the native core's extraction.cc runs."""

import enum
from collections.abc import Iterator
from typing import Any, NamedTuple, get_args

import numpy as np

from slotgraph.executor.data.features.joins import match_name
from slotgraph.executor.data.features.plan.cells import amount_dtype, keys_of
from slotgraph.executor.data.features.plan.labels import Positives
from slotgraph.executor.data.features.plan.reference import (
    KNOWN_LABEL,
    NANOSECONDS,
    TIME,
    Extractor,
    missing_numbers,
    stand_in_key,
)
from slotgraph.executor.data.features.plan.times import Part, checked_format
from slotgraph.executor.data.features.spec import (
    Categorical,
    Cross,
    Feature,
    Label,
    Numeric,
    Sequence,
    Text,
    Time,
)
from slotgraph.executor.data.records import TEXT, RecordField
from slotgraph.executor.data.rows import Rules
from slotgraph.executor.data.tokens import MAX_ID

_KEYS, _NUMBERS = np.dtype(np.uint64), np.dtype(np.float32)

# In the order of the native core's Step::Kind.
Kind = enum.IntEnum(
    "Kind",
    "CATEGORY CROSS SEQUENCE TEXT NUMBERS TIME_PART BINARY_LABEL POSITIVE_LABEL NUMBER_LABEL "
    "SAMPLE_WEIGHT GROUP EXAMPLE_ID TIME JOIN NANOSECONDS CLASS_LABEL",
    start=0,
)


class FeatureStep(NamedTuple):
    """How one column of keys or numbers is made. A weighted sequence makes two."""

    kind: Kind
    # Raw columns, by name, or by number for the native core. A join reads its key and any time, and fills
    # the others.
    inputs: list[Any]
    # The width of numbers; the most items of a sequence or a text, or 0; a time's part; a join's key columns.
    size: int = 0
    separator: str = " "
    pattern: str = ""  # a time's format, or what comes before an item's weight
    keys: tuple[int, ...] = ()  # of the positive labels, the classes, or what stands for a missing value
    numbers: tuple[float, ...] = ()  # the ends of the ranges of positive labels, or the boundaries of buckets
    last_raw: int | None = None  # for raw ids, the largest
    is_part: bool = False  # whether its column is only an input of the next cross
    may_lack: bool = False  # whether a missing label or time gives NaN, or for a join the latest row
    zone: str | None = None  # in which a time's part is taken


def _label_step(label: Label, rules: Rules) -> FeatureStep:
    if label.kind == "class":
        classes = keys_of(label.classes or (), rules, label.source)
        # With none, every row goes to the reference, which says what is wrong with them.
        return FeatureStep(
            Kind.CLASS_LABEL, [label.source], keys=tuple(classes if len(set(classes)) == len(classes) else ())
        )
    if label.positive is None:
        return FeatureStep(Kind.NUMBER_LABEL if label.kind == "number" else Kind.BINARY_LABEL, [label.source])
    keys, ranges = Positives.of(label, rules)
    return FeatureStep(Kind.POSITIVE_LABEL, [label.source], keys=tuple(keys), numbers=sum(ranges, ()))


def _time_pattern(format: str | None) -> str:
    return checked_format(format) if format else ""


def _feature_step(feature: Feature, rules: Rules) -> FeatureStep:
    if isinstance(feature, Numeric):
        return FeatureStep(
            Kind.NUMBERS,
            feature.sources,
            feature.width,
            feature.separator,
            keys=missing_numbers(feature, rules),
        )
    last_raw = (feature.rows or MAX_ID + 1) - 1 if feature.encoding == "raw" else None
    longest = min(getattr(feature, "max_length", None) or 0, MAX_ID)
    match feature:
        case Categorical():
            keys = stand_in_key(feature, rules)
            return FeatureStep(Kind.CATEGORY, feature.sources, keys=tuple(keys), last_raw=last_raw)
        case Sequence():
            separators = feature.separator, feature.weight_separator or ""
            return FeatureStep(Kind.SEQUENCE, feature.sources, longest, *separators, last_raw=last_raw)
        case Text():
            return FeatureStep(Kind.TEXT, feature.sources, longest)
        case Time():
            return FeatureStep(
                Kind.TIME_PART,
                feature.sources,
                get_args(Part).index(feature.part),
                pattern=_time_pattern(feature.format),
                zone=feature.timezone,
            )
        case Cross():
            return FeatureStep(Kind.CROSS, feature.sources)


def _feature_fields(feature: Feature, extractor: Extractor) -> list[RecordField]:
    if isinstance(feature, Numeric):
        return [RecordField(feature.name, amount_dtype(extractor.spec.version), (feature.width,))]
    ids = RecordField(feature.name, _KEYS, (1,), extractor.spec.is_ragged(feature))
    weights = feature.weights_name if isinstance(feature, Sequence) else None
    return [ids, RecordField(weights, _NUMBERS, (1,), True)] if weights else [ids]


def _each_step(extractor: Extractor) -> Iterator[tuple[FeatureStep, list[RecordField]]]:
    spec, rules = extractor.spec, extractor.rules
    time_pattern = _time_pattern(spec.time.format if spec.time else None)
    for join in extractor.joins:
        columns = [name for name in join.columns or () if name not in extractor.fixed]
        time = [spec.time.column] if join.time and spec.time else []
        step = FeatureStep(Kind.JOIN, [*join.keys, *time, *columns], len(join.keys), pattern=time_pattern)
        yield step._replace(may_lack=not extractor.training), [RecordField(match_name(join), _NUMBERS, (1,))]
    for label in spec.labels if extractor.labelled else ():
        yield _label_step(label, rules), [RecordField(label.name, _NUMBERS, (1,))]
    if extractor.labelled and spec.weight:
        yield FeatureStep(Kind.SAMPLE_WEIGHT, [spec.weight]), [RecordField(spec.weight, _NUMBERS, (1,))]
    if extractor.labelled and spec.group_name:
        yield FeatureStep(Kind.GROUP, [spec.group]), [RecordField(spec.group_name, _KEYS, (1,))]
    for feature in spec.features:
        for part in spec.parts_of(feature):
            boundaries = extractor.boundaries[part.name].tolist() if isinstance(part, Numeric) else ()
            yield _feature_step(part, rules)._replace(numbers=tuple(boundaries), is_part=True), []
        yield _feature_step(feature, rules), _feature_fields(feature, extractor)
    for name, column in extractor.texts.items():
        yield FeatureStep(Kind.EXAMPLE_ID, [column]), [RecordField(name, TEXT)]
    if known := extractor.observed_label:
        yield _label_step(known, rules)._replace(may_lack=True), [RecordField(KNOWN_LABEL, _NUMBERS, (1,))]
    if extractor.time:
        lenient = not extractor.needs_time
        step = FeatureStep(Kind.TIME, [extractor.time.column], pattern=time_pattern, may_lack=lenient)
        yield step, [RecordField(TIME, np.dtype(np.float64), (1,))]
        if extractor.orders_events:
            yield step._replace(kind=Kind.NANOSECONDS), [RecordField(NANOSECONDS, np.dtype(np.float64), (1,))]


def steps_of(extractor: Extractor) -> tuple[list[FeatureStep], list[RecordField]]:
    """Returns an extractor's steps, and the fields that they make, in order."""
    steps = list(_each_step(extractor))
    return [step for step, _ in steps], [field for _, fields in steps for field in fields]
