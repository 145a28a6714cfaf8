"""The native core takes and merges changes as the reference does, and leaves all copies the same."""

import numpy as np
import pytest

from slotgraph.executor.tables import merging
from slotgraph.graph.smoothing import stamp_of

ROWS, WIDTH = 300, 10  # three weights, their squares, their averages and a stamp


def trained(table, rng, step):
    """Changes some rows, and gives their journal."""
    rows = rng.permutation(ROWS)[: rng.integers(ROWS)].astype(np.int32)
    journal = merging.RowList.of(rows, table[rows])
    table[rows, :9] *= rng.uniform(0.1, 2, (len(rows), 9))
    table[rows, 9] = stamp_of(np.int32(step))
    return journal


def two_rounds(seed):
    """Every copy: once the first round is merged under the second, and once both are."""
    rng, workers = np.random.default_rng(seed), 2 + seed % 3
    lazy = [merging.LazyColumns(0, 3, 9, 6 * (seed % 4 == 1), 0, 0.9 * (seed % 4 == 1), 0.02)] * (seed % 2)
    columns = merging.MergedColumns(lazy, np.float32([0] * 3 + [merging.LEAST_OF_SQUARES] * 3 + [0] * 4))
    scales = np.tile(np.arange(1, workers + 1)[:, None] ** -0.5 / (1 + (seed > 3)), WIDTH).astype(np.float32)
    start = rng.uniform(0.1, 1, (ROWS, WIDTH)).astype(np.float32)
    start[:, 9], found = stamp_of(np.int32(0)), []
    tables = [start.copy() for _ in range(workers)]
    sent = [trained(table, rng, 4) for table in tables]
    for then, now in ((5, 10), (10, 10)):
        changes = []
        for table, journal in zip(tables, sent, strict=True):
            merging.take_changes(
                table, journal, columns, then, own := np.empty((len(journal.rows), WIDTH), "u2")
            )
            changes.append(merging.RowList.of(journal.rows, own))
        nothing = merging.RowList.of(np.zeros(0, np.int32), start[:0])
        moved = [trained(table, rng, 8) if now > then else nothing for table in tables]
        for own, table in enumerate(tables):
            merging.merge_changes(table, changes, own, sent[own], moved[own], columns, scales, then, now)
        found.append(np.array(tables))
        sent = moved
    return found


@pytest.mark.parametrize("seed", range(6))
def test_native_merging_equals_the_reference(seed, lanes, monkeypatch):
    overlapped, agreed = two_rounds(seed)
    monkeypatch.setenv("SLOTGRAPH_NATIVE", "0")
    np.testing.assert_array_equal([overlapped, agreed], two_rounds(seed))
    assert (agreed == agreed[0]).all() and (overlapped != overlapped[0]).any()
    assert (agreed[..., 3:6] > 0).all()


def test_a_row_is_new_only_once(kernels):
    bits = np.zeros(40, np.uint8)
    assert sorted(merging.mark_rows(bits, np.int32([7, 300, 7, 8]))) == [7, 8, 300]
    assert merging.mark_rows(bits, np.int32([8, 9, 300])).tolist() == [9]
