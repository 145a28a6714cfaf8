"""The devices that share a batch. One device is a mesh of one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding, make_single_device_sharding

from slotgraph.executor.distributed.process_group import Message, ProcessGroup

AXIS = "devices"
# An array is either sharded over the devices along its first axis, or copied to each.
SHARDED, REPLICATED = PartitionSpec(AXIS), PartitionSpec()


@dataclass(frozen=True)
class Mesh:
    """The devices that share each batch, and the workers that take each step together.

    Where a pipeline's stages are workers, a stage's devices belong to some of them, its `holders`.
    """

    devices: tuple[Any, ...]  # worker by worker
    workers: ProcessGroup
    holders: range

    @property
    def is_partial(self) -> bool:
        return len(self.holders) < self.workers.count

    @property
    def is_here(self) -> bool:
        return self.workers.index in self.holders

    @cached_property
    def size(self) -> int:
        return len(self.devices)

    @cached_property
    def local(self) -> range:
        """The positions of this worker's devices or, in another stage, of those that take its examples."""
        each, replica = self.size // len(self.holders), self.workers.index % len(self.holders)
        return range(replica * each, (replica + 1) * each)

    @property
    def platform(self) -> str:
        return str(self.devices[0].platform)

    @cached_property
    def _mesh(self) -> jax.sharding.Mesh:
        return jax.sharding.Mesh(self.devices, AXIS)

    def sharding(self, spec: PartitionSpec) -> Sharding:
        if self.size == 1:
            return make_single_device_sharding(self.devices[0])
        return NamedSharding(self._mesh, spec)

    def mapped(self, function: Callable[..., Any], arguments: Any, results: Any) -> Callable[..., Any]:
        """Maps a function of one device's arrays over the mesh, so that it takes and returns whole arrays."""
        if self.size == 1:
            return function
        return jax.shard_map(
            function, mesh=self._mesh, in_specs=arguments, out_specs=results, check_vma=False
        )

    def whole(self, pieces: Sequence[jax.Array], spec: PartitionSpec = SHARDED) -> jax.Array:
        if self.size == 1:
            return pieces[0]
        shape = pieces[0].shape if spec == REPLICATED else (self.size * len(pieces[0]), *pieces[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, self.sharding(spec), list(pieces))

    def pieces(self, whole: jax.Array) -> list[jax.Array]:
        if self.size == 1:
            return [whole]
        by_device = {shard.device: shard.data for shard in whole.addressable_shards}
        return [by_device[self.devices[at]] for at in self.local]

    def spread(self, values: Sequence[np.ndarray]) -> jax.Array:
        """Returns a sharded array, given one value for each of this worker's devices."""
        return self.whole(jax.device_put(list(values), [self.devices[at] for at in self.local]))

    def copies(self, value: np.ndarray) -> jax.Array:
        # A buffer that shares the host's memory could not be donated.
        pieces = [jax.device_put(value, self.devices[at], may_alias=False) for at in self.local]
        return self.whole(pieces, REPLICATED)

    def gather(self, topic: str, values: np.ndarray) -> np.ndarray:
        """Gathers a row for every device of the mesh, given a row for each of this worker's devices."""
        if self.workers.count == 1:
            return values
        return np.concatenate([each["values"] for each in self.from_holders(topic, {"values": values})])

    def from_holders(self, topic: str, message: Message) -> list[Message]:
        """Gathers a message from each of the mesh's holders. All the workers must call it."""
        everyones = self.workers.gather(topic, message if self.is_here else {})
        return [everyones[holder] for holder in self.holders]
