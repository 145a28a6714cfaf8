"""Parses MIND's layout, whose line lists shown items, as in `N7-1 N9-0`. Each is an example."""

from collections.abc import Generator
from dataclasses import replace
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from slotgraph.executor.data.files.chunks import Chunk, ChunkedFile, followed_by
from slotgraph.executor.data.formats import delimited
from slotgraph.executor.data.formats.format import Format, ReadOptions
from slotgraph.executor.data.rows import RawRows

_CELLS = ("impression", "user", "time", "history", "shown")
_LINES = Format("csv", delimiter="\t", decimal=".", header=False, quoted=False, columns=_CELLS)
_TIME = "%m/%d/%Y %I:%M:%S %p"


def _examples(format: Format, lines: RawRows) -> RawRows:
    cells = dict(lines.columns)
    times = pc.strptime(cells["time"], _TIME, "s", error_is_null=True).cast(pa.large_string())
    cells["time"] = pc.coalesce(times, cells["time"])
    shown = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(cells.pop("shown")))
    owners = pc.list_parent_indices(shown)
    item, label = pc.extract_regex(shown.flatten(), r"^(?P<item>.*?)(?:-(?P<label>[01]))?$").flatten()
    columns = {name: each.take(owners) for name, each in cells.items()} | {"item": item, "label": label}
    columns["id"] = pc.binary_join_element_wise(columns["impression"], item, pa.scalar(":", item.type))
    return replace(
        lines, columns=columns, size=len(item), origin=lines.origin.take(owners.to_numpy()), format=format
    )


def chunks_of(
    input: ChunkedFile, format: Format, read_options: ReadOptions
) -> Generator[Chunk[RawRows], None, None]:
    whole = ReadOptions(everything=True, max_bad_lines=read_options.max_bad_lines)
    return followed_by(delimited.chunks_of(input, _LINES, whole), partial(_examples, format))
