"""Scores many candidates for one context, and does the context's share of the work only once."""

import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from slotgraph.executor.data.columns import Block, Ragged, check_scores
from slotgraph.executor.data.python.feeds import block_from_feed
from slotgraph.executor.data.rows import find_name
from slotgraph.executor.serving.candidates import Candidates, FeedSources
from slotgraph.executor.serving.dense import Size
from slotgraph.executor.serving.limits import LimitedFeatures, check_items, items_in, raw_items
from slotgraph.executor.serving.scorer import Scorer
from slotgraph.executor.tables.rows import ArrayRows, read_all
from slotgraph.graph.backend import Backend
from slotgraph.graph.errors import DataError, check_count, suggestion
from slotgraph.graph.interpreter import interpret
from slotgraph.graph.ir import Graph
from slotgraph.graph.passes.context import CONTEXT, split_context
from slotgraph.graph.passes.editor import fixed_weight
from slotgraph.graph.passes.generic import fold_constants
from slotgraph.graph.types import Declared

_MOST_SPLITS = 8
_FEWER_CANDIDATES = "the context counts for each candidate, so send fewer candidates, or shorter lists"


def _part(model: Scorer, graph: Graph, earlier: Scorer | None, sizes: Sequence[Size]) -> Scorer:
    """Returns a scorer for part of a model's graph, with constant slices of its weights precomputed."""
    artifact = model.artifact
    arrays = artifact.arrays | (
        {CONTEXT: ArrayRows(np.zeros(graph.types[CONTEXT].shape, np.float32))}
        if CONTEXT in graph.types
        else {}
    )
    slices = {}
    for op in graph.of_kind("take"):
        whole, places = (graph.producers[name] for name in op.inputs)
        if whole.kind == "parameter" and places.kind == "constant":
            weights = {whole.output: read_all(arrays[whole.output])}
            arrays[op.output] = ArrayRows(
                interpret(Graph((whole, places, op)), weights, Backend())[op.output]
            )
            slices[op] = fixed_weight("parameter", op.output, op.type.shape)
    graph = fold_constants(replace(graph, ops=tuple(slices.get(op, op) for op in graph.ops)))
    return model.part(graph, earlier, sizes, arrays)


class _Side:
    """Encodes some of a model's feeds, from the columns that they need."""

    def __init__(self, model: Scorer, feeds: Collection[str], columns: FeedSources) -> None:
        self._feeds = [Declared(name, model.artifact.graph.types[name]) for name in feeds]
        self.columns = [
            name for name in model.columns if any(name in columns.of_feeds[feed] for feed in feeds)
        ]
        self._features: LimitedFeatures | None = None
        if model.features:
            features = model.features.only({columns.features[feed] for feed in feeds}, ids=False)
            self._features = LimitedFeatures(features, model.compiling.most_items)
            self.columns = list(features.plan.extraction.request.columns)

    def encode(self, table: Any) -> Block:
        if self._features:
            return self._features.transform(table)
        return block_from_feed(table, self._feeds)


class _SplitModel:
    """A model whose feeds are divided between the context and the candidates, with a program for each."""

    def __init__(
        self, model: Scorer, shared: frozenset[str], columns: FeedSources, earlier: "_SplitModel | None"
    ) -> None:
        context, candidates = split_context(model.artifact.graph, shared)
        sizes = model.compiling.sizes
        one_row = [Size(1, size.items) for size in sizes[::-3]]
        before = (earlier._context, earlier._candidates) if earlier else (None, None)
        self._context: Scorer | None = _part(model, context, before[0], sorted(one_row)) if context else None
        self._candidates: Scorer = _part(model, candidates, before[1], sizes)
        self._repeated = [name for name in self._candidates.artifact.feeds if name in shared]
        self._names = dict(zip(model.artifact.output_names, self._candidates.artifact.fetches, strict=True))
        self._shared = _Side(model, shared, columns)
        self._own = _Side(model, set(model.artifact.feeds) - shared, columns)
        self._is_raw, self._most_items = bool(model.features), model.compiling.most_items
        self.columns_read_once = set(self._shared.columns).difference(self._own.columns)

    def scores(self, request: Candidates) -> dict[str, Any]:
        try:
            shared = self._shared.encode(request.context_row(self._shared.columns))
            given = None
            if self._context:
                (row,) = self._context.run(shared).values()
                given = {CONTEXT: row[0]}
        except DataError as error:
            raise type(error)(f"the context: {str(error).removeprefix('the table, row 0: ')}") from None
        own = self._own.encode(request.joined(self._own.columns))
        if self._repeated:
            once = Block({name: shared.columns[name] for name in self._repeated}, 1)
            check_items(items_in(own) + own.size * items_in(once), self._most_items, _FEWER_CANDIDATES)
            repeated = once.take(np.zeros(own.size, np.int64)).columns
            own = Block({**own.columns, **repeated}, own.size, own.origin)
        outputs = self._candidates.run(own, given=given)
        outputs = {shown: outputs[name] for shown, name in self._names.items()}
        if self._is_raw:
            check_scores(outputs, own.where)
        return outputs


class Ranker:
    """Ranks with one version of a model. It keeps a split for each choice of the context's columns."""

    def __init__(self, model: Scorer, earlier: "Ranker | None" = None) -> None:
        """Prepares the same splits that the `earlier` ranker had."""
        self.model, self._columns = model, FeedSources(model)
        self._splits: dict[frozenset[str], _SplitModel] = {}
        self._splitting = threading.Lock()
        self._split_for = lru_cache(256)(self._find_split)
        for shared, split in earlier._splits.items() if earlier else ():
            self._split(shared, split)

    def prepare(self, context: Iterable[str]) -> None:
        """Compiles for requests whose context has these columns. The model may read only some of them."""
        self._split(
            self._columns.feeds_from({find_name(name, self.model.columns) or name for name in context})
        )
        self._split_for.cache_clear()

    def _split(self, shared: frozenset[str], earlier: _SplitModel | None = None) -> None:
        with self._splitting:
            is_of_use = shared and shared < set(self.model.artifact.feeds) and not self.model.mixes_examples
            if is_of_use and shared not in self._splits and len(self._splits) < _MOST_SPLITS:
                self._splits = self._splits | {
                    shared: _SplitModel(self.model, shared, self._columns, earlier)
                }

    def _find_split(self, stated: frozenset[str], varying: frozenset[str]) -> _SplitModel | None:
        """Returns the best split for a request, compiling one if needed and allowed, or None.

        A column that the request lacks is missing for all candidates, so it may count to either side.
        """
        least = self._columns.feeds_from(stated - varying)
        most = self._columns.feeds_from(set(self.model.columns) - varying)
        if (
            least
            and not self.model.compiling.only_ahead
            and not any(least <= each <= most for each in self._splits)
        ):
            self._split(most)
        usable = [each for each in self._splits if each <= most]
        return self._splits[max(usable, key=len)] if usable else None

    def _check_repeats(self, request: Candidates, read_once: Collection[str]) -> None:
        """Refuses a context that is too long to be read again for each candidate."""
        if (most := self.model.compiling.most_items) is None:
            return
        repeated = (value for name, value in request.context.items() if name not in read_once)
        if (items := request.size * sum(map(raw_items, repeated))) > most:
            shared = self._columns.feeds_from(request.context.keys() - request.varying)
            advice = _FEWER_CANDIDATES
            if shared and shared not in self._splits:
                names = ",".join(name for name in request.context if name in self.model.columns)
                advice += f". With --context {names}, it is read once where the model allows"
            check_items(items, most, advice)

    def scores(self, context: Mapping[str, Any], candidates: Any, output: str | None) -> np.ndarray:
        """Returns each candidate's score: the named output, or else the first."""
        names = self.model.artifact.output_names
        if output is not None and output not in names:
            raise DataError(
                f"the model has no output {output!r}, only {', '.join(names)}{suggestion(str(output), names)}"
            )
        request = Candidates(self._columns, context, candidates)
        if not request.size:
            return np.zeros(0, np.float32)
        split = self._split_for(frozenset(request.context), request.varying)
        self._check_repeats(request, split.columns_read_once if split else ())
        outputs = split.scores(request) if split else self.model.predict(request.joined(self.model.columns))
        scores = outputs[name := output or names[0]]
        if isinstance(scores, Ragged) or scores.shape not in ((request.size,), (request.size, 1)):
            raise DataError(f"{name!r} is not one score for each candidate; choose another `output`")
        return scores.ravel()


def best_first(scores: np.ndarray, k: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices of the `k` highest scores, and those scores. The earlier one wins a tie."""
    if k is not None:
        check_count("k", k, 1)
    best = np.argsort(-scores.astype(float), kind="stable")[:k]
    return best, scores[best]
