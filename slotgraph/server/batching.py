"""Answers waiting requests in batches. None is delayed to fill one: a batch is whatever has queued up."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from slotgraph.executor.data.columns import slice_column
from slotgraph.executor.serving.version import Version
from slotgraph.server.settings import Refusal

_BATCH_ROWS = 1024
_FEW_ROWS = 64  # scoring these takes less time than handing them to another thread and back
_FEW_BYTES = 64 << 10  # likewise
_BATCH_BYTES = 1 << 20
_WAITING_BYTES = 64 << 20


class Work(NamedTuple):
    """One request: either rows to score, which may be batched with others, or a call that runs alone."""

    size: int
    rows: list[dict[str, Any]] | None = None
    call: Callable[[Version], Any] | None = None
    body_bytes: int = 0


def _alone(version: Version, work: Work) -> Any:
    try:
        return work.call(version) if work.call else version.model.predict(work.rows)
    except Exception as error:  # it is raised in the request that it belongs to
        return error


def _together(version: Version, batch: Sequence[Work]) -> list[Any]:
    if len(batch) == 1 or version.model.mixes_examples:
        return [_alone(version, work) for work in batch]
    outputs = _alone(version, Work(0, [row for work in batch for row in work.rows or ()]))
    if isinstance(outputs, Exception):
        half = len(batch) // 2
        return _together(version, batch[:half]) + _together(version, batch[half:])
    answers, start = [], 0
    for work in batch:
        answers.append(
            {name: slice_column(output, start, start + work.size) for name, output in outputs.items()}
        )
        start += work.size
    return answers


class Batcher:
    """Runs one batch at a time, each wholly on the version that is current when it starts."""

    def __init__(
        self, current: Callable[[], Version], most_waiting: int, observe: Callable[[int], None]
    ) -> None:
        """`observe` is called with each batch's number of rows."""
        self._current, self._most_waiting, self._observe = current, most_waiting, observe
        self._waiting: deque[tuple[Work, asyncio.Future[tuple[Version, Any]]]] = deque()
        self._waiting_bytes = 0
        self._running: asyncio.Task[None] | None = None
        self._thread = ThreadPoolExecutor(1, "slotgraph-scoring")

    def check_room(self) -> None:
        if len(self._waiting) >= self._most_waiting:
            raise Refusal(
                503, f"{self._most_waiting:,} requests are waiting already (--max-queue); try again"
            )
        if self._waiting_bytes >= _WAITING_BYTES:
            raise Refusal(503, f"{_WAITING_BYTES >> 20} MiB of requests are waiting already; try again")

    async def answer(self, work: Work) -> tuple[Version, Any]:
        self.check_room()
        future = asyncio.get_running_loop().create_future()
        self._waiting.append((work, future))
        self._waiting_bytes += work.body_bytes
        self._running = self._running or asyncio.create_task(self._run())
        version, answer = await future
        if isinstance(answer, Exception):
            raise answer
        return version, answer

    def _take(self) -> tuple[Sequence[Work], Sequence[asyncio.Future[tuple[Version, Any]]], int]:
        taken = [self._waiting.popleft()]
        rows, body_bytes = taken[0][0].size, taken[0][0].body_bytes
        while (
            self._waiting
            and taken[0][0].rows
            and (work := self._waiting[0][0]).rows
            and rows + work.size <= _BATCH_ROWS
            and body_bytes + work.body_bytes <= _BATCH_BYTES
        ):
            taken.append(self._waiting.popleft())
            rows += work.size
            body_bytes += work.body_bytes
        self._waiting_bytes -= body_bytes
        batch, futures = zip(*taken, strict=True)
        return batch, futures, rows

    async def _run(self) -> None:
        while self._waiting:
            (batch, futures, rows), version = self._take(), self._current()
            if rows <= _FEW_ROWS and batch[0].rows and sum(work.body_bytes for work in batch) <= _FEW_BYTES:
                answers = _together(version, batch)
            else:
                answers = await asyncio.wrap_future(self._thread.submit(_together, version, batch))
            self._observe(rows)
            for future, answer in zip(futures, answers, strict=True):
                if not future.cancelled():
                    future.set_result((version, answer))
            if self._waiting:
                await asyncio.sleep(0)  # so that these answers go out first
        self._running = None
