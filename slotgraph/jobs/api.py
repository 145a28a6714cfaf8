"""Jobs from Python."""

import contextlib
import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from slotgraph.executor.data.features.infer.drafting import LABEL_NAMES
from slotgraph.executor.data.files.cache_folder import temporary_cache
from slotgraph.executor.data.rows import RawRows, find_name, is_table, rows_from_table
from slotgraph.executor.system.locations import as_path, write_file
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.run import training
from slotgraph.jobs.run.folder import CHECKPOINTS
from slotgraph.jobs.scoring.model import Model
from slotgraph.jobs.settings.files import read_settings
from slotgraph.jobs.settings.schema import Settings
from slotgraph.jobs.tasks.choice import load_model, task_of, with_model
from slotgraph.jobs.tasks.click import Task


class FinishedRun:
    """A finished job: its `folder`, the kept model's `valid` metrics, and a record of its `epochs`."""

    def __init__(self, folder: Path, valid: dict[str, float], pipe_command: str | None = None) -> None:
        self.folder, self.valid, self._pipe_command = folder, valid, pipe_command

    @cached_property
    def _model(self) -> Model:
        return load_model(self.folder)

    @property
    def epochs(self) -> list[dict[str, Any]]:
        return self._model.notes.epochs

    def _reading(self, data: Any) -> dict[str, Any]:
        """Files go through the job's command, as its training files did."""
        return {} if is_table(data) else {"pipe_command": self._pipe_command}

    def evaluate(self, data: Any, *, metrics: Sequence[str] | None = None) -> dict[str, float]:
        """Returns the job's metrics, or those named, on a labelled table or files."""
        names = [metrics] if isinstance(metrics, str) else metrics
        return dict(self._model.evaluate(self._model.dataset(data, **self._reading(data)), metrics=names))

    def predict(self, data: Any) -> dict[str, np.ndarray]:
        """Returns a score for each row of a table or of files, or one for each class, by label."""
        batches: list[Mapping[str, np.ndarray]] = []
        self._model.predict(data, lambda batch, outputs: batches.append(outputs), **self._reading(data))
        scores = {name: np.concatenate([outputs[name] for outputs in batches]) for name in batches[0]}
        return {name: each.ravel() if each.shape[1:] == (1,) else each for name, each in scores.items()}


def _parquet(rows: RawRows) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    pyarrow.parquet.write_table(rows.to_table(), sink)
    return sink.getvalue()


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping | list):
        for each in [*value, *value.values()] if isinstance(value, Mapping) else value:
            yield from _texts(each)
    elif isinstance(value, str):
        yield value


def _without_unread(rows: RawRows, settings: Settings, task: Task) -> RawRows:
    """Empties the columns that the job does not read, so that its folder holds nothing of them."""
    named = [*_texts([value for key, value in settings.written.items() if key != "ignore"])]
    named += (
        [name for name in LABEL_NAMES if not find_name(name, settings.ignore)] if settings.user else ["label"]
    )
    reads_others = settings.features is None and task.reads_every_column

    def is_read(name: str) -> bool:
        # A map's weights and a struct's fields go by their column's name.
        whole = [name, name.removesuffix("_value"), name.partition(".")[0]]
        is_ignored = any(find_name(each, settings.ignore) for each in whole)
        return bool(find_name(name, named)) or (reads_others and not is_ignored)

    unread = {
        name: pa.nulls(len(each), each.type) for name, each in rows.columns.items() if not is_read(name)
    }
    return replace(rows, columns={**rows.columns, **unread})


def train(job: Mapping[str, Any] | str | os.PathLike[str] | None = None, /, **settings: Any) -> FinishedRun:
    """Run a job, as `slotgraph train` does. `job` is a job file or a mapping, and keywords replace its keys.

    `train` and `valid` may be data frames or other tables. The columns that the job reads are stored as
    Parquet in the run's folder, so that the run can be resumed and reproduced like any other.
    """
    given = job if isinstance(job, Mapping) else read_settings(None if job is None else Path(job))
    values, tables = {**given, **settings}, {}
    for key in ("train", "valid"):
        if is_table(values.get(key)):
            if values.get("format") or values.get("pipe_command"):
                raise JobError(f"`format` and `pipe_command` are for files, but `{key}` is a table")
            rows = rows_from_table(values[key])
            # Named by content, so that other rows are never taken for those that the run was trained on.
            name = f"{key}-{hashlib.sha256(_parquet(rows)).hexdigest()[:16]}.parquet"
            values[key] = as_path(values.get("out") or "") / "data" / name
            tables[values[key]] = rows
    is_labelled = any(find_name(name, rows.columns) for rows in tables.values() for name in LABEL_NAMES)
    task = task_of(checked := with_model(Settings.of(values), is_labelled=is_labelled if tables else None))
    has_begun = any((checked.folder / CHECKPOINTS).glob("*/manifest.json"))
    for path, rows in tables.items():
        if not (has_begun and path.exists()):
            write_file(path, _parquet(_without_unread(rows, checked, task)))
    # The lasting cache would keep the tables' rows after their run is deleted.
    with temporary_cache() if tables else contextlib.nullcontext():
        return FinishedRun(checked.folder, training.train(checked, task).valid, checked.pipe_command)
