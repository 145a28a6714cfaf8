"""The error for a mistake in a job."""

from slotgraph.graph.errors import SlotgraphError


class JobError(SlotgraphError, ValueError):
    """A job file or a flag says something that cannot be done."""
