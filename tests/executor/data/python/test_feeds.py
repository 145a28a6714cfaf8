import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from slotgraph.executor.data.columns import Batch, Block, Origin, Ragged
from slotgraph.executor.data.python.feeds import block_from_feed
from slotgraph.graph.errors import DataError
from tests.executor.data.support import plain, var

TOP = 2**64 - 1
WORDS, CLICK, DENSE = var("words", ragged=True), var("click", "float32"), var("dense", "float32", 2)
FEED = {"words": [[3, TOP], [], [0]], "click": [1, 0, 1], "dense": [[0.5, 1], [2, 3], [4, 5]]}


@pytest.mark.parametrize(
    "feed",
    [
        FEED,
        pd.DataFrame(FEED),
        pa.table(FEED | {"words": pa.array(FEED["words"], pa.list_(pa.uint64()))}),
        FEED | {"words": [np.array([3, TOP], np.uint64), np.array([]), np.array([0])]},
        FEED | {"words": Ragged.from_lengths(np.array([3, TOP, 0], np.uint64), [2, 0, 1])},
    ],
)
def test_every_kind_of_feed_gives_the_same_columns(feed):
    block = block_from_feed(feed, [WORDS, CLICK, DENSE])
    assert {name: plain(column) for name, column in block.columns.items()} == FEED | {
        "click": [[1], [0], [1]]
    }
    assert block.columns["words"].values.shape == (3, 1)
    assert block.columns["click"].dtype == np.float32


def test_right_typed_arrays_are_not_copied():
    ids = np.arange(6).reshape(3, 2)
    block = block_from_feed({"a": ids, "words": ids}, [var("a", width=2), WORDS])
    assert block.columns["a"] is ids
    assert np.shares_memory(block.columns["words"].values, ids)
    assert plain(block.columns["words"]) == ids.tolist()


def test_a_batch_feeds_its_range_and_keeps_its_lines():
    block = Block({"a": np.arange(4)}, 4, Origin.of_lines("f:", np.array([1, 2, 7, 8])))
    fed = block_from_feed(Batch(block, 1, 3), [var("a")])
    assert plain(fed.columns["a"]) == [[1], [2]]
    assert [fed.where(0), fed.where(1)] == ["f:2", "f:7"]


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        (var("x"), [1.5], "1.5, which is not a whole"),
        (var("x"), [2**64], "18446744073709551616, which doesn't fit"),
        (var("x"), [-1, TOP], "both -1 and"),
        (var("x"), np.array([2.0**60]), "may have rounded"),
        (var("x"), [1, None], "None, which is not a number"),
        (var("x"), ["a"], "not numbers"),
        (var("x"), [[1], [2, 3]], "lod_level=1"),
        (var("x"), [[1, 2]], r"shape \[1, 2\], not \[n, 1\]"),
        (var("x"), 3, "shape"),
        (var("x"), pa.array([1, None]), "missing value at position 1"),
        (var("x", "uint64"), [-1], "negative"),
        (var("x", "bool"), [2], "neither true nor false"),
        (var("x", "float32"), [1e39], "overflows float32"),
        (var("x", ragged=True), Ragged(np.arange(3), np.array([0, 5])), "offsets"),
    ],
)
def test_lossy_and_misshapen_feeds_are_refused_by_name(variable, value, message):
    with pytest.raises(DataError, match=f"'x'.*{message}"):
        block_from_feed({"x": value}, [variable])


def test_missing_and_unequal_columns_are_named():
    with pytest.raises(DataError, match="no 'click'; did you mean 'clicks'"):
        block_from_feed({"clicks": [1]}, [CLICK])
    with pytest.raises(DataError, match="'words' has 3, 'click' has 1"):
        block_from_feed(FEED | {"click": [1]}, [WORDS, CLICK])


@pytest.mark.parametrize("seed", range(10))
def test_take_slice_and_concat_agree_with_lists(seed):
    rng = np.random.default_rng(seed)
    blocks, expected = [], []
    for file, top in enumerate([5, TOP, 9]):
        lines = np.cumsum(rng.integers(1, 3, 8))
        words = [[top - int(k) for k in rng.integers(0, 5, rng.integers(0, 4))] for _ in lines]
        columns = block_from_feed({"words": words}, [WORDS]).columns
        blocks.append(Block(columns, 8, Origin.of_lines(f"{file}:", lines)))
        expected += [(row, f"{file}:{line}") for row, line in zip(words, lines, strict=True)]
    rows = rng.integers(0, 18, 30)
    block = Block.concat(blocks).slice(3, 21).take(rows)
    found = [(words, block.where(row)) for row, words in enumerate(plain(block.columns["words"]))]
    assert found == [expected[3 + row] for row in rows]
