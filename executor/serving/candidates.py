"""Parses a ranking request: which columns come from its context, and which from its candidates."""

from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any

from slotgraph.executor.data.python.feeds import check_dicts, columns_by_name, with_text_keys
from slotgraph.executor.data.python.typed_parts import dict_columns, flattened, match_names
from slotgraph.executor.data.rows import find_name, plain_name
from slotgraph.executor.serving.scorer import NO_FEATURES, Scorer
from slotgraph.graph.errors import DataError


class FeedSources:
    """A model's columns, and those that each of its feeds is made from, through any joins and crosses."""

    def __init__(self, model: Scorer) -> None:
        self._model, feeds, types = model, model.artifact.feeds, model.artifact.graph.types
        self.is_nested = any("." in name for name in model.columns) and bool(model.features)
        self.matched = lru_cache(256)(self._match)
        self.features = {name: name for name in feeds}  # the feature that gives each feed
        self.join_keys: dict[
            str, str
        ] = {}  # the key that each optional column, such as a joined one, goes with
        if features := model.features:
            optional = features.plan.extraction.request.optional
            for join in features.extractor.joins:
                key = self.join_keys.get(join.keys[0], join.keys[0])
                self.join_keys |= {name: key for name in join.columns or () if name in optional}
            if (histories := features.spec.histories) and features.spec.time:  # it ends the user's history
                self.join_keys |= {
                    name: histories.user for name in optional if name == features.spec.time.column
                }
            self.features = {output.name: output.of or output.name for output in features.outputs}
            self.of_feeds = {name: features.columns_of(self.features[name]) for name in feeds}
        else:  # slots of equal lengths go together
            slots = {name: types[name].sequence or name for name in feeds}
            self.of_feeds = {
                name: {other for other in feeds if slots[other] == slots[name]} for name in feeds
            }

    def feeds_from(self, columns: Collection[str]) -> frozenset[str]:
        """Returns the feeds that can be made from these columns alone."""
        return frozenset(feed for feed, needed in self.of_feeds.items() if needed.issubset(columns))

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
        wanted = (*wanted, *self.join_keys)
        sides = ({name: find_name(name, keys) for name in wanted} for keys in (context, candidates))
        return tuple({name: key for name, key in side.items() if key is not None} for side in sides)


class Candidates:
    """One context with its candidates, which stand for the rows `{**context, **candidate}`."""

    def __init__(self, columns: FeedSources, context: Mapping[str, Any], candidates: Any) -> None:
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
        self._optional = [name for name in columns.join_keys if name in shared or name in self._keys]
        # Where candidates have their own values for a joined column, it varies as if its key did.
        self.varying = frozenset(columns.join_keys.get(name, name) for name in self._keys)

    def context_row(self, columns: Sequence[str]) -> dict[str, list[Any]]:
        return {name: [self.context.get(name)] for name in (*columns, *self._optional)} or {"": [None]}

    def joined(self, columns: Sequence[str]) -> Any:
        """Returns these columns with a row for each candidate, filled in from the context."""
        return {name: self._column(name) for name in (*columns, *self._optional)} or {"": [None] * self.size}

    def _column(self, name: str) -> Any:
        key, shared = self._keys.get(name), self.context.get(name)
        if key is None:
            return [shared] * self.size
        return self._table[key] if self._rows is None else [row.get(key, shared) for row in self._rows]
