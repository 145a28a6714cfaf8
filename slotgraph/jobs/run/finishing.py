"""Turns a run's best epoch into the model that is saved: calibrated, and trained on any held-out rows."""

from slotgraph.executor.data.columns import values_of
from slotgraph.executor.data.features.fit.sampling import SAMPLE_ROWS
from slotgraph.executor.training.saving import load, save
from slotgraph.jobs.progress import log
from slotgraph.jobs.run import folder
from slotgraph.jobs.run.loop import EpochLoop
from slotgraph.jobs.run.starting import Start
from slotgraph.jobs.scoring import calibration
from slotgraph.jobs.scoring.calibration import Prior, Scores
from slotgraph.jobs.scoring.model import Model
from slotgraph.jobs.tasks.examples import Spooled


def _scores(start: Start, loop: EpochLoop, model: Model) -> dict[str, Scores]:
    plan, rows = start.plan, loop.validation
    if not (plan.calibrate and loop.history):
        return {}
    if (
        rows is None and plan.init_from and not plan.source.is_stream
    ):  # these can set the mean score, at least
        rows = start.task.training_sample(model, start.rows, SAMPLE_ROWS)
    return calibration.scores_of(model, rows, plan.validation_negatives_kept) if rows else {}


def _volatility(start: Start, label: str, rows: int) -> float:
    """Returns how much the label's rate swings between periods of so many rows, in a log that has times."""
    if start.plan.row_order == "none" or rows >= start.rows.size / 2:
        return 0.0
    labels = values_of(start.rows.in_time(start.plan.row_order).columns[label]).ravel()
    return calibration.volatility(labels, min(max(start.rows.size // rows, 8), 32))


def calibrate(start: Start, loop: EpochLoop, model: Model) -> dict[str, tuple[Scores, float, float]]:
    """Calibrates the model on the validation rows. Returns each label's scores, slope and mean score."""
    plan, found = start.plan, {}
    for name, scores in _scores(start, loop, model).items():
        negative, positive = start.stored.class_shares[name]
        rate = positive / (positive + negative / plan.negatives_kept)
        prior = Prior.after_training(
            rate,
            sum(each["examples"] for each in loop.history[: plan.checks_per_epoch]),
            _volatility(start, name, len(scores.labels)),
        )
        if plan.init_from:
            prior = prior._replace(slope=1.0, fits_slope=loop.validation is not None)
        elif plan.early_stopping_fraction and plan.row_order == "none":  # these rows are in that rate already
            prior = prior._replace(shift_variance=0.0)
        fitted = scores.fitted(prior)
        if loop.validation is None:
            fitted[1] += scores.overrating()
        slope, shift = fitted
        calibration.apply(model, {name: fitted})
        found[name] = scores, slope, scores.mean(slope, shift)
    return found


def train_on_the_held_out(
    start: Start, loop: EpochLoop, kept: int, fits: dict[str, tuple[Scores, float, float]]
) -> Model:
    """Goes on from the kept epoch over the held-out rows, once.

    The calibration keeps its slope. Training moves the mean score too, so the shift is set again.
    """
    assert isinstance(start.examples, Spooled)
    program = start.model.program
    log("training on the held-out rows too")
    if kept < len(loop.history) and loop.epochs.best_checkpoint:
        load(program, loop.epochs.best_checkpoint, scope=start.scope)
    with start.examples.last_pass() as examples:
        start.trainer.train_from_dataset(program, examples)
        scores = _scores(start, loop, loop.latest())
    save(program, start.plan.folder / folder.FINAL, scope=start.scope)
    model = loop.latest()
    calibration.apply(model, {name: each.levelled(*fits[name][1:]) for name, each in scores.items()})
    return model
