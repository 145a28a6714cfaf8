"""Learning-rate schedules, as data. Each names the Optax schedule that computes it from the steps so far."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from slotgraph.graph.backend import Array
from slotgraph.graph.specs import Spec

RateAt = Callable[[Array], Array]


@dataclass(frozen=True)
class Schedule(Spec):
    """A learning rate that depends on the step."""

    def build(self, optax: Any) -> RateAt:
        raise TypeError("use one of Schedule's subclasses")


def _built(rate: "float | Schedule", optax: Any) -> RateAt:
    return rate.build(optax) if isinstance(rate, Schedule) else optax.constant_schedule(rate)


@dataclass(frozen=True)
class ExponentialDecay(Schedule):
    """Computes learning_rate * gamma ** (step / decay_steps). `staircase` rounds the exponent down."""

    learning_rate: float
    gamma: float
    _: KW_ONLY
    decay_steps: int = 1
    staircase: bool = False

    def check(self) -> None:
        self.require(
            self.learning_rate >= 0 and self.gamma > 0 and self.decay_steps > 0,
            "its numbers must be positive",
        )

    def build(self, optax: Any) -> Any:
        return optax.exponential_decay(
            self.learning_rate, self.decay_steps, self.gamma, staircase=self.staircase
        )


@dataclass(frozen=True)
class PolynomialDecay(Schedule):
    """Decays polynomially from `learning_rate` to `end_lr` over `decay_steps`, and then stays constant."""

    learning_rate: float
    decay_steps: int
    _: KW_ONLY
    end_lr: float = 0.0
    power: float = 1.0

    def check(self) -> None:
        self.require(min(self.learning_rate, self.end_lr) >= 0, "rates must not be negative")
        self.require(self.decay_steps > 0 and self.power > 0, "decay_steps and power must be positive")

    def build(self, optax: Any) -> Any:
        return optax.polynomial_schedule(self.learning_rate, self.end_lr, self.power, self.decay_steps)


@dataclass(frozen=True)
class CosineDecay(Schedule):
    """Decays along half a cosine from `learning_rate` to `end_lr` over `decay_steps`, then stays constant."""

    learning_rate: float
    decay_steps: int
    _: KW_ONLY
    end_lr: float = 0.0

    def check(self) -> None:
        self.require(
            self.learning_rate > 0 and self.decay_steps > 0, "learning_rate and decay_steps must be positive"
        )
        self.require(self.end_lr >= 0, "end_lr must not be negative")

    def build(self, optax: Any) -> Any:
        return optax.cosine_decay_schedule(
            self.learning_rate, self.decay_steps, self.end_lr / self.learning_rate
        )


@dataclass(frozen=True)
class PiecewiseDecay(Schedule):
    """Uses values[0] before step boundaries[0], then values[1], and so on."""

    boundaries: Sequence[int]
    values: Sequence[float]

    def check(self) -> None:
        self.require(len(self.values) == len(self.boundaries) + 1, "it needs one more value than boundaries")
        self.require(list(self.boundaries) == sorted(set(self.boundaries)), "boundaries must increase")
        self.require(min(self.values) >= 0, "rates must not be negative")

    def build(self, optax: Any) -> Any:
        return optax.join_schedules([_built(value, optax) for value in self.values], self.boundaries)


@dataclass(frozen=True)
class LinearWarmup(Schedule):
    """Rises linearly from `start_lr` to a learning rate, or to a schedule that starts after the warm-up."""

    learning_rate: float | Schedule
    warmup_steps: int
    _: KW_ONLY
    start_lr: float = 0.0

    def check(self) -> None:
        self.require(self.warmup_steps > 0, "warmup_steps must be positive")
        rates = (self.start_lr, self.learning_rate)
        self.require(
            all(isinstance(rate, Schedule) or rate >= 0 for rate in rates), "rates must not be negative"
        )

    def build(self, optax: Any) -> Any:
        after = _built(self.learning_rate, optax)
        ramp = optax.linear_schedule(self.start_lr, after(0), self.warmup_steps)
        return optax.join_schedules([ramp, after], [self.warmup_steps])


@dataclass(frozen=True)
class Delayed(Schedule):
    """Starts another schedule at `first_step`, for a job that continues from an earlier run."""

    schedule: Schedule
    first_step: int

    def build(self, optax: Any) -> Any:
        rate_at = self.schedule.build(optax)
        return lambda step: rate_at(step - self.first_step)
