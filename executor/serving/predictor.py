"""The Predictor, which scores requests with a saved model."""

import functools
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from slotgraph.executor.data.columns import Batch, Block, Column
from slotgraph.executor.data.python.feeds import block_from_feed
from slotgraph.executor.data.python.frames import frame_of
from slotgraph.executor.distributed.process_group import notice
from slotgraph.executor.export.artifact import Artifact, Chain, paths_of
from slotgraph.executor.serving.explaining import Explainer, encoded
from slotgraph.executor.serving.ranking import best_first
from slotgraph.executor.serving.retrieval.query import Query, scalars
from slotgraph.executor.serving.retrieval.retriever import Retrieved, Similar, row_reader
from slotgraph.executor.serving.scorer import NO_FEATURES, Observed, Scorer
from slotgraph.executor.serving.sizes import USUAL_ITEMS, USUAL_SIZES, Compiling
from slotgraph.executor.serving.version import Version, with_joins
from slotgraph.executor.system.locations import PathLike, as_path
from slotgraph.graph.errors import ProgramError, StorageError, listed
from slotgraph.graph.types import Declared


class _Additions(NamedTuple):
    """What a predictor was given beside its model."""

    joins: Mapping[str, Any] = {}
    ranker: tuple[Path, ...] = ()
    is_indexed: bool | None = None

    def version(self, artifact: Artifact, compiling: Compiling, copy: bool) -> Version:
        artifacts = [artifact, Artifact.open(self.ranker, copy=copy)] if self.ranker else [artifact]
        return Version(with_joins(artifacts, self.joins), compiling, None, self.is_indexed)


@functools.lru_cache(2)
def _reopened(paths: tuple[Path, ...], identity: str, compiling: Compiling, copy: bool) -> Version:
    """Opens a pickled predictor's model. It is cached, since a worker gets a pickle with each task."""
    artifact = Artifact.open(paths, copy=copy)
    if artifact.identity != identity:
        raise StorageError(
            f"{paths[-1]} is now the model {artifact.identity[:12]}, "
            f"and was {identity[:12]} when this predictor opened it"
        )
    return Version([artifact], compiling)


class Predictor:
    """Scores requests of any size with a saved model, from any number of threads.

    `path` is the model's folder, or a list of that and its deltas. On a CPU, native code scores a request as
    it is. Where XLA does, as on an accelerator, a request is padded to the next of `batch_sizes`, or cut
    into pieces. Sizes that are given are all compiled here; of the default ones, only the first is, and the
    others follow in the background. Each has room for `items_per_example` items, on average, in each
    variable-length slot that isn't pooled as it is looked up.

    Tables are mapped from a private copy in TMPDIR, so nothing that happens to the folder changes the scores.
    With `copy=False` the folder's own files are mapped: processes then share their pages, but nobody may
    write to those files.

    `joins` gives files or tables in place of the model's joined ones, by their keys. A retrieval model may
    have a `ranker`, which is the path of a click model. From a million items on it builds an `index`;
    True always builds one, and False never does.
    """

    def __init__(
        self,
        path: Chain,
        *,
        batch_sizes: Sequence[int] = USUAL_SIZES,
        items_per_example: int = USUAL_ITEMS,
        copy: bool = True,
        joins: Mapping[str, Any] | None = None,
        ranker: Chain | None = None,
        index: bool | None = None,
    ) -> None:
        numbers = [*batch_sizes, items_per_example] if isinstance(batch_sizes, Sequence) else []
        if len(numbers) < 2 or not all(isinstance(each, int) and each > 0 for each in numbers):
            raise ProgramError(
                "batch_sizes is a list of positive integers, and items_per_example is one, "
                f"unlike {batch_sizes!r} and {items_per_example!r}"
            )
        compiling = Compiling.of(batch_sizes, items_per_example, wait=batch_sizes is not USUAL_SIZES)
        paths = paths_of(path)
        rankers = () if ranker is None else tuple(each.absolute() for each in paths_of(ranker))
        additions = _Additions(dict(joins or {}), rankers, index)
        version = additions.version(Artifact.open(paths, copy=copy), compiling, copy)
        self._start(tuple(each.absolute() for each in paths), version, copy, additions)

    def _start(self, paths: tuple[Path, ...], version: Version, copy: bool, additions: _Additions) -> None:
        self._paths, self._version, self._copy, self._additions = paths, version, copy, additions
        self._updating, self._warned = threading.Lock(), False

    def __getstate__(self) -> tuple[Any, ...]:
        """Pickles only the model's paths, digest and options.

        Any process that can read the paths can open it.
        """
        with self._updating:
            model = self._model
            return self._paths, model.artifact.identity, model.compiling, self._copy, *self._additions

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        paths, identity, compiling = state[:3]
        copy, additions = all(state[3:4]), _Additions(*state[4:])  # a stored pickle may lack them
        version = _reopened(paths, identity, compiling, copy)
        if additions != _Additions():
            version = additions.version(version.model.artifact, compiling, copy)
        self._start(paths, version, copy, additions)

    @property
    def _model(self) -> Scorer:
        return self._version.model

    def __repr__(self) -> str:
        model = self._model
        name, columns = model.artifact.data.get("model") or "a program", listed(model.columns)
        return f"Predictor({name}, {model.artifact.identity[:12]}: {columns} -> {listed(self.output_names)})"

    @property
    def input_names(self) -> list[str]:
        """The program's feeds, which `run` takes."""
        return list(self._model.artifact.feeds)

    @property
    def output_names(self) -> list[str]:
        """A job's labels, or else the names of the fetched variables."""
        return self._model.artifact.output_names

    def predict(self, rows: Any) -> dict[str, Any]:
        """Returns outputs by name, for a list of dicts, a dict of columns, a data frame or an Arrow table.

        The rows are raw if the model has fitted features, as a job's does. Otherwise they hold its feeds.
        """
        model = self._model
        outputs = model.predict(rows)
        # A small whole number may be a raw value or a row of a table, and nothing tells which.
        may_be_raw = not (model.features or isinstance(rows, Block | Batch))
        if may_be_raw and model.artifact.data.get("encoded_feeds") and not self._warned:
            self._warned = True
            notice(
                f"warning: its feeds were made by fitted features, so raw values score wrongly. {NO_FEATURES}"
            )
        return outputs

    def rank(
        self, context: Mapping[str, Any], candidates: Any, k: int | None = None, *, output: str | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the indices and scores of the best `k` candidates, or of all. The earlier one wins a tie.

        `context` is a dict of the values that they share, and `candidates` is whatever `predict` takes. The
        scores are its first output, or the one that is named, for the rows `{**context, **candidate}`.
        """
        return best_first(self._version.ranker.scores(context, candidates, output), k)

    def explain(self, rows: Any, *, output: str | None = None, background: Any = None) -> Any:
        """Returns a frame with each row's `score`, and its logit as `base` plus a part for each raw column.

        The parts are sampled Shapley values, against the training rows or else those of `background`.
        `output` names one of several labels.
        """
        model = self._model
        against = None if background is None else encoded(model, background)
        found = Explainer.of(model, output, against).explain(encoded(model, rows))
        return frame_of(found.columns(), rows)

    def retrieve(
        self,
        events: Any,
        k: int = 10,
        *,
        exclude_seen: bool = False,
        where: Mapping[str, Any] | Sequence[str] | None = None,
        exclude: Any = None,
        among: Any = None,
        at_most: Mapping[str, int] | None = None,
        candidates: int | None = None,
    ) -> list[Retrieved]:
        """Returns each user's best `k` items from a retrieval model, as `(user, items, scores)`.

        Ids are the raw ones, as text. `events` is whatever `predict` takes. Without the time column, its rows
        are taken to be in time order. `where` filters on the items' columns, as `{"price": {"<": 20}}` does.
        `exclude` and `among` list items, and `at_most` limits those that share a column's value. A ranker
        orders so many `candidates`, by default 500.
        """
        limits = {"where": where, "exclude": exclude, "among": among, "at_most": at_most}
        query, retriever = (
            Query.of(k, candidates=candidates, exclude_seen=exclude_seen, **limits),
            self._version.retriever,
        )
        return list(retriever.retrieve(retriever.read(events), query, row_reader(events)))

    def similar(
        self,
        items: Any,
        k: int = 10,
        *,
        where: Mapping[str, Any] | Sequence[str] | None = None,
        exclude: Any = None,
        among: Any = None,
        at_most: Mapping[str, int] | None = None,
    ) -> list[Similar]:
        """Returns each item's `k` nearest others, as `(item, items, scores)`. See `retrieve` for filters."""
        query = Query.of(k, where=where, exclude=exclude, among=among, at_most=at_most)
        return list(self._version.retriever.similar(scalars("items", items), query))

    @property
    def index_recall(self) -> float | None:
        """The share of the exact search's items that the index finds, or None while the search is exact."""
        return index.recall if (index := self._version.retriever.search.index) else None

    def observe(self, rows: Any) -> Observed:
        """Adds events to the model's counters and histories, and returns how many of them were counted.

        `rows` is whatever `predict` takes. They are held in this process's memory, until the next `update`.
        """
        read = [(model, model.read_events(rows)) for model in self._version.event_takers]
        first, *_ = [model.add_events(events)[0] for model, events in read]
        return first

    def run(self, feed: Any) -> dict[str, Any]:
        """Returns the outputs for encoded feeds. A dict of arrays of the declared dtypes is fastest."""
        return self._model.run(feed)

    def encode(self, rows: Any) -> dict[str, Column]:
        """Returns the feed that `predict` makes of these rows, for `run` or an ONNX or StableHLO model."""
        model = self._model
        feeds = [Declared(name, model.artifact.graph.types[name]) for name in model.artifact.feeds]
        return dict(block_from_feed(model.encode(rows), feeds).columns)

    def update(self, delta: PathLike | None = None, *, joins: Mapping[str, Any] | None = None) -> None:
        """Applies a delta, or replaces joined tables, such as the catalogue.

        Each request is answered wholly by the old model or wholly by the new one. On failure the old stays.
        """
        if delta is None and not joins:
            raise ProgramError("update takes a delta, or `joins`")
        with self._updating:
            artifacts = [each.artifact for each in self._version.models]
            additions = self._additions._replace(joins={**self._additions.joins, **(joins or {})})
            if delta is not None:
                artifacts[0] = artifacts[0].updated(as_path(delta), copy=self._copy)
            artifacts = with_joins(artifacts, joins if delta is None and joins else additions.joins)
            compiling = self._model.compiling._replace(wait=True)
            self._version = Version(artifacts, compiling, self._version, additions.is_indexed)
            self._paths += () if delta is None else (as_path(delta).absolute(),)
            self._additions = additions
