"""Optimizers, learning-rate schedules and gradient clipping."""

from slotgraph.graph.builder.optimizer import *  # noqa: F403
from slotgraph.graph.builder.optimizer import __all__ as __all__
