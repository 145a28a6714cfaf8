"""Reads a column as labels: numbers, words, listed values and thresholds."""

import math
import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from slotgraph.executor.data import tokens
from slotgraph.executor.data.features.plan.cells import MISSING_KEY, Cells, each_distinct, keys_of, to_numpy
from slotgraph.executor.data.features.spec import Label
from slotgraph.executor.data.rows import RawRows, Rules
from slotgraph.graph.errors import DataError

_WORDS = {"yes": "1", "y": "1", "no": "0", "n": "0"}
_THRESHOLD = r"^\s*([<>]=?)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*$"


class Positives(NamedTuple):
    """The values that make a label 1."""

    keys: list[int]
    ranges: list[tuple[float, float]]  # both ends are included

    @classmethod
    def of(cls, label: Label, rules: Rules) -> "Positives":
        texts, ranges = [str(value) for value in label.positives], []
        for match in filter(None, (re.match(_THRESHOLD, text) for text in texts if rules.version > 1)):
            beyond = math.inf if match[1][0] == ">" else -math.inf
            edge = float(match[2]) if "=" in match[1] else math.nextafter(float(match[2]), beyond)
            ranges.append((min(edge, beyond), max(edge, beyond)))
        texts = [_plain(text) if rules.version > 1 else text for text in texts]
        keys = zip(keys_of(texts, rules, by_value=True), keys_of(texts, rules), strict=True)
        return cls([written if key == MISSING_KEY else key for key, written in keys], ranges)


def _plain(text: str) -> str:
    """Normalises a label's text: to lower case, and yes and no to 1 and 0."""
    if tokens.cell_number(text.encode())[1] != tokens.OTHER:
        return text
    return _WORDS.get(text.strip(" \t\r").lower(), text.lower())


def _chosen(label: Label, cells: Cells, plain: Cells) -> np.ndarray:
    positives, keys = Positives.of(label, cells.rows.rules), plain.keys(by_value=True)
    if not positives.ranges:  # without thresholds, a word such as None can be a label
        keys = np.where(keys == MISSING_KEY, plain.keys(), keys)
    cells.refuse(keys == MISSING_KEY, "is not a label")
    chosen = np.isin(keys, np.array(positives.keys, np.uint64))
    if positives.ranges:
        values, status = plain.try_numbers()
        # Classes may be spelt as ranges themselves, such as <=50 and >50.
        is_range = to_numpy(pc.match_substring_regex(cells.strings(), _THRESHOLD))
        cells.refuse(
            (status == tokens.OTHER) & ~chosen & ~is_range, "is not a number, which `positive` compares"
        )
        for low, high in positives.ranges:
            chosen |= (status == tokens.NUMBER) & (values >= low) & (values <= high)
    return chosen


def _class_numbers(label: Label, cells: Cells) -> np.ndarray:
    if label.classes is None:
        raise DataError(f"the classes of {label.name!r} have to be fitted first, with fit_features()")
    known, keys = np.array(keys_of(label.classes, cells.rows.rules, cells.name), np.uint64), cells.keys()
    if len(set(known.tolist())) < len(known):
        raise DataError(f"the `classes` of {label.name!r} name one value twice")
    order = known.argsort()
    places = order[np.searchsorted(known[order], keys).clip(max=len(known) - 1)]
    cells.refuse(known[places] != keys, f"is not one of the label's {len(known)} `classes`")
    return places


def read_label(label: Label, rows: RawRows) -> np.ndarray:
    cells = plain = Cells.of(rows, label.source).single()
    if label.kind == "class":
        return _class_numbers(label, cells).astype(np.float32)[:, None]
    is_typed = pa.types.is_integer(cells.values.type) or pa.types.is_floating(cells.values.type)
    if label.kind == "binary" and rows.rules.version > 1 and not is_typed:
        plain = replace(cells, values=each_distinct(cells.strings(), _plain))
    if label.positive is not None:
        return _chosen(label, cells, plain).astype(np.float32)[:, None]
    values, status = plain.try_numbers()
    if label.kind == "number":
        cells.refuse(status != tokens.NUMBER, "is not a label: a number that fits float32")
        return values.astype(np.float32)[:, None]
    kinds = "number (--loss squared) or class (--loss softmax)"
    advice = f"set the label's `positive` (--positive), or its `kind` to {kinds}"
    cells.refuse(status == tokens.MISSING, "is not a label")
    cells.refuse(
        (status == tokens.OTHER) | ((values != 0) & (np.abs(values) != 1)),
        f"is not a label: 0 or 1, -1 or +1, true or false, yes or no (for others, {advice})",
    )
    zeros, minus_ones = (values == 0) & (status == tokens.NUMBER), values == -1
    cells.refuse(
        min(minus_ones, zeros, key=np.count_nonzero), f"makes three classes of -1, 0 and 1; {advice}"
    )
    return (values == 1).astype(np.float32)[:, None]
