"""A job's optimizers, and how their rates change."""

import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from slotgraph.graph import schedules
from slotgraph.graph.builder import optimizers
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.settings.sections import checked_options, choice, completed

OPTIMIZERS: dict[str, Callable[..., Any]] = {
    "sgd": optimizers.SGD,
    "momentum": optimizers.Momentum,
    "adagrad": optimizers.Adagrad,
    "row-wise-adagrad": optimizers.RowWiseAdagrad,
    "adam": optimizers.Adam,
    "adamw": optimizers.AdamW,
    "ftrl": optimizers.Ftrl,
}
_LEARNING_RATES = {"sgd": 0.1, "momentum": 0.02, "adam": 0.001, "adamw": 0.001, "ftrl": 0.1}
_DEFAULT_OPTIMIZER, _ADAGRAD_RATE = "adagrad", 0.01

Share = Annotated[float, Field(ge=0, le=1)]
Rate = float | schedules.Schedule


class Pace(NamedTuple):
    """Where a run's epochs fall among its steps. One that goes on from an earlier run starts late."""

    steps_per_epoch: int
    first_step: int = 0


def _length(pace: Pace, epochs: float | None, steps: int | None) -> int:
    if (epochs is None) == (steps is None):
        raise JobError("give the schedule's length in either `epochs` or `steps`")
    return steps or math.ceil((epochs or 0) * pace.steps_per_epoch)


def _warmed_up(rate: Rate, steps: int) -> Rate:
    return schedules.LinearWarmup(rate, steps) if steps else rate


def _constant(rate: float, pace: Pace, *, warmup_steps: NonNegativeInt = 0) -> Rate:
    return _warmed_up(rate, warmup_steps)


def _falling(curve: Callable[..., schedules.Schedule]) -> Callable[..., Rate]:
    def schedule(
        rate: float,
        pace: Pace,
        *,
        epochs: PositiveFloat | None = None,
        steps: PositiveInt | None = None,
        end: Share = 0.0,
        warmup_steps: NonNegativeInt = 0,
    ) -> Rate:
        return _warmed_up(curve(rate, _length(pace, epochs, steps), end_lr=end * rate), warmup_steps)

    return schedule


def _exponential(
    rate: float,
    pace: Pace,
    *,
    gamma: PositiveFloat,
    epochs: PositiveFloat | None = None,
    steps: PositiveInt | None = None,
    staircase: bool = False,
    warmup_steps: NonNegativeInt = 0,
) -> Rate:
    decay = schedules.ExponentialDecay(
        rate, gamma, decay_steps=_length(pace, epochs, steps), staircase=staircase
    )
    return _warmed_up(decay, warmup_steps)


SCHEDULES: dict[str, Callable[..., Rate]] = {
    "constant": _constant,
    "cosine": _falling(schedules.CosineDecay),
    "linear": _falling(schedules.PolynomialDecay),
    "exponential": _exponential,
}


def with_defaults(section: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    name = settings.get("name", _DEFAULT_OPTIMIZER)
    settings = {"name": name, "learning_rate": _LEARNING_RATES.get(str(name), _ADAGRAD_RATE), **settings}
    return completed(section, settings, choice(section, settings, OPTIMIZERS))


def schedule_with_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    return completed("schedule", settings, choice("schedule", settings, SCHEDULES), given=2)


def optimizer(
    section: str,
    settings: Mapping[str, Any],
    scale: float,
    growth: float,
    schedule: Mapping[str, Any] | None,
    pace: Pace,
) -> optimizers.Optimizer:
    """Makes an optimizer whose learning rate is multiplied by `scale`, and follows the schedule or grows."""
    make = choice(section, settings, OPTIMIZERS)
    options = checked_options(section, settings, make)
    if isinstance(rate := options["learning_rate"], schedules.Schedule):
        if scale != 1 or growth > 1 or schedule:
            raise JobError(
                "`rate_fields`, `rate_growth` and `schedule` scale a number, "
                "and this learning_rate is a schedule"
            )
        return make(**options)
    rate *= scale
    if doublings := math.ceil(math.log2(growth)):
        boundaries = [pace.first_step + pace.steps_per_epoch * (epoch + 1) for epoch in range(doublings)]
        rate = schedules.PiecewiseDecay(
            boundaries, [rate * min(2**epoch, growth) for epoch in range(doublings + 1)]
        )
    elif schedule:
        shape = choice("schedule", schedule, SCHEDULES)
        rate = shape(rate, pace, **checked_options("schedule", schedule, shape, given=2))
        if pace.first_step and isinstance(rate, schedules.Schedule):
            rate = schedules.Delayed(rate, pace.first_step)
    return make(**options | {"learning_rate": rate})
