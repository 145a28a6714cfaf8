"""Runs a pass over examples that several workers hold in memory, each from files of its own.

The order is the one that a single process would give all the files. Examples stay where they were loaded,
and each worker fetches its slices of the next batches from their holders.
"""

from collections.abc import Generator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, Protocol, runtime_checkable

import numpy as np

from slotgraph.executor.data.columns import Batch, Block, Origin, Ragged
from slotgraph.executor.data.datasets.batching import permutation
from slotgraph.executor.data.records import Layout, packed_block, records_of
from slotgraph.executor.distributed.partition import even_edges
from slotgraph.executor.distributed.process_group import Message, ProcessGroup

_FETCHED_EXAMPLES = 1 << 14  # by each worker at once


@runtime_checkable
class HeldExamples(Protocol):
    """A dataset that holds its examples in memory, such as an InMemoryDataset."""

    batch_size: int
    seed: int

    def held(self) -> Any: ...

    def starting_cursor(self, cursor: Any) -> dict[str, Any]: ...


def block_message(block: Block) -> Message:
    layout = Layout.like(block)
    records = records_of(layout.pack(block))
    origin = {f"origin/{key}": value for key, value in vars(block.origin).items()} if block.origin else {}
    return {"fields": layout.to_json(), "values": records.values, "offsets": records.offsets, **origin}


def block_from(message: Message) -> Block:
    origin = {
        key.removeprefix("origin/"): value for key, value in message.items() if key.startswith("origin/")
    }
    records = Ragged(message["values"], message["offsets"])
    return Layout.from_json(message["fields"]).unpack(
        packed_block(records, Origin(**origin) if origin else None)
    )


def _fetch(
    dataset: HeldExamples, workers: ProcessGroup, sizes: Sequence[int], wanted: Sequence[np.ndarray]
) -> Block:
    """Fetches this worker's examples from their holders. `wanted` has each worker's, by global index."""
    firsts = np.append(0, np.cumsum(sizes))
    first, last = firsts[workers.index : workers.index + 2]
    held = [rows[(rows >= first) & (rows < last)] - first for rows in wanted]
    messages = [block_message(dataset.held().take(rows)) if len(rows) else {} for rows in held]
    blocks = [block_from(each) for each in workers.exchange("shuffling examples", messages) if each]
    holders = np.searchsorted(firsts, wanted[workers.index], side="right")
    return (
        Block.concat(blocks).take(np.argsort(np.argsort(holders, kind="stable"))) if blocks else Block({}, 0)
    )


def spread_batches(
    dataset: HeldExamples, workers: ProcessGroup, sizes: Sequence[int], cursor: Any
) -> Generator[Batch, None, None]:
    state, total, batch_size = dataset.starting_cursor(cursor), sum(sizes), dataset.batch_size
    order = None if state["epoch"] is None else permutation(total, dataset.seed, state["epoch"])
    donors = permutation(total, dataset.seed) if state["slots"] else None
    step = max(_FETCHED_EXAMPLES * workers.count // batch_size, 1) * batch_size
    for first in range(state["examples"], total, step):
        ends = [*range(first, min(first + step, total), batch_size), min(first + step, total)]
        edges = np.array([even_edges(start, stop, workers.count) for start, stop in pairwise(ends)])
        places = [
            np.concatenate([np.arange(*each[at : at + 2]) for each in edges]) for at in range(workers.count)
        ]
        wanted = places if order is None else [order[each].astype(np.int64) for each in places]
        block = _fetch(dataset, workers, sizes, wanted)
        if donors is not None:
            dealt = _fetch(
                dataset, workers, sizes, [donors[each].astype(np.int64) for each in wanted]
            ).columns
            block = replace(
                block, columns={**block.columns, **{name: dealt[name] for name in state["slots"] if dealt}}
            )
        own = np.append(0, np.diff(edges)[:, workers.index].cumsum()).tolist()
        for (start, stop), done in zip(pairwise(own), ends[1:], strict=True):
            yield Batch(block, start, stop, {**state, "examples": done})
