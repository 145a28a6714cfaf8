"""Platt scaling: fits a slope and a shift for each probability's logit, on rows that it did not train on."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from slotgraph.executor.data.columns import values_of
from slotgraph.executor.training.dataset_pass import StepInfo
from slotgraph.executor.training.reports import Progress
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.scoring.model import Model
from slotgraph.models.inputs import CALIBRATION

_LEAST_SLOPE = 0.02  # the order of the scores stays
_STEPS, _EPSILON = 40, 1e-7
Calibration = dict[str, np.ndarray]  # a slope and a shift, by the name of their parameter


def expit(logits: Any) -> Any:
    return 1 / (1 + np.exp(-np.maximum(logits, -700)))


def logit(chances: Any) -> Any:
    chances = np.clip(chances, 1e-30, 1 - _EPSILON)
    return np.log(chances) - np.log1p(-chances)


class Prior(NamedTuple):
    """What is expected of a calibration before its rows are seen. By default, next to nothing."""

    slope: float = 1.0
    rate: float | None = None  # of the training rows
    shift_variance: float = 1.0
    fits_slope: bool = True
    volatility: float = 0.0  # the relative variance of the rate from period to period

    @classmethod
    def after_training(cls, rate: float, examples: int, volatility: float) -> "Prior":
        """A model that met few positives has learned mostly noise, and its mean is right within a tenth."""
        rarer = examples * min(rate, 1 - rate)
        return cls(rarer / (rarer + 100), rate, 0.1**2, volatility=volatility)


class Scores(NamedTuple):
    """One label's logits, before any calibration, with the labels and their weights."""

    logits: np.ndarray
    labels: np.ndarray
    weights: np.ndarray

    def mean(self, slope: float = 1.0, shift: float = 0.0) -> float:
        return float(np.average(expit(slope * self.logits + shift), weights=self.weights))

    def levelled(self, slope: float, mean: float) -> np.ndarray:
        """Returns this slope, with the shift that gives the scores this mean."""
        mean = float(expit(logit(mean)))
        shift = logit(mean) - logit(self.mean(slope))
        for _ in range(_STEPS):
            scores = expit(slope * self.logits + shift)
            error, change = (
                np.average(each, weights=self.weights) for each in (mean - scores, scores * (1 - scores))
            )
            shift += np.clip(error / (change + 1e-12), -1, 1)
            if abs(error) < 1e-6 * change:
                break
        return np.array([slope, shift], np.float32)

    def _slope(self, usual: float) -> float:
        """Returns the most probable slope, given these rows and a normal prior around the `usual` one."""
        design = np.stack(
            [self.logits - np.average(self.logits, weights=self.weights), np.ones(len(self.logits))]
        )
        centre = np.array([usual, logit(self.mean())])
        precision, fit = np.diag([2 / (usual + _LEAST_SLOPE), 0.1]), np.array([0.0, centre[1]])
        for _ in range(_STEPS):
            scores = expit(fit @ design)
            gradient = design @ (self.weights * (self.labels - scores)) - precision @ (fit - centre)
            step = np.linalg.solve(
                design * (self.weights * scores * (1 - scores)) @ design.T + precision, gradient
            )
            fit += step / max(1, np.abs(step).max())
            if np.abs(step).max() < 1e-5:
                break
        return max(float(fit[0]), _LEAST_SLOPE)

    def slope_with_error(self) -> tuple[float, float]:
        """Returns the slope that these rows call for, and its standard error."""
        slope, shift = self.levelled(self._slope(1.0), np.average(self.labels, weights=self.weights))
        scores = expit(slope * self.logits + shift)
        spread = self.weights * scores * (1 - scores) + 1e-12
        information = spread @ np.square(self.logits - np.average(self.logits, weights=spread))
        return float(slope), float((information + 1e-12) ** -0.5)

    def overrating(self) -> float:
        """Estimates how much higher the model scores these training rows than new ones, in log odds.

        The more of their labels it has memorised, the steeper their slope. The factor is empirical.
        """
        return 0.06 * float(np.log(np.clip(self._slope(1.0), 1, 3)))

    def fitted(self, prior: Prior) -> np.ndarray:
        """Returns the slope and the shift.

        The mean score starts from the training rows' rate, or from its own if these rows contradict that. It
        moves towards these rows' rate, but less so if they have few positives or the rate is volatile.
        """
        rate, size = np.average(self.labels, weights=self.weights), self.weights.sum()
        expected = prior.rate or 0.0
        if not expected or abs(rate - expected) * size > 1 + 3 * np.sqrt(size * expected * (1 - expected)):
            expected = float(expit(logit(self.mean())))
        slope, shift = self.levelled(self._slope(prior.slope) if prior.fits_slope else 1.0, expected)
        scores = expit(slope * self.logits + shift)
        spread = np.average(scores * (1 - scores), weights=self.weights)
        # These rows may be likelier ones than the training rows, which matters most for a sure model.
        doubt = prior.shift_variance * spread**2 + scores.var() / size
        noise = spread / size + prior.volatility * spread**2
        doubt = max(doubt, (rate - expected) ** 2 - 9 * noise)  # a gap far beyond chance is real
        return self.levelled(slope, expected + doubt / (doubt + noise) * (rate - expected))


def volatility(labels: np.ndarray, periods: int) -> float:
    """Returns the log odds' variance between periods, beyond what chance and a steady trend explain."""
    if len(labels) < periods or not labels.var():
        return 0.0
    rates = np.array([(each.sum() + 0.5) / (len(each) + 1) for each in np.array_split(labels, periods)])
    changes = np.diff(logit(rates))
    by_chance = periods / len(labels) / labels.var()
    swings = np.delete(changes, np.abs(changes).argmax())  # one lasting change is no swing
    return max(float(swings.var() / 2 - 2 * by_chance), 0.0)


def scores_of(model: Model, dataset: Any, negatives_kept: float = 1.0) -> dict[str, Scores]:
    """Scores labelled rows, for each output that can be calibrated, by its name."""
    outputs = [each for each in model.outputs if CALIBRATION + each.name in model.program]
    spec, parts = model.features.spec, []

    def keep(step: StepInfo) -> None:
        names = [*(each.of for each in outputs), spec.labels[0].name, *filter(None, [spec.weight])]
        parts.append(np.hstack([*step.fetches, *(values_of(step.batch[name]) for name in names)]))

    if not outputs:
        return {}
    model.executor.infer_from_dataset(
        model.program, dataset, [each.variable for each in outputs], callback=Progress(keep)
    )
    columns, found = np.concatenate(parts).T.astype(float), {}
    first_label, *given = columns[2 * len(outputs) :]
    weights = np.where(first_label > 0, 1, 1 / negatives_kept) * (given[0] / given[0].mean() if given else 1)
    for at, output in enumerate(outputs):
        slope, shift = model.scope.get(CALIBRATION + output.name)
        logits = (logit(columns[at]) - shift) / slope
        found[output.name] = Scores(logits, columns[len(outputs) + at], weights)
    return found


def apply(model: Model, calibration: Mapping[str, np.ndarray]) -> None:
    for name, values in calibration.items():
        model.scope.set(CALIBRATION + name, values)


def refitted(model: Model, files: Any, **reading: Any) -> Calibration:
    """Returns a saved model's calibration parameters, fitted afresh on these labelled files."""
    if not (scores := scores_of(model, model.dataset(files, **reading))):
        raise JobError(
            "the model has no calibration to fit: it gives no probability, or an earlier release trained it"
        )
    return {CALIBRATION + name: each.fitted(Prior()) for name, each in scores.items()}
