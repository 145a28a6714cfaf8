"""The ops. Each stands once: its type rule, its meaning and the function that adds it to a program."""

from slotgraph.graph.ops import (  # noqa: F401
    elementwise,
    inputs,
    linear,
    lookups,
    losses,
    metrics,
    recurrent,
    reductions,
    regularization,
    sequences,
    shapes,
    state,
    training,
)
