"""Exchanges between the hosts of a job. They are XLA collectives, over one device of each."""

import contextlib
import functools
import json
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from slotgraph.executor.distributed.process_group import PATIENCE_SECONDS, Answerer, Message, ProcessGroup
from slotgraph.executor.distributed.transfers import Transfers
from slotgraph.executor.system import jax_private
from slotgraph.executor.system.interrupts import result_of
from slotgraph.executor.system.pages import aligned_array
from slotgraph.graph.errors import ProgramError, SlotgraphError, StorageError

_FIRST_BYTES, _MOST_BYTES = 4 << 10, 4 << 20  # for each peer, in one collective
_ASKING, _WAITING = "asking", "waiting for worker 0 to save"


class WorkerError(SlotgraphError):
    """Another worker of the job has stopped."""


def lost_worker(error: Exception) -> WorkerError:
    return WorkerError(
        f"another worker has stopped, or cannot be reached: {str(error).splitlines()[0][:200]}"
    )


@contextlib.contextmanager
def noticing_lost_workers() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        raise lost_worker(error) from None


def _all_to_all(devices: tuple[Any, ...]) -> tuple[NamedSharding, Any]:
    mesh, spec = jax.sharding.Mesh(devices, "peers"), PartitionSpec("peers")
    swap = functools.partial(jax.lax.all_to_all, axis_name="peers", split_axis=0, concat_axis=0)
    return NamedSharding(mesh, spec), jax.jit(jax.shard_map(swap, mesh=mesh, in_specs=spec, out_specs=spec))


@functools.cache
def connect(devices: tuple[Any, ...]) -> None:
    """The first collective among these devices. Gloo announces it on stdout, which is for results."""
    sharding, swap = _all_to_all(devices)
    sys.stdout.flush()
    with open(os.devnull, "w") as nowhere, os.fdopen(os.dup(1), "w") as stdout:
        os.dup2(nowhere.fileno(), 1)
        try:
            zeros = np.zeros(len(devices) ** 2, np.uint8)
            with noticing_lost_workers():
                swap(
                    jax.make_array_from_callback(zeros.shape, sharding, zeros.__getitem__)
                ).block_until_ready()
        finally:
            os.dup2(stdout.fileno(), 1)


def encode(message: Message) -> bytes:
    arrays = {key: np.asarray(value, order="C") for key, value in message.items() if hasattr(value, "dtype")}
    plain = {key: value for key, value in message.items() if key not in arrays}
    head = json.dumps([plain, [(key, array.dtype.str, array.shape) for key, array in arrays.items()]])
    return b"".join([head.encode(), b"\n", *(array.ravel().view(np.uint8).data for array in arrays.values())])


def decode(data: bytes) -> Message:
    at = data.index(b"\n") + 1
    message, arrays = json.loads(data[:at])
    for key, dtype, shape in arrays:
        message[key] = np.ndarray(shape, dtype, data, at).copy()
        at += message[key].nbytes
    return message


class DistributedGroup(ProcessGroup):
    """A process group of several workers, which exchange messages through all-to-all collectives."""

    def __init__(self, processes: Sequence[int], own: int) -> None:
        super().__init__()
        self._processes, self.count, self.index = processes, len(processes), processes.index(own)
        self._groups: dict[tuple[int, ...], DistributedGroup] = {}
        self._actors: dict[str, int] = {}  # who is doing what, for `once`
        self._outcomes: dict[str, list[str | None]] = defaultdict(list)  # since all were last in step

    @functools.cached_property
    def _devices(self) -> tuple[Any, ...]:
        return tuple(jax.local_devices(process)[0] for process in self._processes)

    @functools.cached_property
    def _transfers(self) -> Transfers:
        return Transfers(self._devices, self.index)

    @functools.cached_property
    def _collective(self) -> tuple[NamedSharding, Any]:
        if self.count == jax.process_count():  # Gloo gives up on a peer that is half a minute late
            with noticing_lost_workers():
                jax_private.wait_for_all_processes("slotgraph", 1000 * PATIENCE_SECONDS)
        connect(self._devices)
        return _all_to_all(self._devices)

    def among(self, members: tuple[int, ...]) -> ProcessGroup:
        """Call it soon after an exchange of all the workers, as it connects them."""
        if len(members) < self.count and members not in self._groups:
            group = DistributedGroup([self._processes[at] for at in members], self._processes[self.index])
            connect(group._devices)
            self._groups[members] = group
        return self._groups.get(members, self)

    def _finish_transfer(self) -> None:
        """Collectives must come in the same order on every worker."""
        with noticing_lost_workers():
            if self._transfers.latest:
                result_of(self._transfers.latest)

    def send_ahead(self, words: int, fill: Callable[[np.ndarray], None]) -> Callable[[], list[np.ndarray]]:
        def wait() -> list[np.ndarray]:
            self._finish_transfer()
            return self._transfers.arrived()

        self._finish_transfer()
        fill(self._transfers.room(words))
        self._transfers.start()
        return wait

    def _swap(self, pieces: Sequence[np.ndarray], size: int) -> np.ndarray:
        sent = aligned_array((self.count, size), np.uint8, np.zeros)
        for row, piece in zip(sent, pieces, strict=True):
            row[: len(piece)] = piece
        sharding, swap = self._collective
        self._finish_transfer()
        own = jax.device_put(sent, jax.local_devices()[0])
        with noticing_lost_workers():
            swapped = swap(jax.make_array_from_single_device_arrays((self.count**2, size), sharding, [own]))
            return np.asarray(swapped.addressable_data(0))

    def _round(self, messages: Sequence[Message]) -> list[Message]:
        """The first collective has a fixed size, and tells everyone how much more there is."""
        encoded = {id(message): encode(message) for message in {id(each): each for each in messages}.values()}
        bodies = [
            np.frombuffer(b"" if at == self.index else encoded[id(each)], np.uint8)
            for at, each in enumerate(messages)
        ]
        longest, room = max(map(len, bodies)), _FIRST_BYTES - 16
        heads = [
            np.append(np.array([len(body), longest], "<i8").view(np.uint8), body[:room]) for body in bodies
        ]
        first = self._swap(heads, _FIRST_BYTES)
        (lengths, longests), got = first[:, :16].copy().view("<i8").T, [first[:, 16:]]
        for at in range(room, longests.max(), _MOST_BYTES):
            size = min(1 << int(longests.max() - at - 1).bit_length(), _MOST_BYTES)
            got.append(self._swap([body[at : at + size] for body in bodies], size))
        return [
            decode(
                encoded[id(messages[at])]
                if at == self.index
                else b"".join(each[at, :length].data for each in got)
            )
            for at, length in enumerate(lengths)
        ]

    def _answer(self, worker: int, question: Message) -> Message:
        if "@begin" in question:
            self._actors.setdefault(question["@begin"], worker)
        elif "@end" in question:
            del self._actors[question["@end"]]
            self._outcomes[question["@end"]].append(question["failure"])
        elif answerer := self.answerers.get(question["@of"]):
            return answerer.answer(question)
        return {"@absent": True}

    def _all_to_all_with_answers(
        self, topic: str, messages: Sequence[Message]
    ) -> tuple[list[Message], list[Message] | None]:
        """What the others brought and, if any of them asked something, the answers."""
        tagged = {id(message): message | {"@topic": topic} for message in messages}
        got = self._round([tagged[id(message)] for message in messages])
        if all(each["@topic"] != _ASKING for each in got):
            return got, None
        answers = [self._answer(at, each) if each["@topic"] == _ASKING else {} for at, each in enumerate(got)]
        return got, self._round(answers)

    def exchange(self, topic: str, messages: Sequence[Message]) -> list[Message]:
        got, answers = self._all_to_all_with_answers(topic, messages)
        while answers is not None:
            got, answers = self._all_to_all_with_answers(topic, messages)
        self._outcomes.clear()
        for other, theirs in enumerate([each.pop("@topic") for each in got]):
            if theirs != topic:
                raise ProgramError(
                    f"the workers are out of step: worker {self.index} is {topic}, but worker {other} is "
                    f"{theirs}. All workers must run the same programs and passes, in the same order"
                )
        return got

    def post(self, topic: str, to: int, message: Message) -> None:
        with noticing_lost_workers():
            jax_private.post(f"slotgraph/{topic}/{self.index}/{to}", encode(message))

    def collect(self, topic: str, sender: int) -> Message:
        with noticing_lost_workers():
            return decode(
                jax_private.collect(f"slotgraph/{topic}/{sender}/{self.index}", 1000 * PATIENCE_SECONDS)
            )

    def _ask(self, question: Message) -> list[Message]:
        return self._all_to_all_with_answers(_ASKING, [question] * self.count)[1] or []

    def ask(self, answerer: Answerer, name: str, question: Message) -> list[Message]:
        answers = self._ask(question | {"@of": name})
        for worker in (worker for worker, answer in enumerate(answers) if "@absent" in answer):
            raise ProgramError(f"worker {worker} has no shard of this table; run the program on every worker")
        return answers

    def _wait_for(self, key: str) -> None:
        while key in self._actors or not self._outcomes[key]:
            if self._all_to_all_with_answers(_WAITING, [{}] * self.count)[1] is None:
                raise ProgramError(
                    f"worker {self.index} would save to {key}, but worker 0 writes all saved state, "
                    "and isn't saving there; call it on worker 0, or on all workers with one path"
                )
        if failure := self._outcomes[key].pop():
            raise StorageError(failure)

    def once(self, key: str, action: Callable[[], None], *, by_first: bool = False) -> None:
        if key not in self._actors and not (by_first and self.index):
            self._outcomes[key].clear()
            self._ask({"@begin": key})
        if self._actors.get(key) != self.index:
            return self._wait_for(key)
        try:
            action()
        except WorkerError:
            raise
        except Exception as error:
            self._ask({"@end": key, "failure": f"worker {self.index}: {error}"})
            raise
        self._ask({"@end": key, "failure": None})
