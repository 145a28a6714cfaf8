"""The Predictor, which scores requests with a saved model."""

import functools
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from slotgraph.executor.data.columns import Batch, Block, Column
from slotgraph.executor.data.python.feeds import block_from_feed
from slotgraph.executor.distributed.process_group import notice
from slotgraph.executor.export.artifact import Artifact, Chain, paths_of
from slotgraph.executor.serving.ranking import best_first
from slotgraph.executor.serving.retrieval import Retrieved
from slotgraph.executor.serving.scorer import NO_FEATURES, Observed, Scorer
from slotgraph.executor.serving.sizes import USUAL_ITEMS, USUAL_SIZES, Compiling
from slotgraph.executor.serving.version import Version
from slotgraph.executor.system.locations import PathLike, as_path
from slotgraph.graph.errors import ProgramError, StorageError
from slotgraph.graph.types import Declared


@functools.lru_cache(2)
def _reopened(paths: tuple[Path, ...], identity: str, compiling: Compiling, copy: bool) -> Version:
    """Opens a pickled predictor's model. It is cached, since a worker gets a pickle with each task."""
    artifact = Artifact.open(paths, copy=copy)
    if artifact.identity != identity:
        raise StorageError(
            f"{paths[-1]} is now the model {artifact.identity[:12]}, "
            f"and was {identity[:12]} when this predictor opened it"
        )
    return Version(artifact, compiling)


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
    """

    def __init__(
        self,
        path: Chain,
        *,
        batch_sizes: Sequence[int] = USUAL_SIZES,
        items_per_example: int = USUAL_ITEMS,
        copy: bool = True,
    ) -> None:
        numbers = [*batch_sizes, items_per_example] if isinstance(batch_sizes, Sequence) else []
        if len(numbers) < 2 or not all(isinstance(each, int) and each > 0 for each in numbers):
            raise ProgramError(
                "batch_sizes is a list of positive integers, and items_per_example is one, "
                f"unlike {batch_sizes!r} and {items_per_example!r}"
            )
        compiling = Compiling.of(batch_sizes, items_per_example, wait=batch_sizes is not USUAL_SIZES)
        paths = paths_of(path)
        version = Version(Artifact.open(paths, copy=copy), compiling)
        self._start(tuple(each.absolute() for each in paths), version, copy)

    def _start(self, paths: tuple[Path, ...], version: Version, copy: bool) -> None:
        self._paths, self._version, self._copy = paths, version, copy
        self._updating, self._warned = threading.Lock(), False

    def __getstate__(self) -> tuple[Any, ...]:
        """Pickles only the model's paths, digest and options.

        Any process that can read the paths can open it.
        """
        with self._updating:
            return self._paths, self._model.artifact.identity, self._model.compiling, self._copy

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        paths, identity, compiling = state[:3]
        copy = all(state[3:])  # a stored pickle may lack it
        self._start(paths, _reopened(paths, identity, compiling, copy), copy)

    @property
    def _model(self) -> Scorer:
        return self._version.model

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

    def retrieve(self, events: Any, k: int = 10, *, exclude_seen: bool = False) -> list[Retrieved]:
        """Returns each user's best `k` items from a retrieval model, as `(user, items, scores)`.

        Ids are the raw ones, as text. `events` is whatever `predict` takes. Without the time column, its rows
        are taken to be in time order.
        """
        retriever = self._version.retriever
        return list(retriever.retrieve(retriever.read(events), k, exclude_seen))

    def observe(self, rows: Any) -> Observed:
        """Adds events to the model's counters and histories, and returns how many of them were counted.

        `rows` is whatever `predict` takes. They are held in this process's memory, until the next `update`.
        """
        model = self._model
        return model.add_events(model.read_events(rows))[0]

    def run(self, feed: Any) -> dict[str, Any]:
        """Returns the outputs for encoded feeds. A dict of arrays of the declared dtypes is fastest."""
        return self._model.run(feed)

    def encode(self, rows: Any) -> dict[str, Column]:
        """Returns the feed that `predict` makes of these rows, for `run` or an ONNX or StableHLO model."""
        model = self._model
        feeds = [Declared(name, model.artifact.graph.types[name]) for name in model.artifact.feeds]
        return dict(block_from_feed(model.encode(rows), feeds).columns)

    def update(self, delta: PathLike) -> None:
        """Applies a delta. Each request is answered wholly by the old model or wholly by the new one.

        If this fails, the old model stays.
        """
        with self._updating:
            path, model = as_path(delta), self._model
            self._version = Version(
                model.artifact.updated(path, copy=self._copy),
                model.compiling._replace(wait=True),
                self._version,
            )
            self._paths += (path.absolute(),)
