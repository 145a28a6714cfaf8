"""Sending a large array to every other worker, while training goes on."""

import functools
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from slotgraph.executor.system.pages import grown_memory

_SIZES_IN_AN_OCTAVE, _LEAST_WORDS = 16, 1 << 14


def _padded(words: int) -> int:
    step = max((1 << words.bit_length()) // (2 * _SIZES_IN_AN_OCTAVE), _LEAST_WORDS)
    return (words // step + 1) * step


@functools.cache
def _ring(devices: tuple[Any, ...]) -> tuple[NamedSharding, Any]:
    """Unlike an all-gather, it makes no copy of a worker's own array. The results reuse their `rooms`."""
    mesh, spec, count = jax.sharding.Mesh(devices, "peers"), PartitionSpec("peers"), len(devices)

    def shifts(own: jax.Array, rooms: list[jax.Array]) -> list[jax.Array]:
        routes = ([(at, (at + shift) % count) for at in range(count)] for shift in range(1, count))
        return [jax.lax.ppermute(own, "peers", each) for each in routes]

    mapped = jax.shard_map(shifts, mesh=mesh, in_specs=spec, out_specs=spec)
    return NamedSharding(mesh, spec), jax.jit(mapped, donate_argnums=1, keep_unused=True)


class Transfers:
    """One transfer at a time, through buffers that are kept: new memory costs more than a fast link does."""

    def __init__(self, devices: tuple[Any, ...], index: int) -> None:
        self._devices, self._index = devices, index
        self._thread = ThreadPoolExecutor(1, "slotgraph-transfer")  # XLA runs a collective on its caller's
        self._memory = self._sent = np.empty(0, np.float32)
        self._received: list[jax.Array] = []
        self.latest: Future[None] | None = None

    def room(self, words: int) -> np.ndarray:
        """To fill with what this worker sends. All workers ask for the same size."""
        if not words <= len(self._sent) <= _padded(words + words // 8):
            size, self._received = _padded(words), []
            if size > len(self._memory):
                self._memory = np.frombuffer(grown_memory(None, 4 * size * 5 // 4), np.float32)
            self._sent = self._memory[:size]
        return self._sent

    def _whole(self, own: jax.Array) -> jax.Array:
        shape, sharding = (len(self._devices) * len(own),), _ring(self._devices)[0]
        return jax.make_array_from_single_device_arrays(shape, sharding, [own])

    def _send(self) -> None:
        device = self._devices[self._index]
        rooms = self._received or [
            self._whole(jax.numpy.zeros(len(self._sent), np.float32, device=device))
            for _ in self._devices[1:]
        ]
        own = self._whole(jax.device_put(self._sent, device))
        self._received = jax.block_until_ready(_ring(self._devices)[1](own, rooms))

    def start(self) -> None:
        self.latest = self._thread.submit(self._send)

    def arrived(self) -> list[np.ndarray]:
        """Each worker's array, once `latest` is done. They are valid until the next call of `room`."""
        arrays = [self._sent, *(np.asarray(each.addressable_data(0)) for each in self._received)]
        return [arrays[(self._index - worker) % len(arrays)] for worker in range(len(arrays))]
