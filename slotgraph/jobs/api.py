"""Jobs from Python."""

import atexit
import contextlib
import functools
import hashlib
import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from slotgraph.executor.data.features.infer.drafting import LABEL_NAMES
from slotgraph.executor.data.files.cache_folder import temporary_cache
from slotgraph.executor.data.rows import RawRows, find_name, is_table, rows_from_table
from slotgraph.executor.distributed.process_group import current_workers
from slotgraph.executor.system.locations import as_path, write_file
from slotgraph.jobs import commands
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.notebook import showing_progress
from slotgraph.jobs.run import training
from slotgraph.jobs.run.folder import CHECKPOINTS, STUDY
from slotgraph.jobs.scoring.model import Model
from slotgraph.jobs.scoring.report import page
from slotgraph.jobs.settings.files import read_settings
from slotgraph.jobs.settings.schema import Settings
from slotgraph.jobs.settings.values import as_texts
from slotgraph.jobs.tasks.choice import load_model, task_of, with_model
from slotgraph.jobs.tasks.click import Task

if TYPE_CHECKING:
    from slotgraph.jobs.search.tuning import Tuned

Job = Mapping[str, Any] | str | os.PathLike[str] | None


class FinishedRun:
    """A finished job: its `folder`, the kept model's `valid` metrics, and a record of its `epochs`."""

    tuned: "Tuned | None" = None  # from `tune`: the best trial's settings, and what was pruned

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

    def evaluate(self, data: Any, **options: Any) -> Any:
        """Returns the job's metrics on a labelled table or files. It takes the options of `sg.evaluate`."""
        if options.keys() <= {"metrics"}:
            dataset, names = (
                self._model.dataset(data, **self._reading(data)),
                as_texts(options.get("metrics") or ()),
            )
            return dict(self._model.evaluate(dataset, metrics=names or None))
        return commands.evaluate(self.folder, data, **self._reading(data) | options)

    def predict(self, data: Any) -> dict[str, np.ndarray]:
        """Returns a score for each row of a table or of files, or one for each class, by label."""
        scores = self._model.scores(data, **self._reading(data))
        return {name: each.ravel() if each.shape[1:] == (1,) else each for name, each in scores.items()}

    def explain(self, data: Any, **options: Any) -> Any:
        """Returns a frame that splits each row's logit among its columns, as `sg.explain` does."""
        return commands.explain(self.folder, data, **self._reading(data) | options)

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        metrics = "".join(f", {name} {value:.4f}" for name, value in self.valid.items())
        return f"Run({self._model.notes.model} in {self.folder}{metrics})"

    def _repr_html_(self) -> str:
        return page.render_run(self._model.notes, str(self.folder), self.valid)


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


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """Returns the folder of the runs that name none. It is removed when the process ends."""
    atexit.register((folder := tempfile.TemporaryDirectory(prefix="slotgraph-")).cleanup)
    return folder


@contextlib.contextmanager
def _staged(job: Job, settings: Mapping[str, Any]) -> Iterator[tuple[dict[str, Any], Settings, Task]]:
    """Stores a job's tables in its folder. Yields its keys, its settings with a model, and their task."""
    if not isinstance(job, Mapping | str | os.PathLike | None):
        raise JobError(f"a job is a file or a mapping, not {type(job).__name__}; give its rows as `train=`")
    given = job if isinstance(job, Mapping) else read_settings(None if job is None else Path(job))
    values, tables = {**given, **settings}, {}
    if values.get("out") is None:
        if current_workers().count > 1:
            raise JobError("several workers share one run, so it needs an `out` that they can all reach")
        values["out"] = tempfile.mkdtemp(prefix="run-", dir=_scratch().name)
    if isinstance(values.get("init_from"), FinishedRun):
        values["init_from"] = values["init_from"].folder
    for key in ("train", "valid"):
        if is_table(values.get(key)):
            if values.get("format") or values.get("pipe_command"):
                raise JobError(f"`format` and `pipe_command` are for files, but `{key}` is a table")
            rows = rows_from_table(values[key])
            # Named by content, so that other rows are never taken for those that the run was trained on.
            name = f"{key}-{hashlib.sha256(_parquet(rows)).hexdigest()[:16]}.parquet"
            values[key] = as_path(values["out"]) / "data" / name
            tables[values[key]] = rows
    is_labelled = any(find_name(name, rows.columns) for rows in tables.values() for name in LABEL_NAMES)
    task = task_of(checked := with_model(Settings.of(values), is_labelled=is_labelled if tables else None))
    has_begun = (
        any((checked.folder / CHECKPOINTS).glob("*/manifest.json")) or (checked.folder / STUDY).exists()
    )
    for path, rows in tables.items():
        if not (has_begun and path.exists()):
            write_file(path, _parquet(_without_unread(rows, checked, task)))
    # The lasting cache would keep the tables' rows after their run is deleted.
    with temporary_cache() if tables else contextlib.nullcontext(), showing_progress():
        yield values, checked, task


def train(job: Job = None, /, **settings: Any) -> FinishedRun:
    """Runs a job, as `slotgraph train` does. `job` is a job file or a mapping, and keywords replace its keys.

    `train` and `valid` may be data frames or other tables. The columns that the job reads are stored as
    Parquet in the run's folder, so that the run can be resumed and reproduced like any other. Without `out`,
    each call gets a new folder, which lasts as long as the process.
    """
    with _staged(job, settings) as (_, checked, task):
        return FinishedRun(checked.folder, training.train(checked, task).valid, checked.pipe_command)


def tune(
    job: Job = None,
    /,
    *,
    trials: int | None = None,
    minutes: float | None = None,
    ensemble: int = 1,
    prune: bool = False,
    **settings: Any,
) -> FinishedRun:
    """Searches what a job leaves open, as `slotgraph tune` does, and returns the best run."""
    started = time.monotonic()
    try:
        from slotgraph.jobs.search import tuning
    except ModuleNotFoundError as error:
        raise JobError(f"{error}; install it with pip install 'slotgraph[tune]'") from None
    budget = tuning.Budget.of(trials, minutes, ensemble, prune)
    with _staged(job, settings) as (values, checked, _):
        tuned = tuning.tune(values, budget, started)
    run = FinishedRun(checked.folder, tuned.valid, checked.pipe_command)
    run.tuned = tuned
    return run
