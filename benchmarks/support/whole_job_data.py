"""Writes the files that whole jobs are timed on: Criteo's rows resampled, in each system's own format."""

import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

NUMBERS, CATEGORIES = [f"I{i}" for i in range(1, 14)], [f"C{i}" for i in range(1, 27)]
NAMES = ["label", *NUMBERS, *CATEGORIES]
_PART_ROWS, _MANY_VALUES, _FRESH_SHARE = 500_000, 10_000, 0.2
_XLEARN_FEATURES = 1 << 18


def read_criteo(path: Path) -> pa.Table:
    types = dict.fromkeys(["label", *NUMBERS], pa.int64()) | dict.fromkeys(CATEGORIES, pa.string())
    return pyarrow.csv.read_csv(
        path,
        pyarrow.csv.ReadOptions(column_names=NAMES),
        pyarrow.csv.ParseOptions(delimiter="\t"),
        pyarrow.csv.ConvertOptions(column_types=types, strings_can_be_null=True),
    )


def drawn(criteo: Path, rows: int) -> Iterator[pa.Table]:
    """Yields resampled Criteo rows, in parts.

    In a fifth of the rows, each high-cardinality column gets a new value. A smaller sample is a prefix of a
    larger one.
    """
    source = pa.concat_tables(map(read_criteo, sorted(criteo.glob("train-*"))))
    many = [name for name in CATEGORIES if pc.count_distinct(source[name]).as_py() > _MANY_VALUES]
    rng = np.random.default_rng(0)
    for start in range(0, rows, _PART_ROWS):
        part, fresh = source.take(rng.integers(len(source), size=_PART_ROWS)), rng.random(_PART_ROWS)
        for name in many:
            ids = pa.array(np.frombuffer(rng.bytes(4 * _PART_ROWS).hex().encode(), "S8")).cast(pa.string())
            column = pc.if_else(fresh < _FRESH_SHARE, ids, part[name])
            part = part.set_column(NAMES.index(name), name, column)
        yield part.slice(0, rows - start)


def _lines(cells: list[pa.Array], separator: str, null_handling: str) -> bytes:
    lines = pc.binary_join_element_wise(*cells, separator, null_handling=null_handling)
    return "\n".join([*lines.to_pylist(), ""]).encode()


def _delimited(part: pa.Table, delimiter: str) -> bytes:
    return _lines([column.cast(pa.string()) for column in part.columns], delimiter, "replace")


def _tokens(part: pa.Table, name: str) -> pa.ChunkedArray:
    """Returns a column as text, with an integer v above 2 as the floor of its logarithm squared."""
    column = part[name]
    if name in NUMBERS:
        bucket = pc.floor(pc.power(pc.ln(pc.max_element_wise(column, 1)), 2)).cast(pa.int64())
        column = pc.if_else(pc.greater(column, 2), bucket, column).cast(pa.string())
    return column


def _vowpal_wabbit(part: pa.Table) -> bytes:
    cells = [pc.binary_join_element_wise(name, _tokens(part, name), "_") for name in NAMES[1:]]
    return _lines([pc.if_else(pc.equal(part["label"], 1), "1 |f", "-1 |f"), *cells], " ", "skip")


def _libffm(part: pa.Table, *, with_fields: bool) -> bytes:
    """Hashes each token to one of _XLEARN_FEATURES, about as many as the rows of our tables."""
    cells = [part["label"].cast(pa.string())]
    for field, name in enumerate(NAMES[1:]):
        coded = _tokens(part, name).combine_chunks().dictionary_encode()
        hashes = (zlib.crc32(f"{name}{token}".encode()) for token in coded.dictionary.to_pylist())
        items = pa.array(
            [f"{f'{field}:' if with_fields else ''}{each % _XLEARN_FEATURES}:1" for each in hashes]
        )
        cells.append(items.take(coded.indices))
    return _lines(cells, " ", "skip")


_WRITERS: dict[str, Callable[[pa.Table], bytes]] = {
    "tsv": partial(_delimited, delimiter="\t"),
    "csv": partial(_delimited, delimiter=","),
    "vw": _vowpal_wabbit,
    "libsvm": partial(_libffm, with_fields=False),
    "libffm": partial(_libffm, with_fields=True),
}


def wide(folder: Path, columns: int, rows: int) -> Path:
    """Writes a CSV file of normal numbers, of which the first ten bear on the label."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(rows, columns)).round(3)
    labels = values[:, :10].sum(1) + rng.logistic(size=rows) > 0
    table = pa.table({f"x{at}": values[:, at] for at in range(columns)} | {"label": labels.astype(int)})
    pyarrow.csv.write_csv(table, path := folder / "wide.csv")
    return path


def written(criteo: Path, folder: Path, rows: int, kind: str) -> Path:
    """Writes a file of this `kind`, parquet or one of _WRITERS, unless it exists. Returns its path."""
    path = folder / f"clicks-{rows}.{kind}"
    if path.exists():
        return path
    unfinished, parts = folder / "unfinished", drawn(criteo, rows)
    if kind == "parquet":
        pyarrow.parquet.write_table(pa.concat_tables(parts), unfinished)
    else:
        with unfinished.open("wb") as file:
            if kind == "csv":
                file.write((",".join(NAMES) + "\n").encode())
            for part in parts:
                file.write(_WRITERS[kind](part))
    return unfinished.rename(path)
