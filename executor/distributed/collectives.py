"""Exchanges messages between the workers of a job, through XLA collectives over one device of each."""

import contextlib
import functools
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from slotgraph.executor.distributed.messages import Encoded, decode
from slotgraph.executor.distributed.process_group import PATIENCE_SECONDS, Answerer, Message, ProcessGroup
from slotgraph.executor.distributed.transfers import Transfers, all_to_all, ring
from slotgraph.executor.system import jax_private
from slotgraph.executor.system.interrupts import result_of
from slotgraph.graph.errors import ProgramError, SlotgraphError, StorageError

_FIRST_BYTES, _LEAST_BYTES, _MOST_BYTES = 8 << 10, 128 << 10, 1 << 20  # for each peer, in one collective
_LENGTHS = 16  # the bytes that start an exchange: this message's length, and that of its sender's longest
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


@functools.cache
def connect(devices: tuple[Any, ...]) -> None:
    """Runs the first collective among these devices, and hides the notice that Gloo prints on stdout."""
    sys.stdout.flush()
    with open(os.devnull, "w") as nowhere, os.fdopen(os.dup(1), "w") as stdout:
        os.dup2(nowhere.fileno(), 1)
        try:
            with noticing_lost_workers():
                all_to_all(devices, _FIRST_BYTES).run()
        finally:
            os.dup2(stdout.fileno(), 1)


class DistributedGroup(ProcessGroup):
    """A process group of several workers, which exchange messages through all-to-all collectives."""

    def __init__(self, processes: Sequence[int], own: int) -> None:
        super().__init__()
        self._processes, self.count, self.index = processes, len(processes), processes.index(own)
        self._groups: dict[tuple[int, ...], DistributedGroup] = {}
        self._actors: dict[str, int] = {}  # for `once`: the worker that is running each key's action
        # For `once`: each key's failures or None, since the last exchange.
        self._outcomes: dict[str, list[str | None]] = defaultdict(list)

    @functools.cached_property
    def _devices(self) -> tuple[Any, ...]:
        return tuple(jax.local_devices(process)[0] for process in self._processes)

    @functools.cached_property
    def _transfers(self) -> Transfers:
        return Transfers(self._devices, self.index)

    @functools.cached_property
    def _connected(self) -> tuple[Any, ...]:
        if self.count == jax.process_count():  # Gloo gives up on a peer that is half a minute late
            with noticing_lost_workers():
                jax_private.wait_for_all_processes("slotgraph", 1000 * PATIENCE_SECONDS)
        connect(self._devices)
        return self._devices

    def among(self, members: tuple[int, ...]) -> ProcessGroup:
        """Returns the group of these members. It connects them, so call it soon after a full exchange."""
        if len(members) < self.count and members not in self._groups:
            group = DistributedGroup([self._processes[at] for at in members], self._processes[self.index])
            connect(group._devices)
            self._groups[members] = group
        return self._groups.get(members, self)

    def _finish_transfer(self) -> None:
        """Waits for the background transfer, since collectives must run in one order on every worker."""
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

    def _send_heads(self, bodies: Mapping[int, Encoded]) -> tuple[dict[int, np.ndarray], int]:
        """Exchanges the start of each message.

        Returns a buffer for each peer's message, with its start filled in, and the length of the longest
        message that any worker sends.
        """
        swap, got = all_to_all(self._connected, _FIRST_BYTES), {}
        longest = max(body.size for body in bodies.values())
        for peer, body in bodies.items():
            swap.sent[0][peer, :_LENGTHS].view("<i8")[:] = body.size, longest
            body.write(swap.sent[0][peer, _LENGTHS:])
        self._finish_transfer()
        (heads,) = swap.run()
        for peer in bodies:
            length, their_longest = heads[peer, :_LENGTHS].view("<i8").tolist()
            got[peer], longest = np.empty(length, np.uint8), max(longest, their_longest)
            got[peer][: _FIRST_BYTES - _LENGTHS] = heads[peer, _LENGTHS:][:length]
        return got, longest

    def _send_piece(self, bodies: Mapping[int, Encoded], got: Mapping[int, np.ndarray], piece: slice) -> None:
        swap = ring(self._devices, piece.stop - piece.start)
        for shift, room in enumerate(swap.sent, 1):
            bodies[(self.index + shift) % self.count].write(room, piece.start)
        for shift, arrived in enumerate(swap.run(), 1):
            room = got[(self.index - shift) % self.count][piece]
            room[:] = arrived[: len(room)]

    def _round(self, messages: Sequence[Message]) -> list[Message]:
        """Exchanges one message with each worker. A first, fixed-size collective says how much follows."""
        encoded = {key: Encoded(message) for key, message in {id(each): each for each in messages}.items()}
        bodies = {at: encoded[id(each)] for at, each in enumerate(messages) if at != self.index}
        with noticing_lost_workers():
            got, longest = self._send_heads(bodies)
            for start in range(_FIRST_BYTES - _LENGTHS, longest, _MOST_BYTES):
                size = min(max(1 << (longest - start - 1).bit_length(), _LEAST_BYTES), _MOST_BYTES)
                self._send_piece(bodies, got, slice(start, start + size))
        got[self.index] = encoded[id(messages[self.index])].whole()
        return [decode(got[at]) for at in range(self.count)]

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
        """Exchanges messages. Returns those received, and the answers if any worker asked a question."""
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
            jax_private.post(f"slotgraph/{topic}/{self.index}/{to}", Encoded(message).whole().tobytes())

    def collect(self, topic: str, sender: int) -> Message:
        with noticing_lost_workers():
            data = jax_private.collect(f"slotgraph/{topic}/{sender}/{self.index}", 1000 * PATIENCE_SECONDS)
        return decode(np.frombuffer(data, np.uint8).copy())

    def _ask(self, question: Message) -> list[Message]:
        return self._all_to_all_with_answers(_ASKING, [question] * self.count)[1] or []

    def ask(self, answerer: Answerer, name: str, question: Message) -> list[Message]:
        answers = self._ask(question | {"@of": name})
        for worker, answer in enumerate(answers):
            if "@absent" in answer:
                raise ProgramError(
                    f"worker {worker} has no shard of this table; run the program on every worker"
                )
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
