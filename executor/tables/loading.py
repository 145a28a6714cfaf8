"""Loads rows into a store: whole tables a block at a time, or single rows by id."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from slotgraph.executor.tables import rows as logical
from slotgraph.executor.tables.bookkeeping import HISTORY, IDS, LEDGERS
from slotgraph.executor.tables.keys import Keys
from slotgraph.executor.tables.rows import InitialRows, Rows, read_all, row_blocks
from slotgraph.executor.tables.store import ResidentRows, RowStore


def fill(store: RowStore, sources: Mapping[str, Rows]) -> None:
    """Loads a store's tables and optimizer state from `sources`, a block at a time.

    No worker holds more than one block beyond its own shards. Every worker reads all the stored rows, so all
    notice any damage.
    """
    if store.ids is None:
        _fill_fixed(store, sources)
        return
    most = sum(max(_ids_of(name, sources).shape[0] for name in each.names) for each in store.group.slices)
    store.reserve(most // store.mesh.size)
    for kept in store.ids.kept:
        kept.reserve(most // store.mesh.size)
    for table_slice in range(len(store.group.slices)):
        _fill_growing(store, table_slice, sources)


def _fixed_blocks(
    store: RowStore, sources: Mapping[str, Rows]
) -> Iterator[list[tuple[np.ndarray, np.ndarray]]]:
    group = store.group
    for number, table_slice in enumerate(group.slices):
        for start, stop in row_blocks((table_slice.rows, group.width)):
            keys = Keys.of(number, np.arange(start, stop))
            owned = store.owned(keys)[: None if group.sharded else 1]
            blocks = [np.empty((len(own), group.width), np.float32) for own in owned]
            for name in table_slice.names:
                source, (_, _, column, width) = sources[name], group.places[name]
                values = None if isinstance(source, InitialRows) else source.read(start, stop)
                for own, block in zip(owned, blocks, strict=True):
                    block[:, column : column + width] = (
                        source.take(start + own)  # type: ignore[attr-defined]
                        if values is None
                        else values[own if len(own) < len(values) else slice(None)]
                    )
            yield [(store.find(0, keys.take(own)), block) for own, block in zip(owned, blocks, strict=True)]


def _fill_fixed(store: RowStore, sources: Mapping[str, Rows]) -> None:
    held: list[list[tuple[np.ndarray, np.ndarray]]] = []

    def write() -> None:
        shares = [
            [np.concatenate(each) for each in zip(*share, strict=True)] for share in zip(*held, strict=True)
        ]
        for shard, storage in enumerate(store.storages if held else ()):
            storage.write(*shares[shard if store.group.sharded else 0])
            storage.array.block_until_ready()  # so that one block is in memory, not all that are queued
        held.clear()

    # Small tables are written together, since each size of block costs a compilation.
    for blocks in _fixed_blocks(store, sources):
        if sum(values.nbytes for each in (*held, blocks) for _, values in each) > logical.BLOCK_BYTES:
            write()
        held.append(blocks)
    write()
    store.changed()


def _ids_of(name: str, sources: Mapping[str, Rows], table: str | None = None) -> Rows:
    """Returns the ids that belong to the rows of a growing table, or of its optimizer state."""
    source = sources[name]
    if isinstance(source, ResidentRows):
        return ResidentRows(source.store, source.store.group.slices[source.place.table_slice].names[0], IDS)
    ids = sources.get((table or name) + IDS)
    return source if ids is None or not source.shape[0] else ids


def _fill_growing(store: RowStore, number: int, sources: Mapping[str, Rows]) -> None:
    """Loads one growing slice, which gets the ids of all its tables.

    A table or optimizer state that has no stored row for one of those ids gets initial values.
    """
    assert store.ids
    table_slice = store.group.slices[number]
    tables = table_slice.names[: table_slice.tables]
    aligned: dict[Any, list[str]] = defaultdict(list)
    for name in (name for name in table_slice.names if sources[name].shape[0]):
        table = name if name in tables else name.rpartition("@")[0]
        ids = _ids_of(name, sources, table)
        aligned[ids if isinstance(ids, ResidentRows) else table].append(name)
    for table in (table for table in tables if table + HISTORY in sources):
        store.ids.history[number] = np.maximum(store.ids.history[number], read_all(sources[table + HISTORY]))
    for key, names in aligned.items():
        ids = key if isinstance(key, ResidentRows) else sources[key + IDS]
        for start, stop in row_blocks((ids.shape[0], store.group.width + 8)):
            keys = Keys.of(number, ids.read(start, stop).ravel())
            columns = {name: sources[name].read(start, stop) for name in names}
            put(store, keys, columns, _fields(names[0], sources, False, start, stop), add=names[0] in tables)
    if waiting := next((table for table in tables if table + "@waiting.ids" in sources), None):
        for start, stop in row_blocks((sources[waiting + "@waiting.ids"].shape[0], 8)):
            fields = _fields(waiting, sources, True, start, stop)
            keys = Keys.of(number, fields["id"])
            for shard, own in enumerate(store.owned(keys)):
                own = own[store.find(shard, keys.take(own)) < 0]
                rows = store.ids.waiting[shard].add(keys.take(own), store.ids.steps)
                for field, values in fields.items():
                    store.ids.waiting[shard].records[field][rows] = values[own]
        store.ids.share_sizes()


def _fields(
    table: str, sources: Mapping[str, Rows], waiting: bool, start: int, stop: int
) -> dict[str, np.ndarray]:
    fields: dict[str, np.ndarray] = {}
    for ending, ledger in LEDGERS.items():
        if ledger.waiting == waiting and table + ending in sources:
            fields.update(zip(ledger.fields, sources[table + ending].read(start, stop).T, strict=True))
    return fields


def put(
    store: RowStore,
    keys: Keys,
    columns: Mapping[str, np.ndarray],
    fields: Mapping[str, np.ndarray] | None = None,
    *,
    add: bool = True,
) -> None:
    """Writes the given `columns` of distinct keys' rows.

    A key without a row is skipped or, if `add`, gets one whose record has these `fields`.
    """
    group, ids, owned = store.group, store.ids, store.owned(keys)
    found = [store.find(shard, keys.take(own)) for shard, own in enumerate(owned)]
    if ids and add:
        sizes = [kept.sizes.sum() + (rows < 0).sum() for kept, rows in zip(ids.kept, found, strict=True)]
        store.reserve(int(store.mesh.gather("writing a table's rows", np.array(sizes)).max()))
    for shard, (storage, own, rows) in enumerate(zip(store.storages, owned, found, strict=True)):
        if not add:
            own, rows = own[rows >= 0], rows[rows >= 0]
        new, values = rows < 0, np.empty((len(own), group.width), np.float32)
        partly = sum(group.places[name].width for name in columns) < group.width
        if partly and not new.all():
            values[~new] = storage.read(rows[~new], 0, group.width)
        if ids and store.fresh and new.any():
            newcomers, waiting = keys.take(own[new]), ids.waiting[shard]
            if partly:
                values[new] = store.fresh(newcomers)
            waited = waiting.find(newcomers)
            waiting.remove(waited[waited >= 0])
            rows[new] = ids.kept[shard].add(newcomers, ids.steps)
            for field, stored in (fields or {}).items():
                ids.kept[shard].records[field][rows[new]] = stored[own[new]]
        for name, given in columns.items():
            _, _, column, width = group.places[name]
            values[:, column : column + width] = given[own]
        storage.write(rows, values)
        storage.array.block_until_ready()
    if ids:
        ids.share_sizes()
    store.changed()
