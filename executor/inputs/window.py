"""A window's inputs: first as the host prepares them, then as the devices take them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from slotgraph.executor.data.columns import Batch
from slotgraph.executor.distributed.process_group import Message
from slotgraph.executor.inputs.host import HostBlock
from slotgraph.executor.lowering.packing import Packing
from slotgraph.executor.system.pages import aligned_array
from slotgraph.executor.tables.bags import BagArrays
from slotgraph.executor.tables.keys import Keys, KeysByStep
from slotgraph.executor.tables.store import Undo
from slotgraph.graph.plans.buffers import COUNTS
from slotgraph.graph.plans.step import GroupPlan, Pull

MOST_STEPS = 16


class BoundBatch(NamedTuple):
    """A batch, with what the host has computed for its block."""

    batch: Batch
    host: HostBlock


class HostInputs:
    """The inputs of some consecutive steps, complete but for what depends on the tables' state.

    They are run as one window, or as several if something falls due between their steps. Each array has a
    row for each part: step by step, then by this worker's device, then by micro-batch.
    """

    counts: np.ndarray  # the real sizes: by step, every device, micro-batch and batch axis
    headers: Sequence[Message] = ()  # with several workers, what each has of the values that the host reads

    def __init__(
        self,
        batches: Sequence[BoundBatch],
        capacities: dict[str, int],
        packing: Packing,
        shape: tuple[int, int, int],
    ) -> None:
        """`shape` has the room for steps, this worker's devices, and the micro-batches."""
        self.batches, self.capacities, self.packing = list(batches[: shape[0]]), capacities, packing
        _, self.devices, self.microbatches = shape
        self.parts_per_step = self.devices * self.microbatches
        self.packed = aligned_array((*shape, packing.size), np.int32, np.empty)
        self.arrays = packing.views(self.packed.reshape(-1, packing.size))
        self.keys: dict[GroupPlan, list[KeysByStep]] = {}  # in a mapped group, those that each device owns
        # In a sharded group: by owner, step and exchanged row, the place among those keys, or -1.
        self.requested: dict[GroupPlan, np.ndarray] = {}

    @property
    def steps(self) -> int:
        return len(self.batches)

    @property
    def parts(self) -> int:
        return len(self.batches) * self.parts_per_step

    def by_device(self, name: str) -> np.ndarray:
        """An input, by step, device and micro-batch."""
        return self.arrays[name].reshape(*self.packed.shape[:3], *self.arrays[name].shape[1:])

    def count(self, group: GroupPlan) -> np.ndarray:
        """The input that says, for each part, how many of the group's unique rows are real."""
        return self.arrays[COUNTS][:, self.packing.counted_axes.index(group.unique_rows_axis)]

    def bags(self, pull: Pull) -> BagArrays:
        return BagArrays._make(self.arrays.get(pull.input(field)) for field in BagArrays._fields)


class DeviceInputs(NamedTuple):
    """A window: the steps from `first` to `stop`, whose keys have their rows on the devices."""

    inputs: HostInputs
    first: int
    stop: int
    gradient_keys: list[dict[GroupPlan, list[Keys]]]  # by step and device: whose rows a fetched gradient has
    undo: list[Undo]  # for the window's changes to id maps
