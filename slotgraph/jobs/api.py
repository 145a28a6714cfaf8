"""Jobs from Python."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from slotgraph.executor.data.rows import is_table, rows_from_table
from slotgraph.executor.system.locations import as_path, write_file
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.run import training
from slotgraph.jobs.scoring.model import Model
from slotgraph.jobs.settings.files import read_settings
from slotgraph.jobs.settings.schema import Job
from slotgraph.jobs.tasks.retrieval import of_its_kind


class Run:
    """A finished job: its `folder`, the kept model's `valid` metrics, and a record of its `epochs`."""

    def __init__(self, folder: Path, valid: dict[str, float]) -> None:
        self.folder, self.valid = folder, valid

    @cached_property
    def _model(self) -> Model:
        return of_its_kind(Model.load(self.folder))

    @property
    def epochs(self) -> list[dict[str, Any]]:
        return self._model.notes.epochs

    def evaluate(self, data: Any, *, metrics: Sequence[str] | None = None) -> dict[str, float]:
        """The job's metrics, or those named, on a labelled table or files."""
        names = [metrics] if isinstance(metrics, str) else metrics
        return dict(self._model.evaluate(self._model.dataset(data), metrics=names))

    def predict(self, data: Any) -> dict[str, np.ndarray]:
        """A score for each row of a table or of files, or one for each class, under each label's name."""
        batches: list[Mapping[str, np.ndarray]] = []
        self._model.predict(data, lambda batch, outputs: batches.append(outputs))
        scores = {name: np.concatenate([outputs[name] for outputs in batches]) for name in batches[0]}
        return {name: each.ravel() if each.shape[1:] == (1,) else each for name, each in scores.items()}


def _parquet(table: Any) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    pyarrow.parquet.write_table(rows_from_table(table).to_table(), sink)
    return sink.getvalue()


def train(job: Mapping[str, Any] | str | os.PathLike[str] | None = None, /, **settings: Any) -> Run:
    """Run a job, as `slotgraph train` does. `job` is a job file or a mapping, and keywords replace its keys.

    `train` and `valid` may be data frames or other tables. They are stored as Parquet in the run's folder,
    so that the run can be resumed and reproduced like any other.
    """
    given = job if isinstance(job, Mapping) else read_settings(None if job is None else Path(job))
    settings = {**given, **settings}
    files = {}
    for key in ("train", "valid"):
        if is_table(settings.get(key)):
            if settings.get("format") or settings.get("pipe_command"):
                raise JobError(f"`format` and `pipe_command` are for files, but `{key}` is a table")
            content = _parquet(settings[key])
            # Named by content, so that other rows are never taken for those that the run was trained on.
            name = f"{key}-{hashlib.sha256(content).hexdigest()[:16]}.parquet"
            settings[key] = as_path(settings.get("out") or "") / "data" / name
            files[settings[key]] = content
    checked = Job.of(settings)
    folder = checked.folder
    for path, content in files.items():
        write_file(path, content)
    return Run(folder, training.train(checked).valid)
