"""Samples the first values of each column as text, so that inference doesn't depend on the file format."""

from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from slotgraph.executor.data.arrow_columns import is_list
from slotgraph.executor.data.columns import Origin
from slotgraph.executor.data.features.joins import as_text
from slotgraph.executor.data.features.log_spec import Join
from slotgraph.executor.data.features.plan.cells import Cells
from slotgraph.executor.data.features.side_files import read_side_table
from slotgraph.executor.data.features.source import RawSource
from slotgraph.executor.data.features.spec import FeatureSpec
from slotgraph.executor.data.files.chunks import BadLines
from slotgraph.executor.data.formats.format import ReadOptions
from slotgraph.executor.data.rows import RawRows, Rules, find_name
from slotgraph.executor.data.tokens import MISSING
from slotgraph.graph.errors import DataError

SAMPLE_ROWS = 20_000
ENOUGH_VALUES = 1000  # to infer a column's kind from
MOST_LATE_COLUMNS = 4096


def _present(cells: Cells) -> Any:
    """Returns the rows that have a value, as text."""
    has_value = cells.try_numbers()[1] != MISSING if cells.offsets is None else cells.lengths > 0
    return as_text(cells).filter(has_value)


@dataclass
class _Column:
    """One column's first rows, followed by later values until it has ENOUGH_VALUES."""

    parts: list[Any] = field(default_factory=list)
    rows: int = 0
    values: int = 0

    def add(self, chunk: RawRows, name: str) -> None:
        def cells_of(array: Any) -> Cells:
            rows = replace(chunk, columns={name: array}, size=len(array), bad=BadLines(), decimal_comma=False)
            return Cells.of(rows, name)

        array, room = chunk.columns[name], SAMPLE_ROWS - self.rows
        if room:
            first = cells_of(array[:room])
            self.parts.append(as_text(first))
            self.rows += first.rows.size
            self.values += len(_present(first)) if self.values < ENOUGH_VALUES else 0
        if self.values < ENOUGH_VALUES and len(array) > room:
            self.parts.append(_present(cells_of(array[room:]))[: ENOUGH_VALUES - self.values])
            self.values += len(self.parts[-1])

    def array(self) -> Any:
        return pa.concat_arrays([part for part in self.parts if is_list(part)] or self.parts)


@dataclass
class Sample:
    """The first values of each column, by name. A column that is rare or appears late has another length."""

    first: RawRows  # the first chunk, which says what the files are like
    arrays: dict[str, Any]
    weights: dict[str, str]  # each weighted column's column of weights
    unreadable: dict[str, str]  # the Arrow type of each column that no feature can read

    @classmethod
    def of(
        cls, source: RawSource, read_options: ReadOptions, rules: Rules, *, finds_late: bool = False
    ) -> "Sample":
        """Reads the first rows.

        With `finds_late`, it reads on until each column that `read_options` doesn't name has enough values.
        If each line names its own columns, it then reads to the end.
        """
        columns: dict[str, _Column] = {}
        sample, count, format = None, 0, source.format
        is_sparse = bool(format and (format.definition.names_slots or format.name == "jsonl"))
        with closing(source.rows(read_options)) as chunks:
            for rows in chunks:
                rows.rules = rules
                sample = sample or cls(replace(rows), {}, {}, {})
                sample.weights |= rows.weights
                for name, array in rows.columns.items():
                    known = name if is_sparse or not count else find_name(name, columns)
                    if known is None or known in sample.unreadable:
                        continue
                    try:
                        columns.setdefault(known, _Column()).add(rows, name)
                    except DataError:
                        sample.unreadable[known] = str(array.type)
                        del columns[known]
                if len(columns) > len(sample.first.columns) + MOST_LATE_COLUMNS:
                    raise DataError(
                        f"{rows.origin.where(0)}: the lines up to here bring over {MOST_LATE_COLUMNS:,} new "
                        "keys, the limit; give keys that vary as the items of a list"
                    )
                count += rows.size
                scarce = [name for name, column in columns.items() if column.values < ENOUGH_VALUES]
                is_waiting = is_sparse or any(not find_name(name, read_options.columns) for name in scarce)
                if count >= SAMPLE_ROWS and not (finds_late and is_waiting):
                    break
        assert sample is not None
        sample.arrays = {name: column.array() for name, column in columns.items()}
        for name, values in source.partition_sample(SAMPLE_ROWS).items():
            if find_name(name, sample.arrays) is None:
                sample.arrays[name] = pa.array(values, pa.large_string())
        return sample

    def rows(self, name: str) -> RawRows:
        array = self.arrays[name]
        return replace(
            self.first,
            columns={name: array},
            size=len(array),
            origin=Origin.from_line("row ", 1),
            bad=BadLines(),
        )

    def cells(self, name: str) -> Cells:
        return Cells.of(self.rows(name), name).without_missing()

    def find(self, name: str) -> str:
        """Returns the name of the matching column, or raises: unlike a chunk, the sample has every slot."""
        RawRows(
            dict.fromkeys([*self.arrays, *self.unreadable]), 0, self.first.origin, slots=self.first.slots
        ).column(name)
        return find_name(name, [*self.arrays, *self.unreadable]) or name

    def join(self, join: Join, given: FeatureSpec) -> Join:
        """Adds a side table's columns. Returns the join with their names."""
        table, names = read_side_table(join, given), list(map(self.find, join.keys))
        size = min(len(self.arrays[name]) for name in names)
        rows = replace(
            self.rows(names[0]), columns={name: self.arrays[name][:size] for name in names}, size=size
        )
        join = join.model_copy(update={"columns": join.columns or table.names_beside(join, self.arrays)})
        table = table.only(join, str(join.file))
        # Each key's latest row, since the first examples may be older than the table.
        if table.add_columns(join, rows, np.full(size, np.inf)).all():
            raise DataError(
                f"{join.file} has none of the first {rows.size:,} examples' {join.name!r}; "
                "check the join's key"
            )
        self.first.joined |= rows.joined
        for name, column in table.columns.items():
            is_empty = not len(_present(Cells.of(rows, name)))  # for the keys of the first examples
            self.arrays[name] = column[:SAMPLE_ROWS] if is_empty else rows.columns[name]
        return join
