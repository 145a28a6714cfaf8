"""Combines the results of workers that each have their own copy of the state and share of the batches."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from slotgraph.executor.data.columns import Column, Ragged, concat_columns, take_column
from slotgraph.executor.distributed.process_group import Message, ProcessGroup
from slotgraph.executor.metrics.base import Accumulator
from slotgraph.executor.metrics.registry import ACCUMULATORS

if TYPE_CHECKING:  # it imports JAX, which scoring does without
    from slotgraph.executor.scope import Scope


def gather_parts(workers: ProcessGroup, topic: str, parts: dict[str, Message]) -> dict[str, list[Message]]:
    """Gathers several named messages in one exchange. Returns every worker's message under each name."""
    own = {f"{name}/{key}": value for name, message in parts.items() for key, value in message.items()}
    everyones: dict[str, list[Message]] = {name: [{} for _ in range(workers.count)] for name in parts}
    for worker, message in enumerate(workers.gather(topic, own)):
        for key, value in message.items():
            name, _, field = key.rpartition("/")
            everyones[name][worker][field] = value
    return everyones


def pool_metrics(workers: ProcessGroup, accumulators: dict[str, Accumulator]) -> None:
    """Replaces each accumulator by the merged accumulators of all workers."""
    totals = {name: each.totals() for name, each in accumulators.items()}
    for name, everyones in gather_parts(workers, "adding up metrics", totals).items():
        kind = ACCUMULATORS[accumulators[name].name]
        accumulators[name] = kind()
        for theirs in everyones:
            accumulators[name].merge(kind(theirs))


def pool_capacities(scope: "Scope") -> None:
    """Sets all workers' padded sizes to the largest of them, since a checkpoint holds only one set."""
    own = {key: {str(size): sizes for size, sizes in each.items()} for key, each in scope.capacities.items()}
    for theirs in scope.placement.workers.gather("comparing padded sizes", own):
        for key, by_size in theirs.items():
            known = scope.capacities.setdefault(key, {})
            for size, sizes in by_size.items():
                earlier = known.get(int(size), sizes)
                known[int(size)] = {axis: max(most, sizes[axis]) for axis, most in earlier.items()}


def in_job_order(workers: ProcessGroup, name: str, own: Column, sizes: Sequence[int]) -> Column:
    """Returns all workers' rows, ordered by step. `sizes` says how many of its own rows each step gave."""
    message = vars(own) if isinstance(own, Ragged) else {"values": own}
    everyones = workers.gather("collecting outputs", message | {"sizes": np.array(sizes)})
    columns = [
        Ragged(each["values"], each["offsets"]) if "offsets" in each else each["values"] for each in everyones
    ]
    steps = np.concatenate([np.arange(len(sizes)).repeat(each["sizes"]) for each in everyones])
    return take_column(concat_columns(name, columns), np.argsort(steps, kind="stable"))
