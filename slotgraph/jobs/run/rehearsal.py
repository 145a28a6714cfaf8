"""Finding how many epochs suit a job that has no validation, by holding some of its rows out for a while."""

import math

import numpy as np

from slotgraph.executor.data.columns import Block, values_of
from slotgraph.executor.data.in_memory import InMemoryDataset
from slotgraph.executor.data.tokens import mix
from slotgraph.executor.training.executor import Executor
from slotgraph.executor.training.starting import without_checkpoints
from slotgraph.jobs.data import TrainingData
from slotgraph.jobs.features import target_means
from slotgraph.jobs.progress import log, progress_bar
from slotgraph.jobs.scoring.model import Model
from slotgraph.jobs.settings.schema import MOST_EPOCHS_WHEN_VALIDATING, Job

_LEAST_UNITS = 20  # rows or groups. Fewer cannot tell one epoch from another
_ENOUGH_HELD_OUT = 10_000


def _held_out(job: Job, examples: Block, group: str | None) -> np.ndarray:
    """A fifth of the rows, or less where that is plenty. Rows that a loss compares stay together."""
    compares = group and (job.matches_texts or (job.loss or {}).get("name") == "pairwise")
    keys = values_of(examples.columns[group]).ravel() if group and compares else np.arange(examples.size)
    distinct, units = np.unique(mix(keys.astype(np.uint64) + np.uint64(job.seed)), return_inverse=True)
    share = min(0.2, max(0.05, _ENOUGH_HELD_OUT / examples.size))
    return units < (round(share * len(distinct)) if len(distinct) >= _LEAST_UNITS else 0)


def best_epochs(job: Job, model: Model, trainer: Executor, data: TrainingData) -> int:
    """It trains the model's program, whose state must then be started again."""
    examples = data.in_memory()
    if not (is_held := _held_out(job, examples, model.features.spec.group_name)).any():
        return 1
    held, rest = InMemoryDataset(), examples.take(np.flatnonzero(~is_held))
    held.init(model.batch_size)
    held.load_into_memory(examples.take(np.flatnonzero(is_held)))
    target_means.count(job, model.features, trainer.scope_for(model.program), [rest])
    best, best_merit, epochs = 1, -math.inf, 0
    with without_checkpoints(), progress_bar("choosing the number of epochs", unit="epochs") as show:
        while epochs < min(best + job.patience, MOST_EPOCHS_WHEN_VALIDATING):
            trainer.train_from_dataset(model.program, data.epoch(epochs, rest))
            show(epochs := epochs + 1)
            model.take_weights(trainer.scope_for(model.program))
            metrics = model.evaluate(
                held, metrics=model.validation_metrics, negatives_kept=job.negatives_kept
            )
            if (merit := job.rounded(model.merit(metrics))) > best_merit:
                best, best_merit = epochs, merit
    log(
        f"epoch {best} did best on {is_held.sum():,} held-out rows, "
        "so all the rows now train for as long; --epochs skips this search"
    )
    return best
