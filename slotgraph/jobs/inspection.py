"""What `inspect` prints: a job's plan with its reasons, and its program."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from slotgraph.executor.distributed.placement import placement_options
from slotgraph.executor.export.artifact import Artifact
from slotgraph.graph.layout.shards import Cluster
from slotgraph.graph.layout.sizes import parse_bytes
from slotgraph.graph.plans.description import describe
from slotgraph.jobs.profile import profile_of
from slotgraph.jobs.resolve import resolve
from slotgraph.jobs.run.program import training_program
from slotgraph.jobs.scoring.model import Notes
from slotgraph.jobs.settings.files import read_settings
from slotgraph.jobs.settings.optimizers import Pace
from slotgraph.jobs.settings.schema import Settings
from slotgraph.jobs.tasks.choice import task_of, with_model


def _cluster(memory: str | None, options: Mapping[str, Any]) -> Cluster:
    return Cluster(
        device_memory=None if memory is None else parse_bytes(memory, "--device-memory"), **options
    )


def _text(plan: Mapping[str, list[Any]], program: Mapping[str, str]) -> str:
    lines = (
        f"{key}: {json.dumps(value, ensure_ascii=False)}  # {reason}" for key, (value, reason) in plan.items()
    )
    sections = {"Plan": "\n".join(lines), **program}
    return "\n\n".join(f"== {title}\n{text}" for title, text in sections.items() if text)


def describe_model(folder: Path, batch_size: int | None, devices: int | None, memory: str | None) -> str:
    artifact, cluster = Artifact.open(folder), _cluster(memory, placement_options(devices or 1))
    return _text(
        Notes.of(artifact.data).plan, describe(artifact.graph, artifact.fetches, batch_size or 256, cluster)
    )


def describe_job(file: Path, batch_size: int | None, devices: int | None, memory: str | None) -> str:
    task = task_of(settings := with_model(Settings.of(read_settings(file))))
    plan = resolve(settings, task, profile := profile_of(settings, task))
    pace = Pace(math.ceil(profile.examples * (1 - (plan.early_stopping_fraction or 0)) / plan.batch_size))
    program = training_program(plan, task, profile.features, profile.class_shares, pace).main
    tables = (plan.table_budget, None, plan.sharding)
    cluster = _cluster(
        memory, placement_options(devices or plan.devices or 1, *tables, table_dtype=plan.table_dtype)
    )
    return _text(plan.explained(), describe(program.graph, [], batch_size or plan.batch_size, cluster))
