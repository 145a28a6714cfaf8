"""Runs a spec's steps on raw rows, which is the first half of the feature plan.

The native core reads every cell that is not refused. It hands back any chunk with a bad one, and the
reference then reads that chunk, skips or refuses its bad rows, and names them.
"""

import functools
import json
from collections.abc import Sequence as Many
from concurrent.futures import ThreadPoolExecutor
from typing import Any, get_args

import numpy as np
import pyarrow as pa
import xxhash

from slotgraph.executor import native
from slotgraph.executor.data.columns import Origin, values_of
from slotgraph.executor.data.features.plan.buffers import Extracted
from slotgraph.executor.data.features.plan.reference import TIME, Extractor
from slotgraph.executor.data.features.plan.steps import Kind, steps_of
from slotgraph.executor.data.features.plan.times import zone_table
from slotgraph.executor.data.features.spec import Notation
from slotgraph.executor.data.files import chunks
from slotgraph.executor.data.files.chunks import BadLines
from slotgraph.executor.data.python.feeds import check_dicts, columns_by_name, name_of
from slotgraph.executor.data.rows import TABLE_ORIGIN, RawRows, Unsplit, find_name, plain_name
from slotgraph.executor.native.description import described
from slotgraph.executor.system.limits import usable_cores

_TABLE_CHUNK_CELLS = 1 << 20


class ExtractionPlan:
    """An extractor, compiled. It takes a block of delimited text, Arrow arrays or Python values."""

    def __init__(self, extractor: Extractor) -> None:
        self.extractor, self.request = extractor, extractor.request()
        self._steps, self.fields = steps_of(extractor)
        self.inputs = list(dict.fromkeys(name for step in self._steps for name in step.inputs))
        self._fixed = extractor.fixed
        self._places = functools.lru_cache(64)(self._find_places)
        self._core = native.core()

    @functools.cached_property
    def _native(self) -> Any:
        return self._core and self._core.Extractor(described(self.for_the_core))

    @functools.cached_property
    def for_the_core(self) -> dict[str, Any]:
        """Returns the plan as the native core's plan_reading.cc reads it."""
        rules, joins, steps = self.extractor.rules, iter(self.extractor.joins), []
        numbers = {name: number for number, name in enumerate(self.inputs)}
        for step in self._steps:
            steps.append(step._asdict() | {"inputs": [numbers[name] for name in step.inputs]})
            if step.zone:
                steps[-1] |= zone_table(step.zone)._asdict()
            if step.kind == Kind.JOIN:
                steps[-1]["table"] = self.extractor.tables[next(joins).name].for_the_core(self._fixed)
        return {
            "steps": steps,
            "fixed": [self._fixed.get(name, "") for name in self.inputs],
            "notations": [
                (None, *get_args(Notation)).index(rules.notations.get(name)) for name in self.inputs
            ],
            "version": rules.version,
            "missing": rules.missing,
            "null_words": rules.null_words,
        }

    @functools.cached_property
    def description(self) -> str:
        """Returns a string of everything that decides what is extracted from a row, for the cache key."""
        extractor = self.extractor
        tables = [
            xxhash.xxh3_128_hexdigest(extractor.tables[join.name].to_state().data) for join in extractor.joins
        ]
        return json.dumps([self._steps, self._fixed, extractor.rules, tables, bool(self._core)])

    def columns_in(self, table: Any) -> tuple[str, ...]:
        """Returns the columns to read from a table: the needed ones, and the optional ones that it has."""
        if not self.request.optional:
            return self.request.columns
        if is_records := isinstance(table, list | tuple):
            check_dicts(table)
        keys = set().union(*table) if is_records else columns_by_name(table)
        given = {plain_name(name_of(key)) for key in keys}
        return (*self.request.columns, *(name for name in self.request.optional if plain_name(name) in given))

    def to_words(self, examples: Extracted) -> tuple[np.ndarray, Any]:
        return examples.words, examples.slots

    def from_words(self, words: np.ndarray, notes: Any, origin: Origin) -> Extracted:
        return Extracted.whole(words, origin, notes)

    def within_period(self, examples: Extracted, bad: BadLines) -> tuple[Extracted, BadLines]:
        """Leaves out the examples outside the extractor's period.

        This runs after the cache, so all periods share one parse.
        """
        if not self.extractor.period:
            return examples, bad
        start, stop = self.extractor.period
        seconds = values_of(examples.block(self.fields, [TIME]).columns[TIME]).ravel()
        wanted = (seconds >= start) & (seconds < stop)
        return examples if wanted.all() else examples.take(self.fields, np.flatnonzero(wanted)), bad

    def _find_places(self, names: tuple[str, ...], any_may_lack: bool) -> list[int | None] | None:
        """Returns each input's index among a source's columns, or None if a required column is absent."""
        spec, numbers = self.extractor.spec, {name: at for at, name in enumerate(names) if name}
        given = {*self.request.columns, *self.request.optional}
        read = {name for step in self._steps if step.kind != Kind.EXAMPLE_ID for name in step.inputs}
        optional = set() if self.extractor.labelled else {spec.id} - read
        optional.update(self.request.optional)
        places: list[int | None] = []
        for name in self.inputs:
            found = None if name not in given else name if name in numbers else find_name(name, numbers)
            if found is None and name in given and not (name in optional or any_may_lack):
                return None
            places.append(None if found is None else numbers[found])
        return places

    def __call__(self, chunk: RawRows | Unsplit) -> tuple[Extracted, BadLines]:
        if isinstance(chunk, Unsplit):
            if (words := self._from_text(chunk)) is not None:
                return Extracted.whole(words, Origin.from_line(chunk.prefix, chunk.line)), BadLines()
            chunk = chunk.split()
        if (words := self._from_arrow(chunk)) is not None:
            return Extracted.whole(words, chunk.origin, chunk.slots), chunk.bad
        return Extracted.of(self.extractor(chunk), self.fields, chunk.slots), chunk.bad

    def _from_text(self, text: Unsplit) -> np.ndarray | None:
        if not self._native or (places := self._places((*text.names, *text.constants), False)) is None:
            return None
        source = (text.decimal_comma, False, chunks.MAX_EXAMPLE_VALUES)
        return self._native.from_text(
            text.data, text.delimiter, len(text.names), list(text.constants.values()), places, source
        )

    def _from_arrow(self, rows: RawRows) -> np.ndarray | None:
        names, names_slots = tuple(rows.columns), bool(rows.format and rows.format.definition.names_slots)
        if not (self._native and names and rows.size) or (places := self._places(names, names_slots)) is None:
            return None
        batch = pa.RecordBatch.from_arrays(list(rows.columns.values()), [""] * len(names))
        source = (rows.decimal_comma, rows.slots, chunks.MAX_EXAMPLE_VALUES)
        return self._native.from_arrow(*batch.__arrow_c_array__(), places, source)

    def from_python(self, lists: Many[Any], names: tuple[str, ...]) -> Extracted | None:
        """Extracts examples from a Python list for each column. Returns None if they need the reference."""
        if not self._native or (places := self._places(names, False)) is None:
            return None
        words = self._native.from_python(lists, places, (False, False, chunks.MAX_EXAMPLE_VALUES))
        return None if words is None else Extracted.whole(words, TABLE_ORIGIN)

    def from_table(self, rows: RawRows) -> list[Extracted]:
        """Extracts rows in memory, in chunks on all the cores. Refused rows are reported in `rows.bad`."""
        step = max(_TABLE_CHUNK_CELLS // len(self.fields), 1)
        if rows.size <= step:
            return [self.within_period(*self(rows))[0]]
        self.extractor.check_labels(rows)  # their classes are judged over the whole table
        with ThreadPoolExecutor(usable_cores()) as pool:
            results = list(pool.map(lambda at: self(rows.slice(at, at + step)), range(0, rows.size, step)))
        for _, bad in results:
            if bad.first:
                rows.bad.add(bad.count, *bad.first)
        return [self.within_period(*result)[0] for result in results]
