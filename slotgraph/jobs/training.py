"""Running a job: fit the features, train epoch by epoch, and keep the best model."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from slotgraph.executor.executor import Executor
from slotgraph.executor.inference.artifact import ARTIFACT
from slotgraph.executor.scope import Scope
from slotgraph.jobs import data
from slotgraph.jobs.config import Job, JobError
from slotgraph.jobs.model import Model
from slotgraph.jobs.programs import training_program
from slotgraph.jobs.progress import format_metrics, log, log_skipped, progress_bar

_MOST_EPOCHS_WHEN_VALIDATING = 50


@dataclass
class Outcome:
    examples: int = 0
    steps: int = 0
    seconds: float = 0.0  # of training, without compilation
    valid: dict[str, float] = field(default_factory=dict)  # of the model that was kept
    best_epoch: int = 0

    @property
    def examples_per_second(self) -> float:
        return self.examples / self.seconds if self.seconds else 0.0

    def improved_by(self, metrics: dict[str, float]) -> bool:
        if not self.valid:
            return True
        name = next(iter(metrics))
        # With one class in the validation data there is no AUC, but there is still a loss.
        if math.isnan(metrics[name]) and "log_loss" in metrics:
            return metrics["log_loss"] < self.valid["log_loss"]
        return metrics[name] > self.valid[name]


def train(job: Job) -> Outcome:
    if job.out is None:
        raise JobError("the job has no 'out'; give the folder for its results in the job file, or with --out")
    folder = Path(job.out) / "model"
    ARTIFACT.check_replaceable(folder)
    with progress_bar("reading the data", unit=""):
        spec = data.feature_spec(job)
        log(str(spec))
        split = data.Split.of(job, spec)
        features = data.fit(job, spec, split)
    program = training_program(job, features)
    executor = Executor(scope=Scope())
    executor.run(program.startup)
    model = Model(program.main, program.outputs.score, features, not job.matches_texts, executor)
    examples = data.TrainingData(job, features, split, program.outputs.negatives)

    def validate() -> dict[str, float]:
        if not split.valid_files:
            return {}
        with progress_bar("validating") as show:
            metrics, summary = model.evaluate(
                split.valid_files,
                lambda step: show(step.examples),
                rows=split.valid_rows,
                **data.reading(job),
            )
        log_skipped(summary)
        return dict(metrics)

    outcome, size = Outcome(), None
    epochs = (
        job.epochs if job.epochs is not None else _MOST_EPOCHS_WHEN_VALIDATING if split.valid_files else 1
    )
    for epoch in range(1, epochs + 1):
        with progress_bar(f"epoch {epoch}", size) as show:
            result = executor.train_from_dataset(
                program.main, examples.epoch(epoch), callback=lambda step: show(step.examples)
            )
        log_skipped(examples.source.summary)
        size = result.examples
        outcome.examples += result.examples
        outcome.steps += result.steps
        outcome.seconds += result.examples / result.examples_per_second
        metrics = validate()
        validation = f"  valid: {format_metrics(metrics)}" if metrics else ""
        log(
            f"epoch {epoch}: {format_metrics(result)}  "
            f"{result.examples_per_second:,.0f} examples/s{validation}"
        )
        if outcome.improved_by(metrics):
            outcome.valid, outcome.best_epoch = metrics, epoch
            model.save(folder)
        elif epoch - outcome.best_epoch >= job.patience:
            break
    if not epochs:
        outcome.valid = validate()
        model.save(folder)
    return outcome
