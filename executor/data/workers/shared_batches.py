"""Makes batches from chunks that several workers parsed. They equal those that one process would make."""

import numpy as np

from slotgraph.executor.data.columns import Batch, Block, Origin, Ragged, Share
from slotgraph.executor.data.datasets.batching import Stretch
from slotgraph.executor.data.records import Layout, packed_block, records_of, take_records
from slotgraph.executor.data.workers.spread_examples import block_from, block_message
from slotgraph.executor.distributed.partition import even_edges
from slotgraph.executor.distributed.process_group import Message, ProcessGroup


def _message(block: Block, rows: np.ndarray, layout: Layout | None) -> Message:
    if layout is None:
        return block_message(block.take(rows))
    records = take_records(records_of(block), rows)
    return {"values": records.values, "offsets": records.offsets, "signs": layout.signs}


def _block(message: Message, layout: Layout | None) -> Block:
    if layout is None:
        return block_from(message)
    for sign in message["signs"]:
        layout.note_sign(*sign)
    return packed_block(Ragged(message["values"], message["offsets"]), None)


def _fetched(
    workers: ProcessGroup,
    stretch: Stretch,
    rows: np.ndarray,
    takers: np.ndarray | None,
    layout: Layout | None,
) -> Block:
    """Exchanges examples among the workers, and returns this worker's `rows` of the stretch, in order.

    `takers` gives the worker that takes each row. If it is None, every worker takes all.
    """
    me, parts, sizes = workers.index, stretch.parts, [part.size for part in stretch.parts]
    holders = np.array([part.holder for part in parts], np.uint16).repeat(sizes)
    held = [Block(part.examples.columns, part.size) for part in parts if part.holder == me]
    own, is_held = Block.concat(held) if held else None, holders[rows] == me
    places = ((holders == me).cumsum() - 1)[rows[is_held]]
    wanted = [places if takers is None else places[takers[is_held] == at] for at in range(workers.count)]
    messages = [_message(own, each, layout) if own and at != me else {} for at, each in enumerate(wanted)]
    blocks = [_block(each, layout) for each in workers.exchange("sharing parsed examples", messages) if each]
    rows = rows if takers is None else rows[takers == me]
    # Received examples are grouped by their holder, and all that this worker holds comes last.
    by_holder = np.argsort(
        np.where(holders[rows] == me, np.uint16(workers.count), holders[rows]), kind="stable"
    )
    order, arrived = np.empty(len(rows), np.int64), len(rows) - len(wanted[me])
    order[by_holder] = np.append(np.arange(arrived), arrived + wanted[me])
    block = Block.concat([*blocks, *([own] if own else [])])
    block = layout.unpack(block, order) if layout else block.take(order)
    return Block(block.columns, block.size, Origin.concat([part.origin for part in parts], sizes).take(rows))


def shared_batches(
    workers: ProcessGroup, stretch: Stretch, batch_size: int, layout: Layout | None, *, whole: bool
) -> list[Batch]:
    """Cuts a stretch into batches. Each has only this worker's share of its examples, unless `whole`."""
    size, begin = sum(part.size for part in stretch.parts), max(stretch.done - stretch.first, 0)
    if begin >= size:
        return []
    starts = range(begin, size, batch_size)
    edges = np.array([even_edges(start, min(start + batch_size, size), workers.count) for start in starts])
    rows, sizes = (np.arange(size) if stretch.order is None else stretch.order)[begin:], np.diff(edges)
    takers = None if whole else np.tile(np.arange(workers.count), len(edges)).repeat(sizes.ravel())
    block, batches, start = _fetched(workers, stretch, rows.astype(np.int64), takers, layout), [], 0
    for each, end in zip(sizes.tolist(), edges[:, -1].tolist(), strict=True):
        before, own = sum(each[: workers.index]) * whole, each[workers.index]
        stop = start + (sum(each) if whole else own)
        cursor = stretch.cursor | {"examples": stretch.first + end}
        batches.append(Batch(block, start, stop, cursor, Share(before, before + own, tuple(each))))
        start = stop
    return batches
