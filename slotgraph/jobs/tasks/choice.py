"""Finds the task of a job, or of a saved model."""

from collections.abc import Mapping
from typing import Any

from slotgraph.executor.data.features.spec import FeatureSpec
from slotgraph.executor.distributed.process_group import ALONE, ProcessGroup
from slotgraph.executor.export.artifact import Artifact, Chain
from slotgraph.executor.serving.retrieval.second_stage import USUAL_CANDIDATES
from slotgraph.executor.serving.version import with_joins
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.progress import quietly
from slotgraph.jobs.scoring.model import Model
from slotgraph.jobs.settings.model_sources import find_model, source_name
from slotgraph.jobs.settings.schema import Settings
from slotgraph.jobs.tasks.click import Task
from slotgraph.jobs.tasks.histories import HistoryTask
from slotgraph.jobs.tasks.matching import MatchingTask
from slotgraph.jobs.tasks.retrieval import RetrievalTask
from slotgraph.jobs.tasks.retrieval_model import RetrievalModel
from slotgraph.models import ctr, retrieval, simnet


def with_model(settings: Settings, *, is_labelled: bool | None = None) -> Settings:
    """Names the best all-round model for the job's kind of data, if the job names none.

    `is_labelled` says whether a table, whose file has yet to be written, has a column named like a label.
    """
    if "name" in settings.model:
        return settings
    name = "mmoe" if len(settings.label or ()) > 1 else "deepfm"
    if settings.user and not settings.time:
        name = "two-tower"
    elif (settings.format or {}).get("name") == "pairs" or (settings.user and not settings.label):
        name = models_for(settings.written)[0] if is_labelled is None else name if is_labelled else "sasrec"
    return settings.with_default_model(name)


def task_of(settings: Settings) -> Task:
    """Finds the job's model, and refuses the settings that its task cannot run."""
    model, kind = find_model(settings.model["name"]), Task
    if getattr(model, "retrieves", None):
        kind = RetrievalTask
    elif settings.user or settings.item:
        kind = HistoryTask
    elif getattr(model, "matches_texts", False):
        kind = MatchingTask
    task = kind(source_name(settings.model["name"]).rpartition(":")[2], model)
    task.check(settings)
    return task


def task_of_spec(spec: FeatureSpec) -> type[Task]:
    """Returns the task that evaluates a model with these features."""
    return Task if not spec.histories else RetrievalTask if spec.histories.retrieves else HistoryTask


def load_model(folder: Chain, joins: Mapping[str, Any] | None = None, workers: ProcessGroup = ALONE) -> Model:
    model = Model.of(Artifact.open(folder).with_joined(joins or {}), folder, workers)
    return task_of_spec(model.features.spec).model_class(**vars(model))


def load_two_stages(folder: Chain, ranker: Chain, joins: Mapping[str, Any], candidates: int | None) -> Model:
    """Opens a retrieval model, with the click model that orders its candidates."""
    first, second = with_joins([Artifact.open(folder), Artifact.open(ranker)], joins)
    model = Model.of(first, folder, ALONE)
    if task_of_spec(model.features.spec) is not RetrievalTask:
        raise JobError(f"--ranker orders a retrieval model's candidates, and {folder} retrieves none")
    return RetrievalModel(**vars(model), ranker=second, candidates=candidates or USUAL_CANDIDATES)


def validates(settings: Settings) -> bool:
    """Whether a job has validation rows, or a way of its own to find them, whatever its model."""
    return settings.names_validation or bool(settings.user)


def models_for(written: Mapping[str, Any]) -> list[str]:
    """Returns the bundled models for a job's kind of data, the most promising first."""
    if written.get("user") and not written.get("time"):
        return ["two-tower"]
    task = task_of(settings := Settings.of({**written, "model": "deepfm"}))
    with quietly():
        spec = task.feature_spec(settings, needs_label=not settings.user)
    if not spec.labels:
        return list(reversed(retrieval.MODELS))
    is_texts = [each.kind for each in spec.features] == ["text", "text"]
    return list(dict.fromkeys(["knrm", *simnet.MODELS] if is_texts else ["deepfm", *ctr.MODELS]))
