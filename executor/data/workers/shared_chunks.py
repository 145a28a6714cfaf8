"""Lets workers that read the same files take turns to parse chunks, and tell each other what each held."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from slotgraph.executor.data.columns import Origin
from slotgraph.executor.data.files.chunks import BadLines
from slotgraph.executor.distributed.process_group import Message, ProcessGroup
from slotgraph.executor.system.prefetch import read_ahead
from slotgraph.graph.errors import DataError

_CHUNKS_AT_ONCE = 4  # for each worker

Place = tuple[int, int, int]  # a chunk's file number, offset and line
Results = Generator[tuple[Place, Any], None, None]


@dataclass(frozen=True)
class HeldChunk:
    """A chunk's size and origin, which all workers know. Only the worker `holder` has its `examples`."""

    holder: int
    size: int
    nbytes: int  # of the whole chunk
    origin: Origin
    examples: Any = None

    def slice(self, start: int, stop: int) -> "HeldChunk":
        if (start, stop := min(stop, self.size)) == (0, self.size):
            return self
        examples = self.examples and self.examples.slice(start, stop)
        return replace(self, size=stop - start, origin=self.origin.slice(start, stop), examples=examples)


def _described(number: int, examples: Any, bad: BadLines) -> Message:
    origin, first_bad = examples.origin, bad.first and (int(bad.first[0]), bad.first[1])
    about = [int(examples.size), int(examples.nbytes), int(bad.count), first_bad, origin.prefixes]
    return {f"{number}": about} | {
        f"{number}/{key}": getattr(origin, key) for key in ("rows", "files", "lines")
    }


def _held(number: int, holder: int, message: Message, examples: Any) -> tuple[HeldChunk, BadLines]:
    size, nbytes, bad_count, first_bad, prefixes = message[f"{number}"]
    origin = Origin(tuple(prefixes), *(message[f"{number}/{key}"] for key in ("rows", "files", "lines")))
    return HeldChunk(holder, size, nbytes, origin, examples), BadLines(
        bad_count, first_bad and tuple(first_bad)
    )


def shared_chunks(workers: ProcessGroup, results: Results) -> Results:
    """Yields every worker's chunks as `HeldChunk`s, in order.

    `results` are this worker's, with None for the others' chunks. One worker's DataError is raised on all of
    them, after the chunks before it.
    """
    count = _CHUNKS_AT_ONCE * workers.count
    with closing(read_ahead(results, count)) as ahead:
        while True:
            own, message = list[tuple[Place, Any]](), Message(failure=None)
            try:
                for place, result in islice(ahead, count):
                    message |= _described(len(own), *result) if result else {}
                    own.append((place, result))
            except DataError as error:
                message["failure"] = str(error)
            everyones = workers.gather("parsing files", message | {"places": [place for place, _ in own]})
            for number in range(count):
                for each in everyones:
                    if len(each["places"]) == number and each["failure"]:
                        raise DataError(each["failure"])
                places = {tuple(*each["places"][number : number + 1]) for each in everyones}
                if places == {()}:
                    return
                holders = [worker for worker, each in enumerate(everyones) if f"{number}" in each]
                if len(places) > 1 or len(holders) != 1:
                    raise DataError(
                        "the workers find different text in the same files; has one been changed?"
                    )
                place, result = own[number]
                yield place, _held(number, holders[0], everyones[holders[0]], result and result[0])
