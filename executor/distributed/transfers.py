"""Moves host memory between workers. Buffers are reused, since new memory is slower than a fast link."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from slotgraph.executor.system.pages import aligned_array, grown_memory

_SIZES_IN_AN_OCTAVE, _LEAST_WORDS = 16, 1 << 14
_PEERS = "peers"

Devices = tuple[Any, ...]


@functools.cache
def _compiled(function: Callable[[list[jax.Array]], list[jax.Array]], sharding: NamedSharding) -> Any:
    """Compiles a collective. It takes donated buffers as a second argument, and reuses them for results."""
    mapped = jax.shard_map(
        lambda sent, rooms: function(sent),
        mesh=sharding.mesh,
        in_specs=sharding.spec,
        out_specs=sharding.spec,
    )
    return jax.jit(mapped, donate_argnums=1, keep_unused=True)


class Collective:
    """A compiled collective over every device's `sent` arrays, which the host refills between runs."""

    def __init__(self, function: Any, devices: Devices, sent: Sequence[np.ndarray]) -> None:
        self.sent, self._count = sent, len(devices)
        self._sharding = NamedSharding(jax.sharding.Mesh(devices, _PEERS), PartitionSpec(_PEERS))
        self._own = [each for each in devices if each.process_index == jax.process_index()]
        self._call = _compiled(function, self._sharding)
        self._rooms = [self._on_devices(each, may_alias=False) for each in sent]
        # A CPU reads the host's memory in place, and wrapping it anew takes longer than a short message.
        wrapped = list(map(self._on_devices, sent))
        places = [each.addressable_data(0).unsafe_buffer_pointer() for each in wrapped]
        self._in_place = wrapped if places == [each.ctypes.data for each in sent] else None

    def _on_devices(self, values: np.ndarray, *, may_alias: bool | None = None) -> jax.Array:
        pieces = [jax.device_put(values, each, may_alias=may_alias) for each in self._own]
        shape = (self._count * len(values), *values.shape[1:])
        return jax.make_array_from_single_device_arrays(shape, self._sharding, pieces)

    def run(self) -> list[np.ndarray]:
        """Runs the collective, and returns the received arrays. They are valid until the next run."""
        self._rooms = self._call(self._in_place or list(map(self._on_devices, self.sent)), self._rooms)
        return [np.asarray(each.addressable_data(0)) for each in self._rooms]


def _swap_rows(sent: list[jax.Array]) -> list[jax.Array]:
    return [jax.lax.all_to_all(rows, _PEERS, 0, 0) for rows in sent]


def _pass_on(sent: list[jax.Array]) -> list[jax.Array]:
    count = len(sent) + 1
    routes = ([(at, (at + shift) % count) for at in range(count)] for shift in range(1, count))
    return [jax.lax.ppermute(each, _PEERS, route) for each, route in zip(sent, routes, strict=True)]


@functools.cache
def all_to_all(devices: Devices, size: int) -> Collective:
    """Returns a collective for short messages, all sent at once. Row n goes to, or came from, device n."""
    return Collective(_swap_rows, devices, [aligned_array((len(devices), size), np.uint8)])


@functools.cache
def ring(devices: Devices, size: int) -> Collective:
    """Returns a collective for long messages, which an all-to-all would copy three times.

    Array n goes to the device that is n + 1 places further round the ring.
    """
    return Collective(_pass_on, devices, [aligned_array((size,), np.uint8) for _ in devices[1:]])


def _padded(words: int) -> int:
    step = max((1 << words.bit_length()) // (2 * _SIZES_IN_AN_OCTAVE), _LEAST_WORDS)
    return (words // step + 1) * step


class Transfers:
    """Sends a large array to every other worker while training goes on, one transfer at a time."""

    def __init__(self, devices: Devices, index: int) -> None:
        self._devices, self._index = devices, index
        # XLA runs a collective on its caller's thread.
        self._thread = ThreadPoolExecutor(1, "slotgraph-transfer")
        self._memory = self._sent = np.empty(0, np.float32)
        self._ring: Collective | None = None
        self._received: list[np.ndarray] = []
        self.latest: Future[None] | None = None

    def room(self, words: int) -> np.ndarray:
        """Returns the buffer to fill with what this worker sends. All workers must ask for the same size."""
        self._received = []  # XLA cannot reuse their memory while the host has views of them
        if not words <= len(self._sent) <= _padded(words + words // 8):
            size, self._ring = _padded(words), None
            if size > len(self._memory):
                self._memory = np.frombuffer(grown_memory(None, 4 * size * 5 // 4), np.float32)
            self._sent = self._memory[:size]
        return self._sent

    def _send(self) -> None:
        self._ring = self._ring or Collective(
            _pass_on, self._devices, [self._sent] * (len(self._devices) - 1)
        )
        self._received = self._ring.run()

    def start(self) -> None:
        self.latest = self._thread.submit(self._send)

    def arrived(self) -> list[np.ndarray]:
        """Returns each worker's array, once `latest` is done. They are valid until `room` is next called."""
        arrays = [self._sent, *self._received]
        return [arrays[(self._index - worker) % len(arrays)] for worker in range(len(arrays))]
