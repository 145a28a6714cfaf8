"""Parses a ranking request: which columns come from its context, and which from its candidates."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from slotgraph.executor.data.python.feeds import check_dicts, columns_by_name, with_text_keys
from slotgraph.executor.data.python.typed_parts import dict_columns, flattened, match_names
from slotgraph.executor.data.rows import find_name, plain_name
from slotgraph.executor.serving.scorer import NO_FEATURES, Scorer
from slotgraph.graph.errors import DataError


class RequestNames:
    """Matches a request's names with a model's columns."""

    def __init__(self, model: Scorer) -> None:
        self._model = model
        self.is_nested = any("." in name for name in model.columns) and bool(model.features)
        self.matched = lru_cache(256)(self._match)
        self.optional = model.features.plan.extraction.request.optional if model.features else ()

    def respelled(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the row with its values also under the model's spellings of the column names."""
        return {**row, **{name: row[key] for name in self._model.columns if (key := find_name(name, row))}}

    def _match(self, context: frozenset[str], candidates: frozenset[str]) -> tuple[dict[str, str], ...]:
        """Maps the model's columns to the request's keys, for the context and for the candidates."""
        wanted = self._model.columns
        try:
            found = match_names(wanted, sorted(context | candidates))
        except DataError as problem:
            raise DataError(f"the request {problem}") from None
        for name, key in zip(wanted, found, strict=True):
            if not (key or self._model.features):
                raise DataError(f"neither the context nor the candidates have {name!r}. {NO_FEATURES}")
        wanted = (*wanted, *self.optional)
        sides = ({name: find_name(name, keys) for name in wanted} for keys in (context, candidates))
        return tuple({name: key for name, key in side.items() if key is not None} for side in sides)


class Candidates:
    """One context with its candidates, which stand for the rows `{**context, **candidate}`."""

    def __init__(self, columns: RequestNames, context: Mapping[str, Any], candidates: Any) -> None:
        if not isinstance(context, Mapping):
            raise DataError(f"the context is a dict of one row's values, not {type(context).__name__}")
        named = flattened if columns.is_nested else with_text_keys
        context = named(context)
        self._rows: Sequence[Mapping[str, Any]] | None = None
        if isinstance(candidates, list | tuple) and not columns.is_nested:
            table = dict_columns(candidates)
            if table and max(map(len, candidates)) == len(table):  # none has a key that the first lacks
                candidates = table
        if isinstance(candidates, list | tuple):
            check_dicts(candidates)
            keys = frozenset().union(*candidates)
            if columns.is_nested or not all(type(key) is str for key in keys):
                candidates = list(map(named, candidates))
                keys = frozenset().union(*candidates)
            if len(set(map(plain_name, keys))) < len(keys):
                candidates = list(map(columns.respelled, candidates))
                keys = frozenset().union(*candidates)
            self._rows, self.size = list(candidates), len(candidates)
        else:
            self._table = with_text_keys(columns_by_name(candidates))
            for name, column in self._table.items():
                if isinstance(column, str) or not hasattr(column, "__len__"):
                    raise DataError(f"the candidates' {name!r} is not a list with a value for each")
            keys, self.size = frozenset(self._table), max(map(len, self._table.values()), default=0)
        shared, self._keys = columns.matched(frozenset(context), keys) if self.size else ({}, {})
        self.context = {name: context[key] for name, key in shared.items()}
        self._optional = [name for name in columns.optional if name in shared or name in self._keys]
        self.only_in_context = shared.keys() - self._keys.keys()

    def joined(self, columns: Sequence[str]) -> Any:
        """Returns these columns with a row for each candidate, filled in from the context."""
        return {name: self._column(name) for name in (*columns, *self._optional)} or {"": [None] * self.size}

    def _column(self, name: str) -> Any:
        key, shared = self._keys.get(name), self.context.get(name)
        if key is None:
            return [shared] * self.size
        return self._table[key] if self._rows is None else [row.get(key, shared) for row in self._rows]
