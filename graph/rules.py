"""Update rules. One definition serves dense parameters and the touched rows of tables."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from slotgraph.graph.backend import Array
from slotgraph.graph.specs import Spec


class RuleSlot(NamedTuple):
    """Optimizer state beside a parameter."""

    name: str
    initial: float = 0.0
    per_row: bool = False

    @property
    def holds_squares(self) -> bool:
        """True for sums of squares and variances, which must stay non-negative."""
        return self.name in ("squares", "variance")


@dataclass(frozen=True)
class Rule(Spec):
    """How an optimizer turns a gradient into new weights and optimizer state."""

    name: ClassVar[str]  # appears in the names of stored state, and names the native kernel, if any

    @property
    def slots(self) -> tuple[RuleSlot, ...]:
        return ()

    @property
    def is_adaptive(self) -> bool:
        """Whether the rule scales its updates by the size of past gradients."""
        return any(slot.holds_squares for slot in self.slots)

    @property
    def for_dense(self) -> "Rule":
        return self

    def coefficients(self, xp: Any, rate: Array, step: Array) -> tuple[Array, ...]:
        """Returns the scalars that `update` needs, at a step counted from 1."""
        return (rate,)

    def update(
        self, xp: Any, coefficients: Any, weight: Array, gradient: Array, *slots: Array
    ) -> tuple[Array, ...]:
        """Returns the new weight, followed by the new optimizer state."""
        raise TypeError("use one of Rule's subclasses")


@dataclass(frozen=True)
class SGDRule(Rule):
    """The update of plain gradient descent."""

    name = "sgd"

    def update(
        self, xp: Any, coefficients: Any, weight: Array, gradient: Array, *slots: Array
    ) -> tuple[Array, ...]:
        return (weight - coefficients[0] * gradient,)


@dataclass(frozen=True)
class MomentumRule(Rule):
    """The update of gradient descent with momentum."""

    name = "momentum"
    momentum: float
    use_nesterov: bool

    def check(self) -> None:
        self.require(0 <= self.momentum < 1, "momentum must be at least 0 and below 1")

    @property
    def slots(self) -> tuple[RuleSlot, ...]:
        return (RuleSlot("velocity"),)

    def coefficients(self, xp: Any, rate: Array, step: Array) -> tuple[Array, ...]:
        return (
            (self.momentum, rate * self.momentum, rate) if self.use_nesterov else (self.momentum, rate, 0.0)
        )

    def update(
        self, xp: Any, coefficients: Any, weight: Array, gradient: Array, *slots: Array
    ) -> tuple[Array, ...]:
        momentum, along_velocity, along_gradient = coefficients
        velocity = momentum * slots[0] + gradient
        return weight - (along_velocity * velocity + along_gradient * gradient), velocity


@dataclass(frozen=True)
class AdagradRule(Rule):
    """Adagrad's update, with an accumulator for each element."""

    name = "adagrad"
    epsilon: float
    initial_accumulator_value: float

    def check(self) -> None:
        self.require(self.epsilon > 0, "epsilon must be positive")
        self.require(self.initial_accumulator_value >= 0, "initial_accumulator_value must not be negative")

    @property
    def slots(self) -> tuple[RuleSlot, ...]:
        return (RuleSlot("squares", self.initial_accumulator_value),)

    def coefficients(self, xp: Any, rate: Array, step: Array) -> tuple[Array, ...]:
        return rate, self.epsilon

    def squared(self, gradient: Array) -> Array:
        return gradient * gradient

    def update(
        self, xp: Any, coefficients: Any, weight: Array, gradient: Array, *slots: Array
    ) -> tuple[Array, ...]:
        rate, epsilon = coefficients
        squares = slots[0] + self.squared(gradient)
        return weight - rate * gradient / (xp.sqrt(squares) + epsilon), squares


@dataclass(frozen=True)
class RowWiseAdagradRule(AdagradRule):
    """Adagrad's update, with one accumulator for each row."""

    name = "row_wise_adagrad"

    @property
    def slots(self) -> tuple[RuleSlot, ...]:
        return (RuleSlot("squares", self.initial_accumulator_value, per_row=True),)

    @property
    def for_dense(self) -> Rule:
        return AdagradRule(self.epsilon, self.initial_accumulator_value)

    def squared(self, gradient: Array) -> Array:
        return (gradient * gradient).mean(-1, keepdims=True)


@dataclass(frozen=True)
class AdamRule(Rule):
    """Adam's update, and AdamW's if the decay is decoupled."""

    name = "adam"
    beta1: float
    beta2: float
    epsilon: float
    decoupled_decay: float

    def check(self) -> None:
        self.require(0 <= self.beta1 < 1 and 0 <= self.beta2 < 1, "the betas must be at least 0 and below 1")
        self.require(self.epsilon > 0, "epsilon must be positive")
        self.require(self.decoupled_decay >= 0, "weight_decay must not be negative")

    @property
    def slots(self) -> tuple[RuleSlot, ...]:
        return RuleSlot("mean"), RuleSlot("variance")

    def coefficients(self, xp: Any, rate: Array, step: Array) -> tuple[Array, ...]:
        # expm1 keeps 1 - beta ** step accurate in float32 for a beta near 1.
        first, second = (
            -xp.expm1(step * math.log(beta)) if beta else 1.0 for beta in (self.beta1, self.beta2)
        )
        return (
            1 - self.beta1,
            1 - self.beta2,
            rate / first,
            1 / second,
            self.epsilon,
            rate * self.decoupled_decay,
        )

    def update(
        self, xp: Any, coefficients: Any, weight: Array, gradient: Array, *slots: Array
    ) -> tuple[Array, ...]:
        mean_pull, variance_pull, rate, variance_scale, epsilon, decay = coefficients
        mean = slots[0] + mean_pull * (gradient - slots[0])
        variance = slots[1] + variance_pull * (gradient * gradient - slots[1])
        change = rate * mean / (xp.sqrt(variance * variance_scale) + epsilon)
        return weight - (change + decay * weight), mean, variance


@dataclass(frozen=True)
class FtrlRule(Rule):
    """FTRL-Proximal, with its linear term multiplied by the learning rate so that a rate of 0 is safe.

    The first proximal term is centred on the current weight, so initial and loaded weights are not lost.
    """

    name = "ftrl"
    l1: float
    l2: float
    beta: float

    def check(self) -> None:
        self.require(self.l1 >= 0 and self.l2 >= 0, "l1 and l2 must not be negative")
        self.require(self.beta > 0, "beta must be positive")

    @property
    def slots(self) -> tuple[RuleSlot, ...]:
        return RuleSlot("linear"), RuleSlot("squares")

    def coefficients(self, xp: Any, rate: Array, step: Array) -> tuple[Array, ...]:
        return rate, rate * self.l1, self.beta + rate * self.l2, self.beta

    def update(
        self, xp: Any, coefficients: Any, weight: Array, gradient: Array, *slots: Array
    ) -> tuple[Array, ...]:
        rate, threshold, damping, beta = coefficients
        squares = slots[1] + gradient * gradient
        linear = xp.where(slots[1] == 0, -beta * weight, slots[0])
        linear = linear + rate * gradient - (xp.sqrt(squares) - xp.sqrt(slots[1])) * weight
        return (
            (xp.clip(linear, -threshold, threshold) - linear) / (damping + xp.sqrt(squares)),
            linear,
            squares,
        )
