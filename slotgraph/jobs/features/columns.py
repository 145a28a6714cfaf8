"""A job's feature spec: inferred or listed, with all that its other keys say of the columns."""

from typing import Any

from slotgraph.executor.data.features.infer import Stated, check_labelled, draft_spec, infer_time_format
from slotgraph.executor.data.features.spec import Categorical, FeatureSpec, IdFeature, Numeric, Sequence
from slotgraph.executor.data.features.times import ORDER
from slotgraph.executor.data.rows import find_name
from slotgraph.executor.distributed.process_group import notice
from slotgraph.graph.errors import DataError, suggestion
from slotgraph.jobs.data import training_source
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.settings.schema import Job
from slotgraph.models.heads import LABEL_KINDS

Features = dict[str, dict[str, Any]]  # by name, as a job file would list them


def _share_tables(features: Features, job: Job) -> None:
    tables = job.tables
    if job.matches_texts and not tables and len(features) == 2:
        tables = {"words": list(features)}
        # Short texts that repeat look like categories. Lists of ids stay as they are.
        if any(feature["kind"] != "sequence" for feature in features.values()):
            features |= {name: {"name": name, "kind": "text"} for name in features}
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


def _grow_tables(features: Features, spec: FeatureSpec, job: Job) -> None:
    """Raw ids need no vocabulary, and a stream can have none. Without `rows`, a hash keeps all 64 bits."""
    raw = spec.format and spec.format.definition.raw_ids
    for feature in spec.features:
        if isinstance(feature, IdFeature if job.is_stream else Categorical | Sequence) and (
            raw or job.is_stream
        ):
            features[feature.name]["encoding"] = "hash"


def _keep_sides(features: Features, spec: FeatureSpec, job: Job) -> None:
    """Only the item and the joined tables are known at retrieval. A user's id would only overfit."""
    known = [
        str(job.item),
        *job.categorical,
        *(name for join in spec.joins or () for name in join.columns or ()),
    ]
    dropped = [each for each in spec.features if not find_name(each.source, known)]
    for feature in dropped:
        features.pop(feature.name, None)
    if others := dict.fromkeys(
        each.source for each in dropped if not find_name(each.source, [str(job.user), str(job.time)])
    ):
        notice(f"left out: {', '.join(others)}. Give a user's or an item's features in a table, with --join")
    for feature in (each for each in spec.features if find_name(each.source, [str(job.item)])):
        features[feature.name] |= {"min_count": 1, "encoding": "vocabulary"}


def _override(features: Features, job: Job, *, inferred: bool) -> None:
    """Options are merged into a feature's own.

    With another `kind`, they replace all that was inferred for it.
    """
    for name, options in job.overrides.items():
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
            if inferred or parts:
                _drop_others_of(name, features)
            kept = time if options.get("kind", "time") == "time" else {}
            column = {"column": known["column"]} if known and "column" in known else {}
            features[name] = {"name": name} | column | kept | options
        else:
            raise JobError(
                f"overrides: {name!r} is not a feature, and a new one needs a "
                f"`kind`{suggestion(name, features)}"
            )


def _time_format(job: Job) -> str | None:
    if job.time_format or (not job.user and job.features is None):  # inferring features finds it too
        return job.time_format
    format = infer_time_format(training_source(job, None), str(job.time))
    return format if job.user or format != ORDER else None


def feature_spec(job: Job, *, needs_label: bool = True) -> FeatureSpec:
    time = job.time and {"column": job.time, "format": _time_format(job)}
    said: dict[str, Any] = {
        "id": job.id,
        "weight": job.weight,
        "group": job.group,
        "time": time,
        "missing": job.missing or None,
        "joins": job.join or None,
    }
    if job.features is not None:
        spec = FeatureSpec.of(
            {"features": job.features, "labels": job.label or ["label"] * (not job.retrieves), **said}
        )
    else:
        spec = _inferred(
            job,
            Stated(
                label=[] if job.retrieves else _labels(job, job.label),
                ignore=job.ignore,
                categorical=[
                    *job.categorical,
                    *(name for name in (job.user, job.item) if name and name not in job.ignore),
                ],
                numeric=job.numeric,
                **said,
            ),
        )
        if needs_label and job.label is None and not job.retrieves:
            check_labelled(spec)
    features = {
        each.name: each.model_dump(exclude_defaults=True) | {"kind": each.kind} for each in spec.features
    }
    changes: dict[str, Any] = {"labels": _labels(job, spec.to_json()["labels"])}
    if job.features is None:
        _grow_tables(features, spec, job)
        _share_tables(features, job)
        if job.retrieves:
            _keep_sides(features, spec, job)
    _override(features, job, inferred=job.features is None)
    if job.matches_texts and not spec.group:  # the rows that have the same query
        changes["group"] = next(iter(spec.features[0].sources), None)
    return FeatureSpec.of(spec.to_json() | changes | {"features": list(features.values())})


def _labels(job: Job, labels: list[Any] | None) -> list[Any] | None:
    if labels and (kind := LABEL_KINDS.get((job.loss or {}).get("name", ""))) and not job.positive:
        named = (each if isinstance(each, dict) else {"name": each} for each in labels)
        return [
            each | {"kind": kind}
            if each.get("kind", "binary") == "binary" and "positive" not in each
            else each
            for each in named
        ]
    if not job.positive or labels is None:
        return labels
    if len(labels) != 1:
        raise JobError(
            "`positive` is for a job with one label; name it with --label, or give each label its own"
        )
    return [(labels[0] if isinstance(labels[0], dict) else {"name": labels[0]}) | {"positive": job.positive}]


def _inferred(job: Job, stated: Stated) -> FeatureSpec:
    try:
        return draft_spec(training_source(job, None), stated)
    except DataError as error:
        if job.pipe_command and not job.format:
            raise DataError(
                f"{error} (the command's output is read as MultiSlot unless --format is given)"
            ) from None
        raise


def is_stated(job: Job, column: str) -> bool:
    """Whether the job says what to make of it, so that an earlier run's choice must not prevail."""
    named = [*job.categorical, *job.numeric, *job.overrides, *filter(None, [job.time])]
    return job.features is not None or find_name(column, named) is not None


def choices(spec: FeatureSpec) -> list[str]:
    """What inference could not be sure of, and how to say otherwise."""
    numbers = {each.source for each in spec.features if isinstance(each, Numeric)}
    both = [each.source for each in spec.features if isinstance(each, Categorical) and each.source in numbers]
    logged = [each.name for each in spec.features if isinstance(each, Sequence) and each.log_weights]
    lines = [f"{', '.join(both)}: whole numbers that may be amounts or codes, so the model gets both"] * bool(
        both
    )
    lines += [
        f"{name}: some weights are over 1,000, so the model gets their logarithms (`log_weights`)"
        for name in logged
    ]
    return [*lines, "to change a column's kind, give --categorical, --numeric or --time with its name"]
