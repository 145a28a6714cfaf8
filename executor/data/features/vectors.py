"""Reads vectors that are keyed by raw values, such as pretrained embeddings."""

import io
from collections.abc import Mapping
from contextlib import closing
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from slotgraph.executor.data.features.plan.cells import MISSING_KEY, Cells, keys_of
from slotgraph.executor.data.features.source import RawSource
from slotgraph.executor.data.files.opening import open_binary
from slotgraph.executor.data.formats.format import ReadOptions
from slotgraph.executor.data.rows import RawRows, Rules
from slotgraph.graph.errors import DataError

WORD2VEC = "word2vec"


class Vectors(NamedTuple):
    """A vector for each key."""

    keys: np.ndarray
    values: np.ndarray


def _of_word2vec_text(path: str, rules: Rules, encoding: str = "utf-8-sig") -> Vectors:
    """Reads word2vec or GloVe text: a word and its numbers on each line, perhaps below a line of counts."""
    words, vectors = [], list[np.ndarray]()
    with open_binary(path) as (file, _):
        try:
            for number, line in enumerate(io.TextIOWrapper(file, encoding), 1):
                word, _, rest = line.strip(" \t\r\n").replace("\t", " ").partition(" ")
                if not word or (number == 1 and word.isdigit() and rest.strip().isdigit()):
                    continue
                words.append(word)
                vectors.append(np.array(rest.split(), np.float32))
                if (
                    not len(vectors[-1])
                    or len(vectors[-1]) != len(vectors[0])
                    or not np.isfinite(vectors[-1]).all()
                ):
                    raise DataError(
                        f"{path}:{number}: {word!r} needs {len(vectors[0]) or 'some'} finite numbers"
                    )
        except UnicodeDecodeError as error:
            raise DataError(f"{path} is not {error.encoding} text; state its format's `encoding`") from None
        except DataError:
            raise
        except ValueError as error:
            raise DataError(f"{path}:{number}: {error}") from None
    return Vectors(np.array(keys_of(words, rules), np.uint64), np.array(vectors, np.float32))


def _of_rows(rows: RawRows, width: int | None) -> Vectors:
    key, *names = rows.columns
    keys, parts = Cells.of(rows, key).single().keys(), []
    for name in names:
        cells = Cells.of(rows, name).split(" ") if len(names) == 1 else Cells.of(rows, name).single()
        own = int(width or cells.lengths[0]) if len(names) == 1 else 1
        cells.refuse_lengths(cells.lengths != own, f"where the first vector has {own}")
        parts.append(numbers := cells.numbers())
        cells.refuse(np.isnan(numbers), "is not a number")
    if rows.bad.first:
        raise DataError(rows.bad.first[1])
    if not parts or not len(parts[0]):
        raise DataError(f"{rows.origin.where(0)}: it needs a column of keys, and then the vectors")
    return Vectors(keys, np.hstack([part.reshape(rows.size, -1) for part in parts]))


def _of_table(path: str, format: Mapping[str, Any] | None, rules: Rules) -> Vectors:
    """Reads vectors from a table: a column of keys, then a column for each number or one column of lists."""
    parts: list[Vectors] = []
    with closing(RawSource(path, format, None).rows(ReadOptions(everything=True))) as chunks:
        for rows in (rows for rows in chunks if rows.size):
            rows.rules = rules
            parts.append(_of_rows(rows, parts[0].values.shape[1] if parts else None))
    if len({part.values.shape[1] for part in parts}) > 1:
        raise DataError(f"the vectors in {path} differ in their width")
    return Vectors(*map(np.concatenate, zip(*parts, strict=True)))


def read_vectors(path: str, format: Mapping[str, Any] | None, rules: Rules) -> Vectors:
    """Reads keyed vectors from word2vec text or a table.

    If spellings such as 1 and 1.0 have one key, the first counts. A vector for the missing value is dropped,
    so that row of the embedding table stays as it is.
    """
    is_text = format.get("name") == WORD2VEC if format else {".vec", ".txt"} & set(PurePath(path).suffixes)
    options = {key: value for key, value in (format or {}).items() if key != "name"}
    if is_text and set(options) - {"encoding"}:
        raise DataError(f"the format {WORD2VEC!r} has no option but `encoding`")
    rules = rules._replace(null_words=False, notations={})  # null is a word, with a vector of its own
    keys, values = _of_word2vec_text(path, rules, **options) if is_text else _of_table(path, format, rules)
    firsts = np.sort(np.unique(keys, return_index=True)[1])
    if not len(firsts := firsts[keys[firsts] != MISSING_KEY]):
        raise DataError(f"{path} has no vectors")
    return Vectors(keys[firsts], values[firsts])
