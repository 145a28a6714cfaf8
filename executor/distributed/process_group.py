"""The processes of a job, as the host code sees them. A process on its own is a job of one."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, Protocol
from weakref import WeakValueDictionary

Message = dict[str, Any]  # arrays and JSON data


class Answerer(Protocol):
    """An object that answers other workers' questions, such as a table's shards."""

    def answer(self, question: Message) -> Message: ...


class ProcessGroup:
    """A job's workers. Every one makes the same exchanges in the same order, from its main thread.

    A `topic` says what a worker is doing, so that those that are out of step get an error.
    """

    count, index = 1, 0

    def __init__(self) -> None:
        self.answerers: WeakValueDictionary[str, Answerer] = WeakValueDictionary()

    def exchange(self, topic: str, messages: Sequence[Message]) -> list[Message]:
        """Sends each worker its message, and returns the one from each."""
        return list(messages)

    def gather(self, topic: str, message: Message) -> list[Message]:
        return self.exchange(topic, [message] * self.count)

    def among(self, members: tuple[int, ...]) -> "ProcessGroup":
        """Returns a subgroup of these workers. Only its members call this, and all of them must."""
        return self

    def send_ahead(self, words: int, fill: Callable[[Any], None]) -> Callable[[], list[Any]]:
        """Starts to send the other workers the floats that `fill` writes.

        Returns a function that waits for the transfer, and returns every worker's floats.
        """
        raise TypeError("a process on its own has nobody to send to")

    def post(self, topic: str, to: int, message: Message) -> None:
        """Leaves a message for one worker. Any thread may call it."""
        raise TypeError("a process on its own has nobody to send to")

    def collect(self, topic: str, sender: int) -> Message:
        """Waits for the message that `sender` posts, and returns it."""
        raise TypeError("a process on its own has nobody to hear from")

    def ask(self, answerer: Answerer, name: str, question: Message) -> list[Message]:
        """Returns each worker's answer. One worker may ask alone: the rest answer at their next exchange."""
        return [answerer.answer(question)]

    def once(self, key: str, action: Callable[[], None], *, by_first: bool = False) -> None:
        """Runs `action` on one of the workers that call this with the same key. The rest wait for it."""
        action()


class Replicas(ProcessGroup):
    """The workers of one pipeline stage.

    All stages make the same exchanges, so each exchange is made as part of one among all the job's workers.
    That lets a question from one worker reach all the others.
    """

    def __init__(self, job: ProcessGroup, count: int) -> None:
        super().__init__()
        self._job, self.count, self.index = job, count, job.index % count

    def exchange(self, topic: str, messages: Sequence[Message]) -> list[Message]:
        first = self._job.index - self.index
        own, to_all = slice(first, first + self.count), [dict[str, Any]()] * self._job.count
        to_all[own] = messages
        return self._job.exchange(topic, to_all)[own]


ALONE = ProcessGroup()
_current = ALONE


def current_workers() -> ProcessGroup:
    return _current


def notice(message: str, level: int = logging.WARNING) -> None:
    """Logs a message on the first worker only. It is a warning by default, which Python shows unasked."""
    if _current.index == 0:
        logging.getLogger("slotgraph").log(level, message)


def set_workers(workers: ProcessGroup) -> None:
    global _current
    _current = workers


# A worker may load or fit for hours while the others wait. A dead one is noticed by other means.
PATIENCE_SECONDS = 7 * 24 * 3600
