"""The commands that take trained models, as functions of frames or files.

A model is a run, its folder, or a list of a model and its deltas. `joins` replaces joined tables, by their
keys. `reading` may give the files' `format`, `pipe_command` and `max_bad_lines`.
"""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from slotgraph.executor.data.python.frames import frame_of, frame_of_rows, scores_frame
from slotgraph.executor.distributed.process_group import notice
from slotgraph.executor.export.artifact import Chain
from slotgraph.executor.serving.retrieval.query import Query, scalars
from slotgraph.executor.system.locations import PathLike, as_path
from slotgraph.jobs import checking, inspection
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.scoring import comparison, explanations, vectors
from slotgraph.jobs.settings.schema import Settings
from slotgraph.jobs.settings.values import as_texts
from slotgraph.jobs.source import as_files
from slotgraph.jobs.tasks.choice import load_model, load_two_stages, task_of, task_of_spec

Joins = Mapping[str, Any] | None


def evaluate(
    model: Chain,
    data: Any,
    *,
    metrics: str | Sequence[str] | None = None,
    by: str | None = None,
    report: PathLike | None = None,
    joins: Joins = None,
    ranker: Chain | None = None,
    candidates: int | None = None,
    **reading: Any,
) -> Any:
    """Returns the metrics by name or, `by` a column, a frame with a row for each of its values.

    `report` names an HTML page to write too.
    """
    if candidates and not ranker:
        raise JobError("`candidates` has no effect without a `ranker`")
    opened = load_two_stages(model, ranker, joins or {}, candidates) if ranker else load_model(model, joins)
    with as_files(data) if by or report or ranker else contextlib.nullcontext(data) as files:
        found = task_of_spec(opened.features.spec).evaluate(
            opened, files, as_texts(metrics or ()), by, as_path(report) if report else None, reading
        )
    if not by:
        return found.metrics
    return frame_of_rows([{by: value, "examples": size, **own} for value, size, own in found.segments], data)


def predict(model: Chain, data: Any, *, joins: Joins = None, **reading: Any) -> Any:
    """Returns a frame with a column of scores for each label."""
    return scores_frame(load_model(model, joins).scores(data, **reading), data)


def explain(
    model: Chain,
    data: Any,
    *,
    summary: bool = False,
    output: str | None = None,
    background: Any = None,
    joins: Joins = None,
    **reading: Any,
) -> Any:
    """Returns a frame of each row's score, base and parts, or with `summary`, of the columns' importance."""
    opened = load_model(model, joins)
    against = None if background is None else explanations.first_rows(opened, background, reading)
    explainer = explanations.explainer_of(opened, output, against)
    if summary:
        found = explanations.summary(opened, explainer, data, reading)
        return frame_of([("column", list(found)), ("importance", list(found.values()))], _kind_of(data))
    pieces = [
        explainer.empty(),
        *(each for _, each in explanations.explained(opened, explainer, data, reading)),
    ]
    by_column = zip(*(each.columns() for each in pieces), strict=True)
    return frame_of(
        [(parts[0][0], np.concatenate([values for _, values in parts])) for parts in by_column],
        data,
    )


def _kind_of(data: Any) -> Any:
    """Returns a frame of the same library, which has no index to lend."""
    return data[:0] if hasattr(data, "columns") else None


def _ranked(key: str, lists: Any, like: Any = None) -> Any:
    rows = [
        (name, item, at + 1, None if scores is None else float(scores[at]))
        for name, items, scores in lists
        for at, item in enumerate(items)
    ]
    columns = zip(*rows, strict=True) if rows else [[]] * 4
    return frame_of(zip((key, "item", "rank", "score"), columns, strict=True), _kind_of(like))


def retrieve(
    model: Chain,
    events: Any,
    k: int = 10,
    *,
    joins: Joins = None,
    ranker: Chain | None = None,
    **filters: Any,
) -> Any:
    """Returns a frame with a row for each of each user's best items. It takes the Predictor's filters."""
    retriever, query = vectors.open_retriever(model, joins or {}, ranker), Query.of(k, **filters)
    with as_files(events) as files:
        return _ranked("user", retriever.retrieve(*vectors.requests_in(retriever, files, query)), events)


def similar(model: Chain, items: Any, k: int = 10, *, joins: Joins = None, **filters: Any) -> Any:
    """Returns a frame with a row for each of each item's nearest others."""
    if unused := filters.keys() & {"candidates", "exclude_seen"}:
        raise JobError(f"`{unused.pop()}` is for a user's items, and has no effect on similar ones")
    found = vectors.open_retriever(model, joins or {}).similar(
        scalars("items", items), Query.of(k, **filters)
    )
    return _ranked("of", found)


def compare(
    runs: Sequence[PathLike],
    *,
    on: Any = None,
    metrics: str | Sequence[str] = (),
    by: str | None = None,
    joins: Joins = None,
    **reading: Any,
) -> Any:
    """Returns a frame with a row for each metric of each run: its value, and its gap to the first run's.

    The gap has a paired 95% interval and a verdict. It is measured `on` rows, or on their validation.
    """
    folders = list(map(as_path, runs))
    with as_files(on) if by and on is not None else contextlib.nullcontext(on) as data:
        found = comparison.compare(folders, data, as_texts(metrics), reading, by, joins)
    segments: list[tuple[str | None, Any]] = [(None, found), *found.segments.items()]
    rows = [
        ({by: value} if by else {})
        | {"metric": name, "run": str(run), "value": own}
        | (gap._asdict() if gap else {})
        for value, segment in segments
        for name in segment.metrics
        for run, own, gap in zip(folders, segment.metrics[name], segment.gaps[name], strict=True)
    ]
    return frame_of_rows(rows, _kind_of(on))


def check_data(data: Any, **settings: Any) -> Any:
    """Returns a frame with each slot's kind, coverage, cardinality and lengths, and logs any warnings.

    `settings` are a job's keys for its columns and its validation.
    """
    with as_files(data) as files:
        job = Settings.of({"model": "lr", "train": files, **settings})
        found = checking.check(job, task_of(job).feature_spec(job, needs_label=False))
    for warning in found.warnings:
        notice(f"warning: {warning}")
    return frame_of_rows(list(map(asdict, found.slots)), _kind_of(data))


def inspect(
    target: PathLike,
    *,
    batch_size: int | None = None,
    devices: int | None = None,
    device_memory: str | None = None,
) -> str:
    """Describes a model's or a job file's plan, its program, and its parameters, sharding and memory."""
    describe = inspection.describe_model if (path := as_path(target)).is_dir() else inspection.describe_job
    return describe(path, batch_size, devices, device_memory)
