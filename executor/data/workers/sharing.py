"""Shares the data among the workers of a job, and keeps them in step until the last has run out.

Batches that are the same on every worker are one global batch, of which each takes a slice. Batches that
differ are each worker's share of it. So no example is ever dropped or used twice.
"""

import contextlib
import functools
from collections import Counter, deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from itertools import islice, pairwise
from typing import Any

from slotgraph.executor.data.columns import Batch, BatchSource, Block, Share, checksum_of
from slotgraph.executor.data.datasets.pass_hooks import active_observer, end_passes, observer_for_pass
from slotgraph.executor.data.records import Layout
from slotgraph.executor.data.workers.file_shards import FileShards, StreamedFiles
from slotgraph.executor.data.workers.spread_examples import HeldExamples, spread_batches
from slotgraph.executor.distributed.partition import even_edges
from slotgraph.executor.distributed.process_group import Message, ProcessGroup, current_workers
from slotgraph.executor.system.prefetch import read_ahead
from slotgraph.graph.errors import DataError, ProgramError

Batches = Generator[Batch, None, None]
_BATCHES_AHEAD = 8
_MOST_BATCHES, _MOST_EXAMPLES = 32, 1 << 15  # that the workers agree on at once
_OF_OWN_DATA = ("files", "examples", "checksum")


def _described(batch: Batch, *, known_share: bool) -> Message:
    checksum = None if known_share else checksum_of(batch.block.slice(batch.start, batch.stop))
    return {"size": batch.size, "checksum": checksum, "cursor": batch.cursor}


def _even_share(workers: ProcessGroup, size: int) -> Share:
    edges = even_edges(0, size, workers.count)
    return Share(edges[workers.index], edges[workers.index + 1], tuple(b - a for a, b in pairwise(edges)))


def _changed(batches: Batches, change: Callable[[Batch], Batch]) -> Batches:
    with contextlib.closing(batches):
        yield from map(change, batches)


def _with_share(workers: ProcessGroup, batch: Batch, everyones: Sequence[Message]) -> Batch:
    sizes, cursors = ([each[key] for each in everyones] for key in ("size", "cursor"))
    checksum = everyones[0]["checksum"]
    are_equal = checksum is not None and all(
        (each["size"], each["checksum"]) == (batch.size, checksum) for each in everyones
    )
    share = _even_share(workers, batch.size) if are_equal else Share(0, batch.size, tuple(sizes))
    cursor = cursors[0] if all(each == cursors[0] for each in cursors) else {"workers": cursors}
    return replace(batch, cursor=cursor, share=share)


def _agreed(
    workers: ProcessGroup, batches: Sequence[Batch], after: Batch | None, *, known_shares: bool
) -> list[Batch]:
    """Returns as many batches as all the workers have ready, each with its share of the global batch.

    A worker that has run out of data passes the empty batch `after`, and repeats it to stay in step.
    """
    fields = next((Layout.like(batch.block).to_json() for batch in batches if batch.block.columns), [])
    own = {
        "batches": [_described(batch, known_share=known_shares) for batch in batches],
        "after": None if after is None else _described(after, known_share=True),
        "fields": fields,
    }
    everyones = workers.gather("reading a batch", own)
    counts = [len(each["batches"]) for each in everyones]
    going_on = (count for count, each in zip(counts, everyones, strict=True) if not each["after"])
    fields, agreed = next((each["fields"] for each in everyones if each["fields"]), []), []
    for at in range(min(going_on, default=max(counts))):
        batch = batches[at] if at < len(batches) else after
        assert batch is not None
        if fields and not batch.block.columns:
            batch = Batch(Layout.from_json(fields).no_examples(), 0, 0)
        theirs = [each["batches"][at] if at < len(each["batches"]) else each["after"] for each in everyones]
        agreed.append(_with_share(workers, batch, theirs))
    return agreed


def shared_batch(workers: ProcessGroup, batch: Batch) -> Batch:
    return _agreed(workers, [batch], None, known_shares=False)[0]


def _agreed_runs(
    workers: ProcessGroup, batches: Batches, cursor: Any, longest: int, *, known_shares: bool
) -> Generator[list[Batch], None, None]:
    """Yields runs of batches that all the workers have agreed on.

    An error in reading is raised only after the batches before it have been yielded.
    """
    waiting: list[Batch] = []
    failure = None
    with contextlib.closing(batches):
        while True:
            try:
                for batch in islice(batches, longest - len(waiting)):
                    waiting.append(batch)
                    cursor = batch.cursor
            except Exception as error:
                failure = error
            if failure and not waiting:
                raise failure
            after = None if failure or len(waiting) == longest else Batch(Block({}, 0), 0, 0, cursor)
            run = _agreed(workers, waiting, after, known_shares=known_shares)
            if not run:
                return
            del waiting[: len(run)]
            yield [batch for batch in run if batch.share and sum(batch.share.sizes)]


def _merged(fingerprints: list[dict[str, Any]]) -> dict[str, Any]:
    """Merges the workers' fingerprints into that of one process with all their files, in order."""
    first = fingerprints[0]
    for worker, theirs in enumerate(fingerprints):
        for key in first:
            if key not in _OF_OWN_DATA and theirs.get(key) != first[key]:
                raise ProgramError(
                    f"the workers read their data differently: {key} is {first[key]!r} on worker 0, "
                    f"and {theirs.get(key)!r} on worker {worker}"
                )
    readers = Counter(
        file for each in fingerprints for file in dict.fromkeys(map(tuple, each.get("files", [])))
    )
    for (path, *_), count in readers.most_common(1):
        if count > 1:
            raise DataError(
                f"{count} workers were given {path}, but their lists of files differ; give every worker the "
                "same list in the same order, or each its own with fleet.util.get_file_shard"
            )
    merged = first | {"files": [file for each in fingerprints for file in each.get("files", [])]}
    if "examples" in first:
        merged["examples"] = sum(each["examples"] for each in fingerprints)
    if any("checksum" in each for each in fingerprints):
        merged["checksum"] = [each.get("checksum") for each in fingerprints]
    return merged


class SharedSource:
    """Wraps a dataset or a loader to share its batches among a job's workers.

    While `exchanges` is true, only the main thread may use it.
    """

    def __init__(
        self,
        source: BatchSource,
        workers: ProcessGroup,
        begin: Callable[[Any], Batches] | None = None,
        *,
        whole_batches: bool = True,
        own_share: bool = False,
    ) -> None:
        """Compares the workers' fingerprints, to learn whether they read the same data.

        With `whole_batches`, a batch keeps the other workers' examples too, unless `own_share` is set.
        """
        self.source, self._workers, self._begin = source, workers, begin or source.batches
        self._reads_ahead = begin is None  # a loop that the user drives does its own reading ahead
        self._interrupt = getattr(source, "interrupt", None)
        self.features, self.batch_size = getattr(source, "features", None), source.batch_size
        self.is_live = getattr(source, "is_live", False)
        if self.is_live and workers.count > 1:
            raise DataError(
                "standard input or a topic cannot be shared among several workers; give them files"
            )
        self.agreed: deque[Batch] = deque()  # the next batches, which need no further exchange among workers
        self._apart: list[dict[str, Any]] = []  # each worker's fingerprint, if they differ
        self.exchanges, self.own_share = workers.count > 1, own_share
        if workers.count > 1:
            everyones = workers.gather("beginning a pass", source.fingerprint() | {"whole": whole_batches})
            wishes = [each.pop("whole") for each in everyones]
            self._whole_batches = any(wishes) and not own_share
            self._apart = everyones if any(each != everyones[0] for each in everyones) else []
            self.fingerprint()

    def fingerprint(self) -> dict[str, Any]:
        return _merged(self._apart) if self._apart else self.source.fingerprint()

    def interrupt(self) -> None:
        if self._interrupt:
            self._interrupt()

    def _in_step(self, batches: Batches, cursor: Any, *, known_shares: bool) -> Batches:
        longest = min(-(-_MOST_EXAMPLES // (self.batch_size or 1)), _MOST_BATCHES) if self._reads_ahead else 1
        return self._in_runs(_agreed_runs(self._workers, batches, cursor, longest, known_shares=known_shares))

    def _in_runs(self, runs: Generator[list[Batch], None, None]) -> Batches:
        with contextlib.closing(runs):
            for run in runs:
                self.agreed = deque(run)
                while self.agreed:
                    yield self.agreed.popleft()
        if not self._reads_ahead:
            end_passes()

    def batches(self, cursor: Any = None) -> Batches:
        batches = self._batches(cursor)
        return _changed(batches, Batch.own_share) if self.own_share else batches

    def _batches(self, cursor: Any) -> Batches:
        source, workers = self.source, self._workers
        if isinstance(source, HeldExamples) and self._apart:
            sizes = [each["examples"] for each in self._apart]
            return self._in_step(spread_batches(source, workers, sizes, cursor), cursor, known_shares=True)
        cursors = cursor["workers"] if cursor and "workers" in cursor else None
        in_shards = any(each and "lanes" in each for each in cursors or [cursor])
        are_equal = getattr(source, "is_repeatable", False) and not (self._apart or in_shards or cursors)
        if are_equal and workers.count > 1 and self._reads_ahead:
            if isinstance(source, StreamedFiles):
                return self._in_runs(source.shared_runs(workers, cursor, whole=self._whole_batches))
            self.exchanges, share_of = False, functools.cache(functools.partial(_even_share, workers))
            return _changed(self._begin(cursor), lambda batch: replace(batch, share=share_of(batch.size)))
        if isinstance(source, StreamedFiles) and (self._apart or in_shards):
            files = [path for path, *_ in self.fingerprint()["files"]]
            shards = FileShards(
                source, workers, files, [len(each["files"]) for each in self._apart], cursors or [cursor]
            )
            batches, cursor = shards.batches(), shards.cursor()
            self._interrupt, in_shards = shards.interrupt, True
        elif cursors and len(cursors) != workers.count:
            raise ProgramError(
                f"cannot resume in this pass: each of {len(cursors)} workers was reading data of its own, "
                f"which only they can go on with, and there are now {workers.count}"
            )
        else:
            cursor = cursors[workers.index] if cursors else cursor
            batches = self._begin(cursor)
        if workers.count == 1:
            return batches
        ahead = read_ahead(batches, _BATCHES_AHEAD, self.interrupt) if self._reads_ahead else batches
        return self._in_step(ahead, cursor, known_shares=in_shards)


def followed(
    source: BatchSource, begin: Callable[[Any], Generator[Batch, None, None]]
) -> Generator[Batch, None, None]:
    """Returns the batches of a pass that the user's own loop drives, observed by any checkpointed loop.

    `begin` is called, with the cursor to resume from, only when the first batch is asked for.
    """
    lasting = active_observer.get() is None

    def batches() -> Generator[Batch, None, None]:
        observer, shared = observer_for_pass(), SharedSource(source, current_workers(), begin)
        yield from shared.batches() if observer is None else observer.follow(shared, lasting=lasting)

    return batches()
