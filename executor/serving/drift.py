"""Counts each feature's missing and unseen values, which show when requests drift from the training data."""

from typing import Any, NamedTuple

import numpy as np

from slotgraph.executor.data.columns import Ragged, values_of
from slotgraph.executor.data.features.plan.cells import MISSING_KEY
from slotgraph.executor.data.python.feeds import block_from_feed
from slotgraph.executor.serving.scorer import Scorer
from slotgraph.graph.types import Declared


class ValueCounts(NamedTuple):
    """The counts of one feature's values in some rows. An empty list counts as one missing value."""

    values: int
    missing: int
    unseen: int  # or too rare in training to have a row


def count_values(model: Scorer, rows: Any) -> dict[str, ValueCounts]:
    """Counts each feature's values in rows that the model has scored.

    Without fitted features, each feed of ids counts as a feature.
    """
    graph, features, found = model.artifact.graph, model.features, {}
    lookups = (op.inputs for op in graph.of_kind("embedding"))
    growing = {ids: model.artifact.tables[table] for table, ids in lookups if graph.types[table].keyed}
    if model.limited:
        model.limited.check(rows)
    if features:
        outputs = {each.name: each for each in features.outputs if each.role in ("ids", "dense")}
        columns = features.plan.extracted(rows).columns
    else:
        feeds = [
            Declared(name, graph.types[name]) for name in model.artifact.feeds if graph.types[name].is_integer
        ]
        outputs, columns = {}, block_from_feed(model.encode(rows), feeds).columns
    for name in outputs or columns:
        values = values_of(column := columns[name]).ravel()
        empty = int((column.lengths == 0).sum()) if isinstance(column, Ragged) else 0
        is_missing = (
            np.isnan(values) if values.dtype.kind == "f" else (values == MISSING_KEY) & bool(features)
        )
        ids = present = values[~is_missing]
        is_unseen = np.zeros(0, bool)
        if features and (output := outputs[name]).table and not output.ordered:
            ids = features.table_rows(output.table, present)
            is_unseen = ids < (output.first_known or 0)
        if name in growing:
            is_unseen = ~growing[name].has(ids.view(np.uint64))
        found[name] = ValueCounts(len(values) + empty, int(is_missing.sum()) + empty, int(is_unseen.sum()))
    return found
