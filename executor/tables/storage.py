"""Stores one device's rows of a group: all on the device, or on the host with a cache on the device."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import make_single_device_sharding

from slotgraph.executor import native
from slotgraph.executor.kernels.choice import choose_kernels
from slotgraph.executor.kernels.xla import gathered
from slotgraph.executor.system.memory import HostArray, check_room, touch_in_background
from slotgraph.executor.system.pages import aligned_array, passing_array, renew_as_huge_pages, writable_view
from slotgraph.executor.tables.bags import unique_rows
from slotgraph.graph.errors import DataError
from slotgraph.graph.layout.halving import Halving
from slotgraph.graph.layout.sizes import format_bytes

_NO_ROW = 2**31 - 1
_BYTES_AHEAD = 4 << 20
_REUSED, _PINNED = 1, 2  # the bits of a slot's mark


_gather = jax.jit(gathered, static_argnums=3)


@partial(jax.jit, donate_argnums=0)
def _scatter(array: Array, rows: Array, values: Array) -> Array:
    return array.at[rows].set(values, mode="drop")


@partial(jax.jit, donate_argnums=0)
def _copy_into(larger: Array, array: Array) -> Array:
    return jax.lax.dynamic_update_slice(larger, array, (0, 0))


def _padded(rows: np.ndarray) -> np.ndarray:
    """Pads row numbers to a power of two, so that few shapes are compiled."""
    padded = np.full(max(1 << (len(rows) - 1).bit_length(), 256), _NO_ROW, np.int32)
    padded[: len(rows)] = rows
    return padded


def copy_rows(to: np.ndarray, to_rows: np.ndarray, source: np.ndarray, rows: np.ndarray) -> None:
    if core := native.core():
        core.copy_rows(to, to_rows.astype(np.int32, copy=False), source, rows.astype(np.int32, copy=False))
    else:
        to[to_rows] = source[rows]


def _assign_slots(
    slot_of: np.ndarray, row_of: np.ndarray, marks: np.ndarray, hand: int, *arrays: np.ndarray
) -> tuple[int, int]:
    """Assigns cache slots to rows by the CLOCK algorithm. It is the reference for clock_cache.h.

    A row that was used again since the hand last passed is spared once. Returns the number of misses, and the
    hand's new position.
    """
    (rows, slots, missed, displaced), misses = arrays, 0
    slots[:] = np.where(rows < 0, -1, slot_of[rows] - 1)
    marks[slots[slots >= 0]] = _PINNED | _REUSED
    for at in np.flatnonzero((slots < 0) & (rows >= 0)).tolist():
        if slot_of[rows[at]]:
            marks[slot_of[rows[at]] - 1] |= _REUSED
            continue
        while marks[hand]:
            marks[hand], hand = marks[hand] * (marks[hand] != _REUSED), (hand + 1) % len(marks)
        missed[misses], displaced[misses], misses = at, row_of[hand], misses + 1
        slot_of[rows[at]], row_of[hand], marks[hand] = hand + 1, rows[at], _PINNED
    slot_of[displaced[:misses][displaced[:misses] >= 0]] = 0
    slots[:] = np.where(rows < 0, -1, slot_of[rows] - 1)
    marks[slots[slots >= 0]] &= _REUSED
    return misses, hand


class FrozenStorage:
    """A snapshot of a storage, from which a checkpoint is written."""

    def __init__(self, values: np.ndarray) -> None:
        self._values = values

    def read(self, rows: np.ndarray, column: int, width: int) -> np.ndarray:
        return self._values[rows, column : column + width]


class AbsentStorage:
    """A placeholder for a device of another pipeline stage. It has no rows, but tracks the same capacity."""

    def __init__(self, width: int) -> None:
        self.width, self.capacity, self.array = width, 0, jax.device_put(np.zeros((0, width), np.float32))

    def grow(self, capacity: int, room: int) -> None:
        self.capacity = max(self.capacity, capacity)

    def read(self, rows: np.ndarray, column: int, width: int) -> np.ndarray:
        return np.asarray(self.array)[rows, column : column + width]

    def write(self, rows: np.ndarray, values: np.ndarray) -> None:
        assert not len(rows)

    def prefetch(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return rows, rows[:0]


class DeviceStorage:
    """Rows that are all on the device. Writes are queued between windows, and change its array in place."""

    def __init__(self, device: Any, width: int, table: str) -> None:
        self._device, self.width, self._table = device, width, table
        self.capacity = self._room = self._address = self._touched = 0
        self.array: Any = None

    def grow(self, capacity: int, room: int) -> None:
        """Grows the array to `capacity` rows, and checks that there is memory for the first `room`.

        Only those will be written for now, so the memory of the others may stay untouched.
        """
        moving = capacity > self.capacity
        check_room(4 * self.width * (room if moving else room - self._room), self._table, self._device)
        self._room = room
        if not moving:
            return
        reserve = partial(choose_kernels(self._device.platform).reserve, (capacity, self.width))
        larger = jax.jit(reserve, out_shardings=make_single_device_sharding(self._device))()
        self._address, self._touched = larger.unsafe_buffer_pointer(), self.capacity
        if self._device.platform == "cpu":
            renew_as_huge_pages(self._address, larger.block_until_ready().nbytes)
        self.array = larger if self.array is None else _copy_into(larger, self.array)
        self.capacity = capacity

    def expect(self, rows: int) -> None:
        """Touches the memory after the first `rows` rows in the background, since new rows will need it."""
        row_bytes, ahead = 4 * self.width, min(rows // 8, _BYTES_AHEAD // (4 * self.width))
        start, stop = max(self._touched, rows), min(rows + 2 * ahead, self._room)
        if self._device.platform == "cpu" and (stop - start) * row_bytes >= _BYTES_AHEAD:
            touch_in_background(self._address + start * row_bytes, (stop - start) * row_bytes)
            self._touched = stop

    def in_place(self) -> np.ndarray | None:
        """Returns a NumPy view of the array on a CPU, or None. The host may change it until the next step."""
        return writable_view(self.array) if self._device.platform == "cpu" else None

    def start_reading(self, rows: np.ndarray, column: int, width: int) -> Array:
        return _gather(self.array, _padded(rows), np.int32(column), width)

    def read(self, rows: np.ndarray, column: int, width: int) -> np.ndarray:
        if (table := self.in_place()) is not None:  # XLA would compile for every shape
            return table[rows, column : column + width]
        return np.asarray(self.start_reading(rows, column, width))[: len(rows)]

    def write(self, rows: np.ndarray, values: np.ndarray, chosen: np.ndarray | None = None) -> None:
        """Writes `values` to these rows or, if `chosen` is given, `values[chosen]`."""
        padded = _padded(rows)
        # Malloc reuses small blocks, so their pages are already touched.
        small = len(padded) * self.width < 1 << 21
        block = aligned_array((len(padded), self.width), np.float32, np.empty if small else passing_array)
        if chosen is None:
            block[: len(rows)] = values
        else:
            copy_rows(block, np.arange(len(rows), dtype=np.int32), values, chosen)
        self.array = _scatter(self.array, padded, block)

    def prefetch(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each row's place on the device (-1 stays -1), and the indices of the fetched rows."""
        return rows, rows[:0]


class CachedStorage:
    """Rows on the host, with a cache on the device. A cached row's newest value is on the device.

    Rows are gathered, and evicted ones written back, while the device runs the previous window.
    """

    def __init__(self, device: Any, width: int, table: str, slots: int, folder: str | None) -> None:
        self.width, self._table, self.capacity = width, table, 0
        self._cache, self._host = DeviceStorage(device, width, table), HostArray(width, table, folder)
        self._cache.grow(slots, slots)
        # Each row's slot plus one, so that untouched memory means "not cached".
        self._slot_of = np.zeros(0, np.int32)
        self._row_of, self._marks = np.full(slots, -1, np.int32), np.zeros(slots, np.uint8)
        self._hand = 0
        self._leaving: tuple[np.ndarray, np.ndarray, Array] | None = None

    @property
    def array(self) -> Array:
        return self._cache.array

    @array.setter
    def array(self, array: Array) -> None:
        self._cache.array = array

    def grow(self, capacity: int, room: int) -> None:
        self._host.grow(capacity)
        slots = np.zeros(capacity, np.int32)
        slots[: self.capacity] = self._slot_of
        self._slot_of, self.capacity = slots, capacity

    def in_place(self) -> None:
        """Returns None, since neither the host's array nor the cache has all the newest values."""

    def _write_back(self) -> None:
        if self._leaving is not None:
            rows, places, values = self._leaving
            copy_rows(self._host.rows, rows, np.asarray(values), places)
            self._leaving = None

    def read(self, rows: np.ndarray, column: int, width: int) -> np.ndarray:
        self._write_back()
        values, slots = self._host.rows[rows, column : column + width], self._slot_of[rows] - 1
        if (cached := slots >= 0).any():
            values[cached] = self._cache.read(slots[cached], column, width)
        return values

    def write(self, rows: np.ndarray, values: np.ndarray) -> None:
        self._write_back()
        slots = self._slot_of[rows] - 1
        self._row_of[slots[slots >= 0]], self._slot_of[rows] = -1, 0
        self._host.rows[rows] = values

    def _check_fits(self, rows: int) -> None:
        if rows > self._cache.capacity:
            needed, budget = (format_bytes(4 * self.width * each) for each in (rows, self._cache.capacity))
            raise DataError(
                f"a batch needs {rows:,} rows of {self._table!r} and the tables beside it on one device, "
                f"which is {needed}, but their share of table_budget is {self._cache.capacity:,} rows, or "
                f"{budget}; raise table_budget, or lower the batch size"
            )

    def prefetch(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Queues the moves that bring rows into the cache. Returns their slots, and the misses' indices."""
        if len(rows) > self._cache.capacity:
            self._check_fits(len(unique_rows(rows[rows >= 0])[0]))
        core, (slots, missed, displaced) = native.core(), np.empty((3, len(rows)), np.int32)
        clock = self._slot_of, self._row_of, self._marks, self._hand
        assign = core.assign_slots if core else _assign_slots
        misses, self._hand = assign(*clock, rows, slots, missed, displaced)
        if misses:
            victims, held = slots[missed[:misses]], np.flatnonzero(displaced[:misses] >= 0)
            self._write_back()
            if len(held):
                self._leaving = displaced[held], held, self._cache.start_reading(victims, 0, self.width)
            self._cache.write(victims, self._host.rows, rows[missed[:misses]])
        return slots, missed[:misses]


class HalvedStorage:
    """Wraps another storage to hold its rows as bfloat16. Reads and writes are still float32."""

    def __init__(self, packed: Any, halving: Halving) -> None:
        self._packed, self._halving, self.width = packed, halving, halving.width

    def __getattr__(self, name: str) -> Any:
        return getattr(self._packed, name)

    @property
    def array(self) -> Array:
        return self._packed.array

    @array.setter
    def array(self, array: Array) -> None:
        self._packed.array = array

    def read(self, rows: np.ndarray, column: int, width: int) -> np.ndarray:
        return self._halving.widened(np, self._packed.read(rows, 0, self._halving.words))[:, column:][
            :, :width
        ]

    def write(self, rows: np.ndarray, values: np.ndarray) -> None:
        self._packed.write(rows, self._halving.narrowed(np, np.asarray(values, np.float32)))
