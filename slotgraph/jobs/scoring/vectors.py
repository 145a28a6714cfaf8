"""A tower's vectors with their raw ids, as a Parquet file for a nearest-neighbour index."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from slotgraph.executor.data.columns import Block, values_of
from slotgraph.executor.data.events.event_log import USER_NAME, EventLog, log_features
from slotgraph.executor.data.events.replay import blocks_of, read_rows
from slotgraph.executor.data.features.plan.cells import MISSING_KEY
from slotgraph.executor.data.features.plan.reference import SEGMENT
from slotgraph.executor.distributed.process_group import notice
from slotgraph.executor.export.artifact import Artifact, Chain
from slotgraph.executor.serving.retrieval.query import Query
from slotgraph.executor.serving.retrieval.retriever import Retriever, RowReader, row_reader
from slotgraph.executor.serving.sizes import USUAL_ITEMS, Compiling
from slotgraph.executor.serving.version import Version, with_joins
from slotgraph.executor.system.locations import replacing_file
from slotgraph.jobs.progress import log_problems
from slotgraph.jobs.scoring.two_stages import raw_table
from slotgraph.jobs.tasks.choice import load_model

_BATCH = 1024


def open_retriever(model: Chain, joins: Mapping[str, Any], ranker: Chain | None = None) -> Retriever:
    """It searches exactly, since for many users at once that is faster than building an index."""
    artifacts = with_joins([Artifact.open(each) for each in (model, ranker) if each], joins)
    return Version(artifacts, Compiling.of([_BATCH], USUAL_ITEMS, wait=False), index=False).retriever


def read_events(retriever: Retriever, files: Sequence[str], **reading: Any) -> EventLog:
    """Reads users' events into memory."""
    dataset = read_rows(log_features(retriever.features, named=USER_NAME), files, **reading)
    rows = Block.concat(list(blocks_of(dataset)))
    log_problems(dataset.summary)
    return EventLog(retriever.features, rows)


def requests_in(
    retriever: Retriever, files: Sequence[str], query: Query, **reading: Any
) -> tuple[EventLog, Query, RowReader | None]:
    """Returns what `retrieve` takes, for the users in these files."""
    retriever.search.warn_of_unmatched(query)
    events, raw = read_events(retriever, files, **reading), None
    if (stage := retriever.second_stage) and stage.model.features:
        raw = row_reader(raw_table(stage.model.features, files, reading, events.rows.size))
    if nameless := (events.users == MISSING_KEY).sum():
        notice(f"warning: {nameless:,} events have no user, and are left out")
    return events, query, raw


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[Callable[[np.ndarray, np.ndarray], None]]:
    with replacing_file(path) as file, contextlib.ExitStack() as stack:
        writers: list[Any] = []

        def write(ids: np.ndarray, vectors: np.ndarray) -> None:
            lists = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
            table = pa.table({"id": pa.array(ids.tolist(), pa.string()), "vector": lists})
            if not writers:
                writers.append(stack.enter_context(pyarrow.parquet.ParquetWriter(file, table.schema)))
            writers[0].write_table(table)

        yield write


def write_vectors(
    model: Chain,
    tower: str,
    files: Sequence[str],
    path: Path,
    joins: Mapping[str, Any],
    id: str | None,
    **reading: Any,
) -> None:
    """Writes the vectors of the model's items, or of the users or texts in `files`. `id` names texts' ids."""
    with _writing(path) as write:
        if tower == "item":
            retriever = open_retriever(model, joins)
            write(retriever.search.names, retriever.search.exact.vectors)
        elif tower == "user":
            retriever = open_retriever(model, joins)
            for users in retriever.users(read_events(retriever, files, **reading)):
                write(users.names, users.vectors)
        else:
            half = load_model(model, joins).tower(tower)
            half = replace(
                half, features=half.features.segmented(id or half.features.spec.features[0].source)
            )
            half.predict(
                files, lambda batch, outputs: write(values_of(batch[SEGMENT]), outputs[tower]), **reading
            )
