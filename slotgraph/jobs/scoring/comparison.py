"""Runs side by side: their metrics on the same rows, whether a gap is noise, and the settings that differ."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from slotgraph.executor.data.columns import Batch, values_of
from slotgraph.executor.data.features.fit.fitting import Prepared
from slotgraph.executor.data.tokens import mix
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.run.folder import RESOLVED_JOB
from slotgraph.jobs.scoring import measures
from slotgraph.jobs.scoring.model import Itemised, Model
from slotgraph.jobs.settings.files import read_settings
from slotgraph.jobs.settings.schema import Settings
from slotgraph.jobs.source import Split
from slotgraph.jobs.tasks.choice import load_model, task_of_spec

_BLOCKS, _T_QUANTILE = 40, 2.023  # Student's t for 95%, with one degree of freedom fewer than the blocks
_ADVICE = "name labelled files that none of them trained on, with --on"


class Gap(NamedTuple):
    """A run's metric less the first run's, with its 95% interval."""

    gap: float
    low: float
    high: float
    verdict: str


class Comparison(NamedTuple):
    """What `compare` prints. Each list has an item for each run."""

    examples: int
    metrics: dict[str, list[float]]
    gaps: dict[str, list[Gap | None]]  # the first run has none
    settings: dict[str, list[Any]]


class _Run(NamedTuple):
    """A finished run, as its folder has it."""

    folder: Path
    job: Settings | None  # a model that stands alone has none
    model: Model

    @classmethod
    def open(cls, folder: Path) -> "_Run":
        files = [folder / RESOLVED_JOB, *[folder.parent / RESOLVED_JOB] * (folder.name == "model")]
        job = next((Settings.of(read_settings(file)) for file in files if file.is_file()), None)
        return cls(folder, job, load_model(folder))

    def validation(self, reading: Mapping[str, Any]) -> tuple[Settings, Split]:
        task, features = task_of_spec(self.model.features.spec), self.model.features
        if not (self.job and task.validates(self.job)) or self.job.refit:
            raise JobError(f"{self.folder} held no rows out of its model's training; {_ADVICE}")
        if self.job.pipe_command and not reading["pipe_command"]:  # a stored one is never run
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


class _Scored(NamedTuple):
    """One run's metrics, example by example, with each example's labels and its group if it has one."""

    metrics: dict[str, Itemised]
    labels: np.ndarray
    groups: np.ndarray | None


def _scored(
    model: Model, metrics: Sequence[str], labels: Sequence[str], kept: float, **reading: Any
) -> _Scored:
    group, batches, truths, groups = model.features.spec.group_name, [], [], []

    def receive(batch: Batch, itemised: dict[str, Itemised]) -> None:
        batches.append(itemised)
        truths.append(np.hstack([values_of(batch[label]) for label in labels]))
        groups.extend([values_of(batch[group]).ravel().copy()] if group else [])

    model.itemise(model.dataset(**reading), receive, metrics=metrics, negatives_kept=kept)
    named = model.columns(metrics).items()
    joined = {
        f"{each.target.label}/{each.metric}": Itemised.joined([own[name] for own in batches])
        for name, each in named
    }
    return _Scored(joined, np.concatenate(truths), np.concatenate(groups) if groups else None)


def _gap(gap: float, without_each_block: np.ndarray, direction: int) -> Gap:
    """Judges a gap by the jackknife. Both runs lose the same block, so the noise that they share cancels."""
    margin = _T_QUANTILE * float(np.sqrt((_BLOCKS - 1) * without_each_block.var()))
    verdict = (
        ("worse", "differs", "better")[int(np.sign(direction * gap)) + 1] if abs(gap) > margin else "noise"
    )
    return Gap(gap, gap - margin, gap + margin, "undefined" if math.isnan(margin) else verdict)


def compare(
    folders: Sequence[Path], files: Sequence[str], metrics: Sequence[str], reading: Mapping[str, Any]
) -> Comparison:
    """Compares runs on the files, or else on the validation rows that they share."""
    runs = list(map(_Run.open, folders))
    rows, kept = {"data": list(files), **reading}, 1.0
    if not files:
        (job, split), *others = (run.validation(reading) for run in runs)
        for run, (_, other) in zip(runs[1:], others, strict=True):
            if other != split:
                raise JobError(f"{runs[0].folder} and {run.folder} validate on different rows; {_ADVICE}")
        rows, kept = split.validation | job.source.reading, job.validation_negatives_kept
    offered = [
        {(each.target.label, each.metric): name for name, each in run.model.columns(metrics or own).items()}
        for run, own in ((run, run.model.validation_metrics) for run in runs)
    ]
    if not (shared := {key: name for key, name in offered[0].items() if all(key in own for own in offered)}):
        raise JobError(
            "the runs have no label and metric in common; name a metric that suits them all with --metric"
        )
    labels, names = (list(dict.fromkeys(each)) for each in zip(*shared, strict=True))
    scored = [_scored(run.model, names, labels, kept, **rows) for run in runs]
    for run, own in zip(runs, scored, strict=True):
        if not np.array_equal(own.labels, scored[0].labels):
            raise JobError(
                f"{runs[0].folder} and {run.folder} read different rows or labels from these files"
            )
    # A group's examples are not independent, so they leave together.
    units = next((own.groups for own in scored if own.groups is not None), np.arange(len(scored[0].labels)))
    blocks = mix(units.astype(np.uint64)) % np.uint64(_BLOCKS)
    found = Comparison(len(units), {}, {}, _differing(runs))
    for (label, metric), name in shared.items():
        itemised = [own.metrics[f"{label}/{metric}"] for own in scored]
        values = found.metrics[name] = [each.value() for each in itemised]
        without = np.array([[each.value(blocks != block) for block in range(_BLOCKS)] for each in itemised])
        direction = measures.measure(metric).direction
        gaps = (
            _gap(values[at] - values[0], without[at] - without[0], direction) for at in range(1, len(runs))
        )
        found.gaps[name] = [None, *gaps]
    return found
