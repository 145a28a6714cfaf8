"""Runs a job from its settings to its saved model."""

import contextlib
import math
from dataclasses import dataclass, replace
from typing import Any

from slotgraph.executor.checkpoint.extras import Extras
from slotgraph.executor.data.features.background import Background
from slotgraph.executor.data.files import streams
from slotgraph.executor.data.files.identity import changes, unchanging_inputs
from slotgraph.executor.distributed.process_group import current_workers, notice
from slotgraph.executor.export.artifact import ARTIFACT
from slotgraph.executor.system.claims import claimed
from slotgraph.executor.system.folders import MANIFEST
from slotgraph.executor.training.saved_executor import SavedExecutor
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.plan import Plan
from slotgraph.jobs.profile import Profile, profile_of
from slotgraph.jobs.progress import log
from slotgraph.jobs.resolve import continued, resolve
from slotgraph.jobs.run import finishing, folder, tracking
from slotgraph.jobs.run.loop import EpochLoop, Watcher
from slotgraph.jobs.run.starting import Start, begin, new_trainer, resume
from slotgraph.jobs.run.stored import StoredRun
from slotgraph.jobs.scoring import baseline
from slotgraph.jobs.scoring.calibration import apply
from slotgraph.jobs.scoring.model import Model
from slotgraph.jobs.settings.schema import Settings
from slotgraph.jobs.tasks.choice import load_model
from slotgraph.jobs.tasks.click import Task


@dataclass(frozen=True)
class Outcome:
    """How much a finished job trained, and how its model did on the validation data."""

    examples: int  # these two count the whole run, restarts and all
    steps: int
    examples_per_second: float  # in this process, without compilation
    valid: dict[str, float]  # of the model that was kept
    kept_epoch: float
    merit: float  # of `valid`, by the metric that the job stops on. Larger is better


def _refitted(start: Start, epochs: int) -> Model:
    """Trains a second run, on the validation rows too, for as long as was best."""
    log(f"training again with the validation rows, up to epoch {epochs}")
    changes = start.task.without_validation(start.plan) | {"epochs": epochs, "mlflow": False}
    plan = start.plan.deriving(changes | {"out": str(start.plan.folder / folder.REFIT)})
    train(plan, start.task)
    return load_model(plan.folder)


def _trained_plan(start: Start, loop: EpochLoop) -> Plan:
    """Returns the plan that the last epoch ran with, since a later command may have trained nothing."""
    plan, trained = (
        Plan.from_json(loop.epochs.state["run"]["plan"]),
        math.ceil(len(loop.history) / start.plan.checks_per_epoch),
    )
    changes: dict[str, Any] = {"out": start.plan.out, "refit": start.plan.refit}
    if plan.source.is_stream:
        return plan.deriving(changes)
    if (asked := start.plan.epochs or 0) <= trained != plan.epochs:
        changes["epochs"] = trained
    if asked < trained:
        notice(f"the run has already trained for {trained} epochs; to train for fewer, choose another --out")
    if not loop.timed_examples and asked > (plan.epochs or 0) > trained:
        notice(
            f"the run stopped early, in epoch {trained}; to go on, raise `patience` too (--set patience=N)"
        )
    return plan.deriving(changes)


def _background(start: Start, final: Model) -> Background | None:
    """Returns what scores will be explained against. A refit has its own, as its ids differ."""
    if isinstance(final.executor, SavedExecutor):
        return Extras(final.executor.artifact.data, final.executor.artifact.arrays).background()
    return None if start.plan.source.is_stream else start.task.background(final, start.rows)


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
    records, trained = loop.records, _trained_plan(start, loop)
    if not (loop.timed_examples and trained.model_dump() == plan.model_dump()):  # else the loop wrote it
        folder.write_plan(plan.folder, trained)
    folder.write_records(plan.folder, records)
    fits, epochs = finishing.calibrate(start, loop, model), folder.epochs_in(kept, plan.checks_per_epoch)
    is_known = history and loop.is_comparable(history[kept - 1]["on"]) and not fits
    record = history[kept - 1] if is_known else loop.validate(model)
    final, counted = model, loop.epochs.state["counted"]
    if plan.refit:
        final = _refitted(start, math.ceil(epochs))
        counted = final.notes.counted
        # The refit has learned the validation rows' rate by itself, so only the slope carries over.
        apply(
            final, {name: scores.levelled(slope, scores.mean()) for name, (scores, slope, _) in fits.items()}
        )
    elif plan.early_stopping_fraction and loop.validation:
        final = finishing.train_on_the_held_out(start, loop, kept, fits)
    notes = replace(final.notes, epochs=records, kept_epoch=epochs, counted=counted, plan=trained.explained())
    replace(final, notes=notes).save(path, background=_background(start, final))
    valid, calibration = record["valid"], record.get("calibration", {})
    if not (valid or plan.source.is_stream) and (metrics := model.calibration_metrics):
        sample = start.task.training_sample(model, start.rows, baseline.SAMPLE_ROWS)
        calibration = model.evaluate(sample, metrics=metrics, negatives_kept=plan.negatives_kept)
    baseline.warn_if_worse_than_the_mean(model, calibration, is_held_out=bool(valid))
    if plan.mlflow and current_workers().index == 0:
        tracking.log_to_mlflow(path, notes, valid)
    examples, steps = (sum(each[key] for each in history) for key in ("examples", "steps"))
    speed = loop.timed_examples / loop.timed_seconds if loop.timed_seconds else 0.0
    return Outcome(examples, steps, speed, valid, epochs, model.merit(valid) if valid else math.nan)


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
        raise JobError(f"{settings.source.name} cannot be shared among several workers; give them files")
    ARTIFACT.check_replaceable(settings.folder / folder.MODEL)
    if settings.tensorboard:
        folder.check_tensorboard()
    if settings.mlflow:
        tracking.check_mlflow()
    trainer = new_trainer(settings)
    with unchanging_inputs(), contextlib.ExitStack() as stack:
        if current_workers().index == 0:
            stack.enter_context(claimed(settings.folder))
        if settings.source.is_stream:
            stack.enter_context(streams.ending_at_bad_data(settings.train[0]))
        if stored := StoredRun.open(settings.folder):
            if not isinstance(settings, Plan) and (lines := stored.plan.differences(settings)):
                advice = "Choose another --out, with --init-from to keep the weights"
                raise JobError(f"cannot resume the run in {settings.folder}: {'; '.join(lines)}. {advice}")
            start = resume(task, continued(stored.plan, settings, task), stored, trainer)
        else:
            check_holds_no_model(settings, "checkpoints")
            profile = profile or profile_of(settings, task)
            plan = settings if isinstance(settings, Plan) else resolve(settings, task, profile)
            start = begin(task, plan, profile, trainer)
        loop = EpochLoop(start)
        return _finish(start, loop, loop.run(watcher))
