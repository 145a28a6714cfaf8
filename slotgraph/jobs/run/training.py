"""Running a job: fit the features, train epoch by epoch with checkpoints, and keep the best model."""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from slotgraph.executor.data.dataset import Dataset
from slotgraph.executor.data.identity import changes, unchanging_inputs
from slotgraph.executor.distributed.process_group import current_workers, notice
from slotgraph.executor.export.artifact import ARTIFACT
from slotgraph.executor.inputs.window import MOST_STEPS
from slotgraph.executor.scope import Scope
from slotgraph.executor.system.claims import claimed
from slotgraph.executor.system.folders import MANIFEST
from slotgraph.executor.training.dataset_pass import Callback, Progress, StepInfo
from slotgraph.executor.training.epochs import EpochRange, train_epoch_range
from slotgraph.executor.training.saving import load
from slotgraph.executor.training.session import Policy
from slotgraph.graph.errors import StorageError
from slotgraph.jobs import data
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.features import target_means
from slotgraph.jobs.fitting import Learned
from slotgraph.jobs.progress import format_metrics, log, log_problems, progress_bar
from slotgraph.jobs.run import baseline, records
from slotgraph.jobs.run.continuation import CHECKPOINTS, REFIT, fixed_settings
from slotgraph.jobs.run.starting import start
from slotgraph.jobs.scoring.model import Model
from slotgraph.jobs.settings.schema import Job
from slotgraph.jobs.tasks.retrieval import RetrievalModel


@dataclass(frozen=True)
class Outcome:
    """How much a finished job trained, and how its model did on the validation data."""

    examples: int  # these two count the whole run, restarts and all
    steps: int
    examples_per_second: float  # in this process, without compilation
    valid: dict[str, float]  # of the model that was kept
    kept_epoch: int
    merit: float  # of `valid`, by the metric that the job stops on. Larger is better


_OF_THIS_COMMAND = {"features", "pretrained", "refit"}  # which an earlier command's epochs don't decide
Watcher = Callable[[int, float], object]  # is told each epoch's number and merit


class _Run:
    """One job's training loop, with its validation after each epoch."""

    def __init__(self, job: Job, learned: Learned | None, watcher: Watcher | None) -> None:
        began = start(job, learned)
        self._job, self._chosen, self._pace, self._split = began.job, began.chosen, began.pace, began.split
        self._trainer, self._model, self._examples = began.trainer, began.model, began.examples
        self._counted = began.counted
        self._out, self._scope, self._watcher = (
            job.folder,
            self._trainer.scope_for(self._model.program),
            watcher,
        )
        self._resolved = data.resolved(self._job, self._model.features.spec)
        self._validation: list[Any] = [
            data.identified_files(self._split.valid_files),
            list(self._split.valid_rows),
        ]
        self._valid_dataset: Dataset | None = None
        self._timed_examples = self._timed_seconds = 0.0

    def _latest(self) -> Model:
        self._model.take_weights(self._scope)
        return self._model

    def _validate(self, model: Model) -> dict[str, float]:
        if not self._split.valid_files:
            return {}
        job = self._job
        # One dataset serves every epoch, as it remembers where its rows start.
        if (dataset := self._valid_dataset) is None:
            dataset = model.dataset(**self._split.validation, **data.reading(job))
            dataset = self._valid_dataset = (
                model.sampled(dataset) if isinstance(model, RetrievalModel) else dataset
            )
        # Rows held out of the training files were sampled as those were.
        kept = 1.0 if job.valid else job.negatives_kept
        with progress_bar("validating") as show:
            progress = Progress.counting(show)
            metrics = model.evaluate(dataset, progress, metrics=model.validation_metrics, negatives_kept=kept)
        log_problems(dataset.summary)
        return dict(metrics)

    def _validates_on(self, earlier: list[Any]) -> bool:
        return earlier[1] == self._validation[1] and not changes(earlier[0], self._validation[0])

    def _best_model(self, epochs: EpochRange) -> Model | None:
        if epochs.best_checkpoint is None:
            return None
        scope = Scope()
        scope.placement = self._scope.placement
        try:
            load(self._model.program, epochs.best_checkpoint, scope=scope)
        except StorageError as error:
            notice(f"passing over the best checkpoint: {error}")
            return None
        self._model.take_weights(scope)
        return self._model

    def _publishing(self, show: Callable[[int], None]) -> Callback:
        """A stream may never end, so its model is saved as often as its checkpoints are."""
        seconds, saved = self._job.checkpoint_seconds or Policy.every_seconds or 0, time.monotonic()

        def publish(step: StepInfo) -> None:
            nonlocal saved
            show(step.examples)
            if time.monotonic() - saved >= seconds:
                self._latest().save(self._out / "model")
                saved = time.monotonic()

        return Callback(publish, MOST_STEPS)

    def _recount(self, epochs: EpochRange) -> None:
        job, features = self._job, self._model.features
        if job.counted_means and not job.is_stream:
            notice("the target means are counted afresh, from these files alone")
            target_means.count(job, features, self._scope, data.in_order(job, features, self._split))
            epochs.state["counted"] = self._examples.files

    def _epoch(self, epochs: EpochRange, epoch: int) -> None:
        history = epochs.state["epochs"]
        if changed := changes(epochs.state["files"], self._examples.files):
            notice(f"the training data has changed since the last epoch: {'; '.join(changed)}")
            self._recount(epochs)
        records.write_records(self._out, self._resolved, records.epoch_records(history))
        if not self._validates_on(epochs.state["validation"]):
            # Scores on different examples can't be compared.
            best = self._best_model(epochs) if self._split.valid_files else None
            epochs.revise_best(self._job.rounded(best.merit(self._validate(best))) if best else None)
            epochs.state["validation"] = self._validation
        with progress_bar(f"epoch {epoch + 1}", history[-1]["examples"] if history else None) as show:
            result = self._trainer.train_from_dataset(
                self._model.program,
                self._examples.epoch(epoch),
                callback=self._publishing(show) if self._job.is_stream else Progress.counting(show),
            )
        log_problems(self._examples.source.summary)
        if result["loss"] == 0 and self._job.loss == {"name": "pairwise"}:
            notice(
                "warning: no batch held a pair to compare; "
                "the rows of a group must stand together in the files"
            )
        seconds = result.seconds - result.timing.get("compiling", 0.0)
        self._timed_examples += result.examples_per_second * seconds
        self._timed_seconds += seconds
        metrics = self._validate(self._latest())
        speed, validation = (
            f"{result.examples_per_second:,.0f} examples/s",
            f"  valid: {format_metrics(metrics)}",
        )
        log(f"epoch {epoch + 1}: {format_metrics(result)}  {speed}{validation if metrics else ''}")
        counts = {"examples": result.examples, "steps": result.steps}
        history.append(counts | {"train": dict(result), "valid": metrics, "on": self._validation})
        so_far = records.epoch_records(history)
        records.write_records(self._out, self._resolved, so_far)
        if self._job.tensorboard:
            records.write_tensorboard(self._out, so_far[-1])
        epochs.state.update(
            files=self._examples.files, job=self._resolved.model_dump(mode="json", exclude=_OF_THIS_COMMAND)
        )
        if metrics and not self._job.is_stream:  # whose latest model is the one to keep
            epochs.report(self._job.rounded(merit := self._model.merit(metrics)))
            if self._watcher:
                self._watcher(epoch + 1, merit)

    def _job_of_the_model(self, epochs: EpochRange) -> Job:
        """The settings that the last epoch ran with, which a later command that trained nothing may lack."""
        job, trained = (
            self._resolved.model_copy(update=epochs.state.get("job", {})),
            len(epochs.state["epochs"]),
        )
        if self._job.most_epochs < trained:
            notice(
                f"the run has already trained for {trained} epochs; to train for fewer, choose another --out"
            )
        cut_short = self._job.most_epochs <= trained != job.most_epochs
        return job.model_copy(update={"out": self._job.out, **({"epochs": trained} if cut_short else {})})

    def _compare_with_the_mean(self, model: Model) -> None:
        job, split = self._job, self._split
        if job.retrieves or (job.is_stream and not job.valid):
            return
        files, (first, stop) = (
            (split.valid_files, split.valid_rows) if split.valid_files else (job.train, (0, None))
        )
        rows = first, min(first + baseline.SAMPLE_ROWS, stop or first + baseline.SAMPLE_ROWS)
        chosen: dict[str, Any] = split.validation | {"data": files, "rows": rows}
        sample = model.dataset(**chosen, **data.reading(job))
        kept = 1.0 if job.valid else job.negatives_kept
        baseline.warn_if_worse_than_the_mean(
            model, sample, "validation" if split.valid_files else "training", kept
        )

    def _refitted(self, epochs: int) -> Model:
        """A second run, on the validation rows too, for as long as was best."""
        log(f"training again with the validation rows, up to epoch {epochs}")
        job = self._resolved
        changes = {
            "train": list(dict.fromkeys([*job.train, *job.valid])),
            "out": str(self._out / REFIT),
            "epochs": epochs,
        }
        changes |= {"valid": [], "refit": False, "valid_fraction": None, "valid_after": None}
        changes |= {"holdout": False} if job.user else {"time": None, "time_format": None}
        train(job.model_copy(update=changes).stating())
        return Model.load(self._out / REFIT / "model")

    def train(self) -> Outcome:
        job, model, validates = self._job, self._model, bool(self._split.valid_files)
        epochs = train_epoch_range(
            job.most_epochs,
            self._out / CHECKPOINTS,
            program=model.program,
            executor=self._trainer,
            save_every_steps=job.checkpoint_every,
            save_every_seconds=job.checkpoint_seconds,
            keep=job.keep_checkpoints,
            patience=job.patience if validates and not job.is_stream else None,
        )
        epochs.features = model.features
        epochs.state.update(
            settings=fixed_settings(job),
            resolved=fixed_settings(self._resolved),
            pace=list(self._pace),
            chosen=self._chosen,
            counted=self._counted,
            epochs=[],
            files=self._examples.files,
            validation=self._validation,
        )
        with contextlib.closing(iter(epochs)) as numbers:  # at once, should the watcher end the run
            for epoch in numbers:
                self._epoch(epochs, epoch)
        if changed := changes(epochs.state["files"], self._examples.files):
            raise JobError(
                f"the run in {self._out} has finished, on other files: "
                f"the data changed, as {'; '.join(changed)}. "
                "To train on these, choose another --out "
                "with --init-from, or raise --epochs (and `patience`, if it stopped early)"
            )
        history, folder = epochs.state["epochs"], self._out / "model"
        kept = len(history) if epochs.best_epoch is None else epochs.best_epoch + 1
        best = self._latest() if kept == len(history) else self._best_model(epochs)
        if best is None and (folder / MANIFEST).exists():
            raise JobError(
                f"the best epoch's checkpoint is damaged, so {folder} is left as it is; "
                "to replace it with the last epoch, move it away"
            )
        model, kept = (best, kept) if best else (self._latest(), len(history))
        every_epoch = records.epoch_records(history)
        records.write_records(self._out, self._job_of_the_model(epochs), every_epoch)
        scored = history and self._validates_on(history[kept - 1]["on"])
        notes = replace(model.notes, epochs=every_epoch, kept_epoch=kept, chosen=self._chosen)
        final = self._refitted(kept) if job.refit else model
        counted = (
            final.notes.counted if job.refit else [[None, *each[1:]] for each in epochs.state["counted"]]
        )
        replace(final, notes=replace(notes, counted=counted)).save(folder)
        self._compare_with_the_mean(model)
        valid = history[kept - 1]["valid"] if scored else self._validate(model)
        return Outcome(
            examples=sum(each["examples"] for each in history),
            steps=sum(each["steps"] for each in history),
            examples_per_second=self._timed_examples / self._timed_seconds if self._timed_seconds else 0.0,
            valid=valid,
            kept_epoch=kept,
            merit=model.merit(valid) if valid else math.nan,
        )


def train(job: Job, learned: Learned | None = None, watcher: Watcher | None = None) -> Outcome:
    """`learned` saves a new run from fitting features that another has fitted on the same data."""
    ARTIFACT.check_replaceable(job.folder / "model")
    if job.tensorboard:
        records.check_tensorboard()
    with (
        claimed(job.folder) if current_workers().index == 0 else contextlib.nullcontext(),
        unchanging_inputs(),
    ):
        return _Run(job, learned, watcher).train()
