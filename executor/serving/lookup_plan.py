"""Plans what a gatherer reads and where it puts it, as plain data."""

from collections.abc import Mapping, Sequence

import numpy as np

from slotgraph.executor.data.columns import Column, Ragged
from slotgraph.executor.export.tables import StoredTable
from slotgraph.executor.inputs.host import HostBlock
from slotgraph.executor.serving.dense import Packed
from slotgraph.executor.serving.gathering import Copy, Input, Read
from slotgraph.executor.tables.bags import POOLINGS
from slotgraph.graph.ops.lookups import cross_multiplier, vectors_per_row
from slotgraph.graph.plans.step import Pull, StepPlan
from slotgraph.graph.types import BATCH, TensorType


class LookupPlan:
    """The inputs, table reads and copies that fill a served model's matrices."""

    def __init__(self, plan: StepPlan, matrices: Sequence[Packed], tables: Mapping[str, StoredTable]) -> None:
        self.inputs: list[Input] = []
        self.reads: list[Read] = []
        self.readers: list[tuple[Pull, int]] = []  # the lookup and the slot of each read
        self._types: dict[str, TensorType] = {}
        self._numbers: dict[str, int] = {}
        self._firsts: dict[str | None, int] = {None: -1}
        types = plan.graph.types
        self._crosses = {op.output: op for op in plan.graph.of_kind("cross")}
        places = {
            name: (at, column) for at, each in enumerate(matrices) for name, column in each.columns.items()
        }
        for pull in plan.pulls:
            vector = 0
            for at, (bag, names, ids, weights) in enumerate(pull.slots):
                of_ids = self._add(ids, types[ids])
                of_weights = self._add(weights, types[weights]) if weights else -1
                for name, output in zip(names, pull.op.outputs, strict=True):
                    rows, width = types[name].shape
                    read = Read(
                        of_ids,
                        of_weights,
                        POOLINGS.index(bag.pool),
                        bag.padding_idx,
                        last_id=(rows or 2**64) - 1,
                        matrix=places[output][0],
                        column=vector * width,
                        layers=tables[name].layers,
                    )
                    self.reads.append(read)
                    self.readers.append((pull, at))
                vector += vectors_per_row(bag, types[ids])
        self.copies = [
            Copy(self._add(name, types[name]), *places[name]) for name in plan.transfers if name in places
        ]
        # If no value of a slot is read, a blank input carries its lengths. Likewise for the batch size.
        for slot in plan.sequences:
            if slot not in self._firsts:
                self._add(f"{slot}@owners", TensorType((BATCH,), "int64", slot))
        if not self.inputs:
            self._add("@owners", TensorType((BATCH,), "int64"))
        self.segmented = [self._firsts[slot] for slot in plan.sequences]

    def _add(self, name: str, type: TensorType) -> int:
        if name not in self._numbers and (cross := self._crosses.get(name)):
            parts, bits = [self._add(part, type) for part in cross.inputs], cross.attrs["bits"]
            self._numbers[name] = len(self.inputs)
            self.inputs.append(
                Input(name, type.dtype, type.item_shape, -1, parts, cross_multiplier(bits), bits)
            )
        elif name not in self._numbers:
            self._numbers[name], self._types[name] = len(self.inputs), type
            first = self._firsts.setdefault(type.sequence, len(self.inputs))
            self.inputs.append(Input(name, type.dtype, type.item_shape, first))
        return self._numbers[name]

    def columns(self, host: HostBlock, ready: Mapping[str, Column]) -> dict[str, Column]:
        """Returns the inputs exactly as a gatherer takes them. Those in `ready` are left as they are."""
        columns = dict(ready)
        for name in self._types.keys() - ready.keys():
            type = self._types[name]
            values = host.values.get(name)
            if values is None:
                values = np.zeros(host.rows(type, 0, host.block.size)[1], np.int64)
            values = values.view(np.uint64) if type.is_integer else values.astype(np.float32, copy=False)
            columns[name] = values if type.sequence is None else Ragged(values, host.offsets[type.sequence])
        return columns
