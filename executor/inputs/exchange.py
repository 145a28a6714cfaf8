"""What a mesh's devices tell each other before a window: their sizes, and the rows and keys they read."""

from collections.abc import Mapping, Sequence

import numpy as np

from slotgraph.executor.distributed.process_group import Message, ProcessGroup
from slotgraph.executor.inputs.host import HostBlock
from slotgraph.executor.inputs.padding import Outgrown, fit
from slotgraph.executor.inputs.window import HostInputs
from slotgraph.executor.tables.bags import unique_rows
from slotgraph.executor.tables.keys import Keys, KeysByStep, number_keys, owners_of
from slotgraph.graph.plans.step import GroupPlan, StepPlan

UniqueRows = dict[GroupPlan, list[np.ndarray]]  # in a group that isn't mapped, those that each step trains


class KeyRequests:
    """The keys of a sharded group that this worker's devices read in each step, sorted by their owners."""

    def __init__(self, group: GroupPlan, keys: KeysByStep, owners: int) -> None:
        self._group, self._keys, self._owners = group, keys, owners_of(group.group, keys.keys)
        self._pairs = (np.arange(keys.steps) * owners).repeat(np.diff(keys.edges)) + self._owners
        self._order = np.argsort(self._pairs.astype(np.min_scalar_type(keys.steps * owners)), kind="stable")
        self.sizes = np.bincount(self._pairs, minlength=keys.steps * owners).reshape(-1, owners)

    def addressed_to(self, owners: range) -> Message:
        chosen = self._order[np.isin(self._owners, owners, kind="table")[self._order]]
        columns = self._keys.keys.take(chosen)._asdict() | {"sizes": self.sizes[:, owners]}
        return {f"{self._group.name}/{field}": column for field, column in columns.items()}

    def point_bags(self, inputs: HostInputs) -> None:
        """Have the lookups read the rows that will arrive, which come in one block from each owner."""
        firsts = self.sizes.cumsum() - self.sizes.ravel()
        shifts = self._owners * inputs.capacities[self._group.exchange_axis] - firsts[self._pairs]
        arriving = np.zeros(len(self._order) + 1, np.int32)
        arriving[self._order] = np.arange(len(self._order)) + shifts[self._order]
        for rows in (inputs.packed.bags[pull.op].rows[: inputs.parts] for pull in self._group.pulls):
            rows[:] = arriving.take(rows + self._keys.edges.repeat(inputs.microbatches)[: len(rows), None])


def key_requests(inputs: HostInputs, owners: int) -> dict[GroupPlan, KeyRequests]:
    """On several devices, every mapped group is sharded."""
    askers, each = inputs.steps * inputs.devices, inputs.keys.items()
    requests = {group: KeyRequests(group, keys.between(0, askers), owners) for group, (keys,) in each}
    needs = {group.exchange_axis: own.sizes.ravel().tolist() for group, own in requests.items()}
    fit(inputs, needs, inputs.devices * owners)
    return requests


def _receive(inputs: HostInputs, group: GroupPlan, messages: Sequence[Message]) -> None:
    """Each of this worker's devices numbers the distinct keys that it is asked for."""
    devices, asked = inputs.devices, []
    for message in messages:
        keys = Keys(*(message[f"{group.name}/{field}"] for field in Keys._fields))
        asked.append(KeysByStep(keys, np.append(0, message[f"{group.name}/sizes"].cumsum())))
    shape = (devices, inputs.steps, len(messages) * devices, inputs.capacities[group.exchange_axis])
    places, inputs.keys[group] = np.full(shape, -1, np.int32), []
    for owner, by_step in enumerate(places):
        distinct, edges = [], [0]
        for step, own in enumerate(by_step):
            pairs = [(step * devices + asker) * devices + owner for asker in range(devices)]
            keys_asked = [each.between(pair, pair + 1).keys for each in asked for pair in pairs]
            distinct.append(number_keys(list(zip(keys_asked, own, strict=True))))
            own[own >= 0] += edges[-1]
            edges.append(edges[-1] + distinct[-1].size)
        inputs.keys[group].append(KeysByStep(Keys.concat(distinct), np.array(edges)))
    inputs.requested[group] = places.reshape(devices, inputs.steps, -1)


class Exchange:
    """One window's exchanges. Several workers have windows of one step, and make each exchange only once,
    even if they then fill the window again with more room."""

    def __init__(self, plan: StepPlan, workers: ProcessGroup) -> None:
        self._plan, self._workers = plan, workers
        self._messages: list[Message] = []
        self._needs: list[Message] = []

    def _header(
        self, inputs: HostInputs, parts: Sequence[tuple[HostBlock, int, int]], unique: UniqueRows
    ) -> Message:
        """What every other worker needs of this one."""
        plan, (host, start, _), stop = self._plan, parts[0], parts[-1][2]
        message: Message = {"capacities": inputs.capacities, "counts": inputs.counts}
        for name in plan.reported:
            type = plan.graph.types[name]
            if name not in plan.outputs:
                message[f"values/{name}"] = host.values[name][slice(*host.rows(type, start, stop))]
            if type.sequence:
                message[f"lengths/{name}"] = np.diff(host.offsets[type.sequence][start : stop + 1])
        return message | {group.name: rows for group, (rows,) in unique.items()}

    def share(
        self,
        inputs: HostInputs,
        parts: Sequence[tuple[HostBlock, int, int]],
        requests: Mapping[GroupPlan, KeyRequests],
        unique: UniqueRows,
    ) -> None:
        """Send keys to their owners, and make the counts and the `unique` rows those of all workers."""
        workers, devices = self._workers, inputs.devices
        if workers.count == 1 or not self._messages:
            header = self._header(inputs, parts, unique) if workers.count > 1 else {}
            outgoing = [dict(header) for _ in range(workers.count)]
            for worker, message in enumerate(outgoing):
                for own in requests.values():
                    message |= own.addressed_to(range(worker * devices, (worker + 1) * devices))
            self._messages = workers.exchange("taking a step", outgoing)
        if workers.count > 1:
            self._agree(inputs, unique)
        for group, own in requests.items():
            own.point_bags(inputs)
            _receive(inputs, group, self._messages)

    def _agree(self, inputs: HostInputs, unique: UniqueRows) -> None:
        messages = inputs.headers = self._messages
        sizes = [inputs.capacities, *(each["capacities"] for each in messages)]
        agreed = {axis: max(each.get(axis, 0) for each in sizes) for axis in inputs.capacities}
        if agreed != inputs.capacities:  # another worker's batch needs more room
            raise Outgrown(agreed)
        inputs.counts = np.concatenate([each["counts"] for each in messages], 1)
        for group in unique:  # every copy of a replicated group is updated in all the rows that any reads
            everyones = [each[group.name] for each in messages]
            union, places = unique_rows(np.concatenate(everyones))
            own = np.append(places[sum(map(len, everyones[: self._workers.index])) :], 0)
            for name in (pull.input("positions") for pull in group.differentiated):
                inputs.packed.arrays[name][:] = own.take(inputs.packed.arrays[name])
            unique[group] = [union]

    def largest(self, needs: dict[str, list[int]]) -> dict[str, list[int]]:
        """The most room that any worker needs."""
        if self._workers.count == 1:
            return needs
        self._needs = self._needs or self._workers.gather("taking a step", needs)
        return {axis: max(each[axis] for each in self._needs) for axis in needs}
