"""Tests a catalogue's columns. Each distinct value is tested once, and the items take its result."""

from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.executor.data.features.plan.cells import MISSING_KEY, Cells, text_of_scalar, to_numpy
from slotgraph.executor.data.features.plan.times import read_time
from slotgraph.executor.data.features.spec import Numeric, Sequence
from slotgraph.executor.data.rows import TABLE_ORIGIN, RawRows, find_name
from slotgraph.executor.data.tokens import NUMBER, OTHER, cell_number
from slotgraph.executor.serving.retrieval.query import ORDERINGS, Condition, Scalar
from slotgraph.graph.errors import DataError


def _number(value: Scalar) -> float:
    number, status = cell_number(text_of_scalar(value).encode(errors="replace"))
    return number if status == NUMBER else np.nan


class ItemColumn:
    """One column of the listed items, read as the model's features read it."""

    def __init__(self, name: str, text: Any, features: FittedFeatures, key: str) -> None:
        """`key` names the table's join, which may stand before the column's name in a feature."""
        readers = [each for each in features.spec.features if find_name(each.source, [name, f"{key}.{name}"])]
        self._name, self._size, self._rules = name, len(text), features.extractor.rules
        self._holds_amounts = bool(readers) and all(isinstance(each, Numeric) for each in readers)
        cells = self._cells(text)
        separator = next((each.separator for each in readers if isinstance(each, Sequence)), None)
        cells = cells.split(separator) if separator else cells
        coded = cells.as_written().dictionary_encode()
        self._distinct, self._offsets = self._cells(coded.dictionary), cells.offsets
        self._keys, self._codes = np.unique(self._distinct.try_keys()[0], return_inverse=True)
        self._spellings = to_numpy(coded.indices).astype(np.intp)
        self._codes = self._codes.astype(np.min_scalar_type(len(self._keys)))[self._spellings]
        self._known: dict[tuple[str, ...], list[int]] = {}
        self._owners = None if cells.offsets is None else np.arange(self._size).repeat(cells.lengths)

    def _cells(self, text: Any) -> Cells:
        rows = RawRows(
            {self._name: text}, len(text), TABLE_ORIGIN, joined=frozenset([self._name]), rules=self._rules
        )
        return Cells.of(rows, self._name)

    @cached_property
    def _numbers(self) -> tuple[np.ndarray, bool]:
        """Each value as a number, or NaN; and whether they all are numbers or missing."""
        numbers, status = self._distinct.try_amounts()
        return np.where(status == NUMBER, numbers, np.nan)[self._spellings], OTHER not in status

    @cached_property
    def _seconds(self) -> np.ndarray:
        seconds, is_other = self._distinct.try_times(None)
        if is_other.any():
            is_text = is_other & (self._distinct.try_amounts()[1] == OTHER)
            example = self._distinct.values[int(np.argmax(is_text + 1 * is_other))].as_py()
            raise DataError(
                f"only numbers and times have an order, but the items' {self._name!r} has {example!r:.80}"
            )
        return seconds[self._spellings]

    def _codes_of(self, texts: tuple[str, ...]) -> list[int]:
        """Remembers single values that the column has, as reading one takes longer than testing it."""
        if (codes := self._known.get(texts)) is None:
            cells = self._cells(
                pa.array([each.encode(errors="replace") for each in texts], pa.large_string())
            )
            codes = np.flatnonzero(np.isin(self._keys, cells.try_keys()[0])).tolist()
            if len(texts) == len(codes) == 1 and len(self._known) < len(self._keys):
                self._known[texts] = codes
        return codes

    def _is_one_of(self, codes: list[int]) -> np.ndarray:
        is_chosen = np.zeros(len(self._keys), bool)
        is_chosen[codes] = True
        return is_chosen.take(self._codes)

    def _equals(self, values: list[Scalar]) -> np.ndarray:
        codes = self._codes_of(tuple(map(text_of_scalar, values)))
        passes = self._codes == codes[0] if len(codes) == 1 else self._is_one_of(codes)
        if self._holds_amounts and not codes:
            texts = [each for each in values if each != "" and np.isnan(_number(each))]
            if texts:
                raise DataError(f"the items' {self._name!r} holds numbers, unlike {texts[0]!r:.80}")
        # 19.9 is 19.90 among prices, but the text 2.1 is not 2.10 among versions.
        amounts = [_number(each) for each in values if self._holds_amounts or not isinstance(each, str)]
        return passes | np.isin(self._numbers[0], amounts) if amounts else passes

    def _compared(self, operator: str, value: Scalar) -> np.ndarray:
        own, is_numeric = self._numbers
        own, bound = (own, _number(value)) if is_numeric else (self._seconds, read_time(str(value), None))
        if bound is None or np.isnan(bound):
            kind = "a number" if is_numeric else "a time in ISO 8601"
            raise DataError(f"the filter on {self._name!r} needs {kind} after {operator}, not {value!r:.80}")
        return ORDERINGS[operator](own, bound)

    def passes(self, condition: Condition) -> np.ndarray:
        """Marks the items that pass. A list equals a value if any of its own does."""
        _, operator, values = condition
        passes = self._compared(operator, values[0]) if operator in ORDERINGS else self._equals(values)
        return ~self._any(passes) if operator == "!=" else self._any(passes)

    def _any(self, marked: np.ndarray) -> np.ndarray:
        return marked if self._owners is None else np.bincount(self._owners[marked], minlength=self._size) > 0

    def codes_of(self, place: int) -> set[int]:
        """Returns a number for each of an item's values that is not missing."""
        start, stop = (place, place + 1) if self._offsets is None else self._offsets[place : place + 2]
        return {code for code in self._codes[start:stop].tolist() if self._keys[code] != MISSING_KEY}

    def has_any(self, codes: list[int]) -> np.ndarray:
        return self._any(self._is_one_of(codes))
