"""The last of a batch's preparation, just before its step: keys go to their owners, and get their rows.

It is here that ids are admitted and evicted, so the id maps never run ahead of the steps.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from slotgraph.executor.data.columns import Batch
from slotgraph.executor.distributed.process_group import Message, ProcessGroup
from slotgraph.executor.inputs.feeder import Feeder, Part, Prepared
from slotgraph.executor.inputs.host import HostBlock
from slotgraph.executor.inputs.padding import grown, padded
from slotgraph.executor.lowering.window import StackedSteps
from slotgraph.executor.tables.bags import deduplicate
from slotgraph.executor.tables.keys import Keys, number_keys
from slotgraph.executor.tables.store import RowStore
from slotgraph.graph.ops.regularization import global_step_words
from slotgraph.graph.plans.buffers import COUNTS, GLOBAL_STEP, TOTALS
from slotgraph.graph.plans.step import BATCH_AXIS, GroupPlan, StepPlan

Inputs = dict[str, np.ndarray]


class Routed(NamedTuple):
    """A batch that is ready for the devices."""

    batch: Batch
    host: HostBlock
    size: int  # with every worker's examples
    inputs: list[list[Inputs]] | StackedSteps  # the lists go by this worker's device, then by micro-batch
    capacities: dict[str, int]
    counts: np.ndarray  # by every device, micro-batch and batch axis
    shown: Sequence[Message] = ()  # with several workers, what each has of the values that the host reads
    unique_rows: Mapping[GroupPlan, list[Keys]] = {}  # on every device, where a table's gradient is fetched


def _one_each(values: np.ndarray, present: np.ndarray, name: str) -> Inputs:
    """Bags of one value, or of none."""
    rows, offsets = np.zeros(len(values), np.int32), np.zeros(len(values) + 1, np.int32)
    np.cumsum(present, out=offsets[1:])
    rows[: offsets[-1]] = values[present]
    return {f"{name}@rows": rows, f"{name}@offsets": offsets}


def _renumbered(numbers: np.ndarray, positions: np.ndarray) -> np.ndarray:
    return numbers.take(positions) if len(numbers) else np.zeros_like(positions)


class Router:
    def __init__(self, plan: StepPlan, feeder: Feeder, workers: ProcessGroup) -> None:
        self._plan, self._feeder, self._workers = plan, feeder, workers

    def _header(self, prepared: Prepared, counts: np.ndarray) -> Message:
        """What every other worker needs of this one."""
        plan, host, parts = self._plan, prepared.host, prepared.parts
        start, stop = parts[0][0].start, parts[-1][-1].stop
        message: Message = {"capacities": prepared.capacities, "counts": counts}
        for name in plan.reported:
            type = plan.graph.types[name]
            if name not in plan.outputs:
                message[f"values/{name}"] = host.values[name][slice(*host.rows(type, start, stop))]
            if type.sequence:
                message[f"lengths/{name}"] = np.diff(host.offsets[type.sequence][start : stop + 1])
        for group, own in prepared.unique_rows.items():
            message |= {f"{group.name}/{device}": rows for device, rows in enumerate(own)}
        return message

    def _addressed(self, prepared: Prepared, worker: int) -> Message:
        """The keys that this worker's devices ask of another's."""
        message, devices = Message(), len(prepared.parts)
        for group, requests in prepared.requests.items():
            for device, (keys, edges) in enumerate(requests):
                if edges is not None:
                    own = edges[worker * devices : (worker + 1) * devices + 1]
                    columns = keys.take(slice(own[0], own[-1]))._asdict() | {"edges": own - own[0]}
                    message |= {f"{group.name}/{device}/{field}": each for field, each in columns.items()}
        return message

    def _meet(self, prepared: Prepared, batch_size: int | None) -> tuple[Prepared, list[Message]]:
        axes = self._plan.batch_axes
        counts = np.array([[[part.counts[axis] for axis in axes] for part in own] for own in prepared.parts])
        if self._plan.devices == 1:
            return prepared, [{"counts": counts}]
        header = self._header(prepared, counts)
        own = [header | self._addressed(prepared, worker) for worker in range(self._workers.count)]
        messages = self._workers.exchange("taking a step", own)
        agreed = {axis: max(each["capacities"][axis] for each in messages) for axis in prepared.capacities}
        if agreed != prepared.capacities:  # another worker's batch needs more room, so nothing overflows
            self._feeder.raise_to(agreed)
            prepared = self._feeder.prepare(prepared.batch, prepared.host, batch_size)
        return prepared, messages

    def route(
        self,
        prepared: Prepared,
        batch_size: int | None,
        stores: Mapping[str, RowStore],
        reached: Mapping[str, int],
        global_step: tuple[int, int],
    ) -> Routed:
        """`reached` are the padded sizes of the last step with this batch size."""
        plan = self._plan
        prepared, messages = self._meet(prepared, batch_size)
        parts, unique_rows, keys = prepared.parts, {}, {}
        for group in plan.groups:
            if group.group.sharded:
                keys[group], unique_rows[group] = self._serve(group, stores[group.name], prepared, messages)
            elif group.group.mapped:
                keys[group], unique_rows[group] = self._map(group, stores[group.name], prepared)
            elif group.differentiated:
                unique_rows[group] = self._unite(group, prepared, messages)
        needs = {
            group.unique_rows_axis: max(map(len, own))
            for group, own in unique_rows.items()
            if group.differentiated
        }
        if self._workers.count > 1 and any(group.group.sharded for group in unique_rows):
            everyones = self._workers.gather("taking a step", needs)
            needs = {axis: max(each[axis] for each in everyones) for axis in needs}
        capacities = grown(
            prepared.capacities | {axis: reached[axis] for axis in needs if axis in reached}, needs
        )
        for group in (group for group in unique_rows if group.differentiated):
            for own, rows in zip(parts, unique_rows[group], strict=True):
                block = padded(rows, capacities[group.unique_rows_axis])
                for part in own:
                    part.inputs[group.input("touched")], part.counts[group.unique_rows_axis] = (
                        block,
                        len(rows),
                    )
        counts = np.concatenate([each["counts"] for each in messages])
        self._count(parts, counts, global_step)
        fetched = {plan.touching[table] for table in plan.table_gradients.values() if table in plan.touching}
        return Routed(
            prepared.batch,
            prepared.host,
            sum(prepared.sizes),
            [[part.inputs for part in own] for own in parts],
            capacities,
            counts,
            messages if self._workers.count > 1 else [],
            {
                group: self._named(group, keys.get(group), unique_rows[group])
                for group in plan.groups
                if group in fetched
            },
        )

    def _count(
        self, parts: Sequence[Sequence[Part]], counts: np.ndarray, global_step: tuple[int, int]
    ) -> None:
        plan, (steps, examples) = self._plan, global_step
        if self._workers.index:
            examples += int(counts[: self._workers.index * len(parts), :, 0].sum())
        for own in parts:
            for number, part in enumerate(own):
                part.inputs[COUNTS] = np.array([part.counts[axis] for axis in plan.counted_axes], np.int32)
                if plan.global_step:
                    part.inputs[GLOBAL_STEP] = global_step_words(steps, examples)
                if plan.split:
                    part.inputs[TOTALS] = np.array([counts[:, number].sum(0), counts.sum((0, 1))], np.int32)
                examples += part.counts[BATCH_AXIS]

    def _unite(self, group: GroupPlan, prepared: Prepared, messages: Sequence[Message]) -> list[np.ndarray]:
        """Every copy of a replicated group is updated in all the rows that any device touched."""
        if self._plan.devices == 1:
            return prepared.unique_rows[group]
        devices = len(prepared.parts)
        asked = [each[f"{group.name}/{device}"] for each in messages for device in range(devices)]
        lookups = [(rows, len(rows), np.empty_like(rows)) for rows in asked]
        union = np.empty(sum(map(len, asked)), np.int32)
        union = union[: deduplicate(lookups, union)]
        for own, (_, _, places) in zip(
            prepared.parts, lookups[self._workers.index * devices :], strict=False
        ):
            for name in (pull.input("positions") for pull in group.differentiated):
                for part in own:
                    part.inputs[name] = _renumbered(places, part.inputs[name])
        return [union] * devices

    def _map(
        self, group: GroupPlan, store: RowStore, prepared: Prepared
    ) -> tuple[list[Keys], list[np.ndarray]]:
        """On one device, the lookups read the rows where they lie. An id without one leaves its bag."""
        ((keys, _),) = prepared.requests[group]
        (rows,) = store.rows_for_step([keys], training=bool(group.trained))
        trained, present = np.count_nonzero(keys.shows), rows >= 0
        places = None if present.all() else np.cumsum(present, dtype=np.int32) - 1
        for inputs in (part.inputs for part in prepared.parts[0]):
            for pull in group.pulls:
                positions, offsets = inputs[pull.input("rows")], inputs[pull.input("offsets")]
                if places is not None:
                    kept = present.take(positions[: offsets[-1]])
                    inputs[pull.input("offsets")] = np.append(0, kept.cumsum()).astype(np.int32)[offsets]
                    for array in (positions, *([inputs[pull.input("weights")]] if pull.weighted else [])):
                        staying = array[: len(kept)][kept]
                        array[: len(staying)], array[len(staying) :] = staying, 0
                inputs[pull.input("rows")] = _renumbered(rows if places is None else rows.clip(0), positions)
                inputs[pull.input("positions")] = (
                    positions if places is None else places.clip(0).take(positions)
                )
                if not pull.differentiated:
                    del inputs[pull.input("positions")]
        chosen = slice(trained) if places is None else np.flatnonzero(present[:trained])
        return [keys.take(chosen)], [rows[chosen]]

    def _serve(
        self, group: GroupPlan, store: RowStore, prepared: Prepared, messages: Sequence[Message]
    ) -> tuple[list[Keys], list[np.ndarray]]:
        """Each owner sends every device the rows that it asked for, and adds up the gradients that return."""
        devices, capacity = len(prepared.parts), prepared.capacities[group.exchange_axis]
        asking = [
            (
                Keys(*(each[f"{group.name}/{device}/{field}"] for field in Keys._fields)),
                each[f"{group.name}/{device}/edges"],
            )
            for each in messages
            for device in range(devices)
        ]
        places = np.full((devices, len(asking), capacity), -1, np.int32)
        distinct = []
        for owner, its_places in enumerate(places):
            own = [keys.take(slice(*edges[owner : owner + 2])) for keys, edges in asking]
            distinct.append(
                number_keys([(keys, keys.size, at) for keys, at in zip(own, its_places, strict=True)])
            )
        found = store.rows_for_step(distinct, training=bool(group.trained))
        trained_keys, unique_rows = [], []
        for keys, rows, at, parts in zip(
            distinct, found, places.reshape(devices, -1), prepared.parts, strict=True
        ):
            trained = (rows >= 0) & (keys.shows > 0)
            served = np.append(rows, -1)[at]
            inputs = _one_each(served, served >= 0, group.input("served"))
            if group.differentiated:
                returned = np.append(np.where(trained, trained.cumsum() - 1, -1), -1)[at]
                inputs |= _one_each(returned, returned >= 0, group.input("returned"))
            for part in parts:
                part.inputs.update(inputs)
            trained_keys.append(keys.take(trained))
            unique_rows.append(rows[trained])
        return trained_keys, unique_rows

    def _named(self, group: GroupPlan, keys: list[Keys] | None, unique_rows: list[np.ndarray]) -> list[Keys]:
        """The keys of the rows whose gradients the step puts out."""
        if keys is None:
            firsts = np.array(group.group.first_rows)
            slices = np.searchsorted(firsts, unique_rows[0], side="right") - 1
            return [Keys.of(0, unique_rows[0] - firsts[slices])._replace(slices=slices)]
        own = {
            f"{at}/{field}": column
            for at, each in enumerate(keys)
            for field, column in each._asdict().items()
        }
        return [
            Keys(*(message[f"{at}/{field}"] for field in Keys._fields))
            for message in self._workers.gather("taking a step", own)
            for at in range(len(keys))
        ]
