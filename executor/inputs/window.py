"""A window's inputs: first as the host prepares them, then as the devices take them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import make_single_device_sharding

from slotgraph.executor.data.columns import Batch
from slotgraph.executor.distributed.process_group import Message
from slotgraph.executor.inputs.host import HostBlock
from slotgraph.executor.lowering.packing import Packing
from slotgraph.executor.system.pages import aligned_array, writable_view
from slotgraph.executor.tables.bags import BagArrays
from slotgraph.executor.tables.keys import Keys, KeysByStep
from slotgraph.executor.tables.store import Undo
from slotgraph.graph.plans.buffers import COUNTS
from slotgraph.graph.plans.step import GroupPlan, StepPlan

MOST_STEPS = 16


class BoundBatch(NamedTuple):
    """A batch, with what the host has computed for its block."""

    batch: Batch
    host: HostBlock


BoundBatches = Sequence[BoundBatch]


class PackedInputs:
    """A reusable buffer for the inputs of several steps, packed into the one array that the devices take.

    Each of its views has a row for each part: by step, then this worker's device, then micro-batch.
    """

    def __init__(
        self, plan: StepPlan, packing: Packing, shape: tuple[int, int, int], accelerator: Any
    ) -> None:
        self.packing, self.shape, self.pinned = packing, shape, None
        if accelerator:
            # Any other memory is first copied to pinned memory, which takes longer than the transfer.
            where = make_single_device_sharding(accelerator, memory_kind="pinned_host")
            self.pinned = jax.device_put(np.zeros((shape[0], packing.size), np.int32), where, may_alias=False)
            self.words = writable_view(self.pinned).reshape(*shape, packing.size)
        else:
            self.words = aligned_array((*shape, packing.size), np.int32, np.empty)
        arrays = self.arrays = packing.views(self.words.reshape(-1, packing.size))
        self.counts = dict(zip(plan.counted_axes, arrays[COUNTS].T, strict=True))
        names = {pull.op: map(pull.input, BagArrays._fields) for pull in plan.pulls}
        self.bags = {op: BagArrays._make(map(arrays.get, own)) for op, own in names.items()}

    def by_device(self, name: str) -> np.ndarray:
        """Returns a view of an input, indexed by step, device and micro-batch."""
        return self.arrays[name].reshape(*self.shape, *self.arrays[name].shape[1:])


class HostInputs:
    """The inputs of some consecutive steps, complete except for what depends on the tables' state.

    They are run as one window, or as several if something falls due between their steps.
    """

    counts: np.ndarray  # the unpadded sizes, by step, device of any worker, micro-batch and batch axis
    headers: Sequence[Message] = ()  # with several workers, each one's part of the values that the host reads

    def __init__(self, batches: BoundBatches, capacities: dict[str, int], packed: PackedInputs) -> None:
        room, self.devices, self.microbatches = packed.shape
        self.batches, self.capacities, self.packed = batches, capacities, packed
        self.parts_per_step = self.devices * self.microbatches
        self.keep(min(len(batches), room))
        # For each mapped group, the keys that each device owns.
        self.keys: dict[GroupPlan, list[KeysByStep]] = {}
        # In a sharded group: by owner, step and exchanged row, the place among the step's keys, or -1.
        self.requested: dict[GroupPlan, np.ndarray] = {}

    def keep(self, steps: int) -> None:
        """Keeps only the first `steps` batches, and leaves the rest to the next window."""
        self.batches, self.steps, self.parts = self.batches[:steps], steps, steps * self.parts_per_step


class DeviceInputs(NamedTuple):
    """A window: the steps from `first` to `stop`, whose keys have their rows on the devices."""

    inputs: HostInputs
    first: int
    stop: int
    # The keys of a fetched gradient's rows, by step and device.
    gradient_keys: dict[GroupPlan, list[list[Keys]]]
    undo: list[Undo]  # functions that undo the window's changes to id maps
