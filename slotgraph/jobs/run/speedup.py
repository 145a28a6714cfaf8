"""Estimates whether several workers make a job's steps faster, so that the job can say so beforehand."""

import math

import numpy as np

from slotgraph.executor.data.columns import Block, values_of
from slotgraph.graph.ir import Graph

# Nanoseconds, fitted to the steps of `fm` and `deepfm` that benchmarks/scale/scaling.py times over loopback.
# A network only makes an exchange slower.
_TO_TRAIN_A_VALUE, _FOR_A_MULTIPLICATION = 3.5, 0.014
_TO_EXCHANGE_A_VALUE, _TO_EXCHANGE_A_WEIGHT, _FOR_AN_EXCHANGE = 9.0, 2.0, 3e5


def speedup(graph: Graph, sample: Block, examples: int, workers: int, cores: int) -> float:
    """Returns the speed of `workers` with `cores` each, over that of one.

    They exchange their changes after training on so many `examples` among them.
    """
    share = max(examples // workers, 1)
    rows = sample.slice(0, min(share, sample.size))
    ids = {name: values_of(column) for name, column in rows.columns.items()}
    work = exchanged = 0.0  # for one example
    for op in graph.of_kind("embedding"):
        table, read = graph.producers[op.inputs[0]], ids.get(op.inputs[1])
        if read is not None and table.attrs["trainable"]:
            work += _TO_TRAIN_A_VALUE * op.type.shape[-1] * read.size / rows.size
            exchanged += _TO_EXCHANGE_A_VALUE * op.type.shape[-1] * len(np.unique(read)) / rows.size
    for op in (op for op in graph.of_kind("matmul") if op.type.batched):
        items = len(ids.get(op.type.sequence or "", range(rows.size))) / rows.size
        work += _FOR_A_MULTIPLICATION * items * op.type.item_size * graph.types[op.inputs[0]].shape[-1]
    weights = sum(math.prod(op.type.shape) for op in graph.of_kind("parameter"))
    exchange = share * exchanged + _TO_EXCHANGE_A_WEIGHT * weights + _FOR_AN_EXCHANGE
    alone = examples * work / cores
    return alone / (alone / workers + exchange)


def advice(gain: float, workers: int, sync_every: int | None) -> str | None:
    """Returns a warning if the workers' steps would be no faster than one worker's."""
    if gain > 1:
        return None
    longer = "raise --sync-every" if sync_every else "give --sync-every 256"
    return (
        f"warning: this model has too little work between exchanges, so {workers} workers will train at "
        f"about {gain:.1g} times the speed of one. If its tables fit one machine, use one process, "
        f"or {longer}"
    )
