"""Runs side by side: their metrics on the same rows, whether a gap is noise, and the settings that differ."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from slotgraph.executor.data.features.fit.fitting import Prepared
from slotgraph.executor.distributed.process_group import notice
from slotgraph.executor.export.artifact import Artifact
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.run.folder import RESOLVED_JOB
from slotgraph.jobs.scoring.gaps import Gap, Jackknife, Scored, shared_metrics
from slotgraph.jobs.scoring.model import Model
from slotgraph.jobs.settings.files import read_settings
from slotgraph.jobs.settings.schema import Settings
from slotgraph.jobs.source import Split
from slotgraph.jobs.tasks.choice import load_model, task_of_spec

_MOST_SEGMENTS = 100  # the largest, since each takes a jackknife
_ADVICE = "name labelled files that none of them trained on, with --on"


class Segment(NamedTuple):
    """The runs' metrics on some rows. Each list has an item for each run."""

    examples: int
    metrics: dict[str, list[float]]
    gaps: dict[str, list[Gap | None]]  # to the first run, which has none


class Comparison(NamedTuple):
    """What `compare` prints."""

    examples: int
    metrics: dict[str, list[float]]
    gaps: dict[str, list[Gap | None]]
    settings: dict[str, list[Any]]
    segments: dict[str, Segment]  # by their values, the largest first


def _joined_by(folder: Path, joins: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the side tables that this model joins, since the runs may differ in that."""
    artifact = Artifact.open(folder, copy=False, verify=False) if joins else None
    return {key: data for key, data in joins.items() if artifact and artifact.joins_by(key)}


class _Run(NamedTuple):
    """A finished run, as its folder has it."""

    folder: Path
    job: Settings | None  # a model that stands alone has none
    model: Model

    @classmethod
    def open(cls, folder: Path, joins: Mapping[str, Any]) -> "_Run":
        files = [folder / RESOLVED_JOB, *[folder.parent / RESOLVED_JOB] * (folder.name == "model")]
        job = next((Settings.of(read_settings(file)) for file in files if file.is_file()), None)
        return cls(folder, job, load_model(folder, _joined_by(folder, joins)))

    def validation(self, reading: Mapping[str, Any]) -> tuple[Settings, Split]:
        task, features = task_of_spec(self.model.features.spec), self.model.features
        if not (self.job and task.validates(self.job)) or self.job.refit:
            raise JobError(f"{self.folder} held no rows out of its model's training; {_ADVICE}")
        if self.job.pipe_command and not reading.get("pipe_command"):  # a stored one is never run
            raise JobError(f"the files of {self.folder} went through a command; give --pipe-command")
        job = Settings.of(self.job.written | {key: value for key, value in reading.items() if value})
        return job, task.split(job, Prepared(features.spec, features.states))


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in settings.items():
        if key == "features" and not prefix and value:
            found |= {
                f"features.{each['name']}": {own: each[own] for own in each if own != "name"}
                for each in value
            }
        else:
            found |= (
                _flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
            )
    return found


def _differing(runs: Sequence[_Run]) -> dict[str, list[Any]]:
    hidden = {"out", "pipe_command"}  # a command may hold secrets
    each = [_flattened(run.job.model_dump(mode="json", exclude=hidden)) if run.job else {} for run in runs]
    values = {key: [own.get(key) for own in each] for settings in each for key in settings}
    return {key: own for key, own in values.items() if any(value != own[0] for value in own)}


def compare(
    folders: Sequence[Path],
    data: Any,
    metrics: Sequence[str],
    reading: Mapping[str, Any],
    by: str | None = None,
    joins: Mapping[str, Any] | None = None,
) -> Comparison:
    """Compares runs on files or a table, or else on the validation rows that they share."""
    joins = joins or {}
    if unused := [key for key in joins if not any(_joined_by(each, {key: None}) for each in folders)]:
        raise JobError(f"none of the runs joins a table by {unused[0]!r}")
    runs = [_Run.open(folder, joins) for folder in folders]
    rows, kept = {"data": data, **reading}, 1.0
    if data is None:
        (job, split), *others = (run.validation(reading) for run in runs)
        for run, (_, other) in zip(runs[1:], others, strict=True):
            if other != split:
                raise JobError(f"{runs[0].folder} and {run.folder} validate on different rows; {_ADVICE}")
        rows, kept = split.validation | job.source.reading, job.validation_negatives_kept
    shared = shared_metrics([run.model for run in runs], metrics)
    scored = [Scored.of(run.model, shared, rows, None if at else by, kept) for at, run in enumerate(runs)]
    jackknife = Jackknife({str(run.folder): own for run, own in zip(runs, scored, strict=True)})

    def on(rows: np.ndarray) -> Segment:
        found = Segment(len(rows), {}, {})
        for key, name in shared.items():
            first, *others = itemised = [own.metrics[key] for own in scored]
            found.metrics[name] = [each.value(rows) for each in itemised]
            found.gaps[name] = [None, *(jackknife.gap(key[1], first, each, rows) for each in others)]
        return found

    if len(segments := scored[0].by_segment()) > _MOST_SEGMENTS:
        notice(f"{by!r} has {len(segments):,} values; only the {_MOST_SEGMENTS} largest are compared")
    largest = {value: on(own) for value, own in list(segments.items())[:_MOST_SEGMENTS]}
    return Comparison(*on(np.arange(scored[0].size)), _differing(runs), largest)
