"""Keeps the items that a retrieval model knows, and which of them it may return, in its fitted features."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from slotgraph.executor.data.columns import Column, Ragged, values_of
from slotgraph.executor.data.features.fitted import FittedFeatures, Output
from slotgraph.executor.data.features.joins import SideTable
from slotgraph.executor.data.features.log_spec import Join
from slotgraph.executor.data.features.plan.cells import to_numpy
from slotgraph.executor.data.records import TEXT, text_bytes, text_of
from slotgraph.executor.data.rows import find_name
from slotgraph.graph.errors import StorageError

ITEMS = "@items/"  # starts the names of the stored arrays, and of a program's constants for each item
OWN_ROWS, WEIGHTS = ITEMS + "@own", "@weights"
_TEXT, _OFFSETS, _COUNTS = ITEMS + "text", ITEMS + "offsets", ITEMS + "counts"
_IS_NEW, _EXPOSURES, _TABLE = ITEMS + "is_new", ITEMS + "exposures", ITEMS + "table"
_LONGEST_LIST = 32  # of an item's attribute. Its first values are kept


def item_output(features: FittedFeatures) -> Output:
    assert features.spec.histories
    return next(each for each in features.outputs if each.name == features.spec.histories.item)


def item_column(features: FittedFeatures) -> str:
    assert features.spec.histories
    return next(each.source for each in features.spec.features if each.name == features.spec.histories.item)


def first_item_id(features: FittedFeatures) -> int:
    """Returns the id of the first known item. Lower ids stand for missing and unknown items."""
    return item_output(features).first_known or 0


def catalogue_join(features: FittedFeatures) -> Join | None:
    """Returns the join whose table is a retrieval model's catalogue, if there is one."""
    spec = features.spec
    if not (spec.histories and spec.histories.retrieves):
        return None
    by_item = (each for each in spec.joins or () if find_name(each.name, [item_column(features)]))
    return next((each for each in by_item if not each.time), None)


def has_catalogue(features: FittedFeatures) -> bool:
    """Returns whether a table says which items are listed."""
    return _TABLE in features.states


class Items(NamedTuple):
    """All the items that a model knows, in the order of their ids, which start at `first`."""

    first: int
    names: np.ndarray  # as the log writes them
    counts: np.ndarray  # of their events in training
    is_new: np.ndarray  # no training row had the item
    exposures: np.ndarray  # the share of the last training log during which each one was on offer
    table: SideTable | None = None  # the listed items' columns. Its keys are their places, in rising order

    @classmethod
    def of(cls, features: FittedFeatures) -> "Items":
        states, first = features.states, first_item_id(features)
        if _COUNTS not in states:
            return cls(
                first, np.empty(0, TEXT), np.empty(0, np.int64), np.empty(0, bool), np.empty(0, np.float16)
            )
        counts = states[_COUNTS]
        table = SideTable.from_state(None, states[_TABLE]) if _TABLE in states else None
        if table and table.keys.max(initial=0) >= len(counts):
            raise StorageError("the stored catalogue lists an item that the model doesn't have")
        is_new = states.get(_IS_NEW, np.zeros(len(counts), bool))
        exposures = states.get(_EXPOSURES, np.ones(len(counts), np.float16))
        return cls(first, text_of(states[_TEXT], states[_OFFSETS]), counts, is_new, exposures, table)

    @property
    def listed(self) -> np.ndarray:
        """The places of the items that may be returned."""
        return self.table.keys.astype(np.int64) if self.table else np.arange(len(self.names))

    def grown(self, size: int) -> "Items":
        """Returns a copy with new items at the end, which have no names yet."""
        more = size - len(self.names)
        return self._replace(
            names=np.append(self.names, np.full(more, "", TEXT)),
            counts=np.append(self.counts, np.zeros(more, np.int64)),
            is_new=np.append(self.is_new, np.ones(more, bool)),
            exposures=np.append(self.exposures, np.ones(more, np.float16)),
        )

    def to_states(self) -> dict[str, np.ndarray]:
        text = text_bytes(self.names)
        states = {_TEXT: text.values, _OFFSETS: text.offsets, _COUNTS: self.counts, _IS_NEW: self.is_new}
        states[_EXPOSURES] = self.exposures
        return states | ({_TABLE: self.table.to_state()} if self.table else {})


def with_catalogue(
    features: FittedFeatures, table: SideTable, ignored: Collection[str] = ()
) -> FittedFeatures:
    """Lists exactly this table's items. New ones get ids after the others, which all keep theirs."""
    name = str(item_output(features).table)
    vocabulary = features.states[name]
    vocabulary = np.append(vocabulary, table.keys[~np.isin(table.keys, vocabulary)])
    features = features.with_states({name: vocabulary})
    items = Items.of(features).grown(len(vocabulary))
    places = features.table_rows(name, table.keys).astype(np.int64) - items.first
    is_unnamed = items.names[places] == ""
    items.names[places[is_unnamed]] = to_numpy(table.written_keys.filter(pa.array(is_unnamed)))
    order = places.argsort()
    columns = {name: each.take(order) for name, each in table.columns.items() if not find_name(name, ignored)}
    return features.with_states(
        items._replace(table=SideTable(places[order].astype(np.uint64), columns)).to_states()
    )


def _padded(column: Column, width: int | None) -> np.ndarray:
    if not isinstance(column, Ragged):
        return column
    places = np.arange(width or np.clip(column.lengths.max(), 2, _LONGEST_LIST))
    values = np.append(column.values, 0).astype(column.values.dtype)
    return values[np.where(places < column.lengths[:, None], column.offsets[:-1, None] + places, -1)]


def attribute_arrays(
    features: FittedFeatures, outputs: Collection[Output], names: np.ndarray, widths: Mapping[str, int]
) -> dict[str, np.ndarray]:
    """Returns these features of the named items, by their constants' names. Lists are padded and weighted."""
    read = features.for_prediction().only([each.of or each.name for each in outputs], ids=False)
    columns: Mapping[str, Any] = read.transform({item_column(features): names.tolist()}).columns
    weights = {each.of: each.name for each in read.outputs if each.of}
    arrays = {}
    for name in (each.name for each in outputs if not each.of):
        arrays[ITEMS + name] = padded = _padded(lists := columns[name], widths.get(ITEMS + name))
        if isinstance(lists, Ragged):
            # A list's vectors are averaged, so that a long one doesn't drown the item's own.
            means = 1 / np.minimum(lists.lengths, padded.shape[1]).repeat(lists.lengths)
            own = values_of(columns[weights[name]]) if name in weights else means
            arrays[ITEMS + name + WEIGHTS] = _padded(
                Ragged(own.astype(np.float32), lists.offsets), padded.shape[1]
            )
    return arrays
