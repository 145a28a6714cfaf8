"""Weight decay and averaging, which change every weight in every step, whether or not it has a gradient.

A table's row is updated lazily: when it is read, it catches up in closed form on all the steps since its
stamp.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from slotgraph.graph.backend import Array
from slotgraph.graph.specs import Spec

AVERAGE, STAMP = "@average", "@stamp"
# Rows hold float32, which cannot count past 2 ** 24. So step n is stored as the n-th float after this one.
FIRST_STAMP = 1.0
_FIRST_BITS = np.float32(FIRST_STAMP).view(np.int32)


def stamp_of(steps: Array) -> Array:
    return (steps + _FIRST_BITS).view(np.float32)


def steps_since(stamps: Array, now: Array) -> Array:
    return (now - (stamps.view(np.int32) - _FIRST_BITS)).clip(0).astype(np.float32)


@dataclass(frozen=True)
class Smoothing(Spec):
    """The settings for an exponential moving average of the weights, and for the decay of tables.

    Between a step's gradient and its update, `average += (1 - momentum) * (weight - average)`, and then a
    table's `weight *= 1 - table_decay`. Averages start at 0, and steps count from `first_step`.
    """

    momentum: float = 0.0  # with 0, no average is kept
    table_decay: float = 0.0
    first_step: int = 0

    def check(self) -> None:
        self.require(0 <= self.momentum < 1, "momentum must be at least 0 and below 1")
        self.require(0 <= self.table_decay < 1, "table_decay must be at least 0 and below 1")

    @property
    def log_kept(self) -> float:
        return math.log1p(-self.table_decay)

    def decayed(self, xp: Any, steps: Array, weight: Array) -> Array:
        return weight * xp.exp(steps * self.log_kept)

    def averaged(self, xp: Any, steps: Array, weight: Array, average: Array) -> Array:
        """Returns the average after `steps` steps in which the weight only decayed.

        This is a geometric series, summed from its largest term.
        """
        log_momentum = math.log(self.momentum)
        largest, ratio = max(log_momentum, self.log_kept), -abs(log_momentum - self.log_kept)
        terms = xp.expm1(steps * ratio) / math.expm1(ratio) if ratio else steps
        share = (1 - self.momentum) * xp.exp((steps - 1) * largest) * terms
        return xp.exp(steps * log_momentum) * average + share * weight

    def total_share(self, steps: int) -> float:
        """Returns the average's bias correction after `steps` steps.

        Dividing by it makes up for the start at 0.
        """
        return -math.expm1(steps * math.log(self.momentum))
