"""Counts keys for vocabularies: exactly, and in bounded memory whatever their cardinality.

Counts beyond a budget move to a scratch file, sorted by a hash of the key. At the end, the same range of
hashes is read from every such run and merged, so only a vocabulary's own keys are ever all in memory. Several
workers each count the chunks that they parsed, and take turns to merge the ranges.
"""

import contextlib
import os
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import IO, NamedTuple

import numpy as np

from slotgraph.executor import native
from slotgraph.executor.data.columns import values_of
from slotgraph.executor.data.features.plan.buffers import Extracted, items_per_row
from slotgraph.executor.data.features.plan.cells import MISSING_KEY
from slotgraph.executor.data.features.spec import IdFeature
from slotgraph.executor.data.records import RecordField
from slotgraph.executor.distributed.process_group import ALONE, ProcessGroup

MOST_KEYS = 1 << 20  # held for counting at once, at 48 to 96 bytes each
SMALL_TABLE = 1 << 15  # rows, which cost next to nothing
MOST_WAITING = 1 << 18  # of a vocabulary's rare keys, those whose counts are kept for a later fit
_MERGED_KEYS = 1 << 16  # by one thread at a time, so that its hash table fits the CPU cache
_PARTITION_BITS = 12
_ORDINAL_BITS = 44  # the low bits of a tally's `first`; the feature's number is above them

# Tallies are uint64 [n, 3]: a key, its count, and `first`, which orders keys by their first appearance.
_TALLY_BYTES = 24


def _merged(tallies: np.ndarray, least: int) -> np.ndarray:
    """Adds up the tallies of each key, and keeps the keys with a count of at least `least`."""
    if core := native.core():
        return core.merge_tallies(tallies.ravel(), min(least, 2**63)).reshape(-1, 3)
    keys, counts, firsts = tallies[np.lexsort((tallies[:, 2], tallies[:, 0]))].T
    starts = np.unique(keys, return_index=True)[1]
    merged = np.stack([keys[starts], np.add.reduceat(counts, starts), firsts[starts]], 1)
    return merged[merged[:, 1] >= least]


def _merged_by_turns(workers: ProcessGroup, own: list[np.ndarray], least: int) -> list[np.ndarray]:
    """Merges tallies across workers: worker n merges everyone's nth array, and all get the results."""
    padded = [*own, *[own[0][:0]] * (workers.count - len(own))]
    arrived = workers.exchange("fitting", [{"tallies": each} for each in padded])
    merged = _merged(np.concatenate([each["tallies"] for each in arrived]), least)
    return [each["tallies"] for each in workers.gather("fitting", {"tallies": merged})]


def _hashes(keys: np.ndarray) -> np.ndarray:
    return (keys ^ keys >> 32) * np.uint64(0x9E3779B97F4A7C15)


def _partitioned(tallies: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sorts tallies by their key's hash, and returns them with the index at which each partition starts."""
    order = np.argsort(hashes := _hashes(tallies[:, 0]))
    partitions = hashes[order] >> 64 - _PARTITION_BITS
    return tallies[order], np.searchsorted(partitions, np.arange(2**_PARTITION_BITS + 1, dtype=np.uint64))


class _ReferenceCounter:
    """The reference for the native core's key_counts.h."""

    def __init__(self, fields: Sequence[RecordField], names: Sequence[str], firsts: Sequence[int]) -> None:
        self._fields, self._names, self._firsts = fields, names, list(firsts)
        self._tallies = [[np.empty((0, 3), np.uint64)] for _ in names]

    def add(self, examples: Extracted, position: int) -> None:
        columns = examples.block(self._fields).columns
        for number, name in enumerate(self._names):
            every = values_of(columns[name]).ravel()
            keys, firsts, counts = np.unique(every, return_index=True, return_counts=True)
            firsts += self._firsts[number] + position
            tallies = np.stack([keys, counts, firsts], 1, dtype="u8", casting="unsafe")
            self._tallies[number].append(tallies[keys != MISSING_KEY])

    def sizes(self) -> list[int]:
        return [sum(map(len, parts)) for parts in self._tallies]

    def drain(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        tallies = _merged(np.concatenate(self._tallies[number]), 1)
        del self._tallies[number][1:]
        return _partitioned(tallies)


class _Run(NamedTuple):
    """Tallies in the order of their partitions, in memory or in the scratch file."""

    edges: np.ndarray
    tallies: np.ndarray | None
    position: int = 0


class Counted(NamedTuple):
    """A table's vocabulary. The most frequent keys come first, so that its hot rows share pages."""

    keys: np.ndarray
    common: int  # how many of them were seen more than `min_count` times
    rare: np.ndarray  # [n, 2]: the keys and counts of values that are still too rare for it


class VocabularyCounts(contextlib.ExitStack):
    """Counts the keys of some features. It is a context manager that removes its scratch file on exit."""

    def __init__(
        self,
        features: Sequence[IdFeature],
        fields: Sequence[RecordField],
        threads: int,
        workers: ProcessGroup = ALONE,
    ) -> None:
        super().__init__()
        self._features, self._threads, self._workers = features, threads, workers
        self._position = 0  # in bytes over all chunks; an item takes at least one, so this orders them
        numbers = {field.name: number for number, field in enumerate(fields)}
        columns = [(numbers[each.name], items_per_row(fields[numbers[each.name]])) for each in features]
        firsts = [number << _ORDINAL_BITS for number in range(len(features))]
        core, names = native.core(), [feature.name for feature in features]
        self._counter = core.Counter(columns, firsts) if core else _ReferenceCounter(fields, names, firsts)
        self._runs: dict[str, list[_Run]] = {feature.table_name: [] for feature in features}
        self._scratch: IO[bytes] | None = None

    def skip(self, nbytes: int) -> None:
        """Advances the position past a chunk that another worker counts."""
        self._position += nbytes

    def add(self, examples: Extracted) -> None:
        if isinstance(self._counter, _ReferenceCounter):
            self._counter.add(examples, self._position)
        else:  # the threads that parse need most of the cores
            self._counter.add(
                examples.words, examples.start, examples.stop, self._position, self._threads // 3
            )
        self._position += examples.nbytes
        while sum(sizes := self._counter.sizes()) > MOST_KEYS:
            number = sizes.index(max(sizes))
            self._runs[self._features[number].table_name].append(self._spilled(self._drained(number)))

    def _drained(self, number: int) -> _Run:
        tallies, edges = self._counter.drain(number)
        return _Run(edges.astype(np.uint32), tallies.reshape(-1, 3))

    def _spilled(self, run: _Run) -> _Run:
        """Moves a run to the scratch file. If the disk is full, the run stays in memory."""
        assert run.tallies is not None
        with contextlib.suppress(OSError):
            self._scratch = self._scratch or self.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
            position = self._scratch.tell()
            if self._scratch.write(run.tallies.data) == run.tallies.nbytes:
                return _Run(run.edges, None, position)
            self._scratch.truncate(self._scratch.seek(position))
        return run

    def _read(self, run: _Run, first: int, last: int) -> np.ndarray:
        start, stop = int(run.edges[first]), int(run.edges[last])
        if run.tallies is not None:
            return run.tallies[start:stop]
        assert self._scratch is not None
        size, position = (stop - start) * _TALLY_BYTES, run.position + start * _TALLY_BYTES
        return np.frombuffer(os.pread(self._scratch.fileno(), size, position), np.uint64).reshape(
            stop - start, 3
        )

    def _merge(self, runs: Sequence[_Run], selection: "_Selection", pool: ThreadPoolExecutor) -> None:
        def read(partitions: tuple[int, int]) -> np.ndarray:
            return np.concatenate([self._read(run, *partitions) for run in runs])

        workers, total = self._workers, sum(int(run.edges[-1]) for run in runs)
        total = sum(each["total"] for each in workers.gather("fitting", {"total": total}))
        pieces = min(total // _MERGED_KEYS + 1, 2**_PARTITION_BITS)
        ranges = list(pairwise(2**_PARTITION_BITS * piece // pieces for piece in range(pieces + 1)))
        at_once = self._threads if workers.count == 1 else workers.count
        for at in range(0, pieces, at_once):  # a few at a time, as most of their tallies may be dropped
            least, chosen = selection.least, ranges[at : at + at_once]
            if workers.count == 1:
                merged = list(pool.map(lambda each, least=least: _merged(read(each), least), chosen))
            else:
                merged = _merged_by_turns(workers, list(map(read, chosen)), least)
            for tallies in merged:
                selection.add(tallies)

    def vocabularies(self, waiting: Mapping[str, np.ndarray]) -> dict[str, Counted]:
        """Returns each table's vocabulary. `waiting` has the rare values of an earlier fit."""
        sharers: dict[str, list[int]] = {table: [] for table in self._runs}
        for number, feature in enumerate(self._features):
            sharers[feature.table_name].append(number)
        vocabularies, pool = {}, self.enter_context(ThreadPoolExecutor(self._threads))
        for table, numbers in sharers.items():
            runs = [*self._runs.pop(table), *map(self._drained, numbers)]
            if (earlier := waiting.get(table)) is not None and self._workers.index == 0:
                lasts = np.arange(len(earlier), dtype=np.uint64) + np.uint64(2**63)
                tallies, edges = _partitioned(np.column_stack([earlier, lasts]))
                runs.append(_Run(edges, tallies))
            self._merge(runs, selection := _Selection(self._features[numbers[0]]), pool)
            vocabularies[table] = selection.result()
        return vocabularies


class _Selection:
    """Selects a vocabulary's frequent keys, and the most frequent of its rare ones, from a stream of tallies.

    Among rare keys with equal counts, a hash decides. So the same ones are kept from day to day, and add up.
    """

    def __init__(self, feature: IdFeature) -> None:
        self._feature, self.least = feature, 1  # no later tally with a count below `least` can be kept
        self._frequent, self._rare = ([np.empty((0, 3), np.uint64)] for _ in range(2))

    def add(self, tallies: np.ndarray) -> None:
        """Adds merged tallies, which must arrive in the order of their partitions."""
        feature, is_frequent = self._feature, tallies[:, 1] >= self._feature.min_count
        self._frequent.append(tallies[is_frequent])
        if feature.max_size and sum(map(len, self._frequent)) > 2 * feature.max_size:
            self._frequent = [_most_frequent(self._frequent, feature.max_size)]
        if len(rare := tallies.compress(~is_frequent, 0)):
            self._rare.append(rare)
        if len(rare) and sum(map(len, self._rare)) > MOST_WAITING:
            rare = np.concatenate(self._rare)
            # Rank by count, and break ties by the hash.
            ranks = rare[:, 1] - _hashes(rare[:, 0]) / 2.0**65
            self._rare = [rare.take(np.argpartition(-ranks, MOST_WAITING)[:MOST_WAITING], 0)]
            self.least = int(self._rare[0][:, 1].min()) + 1

    def result(self) -> Counted:
        frequent, rare = _most_frequent(self._frequent, self._feature.max_size), np.concatenate(self._rare)
        if len(rare) <= SMALL_TABLE:  # the vocabulary may yet take them in
            rare = _most_frequent([rare], None)
        common = np.count_nonzero(frequent[:, 1] > self._feature.min_count)
        return Counted(frequent[:, 0].copy(), int(common), rare[:, :2])


def _most_frequent(parts: Sequence[np.ndarray], most: int | None) -> np.ndarray:
    tallies = np.concatenate(parts)
    return tallies[np.lexsort((tallies[:, 2], ~tallies[:, 1]))[:most]]
