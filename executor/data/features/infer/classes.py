"""Finds the classes of a multiclass label."""

from contextlib import closing

import numpy as np

from slotgraph.executor.data.features.plan.cells import MISSING_KEY, Cells
from slotgraph.executor.data.features.plan.reference import rules_of
from slotgraph.executor.data.features.source import RawSource
from slotgraph.executor.data.features.spec import MOST_CLASSES, FeatureSpec, Label
from slotgraph.executor.data.formats.format import ReadOptions
from slotgraph.executor.data.rows import Rules
from slotgraph.executor.data.tokens import NUMBER, cell_number
from slotgraph.graph.errors import DataError


def _in_order(text: str) -> tuple[bool, float, str]:
    number, status = cell_number(text.encode())
    return status != NUMBER, number, text


def _with_classes(label: Label, source: RawSource, rules: Rules) -> Label:
    found: dict[int, str] = {}
    with closing(source.rows(ReadOptions((label.source,)))) as chunks:
        for rows in chunks:
            rows.rules = rules
            cells = Cells.of(rows, label.source).single()
            keys, firsts = np.unique(cells.keys(), return_index=True)
            texts = cells.with_points(cells.strings()).take(firsts).to_pylist()
            found = dict(zip(keys.tolist(), map(str.strip, texts), strict=True)) | found
            found.pop(int(MISSING_KEY), None)
            if len(found) > MOST_CLASSES:
                raise DataError(
                    f"the label {label.name!r} has over {MOST_CLASSES:,} classes, which is the limit"
                )
    if len(found) < 2:
        raise DataError(f"the label {label.name!r} needs two classes or more, and has {list(found.values())}")
    return label.model_copy(update={"classes": sorted(found.values(), key=_in_order)})


def with_classes(spec: FeatureSpec, source: RawSource) -> FeatureSpec:
    """Fills in the classes of each class label that lists none: numbers first, by value, and then words."""
    labels = [
        _with_classes(label, source, rules_of(spec)) if label.kind == "class" and not label.classes else label
        for label in spec.labels
    ]
    return spec if labels == spec.labels else spec.model_copy(update={"labels": labels})
