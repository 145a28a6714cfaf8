"""Streaming metrics. Each is a variable whose fetched value covers all the examples so far."""

from slotgraph.graph.builder.metrics import *  # noqa: F403
from slotgraph.graph.builder.metrics import __all__ as __all__
