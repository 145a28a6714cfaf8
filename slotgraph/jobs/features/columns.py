"""Makes a job's feature spec from what its keys say of the columns, and infers the rest."""

from collections.abc import Callable
from typing import Any

from slotgraph.executor.data.features.infer.drafting import Stated, draft_spec, has_grades
from slotgraph.executor.data.features.spec import (
    Categorical,
    FeatureSpec,
    IdFeature,
    Label,
    Numeric,
    Sequence,
)
from slotgraph.executor.data.rows import find_name
from slotgraph.graph.errors import DataError, suggestion
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.settings.schema import Settings
from slotgraph.models.heads import LABEL_KINDS, RANKING_LOSSES

Features = dict[str, dict[str, Any]]  # by name, as a job file would list them


def share_tables(features: Features, tables: dict[str, list[str]]) -> None:
    for table, names in tables.items():
        for name in names:
            if name not in features:
                raise JobError(f"tables.{table}: {name!r} is not a feature{suggestion(name, features)}")
            # Whole numbers can look like amounts, but whatever shares a table is ids.
            if features[name]["kind"] == "numeric":
                features[name] = {"name": name, "kind": "categorical"}
                _drop_others_of(name, features)
            features[name]["table"] = table


def _drop_others_of(column: str, features: Features) -> None:
    for name in [name for name, each in features.items() if each.get("column") == column]:
        del features[name]


def _grow_tables(features: Features, spec: FeatureSpec, is_stream: bool) -> None:
    """Hashes raw ids, which need no vocabulary, and a stream's values, which can have none."""
    has_raw_ids = spec.format and spec.format.definition.raw_ids
    for feature in spec.features:
        if (
            isinstance(feature, IdFeature)
            if is_stream
            else has_raw_ids and isinstance(feature, Categorical | Sequence)
        ):
            features[feature.name]["encoding"] = "hash"


def _override(features: Features, settings: Settings) -> None:
    """Merges each override into its feature. With another `kind`, it replaces all that was inferred."""
    for name, options in settings.overrides.items():
        parts = [
            key for key, each in features.items() if each["kind"] == "time" and each.get("column") == name
        ]
        known = features.get(name)
        if known and options.get("kind", known["kind"]) == known["kind"]:
            merged = known | options
            features[name] = {key: value for key, value in merged.items() if value is not None}
        elif parts and not {"kind", "parts"} & set(options):
            features |= {key: features[key] | options for key in parts}
        elif known or parts or "kind" in options:
            time = {key: features[parts[0]].get(key) for key in ("kind", "format")} if parts else {}
            if settings.features is None or parts:
                _drop_others_of(name, features)
            kept = time if options.get("kind", "time") == "time" else {}
            column = {"column": known["column"]} if known and "column" in known else {}
            features[name] = {"name": name} | column | kept | options
        else:
            raise JobError(
                f"overrides: {name!r} is not a feature, and a new one needs a "
                f"`kind`{suggestion(name, features)}"
            )


def labels_of(settings: Settings, labels: list[Any] | None) -> list[Any] | None:
    """Returns the labels with the job's `positive`, or with the kind that its loss needs."""
    named = [each if isinstance(each, dict) else {"name": each} for each in labels or ()]
    if labels is not None and settings.positive:
        if len(named) != 1:
            advice = "name it with --label, or give each label its own"
            raise JobError(f"`positive` is for a job with one label; {advice}")
        return [named[0] | {"positive": settings.positive}]
    if labels and (kind := LABEL_KINDS.get((settings.loss or {}).get("name", ""))):
        is_open = [each.get("kind", "binary") == "binary" and "positive" not in each for each in named]
        return [each | {"kind": kind} if own else each for each, own in zip(named, is_open, strict=True)]
    return labels


def _drafted(settings: Settings, stated: Stated) -> FeatureSpec:
    if settings.features is not None:
        roles = {
            key: getattr(stated, key) or None for key in ("id", "weight", "group", "time", "missing", "joins")
        }
        labels = ["label"] if stated.label is None else stated.label
        return FeatureSpec.of({"features": settings.features, "labels": labels, **roles})
    try:
        return draft_spec(settings.source.raw(), stated)
    except DataError as error:
        if settings.pipe_command and not settings.format:
            advice = "the command's output is read as MultiSlot unless --format is given"
            raise DataError(f"{error} ({advice})") from None
        raise


def feature_spec(
    settings: Settings, stated: Stated, adjust: Callable[[Settings, Features, FeatureSpec], None]
) -> FeatureSpec:
    """Returns the listed or inferred spec. `adjust` changes inferred features before any overrides do."""
    spec = _drafted(settings, stated)
    features = {
        each.name: each.model_dump(exclude_defaults=True) | {"kind": each.kind} for each in spec.features
    }
    if settings.features is None:
        _grow_tables(features, spec, settings.source.is_stream)
        adjust(settings, features, spec)
        if name := settings.position and find_name(settings.position, features):
            features[name] = {"name": name, "kind": "categorical"}
    _override(features, settings)
    position = settings.position and find_name(settings.position, features)
    if settings.position:
        if not position:
            raise JobError(
                f"the position, {settings.position!r}, is not a feature"
                f"{suggestion(settings.position, features)}"
            )
        features[position] = {"min_count": 1, "at_prediction": ""} | features[position]
    labels = labels_of(settings, spec.to_json()["labels"]) or []
    if (
        (settings.loss or {}).get("name") in RANKING_LOSSES
        and settings.features is None
        and not settings.source.is_stream
    ):
        for each in (each for each in labels if each["kind"] == "binary" and "positive" not in each):
            each["kind"] = "number" if has_grades(settings.source.raw(), Label(**each)) else "binary"
    return FeatureSpec.of(
        spec.to_json() | {"labels": labels, "position": position, "features": list(features.values())}
    )


def is_stated(settings: Settings, column: str) -> bool:
    """Whether the job says what to make of the column, so that an earlier run's choice must not prevail."""
    named = [
        *settings.categorical,
        *settings.numeric,
        *settings.overrides,
        *filter(None, [settings.position]),
    ]
    return settings.features is not None or find_name(column, named) is not None


def unmentioned(settings: Settings, spec: FeatureSpec) -> set[str]:
    """Returns the inferred features that nothing in the job refers to."""
    written = str(
        settings.model_dump(include={"overrides", "tables", "target_means", "counters", "group_copies"})
    )
    own = (each for each in spec.features if not any(is_stated(settings, name) for name in each.sources))
    return {each.name for each in own if each.name not in written}


def choices(spec: FeatureSpec) -> list[str]:
    """Describes what inference could not be sure of, and how to say otherwise."""
    numbers = {each.source for each in spec.features if isinstance(each, Numeric)}
    both = [each.source for each in spec.features if isinstance(each, Categorical) and each.source in numbers]
    lines = (
        [f"{', '.join(both)}: numbers that may be amounts or codes, so the model gets both"] if both else []
    )
    lines += [
        f"{each.name}: some weights are over 1,000, so the model gets their logarithms (`log_weights`)"
        for each in spec.features
        if isinstance(each, Sequence) and each.log_weights
    ]
    return [*lines, "to change a column's kind, give --categorical, --numeric or --time with its name"]
