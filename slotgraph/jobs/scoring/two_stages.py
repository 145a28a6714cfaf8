"""Replays a log through a ranker, so that it scores each event's candidates with what was known then."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from slotgraph.executor.data.columns import values_of
from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.executor.data.features.joins import concatenated, stored_text
from slotgraph.executor.data.features.plan.cells import has_null_words
from slotgraph.executor.data.features.plan.reference import TIME
from slotgraph.executor.data.features.source import RawSource
from slotgraph.executor.data.formats.format import ReadOptions
from slotgraph.executor.data.rows import find_name
from slotgraph.executor.export.artifact import Artifact
from slotgraph.executor.metrics.search import NONE
from slotgraph.executor.serving.ranking import Ranker
from slotgraph.executor.serving.retrieval.search import ItemSearch
from slotgraph.executor.serving.retrieval.second_stage import SecondStage
from slotgraph.executor.serving.scorer import Scorer
from slotgraph.executor.serving.sizes import USUAL_ITEMS, USUAL_SIZES, Compiling
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.progress import progress_bar


def raw_table(features: FittedFeatures, data: Any, reading: Mapping[str, Any], size: int) -> Any:
    """Reads the columns that a ranker can use, as text, from a log of so many rows."""
    request = features.observing().for_prediction().extractor.request()
    source = RawSource(data, stored=features.spec.format, **{"format": None, **reading})
    chunks = list(source.rows(ReadOptions(everything=True)))
    if sum(rows.size for rows in chunks) != size:
        raise JobError("a ranker needs every row, so mend the bad lines that --max-bad-lines skips")
    parts = {}
    for name in (*request.columns, *request.optional, *filter(None, [features.history_name])):
        for rows in chunks:
            rows.rules = features.extractor.rules._replace(null_words=has_null_words(rows.format))
        own = [stored_text(rows, name) if find_name(name, rows.columns) else None for rows in chunks]
        if any(each is not None for each in own):
            parts[name] = concatenated(own, chunks)
    return pa.table(parts or {"": pa.nulls(size)})


def ranked_again(
    ranker: Artifact,
    search: ItemSearch,
    item: str,
    rows: np.ndarray,
    candidates: np.ndarray,
    data: Any,
    reading: Mapping[str, Any],
    size: int,
) -> np.ndarray:
    """Returns the candidates of these rows of a log in the ranker's order."""
    model = Scorer(ranker, Compiling.of(USUAL_SIZES, USUAL_ITEMS, wait=False))
    stage = SecondStage(Ranker(model), search, item)
    assert model.features
    table, times = raw_table(model.features, data, reading, size), np.zeros(size)
    if takes_events := model.features.spec.reads_events:
        events = model.read_events(table)
        times = values_of(events.columns[TIME]).ravel()
    in_time, added, ordered = times.argsort(kind="stable"), 0, candidates.copy()
    earlier = times[in_time].searchsorted(times[rows])
    with progress_bar("ranking", len(rows)) as show:
        for done, at in enumerate(earlier.argsort(kind="stable").tolist()):
            if takes_events and earlier[at] > added:
                model.add_events(events.take(in_time[added : (added := earlier[at])]))
            if len(places := candidates[at][candidates[at] != NONE]):
                scores = stage.scores(table.slice(rows[at], 1).to_pylist()[0], places)
                ordered[at, : len(places)] = places[np.argsort(-scores, kind="stable")]
            show(done + 1)
    return ordered
