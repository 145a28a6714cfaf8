"""Declares a program's feeds from a job's fitted features."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from slotgraph.executor.data.features.fitted import FittedFeatures, Output
from slotgraph.executor.data.features.plan.encoders import signed_log
from slotgraph.graph import builder as sg
from slotgraph.graph.program import Program, default_main_program
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.settings.schema import GROWTH_KEYS, Settings
from slotgraph.jobs.settings.values import TargetMean
from slotgraph.models.inputs import Field, Number, Objective

_NUMBERS_DEVIATION = 0.4  # larger inputs swamp the embeddings
ClassShares = Mapping[str, Sequence[float]]  # by label


def _feed(output: Output, aligned_with: sg.Variable | None = None) -> sg.Variable:
    """Returns the default program's feed for an output of the features, and declares it if it is new."""
    program, type = default_main_program(), output.type
    assert type is not None
    if output.name in program and program.var(output.name).op.kind == "feed":
        return program.var(output.name)
    return sg.data(output.name, type.shape, type.dtype, int(bool(type.sequence)), aligned_with=aligned_with)


def feeds(features: FittedFeatures, role: str) -> list[sg.Variable]:
    return [_feed(output) for output in features.outputs if output.role == role]


def only_feed(features: FittedFeatures, role: str) -> sg.Variable | None:
    return next(iter(feeds(features, role)), None)


def objectives(plan: Settings, features: FittedFeatures, shares: ClassShares) -> list[Objective]:
    if not (labels := [output for output in features.outputs if output.role == "label"]):
        raise JobError("the job has no label; name it with --label")
    if plan.negatives_kept < 1 and (labels[0].moments or labels[0].classes):
        kind = "is a number" if labels[0].moments else "has several classes"
        raise JobError(f"`negatives_kept` needs a label of 0 or 1, but {labels[0].name!r} {kind}")
    return [
        Objective(
            _feed(each), each.moments, 1.0 if at else plan.negatives_kept, each.classes, shares.get(each.name)
        )
        for at, each in enumerate(labels)
    ]


def _log_middles(boundaries: np.ndarray) -> np.ndarray:
    """Returns each bucket's middle on a log scale, standardised, after a 0 for a missing value."""
    edges = signed_log(boundaries[np.isfinite(boundaries)].astype(float))
    if len(edges) < max(len(boundaries), 2):
        edges = np.arange(max(len(boundaries), 1), dtype=float)
    usual = np.ptp(edges) / (len(edges) - 1) if np.ptp(edges) else 1
    edges = np.concatenate([edges[:1] - usual, edges, edges[-1:] + 2 * usual])
    middles = (edges[1:] + edges[:-1]) / 2
    return np.append(0, (middles - middles.mean()) / middles.std() * _NUMBERS_DEVIATION)


def dense_values(plan: Settings, features: FittedFeatures) -> list[sg.Variable]:
    """Returns the dense features, and a value for each bucketed number: its place, or its logarithm.

    Ids alone don't say that neighbouring buckets are alike. Unlike the number, its bucket has no outliers.
    """
    dense, bucketed = feeds(features, "dense"), [output for output in features.outputs if output.ordered]
    if not bucketed:
        return dense
    ids = sg.concat([_feed(output) for output in bucketed])
    if plan.numbers == "log":
        values = [_log_middles(features.boundaries(output.name)) for output in bucketed]
        middles, starts = np.concatenate(values).astype(np.float32), np.cumsum([0, *map(len, values[:-1])])
        return [*dense, sg.gather(sg.constant(middles), ids + starts).reshape(ids.shape)]
    ids, buckets = ids.astype("float32"), np.array([output.rows for output in bucketed], float) - 1
    return [*dense, sg.where(ids > 0, (ids - 0.5) / buckets - 0.5, 0.0)]


def number_makers(features: FittedFeatures, dense: Sequence[sg.Variable]) -> dict[str, Callable[[], Number]]:
    """`dense` is from `dense_values`, whose last has a column for each bucketed number."""

    def bucketed(output: Output, at: int) -> Number:
        return Number(dense[-1][:, at : at + 1], _feed(output), features.boundaries(output.name))

    ordered = enumerate(output for output in features.outputs if output.ordered)
    plain = {each.name: partial(Number, each, None, np.empty(0)) for each in feeds(features, "dense")}
    return {**plain, **{output.name: partial(bucketed, output, at) for at, output in ordered}}


def growth(plan: Settings, features: FittedFeatures, click: sg.Variable | None) -> dict[str, Any]:
    """Returns the options of growing tables, which keep the rows that get a `click` for longer."""
    keys = [key for key in GROWTH_KEYS if getattr(plan, key)]
    if keys and all(output.rows for output in features.outputs if output.role == "ids"):
        raise JobError(f"`{keys[0]}` is for growing tables, and every table of this job has a fixed size")
    entry: Any = plan.admit_count and sg.nn.CountFilterEntry(plan.admit_count)
    entry = entry or (plan.admit_probability and sg.nn.ProbabilityEntry(plan.admit_probability))
    return {"entry": entry, "retention": sg.nn.Retention(max_rows=plan.max_rows), "click": click}


def fields(features: FittedFeatures) -> list[Field]:
    weights = {output.of: output for output in features.outputs if output.role == "id_weights"}
    found = []
    for each in (output for output in features.outputs if output.role == "ids"):
        ids, table = _feed(each), each.table or each.name
        own_weights = _feed(weights[each.name], ids) if each.name in weights else None
        found.append(Field(ids, each.rows, table, own_weights, dim=each.dim, first_known=each.first_known))
    return found


def position(features: FittedFeatures) -> Field | None:
    """Returns the field of positions. A missing one, as every position is when serving, counts as the top.

    The top is the least of whole numbers, or else the most frequent value.
    """
    if not (output := next((each for each in features.outputs if each.role == "position"), None)):
        return None
    if not output.first_known:
        raise JobError(f"the position, {output.name!r}, needs a vocabulary of its values")
    keys, ids = features.states[str(output.table)], _feed(output)  # a whole number is its own key
    top = output.first_known + (int(keys.argmin()) if len(keys) and keys.min() < 1 << 32 else 0)
    return Field(sg.where(ids > 0, ids, top), output.rows, str(output.table))


def feature_tables(program: Program, features: FittedFeatures) -> dict[str, str]:
    """Maps each embedding table of the program to the features' table whose ids it is read by."""
    tables = {output.name: output.table or output.name for output in features.outputs if output.role == "ids"}
    found = {}
    for table, ids in (op.inputs for op in program.graph.of_kind("embedding")):
        # Ids that are no feed, such as a catalogue's, read a table that `embed` has named after theirs.
        own = tables.get(ids, table.partition(".")[2])
        if own in tables.values() and not table.startswith(TargetMean.PREFIX):
            found[table] = own
    return found


def own_width_tables(program: Program, features: FittedFeatures, table: str) -> list[str]:
    """Returns the program's tables that have the `dim` which this table's features state."""
    width = next(output.dim for output in features.outputs if output.role == "ids" and output.table == table)
    read = feature_tables(program, features).items()
    return [name for name, own in read if own == table and program.var(name).shape[1] == width]
