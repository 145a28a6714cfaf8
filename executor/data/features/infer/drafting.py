"""Infers a feature spec from the first rows: which column has which role, and which are features."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from slotgraph.executor.data.features.infer import kinds
from slotgraph.executor.data.features.infer.first_rows import Sample
from slotgraph.executor.data.features.infer.notations import notations_of
from slotgraph.executor.data.features.log_spec import Join
from slotgraph.executor.data.features.plan.cells import Cells
from slotgraph.executor.data.features.plan.labels import read_label
from slotgraph.executor.data.features.plan.reference import rules_of
from slotgraph.executor.data.features.plan.times import ORDER
from slotgraph.executor.data.features.source import RawSource
from slotgraph.executor.data.features.spec import VERSION, FeatureSpec, Label, TimeColumn
from slotgraph.executor.data.formats.format import ReadOptions
from slotgraph.executor.data.rows import Rules, find_name, plain_name
from slotgraph.executor.data.tokens import NUMBER
from slotgraph.executor.distributed.process_group import notice
from slotgraph.graph.errors import DataError

LABEL_NAMES = {"label", "click", "clicked", "is_click", "target", "y"}

Labels = str | Mapping[str, Any] | Sequence[str | Mapping[str, Any]] | None


@dataclass(frozen=True, kw_only=True)
class Stated:
    """What the user says of the columns. The rest is inferred."""

    label: Labels = None
    id: str | None = None
    weight: str | None = None
    group: str | None = None
    ignore: Sequence[str] = ()
    categorical: Sequence[str] = ()
    numeric: Sequence[str] = ()
    time: str | Mapping[str, Any] | None = None
    missing: Sequence[Any] = ()
    joins: Sequence[Mapping[str, Any]] = ()


def infer_features(
    data: Any,
    *,
    label: Labels = None,
    id: str | None = None,
    weight: str | None = None,
    group: str | None = None,
    ignore: Sequence[str] = (),
    format: str | Mapping[str, Any] | None = None,
    **reading: Any,
) -> FeatureSpec:
    """Infers a spec for files or a table, with a feature for every column that has no other role.

    Without `label`, it is the one that the format or a usual name gives; `label=[]` means that there is
    none. `reading` is `pipe_command`, `thread_num` and `max_bad_lines`, as for a dataset; and `categorical`,
    `numeric`, `time`, `missing` and `joins`, which say more of the columns.
    """
    more = {key: reading.pop(key) for key in list(reading) if key in Stated.__dataclass_fields__}
    stated = Stated(label=label, id=id, weight=weight, group=group, ignore=ignore, **more)
    spec = draft_spec(RawSource(data, format, None, **reading), stated)
    if label is None:
        check_labelled(spec)
    return spec


def check_labelled(spec: FeatureSpec) -> None:
    if not spec.labels:
        names = ", ".join(list(dict.fromkeys(name for each in spec.features for name in each.sources))[:30])
        raise DataError(f"cannot tell which of these is the label: {names}; name it with `label` (--label)")


def _listed(value: Any) -> list[Any]:
    return [] if value is None else [value] if isinstance(value, str | int | float | Mapping) else list(value)


def draft_spec(source: RawSource, stated: Stated) -> FeatureSpec:
    """Infers a spec as `infer_features` does, but has no label if none is given or evident."""
    parts = {
        "labels": _listed(stated.label),
        "time": stated.time,
        "joins": _listed(stated.joins),
        "missing": _listed(stated.missing),
    }
    # A placeholder spec validates these options before any file is read.
    given = FeatureSpec.of({"features": [{"name": "", "kind": "categorical"}], **parts})
    ignore, categorical, numeric = (
        list(map(str, _listed(each))) for each in (stated.ignore, stated.categorical, stated.numeric)
    )
    roles = [
        *(label.source for label in given.labels),
        *filter(None, [stated.id, stated.weight, stated.group, *ignore]),
    ]
    named = [
        *roles,
        *categorical,
        *numeric,
        *(key for join in given.joins or () for key in join.keys),
        *([given.time.column] if given.time else []),
    ]
    sample = Sample.of(source, ReadOptions(tuple(named), everything=True), rules_of(given), finds_late=True)
    time = given.time
    if time and not time.format:
        cells = sample.cells(sample.find(time.column)).single()
        time = TimeColumn(column=time.column, format=kinds.compact_time_format(cells))
    elif time and time.format == ORDER:  # it has no hour or weekday
        roles.append(time.column)
    joins = [sample.join(join, given.model_copy(update={"time": time})) for join in given.joins or ()]
    taken = {*map(sample.find, roles), *sample.weights.values()}
    for name in (name for name in sample.unreadable if name not in taken):
        notice(
            f"the column {name!r} is left out: it holds {sample.unreadable[name]}, "
            "which no kind of feature reads"
        )
    fixed = dict(source.format.definition.columns) if source.format else {}
    free = [name for name in sample.arrays if name not in taken and not _is_unit_weights(name, sample, fixed)]
    labels = (
        given.labels
        if stated.label is not None
        else [Label(name=name) for name in _guess_labels(sample, free, fixed)]
    )
    others = {
        role: getattr(stated, role) or next((name for name in free if fixed.get(name) == role), None)
        for role in ("group", "weight", "id")
    }
    if source.format and source.format.name == "multislot":
        others["id"] = others["id"] or ("ins_id" if source.format.ins_id else None)
        free = [name for name in free if name not in ("ins_id", "content")]
    free = [
        name
        for name in free
        if fixed.get(name) not in ("label", *others) and name not in (label.source for label in labels)
    ]
    chosen = _chosen_kinds(sample, categorical, numeric, given.time, joins)
    for name in chosen:
        if name in free or name in {sample.find(key) for join in joins for key in join.keys}:
            continue
        if others["group"] is None or name != sample.find(others["group"]):
            if given.time and name == sample.find(given.time.column):
                continue
            raise DataError(f"{name!r} cannot be a feature: it is ignored, or has another role")
        free.append(name)
    features = _features(sample, free, fixed | chosen, time, labels, source.reading.thread_num)
    if not features:
        raise DataError(f"no column is left to be a feature among {', '.join(sample.arrays)}")
    found = {"labels": labels, "time": time, "missing": given.missing or None, "joins": joins or None}
    spec = FeatureSpec.of({"features": features, **found, **others, "format": sample.first.format})
    return spec.model_copy(update={"notations": notations_of(spec, sample)})


def infer_time_format(source: RawSource, column: str) -> str | None:
    """Returns the format of the examples' times: a compact one, `order` for plain numbers, or else None."""
    sample = Sample.of(source, ReadOptions((column,), everything=True), Rules(VERSION))
    name = find_name(column, sample.arrays)
    return kinds.event_time_format(sample.cells(name).single()) if name else None


def has_grades(source: RawSource, label: Label) -> bool:
    """Returns whether a label's first rows are numbers, and other ones than 0 and 1."""
    sample = Sample.of(source, ReadOptions((label.source,), everything=True), Rules(VERSION))
    as_number = label.model_copy(update={"kind": "number"})
    return _first_labels(sample, [label]) is None and _first_labels(sample, [as_number]) is not None


def infer_clicks(source: RawSource, others: Sequence[str]) -> list[str]:
    """Returns the one column that is named like a label and holds 0 and 1, if it isn't among the `others`."""
    sample = Sample.of(source, ReadOptions(everything=True), Rules(VERSION))
    names = [
        name for name in sample.arrays if plain_name(name) in LABEL_NAMES and not find_name(name, others)
    ]
    return names if len(names) == 1 and _first_labels(sample, [Label(name=names[0])]) is not None else []


def _is_unit_weights(name: str, sample: Sample, fixed: Mapping[str, str]) -> bool:
    """Returns whether a column holds the all-1 weights of a Vowpal Wabbit namespace that states none."""
    return "tag" in fixed and name.endswith("_value") and name.removesuffix("_value") in sample.arrays


def _chosen_kinds(
    sample: Sample, categorical: list[str], numeric: list[str], time: TimeColumn | None, joins: list[Join]
) -> dict[str, str]:
    """Returns the kinds of the columns that the user named. One both categorical and numeric is "both"."""
    chosen = {sample.find(key): "categorical" for join in joins for key in join.keys} | dict.fromkeys(
        map(sample.find, categorical), "categorical"
    )
    both = set(map(sample.find, categorical))
    chosen |= {name: "both" if name in both else "numeric" for name in map(sample.find, numeric)}
    return chosen | ({sample.find(time.column): "time"} if time else {})


def _features(
    sample: Sample,
    names: list[str],
    known: Mapping[str, str],
    time: TimeColumn | None,
    labels: Sequence[Label],
    threads: int,
) -> list[dict[str, Any]]:
    evidence = None if known.keys() >= set(names) else _first_labels(sample, labels)

    def describe(name: str) -> list[kinds.Described]:
        cells, kind = sample.cells(name), known.get(name)
        if weights := sample.weights.get(name):
            return [kinds.describe_weighted(sample.cells(weights)) | {"weights": weights}]
        if kind == "time":
            return [kinds.describe_time(cells.single(), time.format if time else None)]
        if kind == "text":
            return [{"kind": "text", "table": "words"}]
        if kind == "categorical" and cells.offsets is not None:
            return [{"kind": "sequence"}]
        if kind and (cells.offsets is None or cells.lengths.max() <= 1):
            if kind == "categorical":
                return [kinds.CATEGORICAL]
            return [kinds.NUMERIC] if kind == "numeric" else [kinds.NUMERIC, kinds.CATEGORICAL]
        if kind:
            return [{"kind": "numeric", "standardize": True, "width": int(cells.lengths.max())}]
        return kinds.readings(
            cells, evidence if evidence is not None and len(evidence) == cells.rows.size else None
        )

    with ThreadPoolExecutor(threads) as pool:
        described = list(pool.map(describe, names))
    features, used = [], set(sample.arrays)
    for name, (first, *second) in zip(names, described, strict=True):
        own = [{"name": name, **first}, *({"name": f"{name}_id", "column": name, **each} for each in second)]
        if parts := first.get("parts"):
            own = [
                {
                    "name": f"{name}_{part}",
                    "column": name,
                    "kind": "time",
                    "part": part,
                    "format": first["format"],
                }
                for part in parts
            ]
        for feature in (feature for feature in own if "column" in feature):
            while find_name(feature["name"], used):
                feature["name"] += "_2"
            used.add(feature["name"])
        features += own
    return features


def _first_labels(sample: Sample, labels: Sequence[Label]) -> np.ndarray | None:
    if (
        not labels
        or labels[0].kind == "class"
        or (name := sample.find(labels[0].source)) not in sample.arrays
    ):
        return None
    values = read_label(labels[0], rows := sample.rows(name)).ravel()
    return None if rows.bad.count else values.astype(float)


def _guess_labels(sample: Sample, names: Sequence[str], fixed: Mapping[str, str]) -> list[str]:
    if "label" in fixed.values():
        return [name for name in names if fixed.get(name) == "label"]
    found = [name for name in names if plain_name(name) in LABEL_NAMES]
    if not found and sample.first.slots:
        found = [name for name in names if _is_binary(sample.cells(name))]
    return found if len(found) == 1 else []


def _is_binary(cells: Cells) -> bool:
    values, status = cells.try_numbers()
    return bool(np.all(cells.lengths == 1) and np.all(status == NUMBER) and set(values) in ({0, 1}, {-1, 1}))
