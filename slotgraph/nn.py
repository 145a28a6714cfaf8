"""Layers, activations and losses."""

from slotgraph.graph.builder.nn import *  # noqa: F403
from slotgraph.graph.builder.nn import __all__ as __all__
