"""Matching records' keys to columns takes work for each different key, not for each record."""

import difflib

import numpy as np
import pytest

from slotgraph.executor.data.python.typed_parts import DictRows
from slotgraph.graph.errors import DataError


def test_records_that_each_have_other_keys(monkeypatch):
    comparisons, compare = [], difflib.get_close_matches

    def counting(word, choices, n):
        comparisons.extend(choices)
        return compare(word, choices, n)

    monkeypatch.setattr(difflib, "get_close_matches", counting)
    rng, wanted = np.random.default_rng(0), [f"sparse_{at}" for at in range(20)]
    others = [f"z{letter}" for letter in "bcdfghjklm"]
    rows = [
        dict.fromkeys([*rng.choice(wanted, 5).tolist(), *rng.choice(others, 5).tolist()], number)
        for number in range(300)
    ]
    assert DictRows(wanted).columns(rows) == {name: [row.get(name) for row in rows] for name in wanted}
    assert len(comparisons) <= len(wanted) * len(others)
    with pytest.raises(DataError, match=r"row 300 has no column 'sparse_1'.*did you mean 'spares_1'"):
        DictRows(wanted).columns([*rows, {"sparse_0": 1, "spares_1": 1}])
