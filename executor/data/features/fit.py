"""Fits a feature spec in one pass over training data."""

from collections.abc import Mapping
from typing import Any

from slotgraph.executor.data.columns import values_of
from slotgraph.executor.data.features.encoders import (
    KeyCounts,
    RowSample,
    fitted_state,
    new_statistics,
    table_of,
)
from slotgraph.executor.data.features.extract import Extractor
from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.executor.data.features.source import RawSource
from slotgraph.executor.data.features.spec import Feature, FeatureSpec, Numeric
from slotgraph.graph.errors import DataError


def fit_features(
    spec: FeatureSpec | Mapping[str, Any],
    data: Any,
    *,
    format: str | Mapping[str, Any] | None = None,
    **reading: Any,
) -> FittedFeatures:
    """Learns vocabularies, bucket boundaries and moments from files or a table.

    `reading` is `pipe_command`, `thread_num`, `max_bad_lines` and `rows`, as for a dataset.
    """
    spec = FeatureSpec.of(spec)
    return fit_on(spec, RawSource(data, format, spec.format, **reading))


def fit_on(spec: FeatureSpec, source: RawSource) -> FittedFeatures:
    extractor = Extractor(spec)
    numbers = [Numeric(name=label.name, standardize=True) for label in spec.labels if label.kind == "number"]
    gathered = [
        (feature, s) for feature in (*spec.features, *numbers) if (s := new_statistics(feature)) is not None
    ]
    for block in source.blocks(extractor.request(), extractor):
        for feature, statistics in gathered:
            statistics.add(values_of(block.columns[feature.name]))
    # Shared tables are merged only now, so that their order doesn't depend on where chunks end.
    tables: dict[str, tuple[Feature, KeyCounts | RowSample]] = {}
    for feature, statistics in gathered:
        _, first = tables.setdefault(table_of(feature), (feature, statistics))
        if first is not statistics and isinstance(first, KeyCounts) and isinstance(statistics, KeyCounts):
            first.add(*statistics.items())
    states = {name: fitted_state(*table) for name, table in tables.items()}
    return FittedFeatures(spec.model_copy(update={"format": source.format or spec.format}), states)


def split_rows(
    spec: FeatureSpec | Mapping[str, Any],
    data: Any,
    valid_fraction: float,
    *,
    format: str | Mapping[str, Any] | None = None,
    **reading: Any,
) -> tuple[tuple[int, int], tuple[int, int]]:
    """The `rows` for training and for validation, which takes the last, as logs are in time order."""
    if not 0 < valid_fraction < 1:
        raise DataError(f"the validation fraction lies between 0 and 1, unlike {valid_fraction}")
    extractor = Extractor(FeatureSpec.of(spec))
    source = RawSource(data, format, extractor.spec.format, **reading)
    total = sum(block.size for block in source.blocks(extractor.request(), extractor))
    if total < 2:
        raise DataError("a single example cannot be split into training and validation")
    training = min(max(total - round(total * valid_fraction), 1), total - 1)
    return (0, training), (training, total)
