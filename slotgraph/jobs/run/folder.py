"""The names in a run's folder, and its records: the resolved job, and each epoch's metrics."""

import json
import math
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from slotgraph.executor.distributed.process_group import current_workers
from slotgraph.executor.system.locations import write_file
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.settings.schema import Settings

MODEL, CHECKPOINTS, REFIT, FINAL = "model", "checkpoints", "refit", "final"
DELTAS, LOSSES, STUDY = "deltas", "losses", "study.log"
RESOLVED_JOB, METRICS, TENSORBOARD = "resolved.yaml", "metrics.jsonl", "tensorboard"


def strict_json(value: Any) -> Any:
    """Replaces undefined metrics with null, since JSON has no NaN."""
    if isinstance(value, Mapping):
        return {key: strict_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(strict_json, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def epochs_in(rounds: int, checks: int) -> float:
    """Returns the epochs that so many rounds make, at `checks` in an epoch. A whole number is an int."""
    return round(rounds / checks, 2) if rounds % checks else rounds // checks


def epoch_records(history: Sequence[Mapping[str, Any]], checks: int) -> list[dict[str, Any]]:
    """Returns a record for each round, in which `steps` and `examples` count from the start of the run."""
    records, steps, examples = [], 0, 0
    for number, epoch in enumerate(history, 1):
        steps, examples = steps + epoch["steps"], examples + epoch["examples"]
        record = {"epoch": epochs_in(number, checks), "steps": steps, "examples": examples}
        records.append(strict_json(record | {"train": epoch["train"], "valid": epoch["valid"]}))
    return records


def check_tensorboard() -> None:
    try:
        import tensorboardX  # noqa: F401
    except ImportError:
        raise JobError("`tensorboard` needs tensorboardX: pip install 'slotgraph[tensorboard]'") from None


def write_plan(folder: Path, plan: Settings) -> None:
    if not current_workers().index:
        settings = plan.model_dump(mode="json", exclude_none=True)
        text = yaml.safe_dump(settings, sort_keys=False, default_flow_style=None, width=200)
        write_file(folder / RESOLVED_JOB, text.encode())


def write_records(folder: Path, records: Sequence[Mapping[str, Any]]) -> None:
    """Writes the metrics afresh from the checkpointed history, so a restart repeats and loses nothing."""
    if not current_workers().index:
        write_file(folder / METRICS, "".join(json.dumps(record) + "\n" for record in records).encode())


def write_tensorboard(folder: Path, record: Mapping[str, Any]) -> None:
    """Logs one epoch, and hides whatever an interrupted run logged from this step on."""
    from tensorboardX import SummaryWriter

    if current_workers().index:
        return
    step = record["steps"]
    with tempfile.TemporaryDirectory() as scratch:
        with SummaryWriter(scratch, purge_step=step, filename_suffix=f".{step:012}") as writer:
            for side in ("train", "valid"):
                for name, value in record[side].items():
                    if value is not None:
                        writer.add_scalar(f"{side}/{name}", value, step)
        for events in Path(scratch).iterdir():
            write_file(folder / TENSORBOARD / events.name, events.read_bytes())
