"""Makes up a few raw rows for a model. It stores no real ones."""

import math
from datetime import UTC, datetime
from typing import Any

import numpy as np

from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.executor.data.features.plan.encoders import table_of
from slotgraph.executor.data.features.plan.times import ORDER
from slotgraph.executor.data.features.spec import Categorical, Feature, Numeric, Sequence, Text, Time
from slotgraph.graph.types import Declared

ROWS = 4
_SOME_TIME = 1_700_000_000


def _known(keys: Any, row: int) -> int:
    """Returns one of the keys that is a small number, and so a raw value, or else 0 or 1."""
    numbers = keys[:1000][keys[:1000] < 2**31] if keys is not None else []
    return int(numbers[row % len(numbers)]) if len(numbers) else row % 2


def _time(features: FittedFeatures, column: str, format: str | None, seconds: float) -> Any:
    if format == ORDER:
        return seconds
    has_offset = (features.spec.notations or {}).get(column) != "local_time"
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S" + "Z" * has_offset)


def _values(features: FittedFeatures, feature: Feature, row: int, seconds: float) -> dict[str, Any]:
    state = features.states.get(table_of(feature))
    match feature:
        case Time():
            return {feature.source: _time(features, feature.source, feature.format, seconds)}
        case Numeric() if feature.width > 1:
            return {feature.source: [row / 2] * feature.width}
        case Numeric():
            edges = features.boundaries(feature.name) if feature.buckets is not None else np.zeros(0)
            edges = edges[np.isfinite(edges)]
            return {feature.source: float(edges[row * len(edges) // ROWS]) if len(edges) else row}
        case Text():
            return {feature.source: " ".join(["what", "is", "the", "café"][: row + 1])}
        case Sequence():
            weights = {feature.weights: [1] * row} if feature.weights else {}
            return {feature.source: [_known(state, at) for at in range(row)], **weights}
        case Categorical():
            return {feature.source: _known(state, row)}
    return dict.fromkeys(feature.sources, row)


def raw_rows(features: FittedFeatures, watermark: float) -> list[dict[str, Any]]:
    """Returns rows that use the model's known ids where those are numbers, at times after the watermark."""
    spec, rows = features.spec, []
    needed = features.plan.extraction.request.columns
    for row in range(ROWS):
        seconds = (math.ceil(watermark) if math.isfinite(watermark) else _SOME_TIME) + 3600 * (row + 1)
        values: dict[str, Any] = {spec.id: f"example-{row}"} if spec.id else {}
        for join in features.extractor.joins:
            values |= dict.fromkeys(join.keys, _known(features.extractor.tables[join.name].keys, row))
        # Where features share a column, the one that is most particular about it comes last.
        for feature in sorted(spec.features, key=lambda each: ["numeric", "time"].count(each.kind)):
            values |= _values(features, feature, row, seconds)
        if spec.time:
            values[spec.time.column] = _time(features, spec.time.column, spec.time.format, seconds)
        rows.append({name: values[name] for name in needed if name in values})
    return rows


def feed_rows(feeds: list[Declared]) -> list[dict[str, Any]]:
    """Returns rows for a model without features."""

    def value(feed: Declared, row: int) -> Any:
        shape = (row, *feed.type.item_shape) if feed.type.sequence else feed.type.item_shape
        return np.full(shape, row / 4 if feed.type.is_float else row % 2).tolist()

    return [{feed.name: value(feed, row) for feed in feeds} for row in range(ROWS)]
