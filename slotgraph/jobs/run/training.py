"""Runs a job from its settings to its saved model."""

import contextlib
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from slotgraph.executor.data.columns import Block, values_of
from slotgraph.executor.data.files import standard_input
from slotgraph.executor.data.files.identity import changes, unchanging_inputs
from slotgraph.executor.data.tokens import mix
from slotgraph.executor.distributed.process_group import current_workers, notice
from slotgraph.executor.export.artifact import ARTIFACT
from slotgraph.executor.system.claims import claimed
from slotgraph.executor.system.folders import MANIFEST
from slotgraph.executor.training.executor import Executor
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.features import target_means
from slotgraph.jobs.plan import MOST_EPOCHS, Plan
from slotgraph.jobs.profile import Profile, profile_of
from slotgraph.jobs.progress import log
from slotgraph.jobs.resolve import continued, resolve
from slotgraph.jobs.run import folder
from slotgraph.jobs.run.loop import EpochLoop, Watcher
from slotgraph.jobs.run.starting import Start, begin, new_trainer, resume
from slotgraph.jobs.run.stored import StoredRun
from slotgraph.jobs.scoring import baseline
from slotgraph.jobs.scoring.model import Model
from slotgraph.jobs.settings.schema import Settings
from slotgraph.jobs.tasks.choice import load_model
from slotgraph.jobs.tasks.click import Task, in_memory

_LEAST_UNITS = 20  # rows or groups. Fewer cannot tell one epoch from another
_ENOUGH_HELD_OUT = 10_000


@dataclass(frozen=True)
class Outcome:
    """How much a finished job trained, and how its model did on the validation data."""

    examples: int  # these two count the whole run, restarts and all
    steps: int
    examples_per_second: float  # in this process, without compilation
    valid: dict[str, float]  # of the model that was kept
    kept_epoch: int
    merit: float  # of `valid`, by the metric that the job stops on. Larger is better


def _best_epochs(start: Start) -> tuple[int, str]:
    """Trains with a fifth of the rows held out, or fewer where that is plenty, and returns the best epoch."""
    task, rows, plan = start.task, start.rows, start.plan.deriving({"epochs": MOST_EPOCHS})
    examples, group = Block.concat(list(rows.blocks())), task.compared_within(plan, rows.features.spec)
    keys = values_of(examples.columns[group]).ravel() if group else np.arange(examples.size)
    distinct, units = np.unique(mix(keys.astype(np.uint64) + np.uint64(plan.seed)), return_inverse=True)
    if len(distinct) < _LEAST_UNITS:
        return 1, "there are too few rows to hold any out"
    is_held = units < round(min(0.2, max(0.05, _ENOUGH_HELD_OUT / examples.size)) * len(distinct))
    held, rest = (examples.take(np.flatnonzero(mask)) for mask in (is_held, ~is_held))
    target_means.count(plan, rows.features, start.scope, [rest])
    epochs, validation = (
        task.epochs(plan, rows, start.stored.signature, rest),
        in_memory(held, start.model.batch_size),
    )
    best = EpochLoop(replace(start, plan=plan), epochs, validation, is_trial=True).run()
    reason = f"epoch {best} did best on {held.size:,} held-out rows"
    log(f"{reason}, so all the rows now train for as long; --epochs skips this search")
    return best, reason


def _new(task: Task, plan: Plan, profile: Profile, trainer: Executor) -> Start:
    start = begin(task, plan, profile, trainer)
    if plan.epochs is not None:
        return start
    epochs, reason = _best_epochs(start)
    return begin(task, plan.deriving({"epochs": epochs}, reason), profile, trainer, start)


def _refitted(start: Start, epochs: int) -> Model:
    """Trains a second run, on the validation rows too, for as long as was best."""
    log(f"training again with the validation rows, up to epoch {epochs}")
    changes = start.task.without_validation(start.plan) | {"epochs": epochs}
    plan = start.plan.deriving(changes | {"out": str(start.plan.folder / folder.REFIT)})
    train(plan, start.task)
    return load_model(plan.folder)


def _trained_plan(start: Start, loop: EpochLoop) -> Plan:
    """Returns the plan that the last epoch ran with, since a later command may have trained nothing."""
    plan, trained = Plan.from_json(loop.epochs.state["run"]["plan"]), len(loop.history)
    changes: dict[str, Any] = {"out": start.plan.out, "refit": start.plan.refit}
    if not plan.source.is_stream and (asked := start.plan.epochs or 0) <= trained != plan.epochs:
        changes["epochs"] = trained
    if not plan.source.is_stream and asked < trained:
        notice(f"the run has already trained for {trained} epochs; to train for fewer, choose another --out")
    return plan.deriving(changes)


def _finish(start: Start, loop: EpochLoop, kept: int) -> Outcome:
    plan, history, path = start.plan, loop.history, start.plan.folder / folder.MODEL
    if changed := changes(loop.epochs.state["files"], loop.files):
        raise JobError(
            f"the run in {plan.folder} has finished, on other files: the data changed, as "
            f"{'; '.join(changed)}. To train on these, choose another --out with --init-from, "
            "or raise --epochs (and `patience`, if it stopped early)"
        )
    best = loop.latest() if kept == len(history) else loop.best()
    if best is None and (path / MANIFEST).exists():
        advice = "to replace it with the last epoch, move it away"
        raise JobError(f"the best epoch's checkpoint is damaged, so {path} is left as it is; {advice}")
    model, kept = (best, kept) if best else (loop.latest(), len(history))
    records, trained = folder.epoch_records(history), _trained_plan(start, loop)
    folder.write_records(plan.folder, trained, records)
    final = _refitted(start, kept) if plan.refit else model
    counted = final.notes.counted if plan.refit else loop.epochs.state["counted"]
    notes = replace(final.notes, epochs=records, kept_epoch=kept, counted=counted, plan=trained.explained())
    replace(final, notes=notes).save(path)
    record = (
        history[kept - 1] if history and loop.is_comparable(history[kept - 1]["on"]) else loop.validate(model)
    )
    valid, calibration = record["valid"], record.get("calibration", {})
    if not (valid or plan.source.is_stream) and (metrics := model.calibration_metrics):
        sample = start.task.training_sample(model, start.rows, baseline.SAMPLE_ROWS)
        calibration = model.evaluate(sample, metrics=metrics, negatives_kept=plan.negatives_kept)
    baseline.warn_if_worse_than_the_mean(model, calibration, is_held_out=bool(valid))
    examples, steps = (sum(each[key] for each in history) for key in ("examples", "steps"))
    speed = loop.timed_examples / loop.timed_seconds if loop.timed_seconds else 0.0
    return Outcome(examples, steps, speed, valid, kept, model.merit(valid) if valid else math.nan)


def check_holds_no_model(settings: Settings, record: str) -> None:
    """Refuses to replace a trained model that this job cannot have made."""
    path = settings.folder / folder.MODEL
    if (path / MANIFEST).exists() and ARTIFACT.read_manifest(path)["data"].get("kept_epoch") != 0:
        raise JobError(
            f"{settings.folder} holds a model, but no {record} to go on from. To keep the model, choose "
            f"another --out, perhaps with --init-from; to start afresh, move {path} away"
        )


def train(
    settings: Settings, task: Task, profile: Profile | None = None, watcher: Watcher | None = None
) -> Outcome:
    """Runs a job, or goes on with it. A `Plan` is run as it is, and a `profile` saves making one."""
    if settings.source.is_stream and current_workers().count > 1:
        raise JobError("standard input cannot be shared among several workers; give them files")
    ARTIFACT.check_replaceable(settings.folder / folder.MODEL)
    if settings.tensorboard:
        folder.check_tensorboard()
    trainer = new_trainer(settings)
    with unchanging_inputs(), contextlib.ExitStack() as stack:
        if current_workers().index == 0:
            stack.enter_context(claimed(settings.folder))
        if settings.source.is_stream:
            stack.enter_context(standard_input.ending_at_bad_data())
        if stored := StoredRun.open(settings.folder):
            if not isinstance(settings, Plan) and (lines := stored.plan.differences(settings)):
                advice = "Choose another --out, with --init-from to keep the weights"
                raise JobError(f"cannot resume the run in {settings.folder}: {'; '.join(lines)}. {advice}")
            start = resume(task, continued(stored.plan, settings, task), stored, trainer)
        else:
            check_holds_no_model(settings, "checkpoints")
            profile = profile or profile_of(settings, task)
            plan = settings if isinstance(settings, Plan) else resolve(settings, task, profile)
            start = _new(task, plan, profile, trainer)
        plan, rows, validation = start.plan, start.rows, None
        if rows.split.valid_files:
            validation = start.model.validation_dataset(**rows.split.validation, **plan.source.reading)
        loop = EpochLoop(start, task.epochs(plan, rows, start.stored.signature), validation)
        return _finish(start, loop, loop.run(watcher))
