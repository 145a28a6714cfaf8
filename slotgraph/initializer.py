"""Initial values for parameters."""

from slotgraph.graph.builder.initializer import *  # noqa: F403
from slotgraph.graph.builder.initializer import __all__ as __all__
