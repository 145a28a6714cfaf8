"""A group of tables on its devices: an id map, storage on each device, and an owner for each id."""

import copy
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from slotgraph.executor.distributed.mesh import Mesh
from slotgraph.executor.distributed.placement import Placement
from slotgraph.executor.distributed.process_group import Message
from slotgraph.executor.kernels.choice import choose_kernels
from slotgraph.executor.kernels.cpu import NativeKernels
from slotgraph.executor.tables.admission import Admission
from slotgraph.executor.tables.bookkeeping import ENDINGS, HISTORY, LEDGERS
from slotgraph.executor.tables.fresh import FreshRows
from slotgraph.executor.tables.growing import GrowingIds
from slotgraph.executor.tables.id_rows import IdRows
from slotgraph.executor.tables.journal import RowJournal
from slotgraph.executor.tables.keys import Keys, KeysByStep, fixed_rows, number_keys, owners_of
from slotgraph.executor.tables.storage import (
    AbsentStorage,
    CachedStorage,
    DeviceStorage,
    FrozenStorage,
    HalvedStorage,
)
from slotgraph.graph.layout.groups import Place, TableGroup
from slotgraph.graph.ops.state import MOST_TABLE_ROWS

FIRST_BYTES = 4 << 20  # the first size of a growing group's array
_FOURFOLD_BYTES = 1 << 27
# In geo training, ids are counted when the workers exchange changes, so that all count alike. In a step,
# shows are cut to this value. It adds nothing to a count, but still admits ids where there is no entry rule.
_UNCOUNTED_SHOW = np.float32(1e-30)

Undo = Callable[[int], None]  # undoes a window's changes, from the given step on
Held = tuple[np.ndarray, np.ndarray]  # indices among the requested rows, and those rows' values

_serials: dict[Any, itertools.count] = defaultdict(itertools.count)


def _capacity_for(rows: int, group: TableGroup, fourfold_bytes: int) -> int:
    """Returns the capacity that a growing group's array needs for this many rows.

    Each new size costs a compilation and a copy, so an array grows fourfold up to `fourfold_bytes`. Then it
    doubles, and from 1 GiB on it grows by half.
    """
    assert group.growing
    row_bytes = 4 * group.words
    capacity = max(FIRST_BYTES // row_bytes, 1)
    while capacity < rows:
        size = capacity * row_bytes
        capacity = capacity * (8 if 4 * size <= fourfold_bytes else 4 if size < 1 << 30 else 3) // 2
    most = (group.growing.retention.max_rows or MOST_TABLE_ROWS) * len(group.slices)
    return max(min(capacity, most if rows <= most else capacity, MOST_TABLE_ROWS), rows)


def _uncounted(counted: KeysByStep) -> KeysByStep:
    keys, edges = counted
    shows = np.minimum(keys.shows, _UNCOUNTED_SHOW)
    return KeysByStep(keys._replace(shows=shows, clicks=np.zeros_like(shows)), edges)


class RowStore:
    """One group's rows and id maps. All workers must change it together, but any one can read it alone."""

    def __init__(self, group: TableGroup, mesh: Mesh, placement: Placement) -> None:
        self.group, self.mesh, self.placement = group, mesh, placement
        self.storages: list[Any] = [self._in_its_dtype(self._storage(mesh.devices[at])) for at in mesh.local]
        self._whole: jax.Array | None = None
        self._listings: dict[tuple[int, bool, int], np.ndarray] = {}
        self._journals: dict[int, RowJournal] = {}
        self.lookups = np.zeros((2, len(group.slices)), np.int64)  # all, and those that missed the device
        self.ids = GrowingIds(group, mesh) if group.growing else None
        self.fresh = FreshRows(group) if group.growing else None
        self._room = 0  # the number of rows for which memory has been checked
        self.reserve(0 if group.growing else group.shard_rows)
        names = hashlib.sha256(repr(group.slices).encode()).hexdigest()[:16]
        self._name = f"{names}/{next(_serials[names, mesh.workers])}"
        mesh.workers.answerers[self._name] = self

    def _storage(self, device: Any) -> Any:
        group, table = self.group, self.group.slices[0].names[0]
        if not self.mesh.is_here:
            return AbsentStorage(group.words)
        if group.budget is None:
            return DeviceStorage(device, group.words, table)
        return CachedStorage(device, group.words, table, group.device_rows or 0, self.placement.table_dir)

    def _in_its_dtype(self, storage: Any) -> Any:
        return HalvedStorage(storage, self.group.halving) if self.group.halving else storage

    @property
    def array(self) -> jax.Array:
        """The devices' arrays as one JAX array, which a step consumes and replaces."""
        if self.mesh.size == 1:
            return self.storages[0].array
        if self._whole is None:
            self._whole = self.mesh.whole([storage.array for storage in self.storages])
        return self._whole

    @array.setter
    def array(self, array: jax.Array) -> None:
        for storage, piece in zip(self.storages, self.mesh.pieces(array), strict=True):
            storage.array = piece
        self._whole = None

    def changed(self) -> None:
        self._whole = None
        self._listings.clear()

    def reserve(self, rows: int) -> None:
        """Makes room for this many rows on every device, since their arrays must have the same shape."""
        rows = max(rows, 1)
        if rows > self._room:
            room = capacity = rows
            if self.ids:
                room = capacity = _capacity_for(rows, self.group, _FOURFOLD_BYTES)
            if (
                self.ids
                and self.group.budget is None
                and isinstance(choose_kernels(self.mesh.platform), NativeKernels)
            ):
                # Unwritten rows take no memory here, so the capacity can be far above the checked room.
                capacity = self.storages[0].capacity
                if rows > capacity:
                    memory = self.placement.memory(len(self.storages)) or 0
                    capacity = _capacity_for(rows, self.group, memory // 2)
            for storage in self.storages:
                storage.grow(capacity, min(room, capacity))
            self._room = min(room, capacity)
        self.changed()

    @property
    def _counts_in_steps(self) -> bool:
        """Whether steps count and evict ids. In geo training only merges do, so that all copies agree."""
        return self.placement.copies == 1

    def journal(self, shard: int) -> RowJournal:
        """Returns a shard's journal for geo training. It is reused, since touching new memory is slow."""
        if shard not in self._journals:
            self._journals[shard] = RowJournal(
                [self.storages[shard]] if self.group.sharded else self.storages
            )
        return self._journals[shard]

    def owned(self, keys: Keys) -> list[np.ndarray]:
        """Returns, for each of this worker's devices, the indices of the keys whose rows it holds."""
        if not (self.group.sharded and self.mesh.is_here):
            return [np.arange(keys.size * self.mesh.is_here)] * len(self.storages)
        owners = owners_of(self.group, keys)
        return [np.flatnonzero(owners == device) for device in self.mesh.local]

    def find(self, shard: int, keys: Keys) -> np.ndarray:
        return self.ids.kept[shard].find(keys) if self.ids else fixed_rows(self.group, keys)

    def steps_that_fit(self, keys: Sequence[KeysByStep], most_keys: int, *, training: bool) -> int:
        """Counts the steps that can run as one window. 0 means that the first may evict, and runs alone."""
        may_evict = training and self._counts_in_steps
        steps = self.ids.steps_that_fit(keys, most_keys) if self.ids and may_evict else keys[0].steps
        slots = self.group.device_rows if self.group.budget is not None else None
        for own, edges in keys:
            if slots is not None and steps > 1 and own.size > slots:  # a window's rows share the cache
                number_keys([(own, positions := np.empty(own.size, np.int32))])
                first_too_many = np.append(positions >= slots, True).argmax()
                steps = max(min(steps, int(np.searchsorted(edges, first_too_many, "right")) - 1), 1)
        if slots is not None and keys[0].steps > 1:  # each worker knows only its own caches
            steps = int(self.mesh.gather("training", np.array([steps])).min())
        return steps

    def admit(self, keys: Sequence[KeysByStep]) -> list[Admission]:
        """Counts each device's keys, and initialises the rows of those that are admitted."""
        assert self.ids and self.fresh
        admissions = self.ids.count_and_admit(keys, limited=self._counts_in_steps)
        try:
            self.reserve(int(self.ids.sizes[:, 0].sum(1).max()))
        except Exception:
            if self.mesh.workers.count == 1:  # a worker that fails alone ends the job
                self.ids.undo(admissions, 0)
            raise
        for storage, (own, _), each in zip(self.storages, keys, admissions, strict=True):
            if len(new := np.flatnonzero(each.admitted)):
                storage.write(each.kept.rows[new], self.fresh(own.take(new)))
                if self.group.budget is None:
                    storage.expect(int(each.kept.rows[new[-1]]))
        return admissions

    def rows_for_window(self, keys: Sequence[KeysByStep], undo: list[Undo] | None) -> list[np.ndarray]:
        """Returns the row of each key on the device that owns it, or -1. New and uncached rows are queued.

        A training window passes `undo`, and a function that undoes its changes to the id maps is appended to
        it.
        """
        missed = []
        if self.ids and undo is not None:
            admissions = self.admit(keys if self._counts_in_steps else list(map(_uncounted, keys)))
            undo.append(partial(self.ids.undo, admissions))
            rows = [each.kept.rows for each in admissions]
            if self.group.budget is None:
                missed += [own.slices[each.admitted] for (own, _), each in zip(keys, admissions, strict=True)]
        else:
            rows = [self.find(shard, own) for shard, (own, _) in enumerate(keys)]
        self.changed()
        for shard, (own, _) in enumerate(keys):
            rows[shard], fetched = self.storages[shard].prefetch(rows[shard])
            absent = rows[shard] < 0 if rows[shard].min(initial=0) < 0 else slice(0)
            missed += [own.slices[fetched], own.slices[absent]]
            self.lookups[0] += np.bincount(own.slices, minlength=len(self.group.slices))
        self.lookups[1] += np.bincount(np.concatenate(missed), minlength=len(self.group.slices))
        return rows

    def shrink(self, slices: Sequence[int], max_unseen_days: int | None) -> None:
        assert self.ids
        self.ids.shrink(slices, max_unseen_days)
        self.changed()

    def ask(self, method: str, **question: Any) -> list[Message]:
        """Calls `method` on the workers that hold the rows. Returns one answer for each distinct share."""
        question["method"], holders = method, self.mesh.holders
        if not (self.group.sharded or self.mesh.is_partial):
            return [self.answer(question)]
        answers = self.mesh.workers.ask(self, self._name, question)
        return [answers[holder] for holder in (holders if self.group.sharded else holders[:1])]

    def answer(self, question: Message) -> Message:
        methods: dict[str, Any] = {"range": self._range, "ids": self._by_id, "usage": self._usage}
        arguments = {key: value for key, value in question.items() if key != "method" and key[0] != "@"}
        return methods[question["method"]](**arguments)

    def _held(self, name: str, keys: Keys, counts: bool = False) -> list[Held]:
        place, held = self.group.places[name], []
        for shard, own in enumerate(self.owned(keys)[: None if self.group.sharded else 1]):
            rows = self.find(shard, keys.take(own))
            if counts and self.ids:
                values = LEDGERS["@counts"].read(self.ids.kept[shard].records[rows[rows >= 0]])
            else:
                values = self.storages[shard].read(rows[rows >= 0], place.column, place.width)
            held.append((own[rows >= 0], values))
        return held

    def _by_id(self, name: str, ids: np.ndarray, counts: bool) -> Message:
        return _answer(self._held(name, Keys.of(self.group.places[name].table_slice, ids), counts))

    def _listed(self, shard: int, waiting: bool, table_slice: int) -> tuple[IdRows, np.ndarray]:
        assert self.ids
        ids = (self.ids.waiting if waiting else self.ids.kept)[shard]
        if (shard, waiting, table_slice) not in self._listings:
            self._listings[shard, waiting, table_slice] = ids.rows_of(table_slice)
        return ids, self._listings[shard, waiting, table_slice]

    def _range(self, name: str, ending: str, start: int, stop: int) -> Message:
        return _answer(self.own_rows(name, ending, start, stop))

    def own_rows(self, name: str, ending: str, start: int, stop: int) -> list[Held]:
        """Returns the part of a range of rows that each of this worker's devices holds.

        A growing table's rows are numbered device by device.
        """
        place, ledger = self.group.places[name], LEDGERS.get(ending)
        if not self.ids:
            return self._held(name, Keys.of(place.table_slice, np.arange(start, stop)))
        waiting, held = bool(ledger and ledger.waiting), []
        firsts = np.append(0, self.ids.sizes[:, int(waiting), place.table_slice].cumsum())[self.mesh.local]
        for shard, first in enumerate(firsts):
            ids, rows = self._listed(shard, waiting, place.table_slice)
            rows = rows[max(start - first, 0) : max(stop - first, 0)]
            storage = self.storages[shard]
            values = ledger.read(ids.records[rows]) if ledger else storage.read(rows, *place[2:])
            held.append((max(first - start, 0) + np.arange(len(rows)), values))
        return held

    def _usage(self, table_slice: int) -> Message:
        maps = [*self.ids.kept, *self.ids.waiting] if self.ids else []
        id_bytes = sum(int(each.sizes[table_slice] * each.bytes_per_row) for each in maps)
        return {
            "lookups": self.lookups[:, table_slice],
            "id_bytes": id_bytes,
            "device_bytes": self.storages[0].array.nbytes,
        }

    def residents(self) -> dict[str, "ResidentRows"]:
        """Returns all the state that the store holds, by logical name."""
        tables = [name for each in self.group.slices for name in each.names[: each.tables] if self.ids]
        own = [*((name, "") for name in self.group.places), *itertools.product(tables, ENDINGS)]
        return {name + ending: ResidentRows(self, name, ending) for name, ending in own}

    @property
    def can_freeze(self) -> bool:
        return self.group.budget is None

    def frozen(self, copy_of: Callable[[Any, Any], np.ndarray]) -> "RowStore":
        """Returns a snapshot on the host, to read in ranges. `copy_of(key, array)` may reuse its buffers."""
        frozen = copy.copy(self)
        frozen.ids, frozen._listings, frozen._whole = self.ids and self.ids.frozen(), {}, None
        frozen.storages = []
        for shard, storage in enumerate(self.storages[: None if self.group.sharded else 1]):
            used = self.ids.kept[shard].used if self.ids else None
            values = copy_of((self.group, shard), np.asarray(storage.array)[:used])
            frozen.storages.append(self._in_its_dtype(FrozenStorage(values)))
        return frozen


def _answer(held: Sequence[Held]) -> Message:
    places, values = held[0] if len(held) == 1 else map(np.concatenate, zip(*held, strict=True))
    return {"places": places, "values": values}


def assembled(answers: Sequence[Mapping[str, np.ndarray]], size: int) -> np.ndarray:
    """Joins the workers' answers into one array, with zeros where no worker had a row."""
    first = answers[0]["values"]
    if len(first) == size and np.array_equal(answers[0]["places"], np.arange(size)):
        return first
    values = np.zeros((size, first.shape[1]), first.dtype)
    for answer in answers:
        values[answer["places"]] = answer["values"]
    return values


@dataclass(frozen=True)
class ResidentRows:
    """A table or optimizer state in its store or, with an `ending`, a growing table's bookkeeping."""

    store: RowStore
    name: str
    ending: str = ""

    @property
    def place(self) -> Place:
        return self.store.group.places[self.name]

    @property
    def dtype(self) -> str:
        return "int64" if self.ending == HISTORY else LEDGERS[self.ending].dtype if self.ending else "float32"

    @property
    def shape(self) -> tuple[int, ...]:
        ids, ledger = self.store.ids, LEDGERS.get(self.ending)
        if ids is None:
            return self.place.rows, self.place.width
        if self.ending == HISTORY:
            return ids.history.shape[1:]
        rows = int(ids.sizes[:, int(bool(ledger and ledger.waiting)), self.place.table_slice].sum())
        return ledger.shape(rows) if ledger else (rows, self.place.width)

    def read(self, start: int, stop: int) -> np.ndarray:
        if self.store.ids and self.ending == HISTORY:
            return self.store.ids.history[self.place.table_slice, start:stop, None].copy()
        group = self.store.group
        if not (self.store.ids or group.sharded or self.store.mesh.is_partial):  # no one need be asked
            _, table_slice, column, width = self.place
            first = group.first_rows[table_slice]
            return self.store.storages[0].read(np.arange(first + start, first + stop), column, width)
        answers = self.store.ask("range", name=self.name, ending=self.ending, start=start, stop=stop)
        assert sum(len(each["places"]) for each in answers) == stop - start, "the shards have changed"
        return assembled(answers, stop - start)
