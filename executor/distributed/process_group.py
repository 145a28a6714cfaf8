"""The processes of a job, as the host code sees them. A process on its own is a job of one."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, Protocol
from weakref import WeakValueDictionary

Message = dict[str, Any]  # arrays and JSON data


class Answerer(Protocol):
    """Something that other workers can ask questions of, such as a table's shards."""

    def answer(self, question: Message) -> Message: ...


class ProcessGroup:
    """A job's workers. Every one makes the same exchanges in the same order, from its main thread.

    A `topic` says what a worker is doing, so that those that are out of step get an error.
    """

    count, index = 1, 0

    def __init__(self) -> None:
        self.answerers: WeakValueDictionary[str, Answerer] = WeakValueDictionary()

    def exchange(self, topic: str, messages: Sequence[Message]) -> list[Message]:
        """Send each worker its message, and get one from each."""
        return list(messages)

    def gather(self, topic: str, message: Message) -> list[Message]:
        return self.exchange(topic, [message] * self.count)

    def among(self, members: tuple[int, ...]) -> "ProcessGroup":
        """A group of these workers alone, which the others know nothing of. Its members all call this."""
        return self

    def send_ahead(self, words: int, fill: Callable[[Any], None]) -> Callable[[], list[Any]]:
        """Begin to send the others the floats that `fill` writes. The result waits for everyone's."""
        raise TypeError("a process on its own has nobody to send to")

    def post(self, topic: str, to: int, message: Message) -> None:
        """Leave one worker a message, from any thread."""
        raise TypeError("a process on its own has nobody to send to")

    def collect(self, topic: str, sender: int) -> Message:
        """Wait for what that worker posts."""
        raise TypeError("a process on its own has nobody to hear from")

    def ask(self, answerer: Answerer, name: str, question: Message) -> list[Message]:
        """Each worker's answer. One worker may ask alone: the others answer at their next exchange."""
        return [answerer.answer(question)]

    def once(self, key: str, action: Callable[[], None], *, by_first: bool = False) -> None:
        """Of the workers that call this with one key, one acts and the rest wait for it."""
        action()


class Replicas(ProcessGroup):
    """The workers of one pipeline stage. All stages make the same exchanges, so each is one of the job's.

    That keeps every worker within reach of one that asks a question.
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
    """Log what every worker would say, from the first alone. Python shows warnings without any setup."""
    if _current.index == 0:
        logging.getLogger("slotgraph").log(level, message)


def set_workers(workers: ProcessGroup) -> None:
    global _current
    _current = workers


# A worker may load or fit for hours while the others wait. A dead one is noticed by other means.
PATIENCE_SECONDS = 7 * 24 * 3600
