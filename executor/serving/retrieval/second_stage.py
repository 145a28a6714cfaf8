"""Scores a retrieval model's candidates with a click model."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from slotgraph.executor.data.rows import find_name
from slotgraph.executor.serving.ranking import Ranker
from slotgraph.executor.serving.retrieval.search import ItemSearch
from slotgraph.graph.errors import DataError

USUAL_CANDIDATES = 500


def _objects(values: list[Any]) -> np.ndarray:
    return np.fromiter(values, object, len(values))


class SecondStage:
    """Gives a ranker the rows of a user's candidates: the user's columns, with each item's."""

    def __init__(self, ranker: Ranker, search: ItemSearch, item: str) -> None:
        """`item` is the column that names an item."""
        self.model, self._ranker = ranker.model, ranker
        if not (features := ranker.model.features):
            raise DataError("a ranker needs features, to read raw rows; train it with `slotgraph train`")
        if features.spec.histories and features.spec.histories.retrieves:
            raise DataError("the ranker is a retrieval model; give a click model")
        request = features.plan.extraction.request
        table = search.items.table.columns if search.items.table else {}
        self._columns: dict[str, np.ndarray] = {}
        for name in (*request.columns, *request.optional):
            if find_name(name, [item]):
                self._columns[name] = _objects(search.names.tolist())
            elif found := find_name(name, table) or find_name(name.removeprefix(f"{item}."), table):
                coded = table[found] if table[found].type.num_fields else table[found].dictionary_encode()
                self._columns[name] = (
                    _objects(coded.to_pylist())
                    if coded.type.num_fields
                    else _objects(coded.dictionary.to_pylist())[coded.indices.to_numpy()]
                )
        if not self._columns:
            raise DataError(
                f"the ranker reads neither {item!r} nor a column of the items, so it cannot tell them apart"
            )
        self._history = features.history_name
        self.context_columns = tuple(
            name for name in ranker.model.needed_columns if name not in self._columns
        )

    def scores(
        self, context: Mapping[str, Any], places: np.ndarray, new_items: Iterable[str] = ()
    ) -> np.ndarray:
        """`new_items` are those of the user's events that the ranker has not been given, oldest first."""
        if self._history and (items := list(new_items)):
            context = {self._history: items, **context}
        try:
            return self._ranker.scores(
                context, {name: each[places].tolist() for name, each in self._columns.items()}, None
            )
        except DataError as error:
            raise type(error)(f"for the ranker, {error}") from None
