"""Exact search against a full sort. Small whole numbers make every product exact, and many of them ties."""

import numpy as np
import pytest

import slotgraph as sg
from slotgraph.executor.metrics import search


def sorted_items(scores, seen, k):
    orders = (
        [item for item in np.argsort(-own, kind="stable") if item not in its]
        for own, its in zip(scores, seen, strict=True)
    )
    return [(order + [search.NONE] * k)[: min(k, scores.shape[1])] for order in orders]


@pytest.mark.parametrize("seed", range(20))
def test_the_best_items_equal_a_full_sort(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(search, "_USERS", 4)
    monkeypatch.setattr(search, "_ITEMS", int(rng.choice([7, 200, 1000])))
    size, k = int(rng.choice([1, 6, 50, 700])), int(rng.choice([1, 5, 60]))
    users, items = (rng.integers(-2, 3, (count, 3)).astype(np.float32) for count in (11, size))
    seen = [rng.integers(size, size=rng.integers(9)) for _ in users]
    excluded = sg.Ragged.from_lengths(np.concatenate(seen)[:, None], list(map(len, seen)))
    for given, left_out in ((excluded, seen), (None, [[]] * 11)):
        best = search.best_items(users, items, k, given)
        assert best.items.tolist() == sorted_items(users @ items.T, left_out, k)
        found = best.items != search.NONE
        np.testing.assert_array_equal(
            best.scores[found], np.take_along_axis(users @ items.T, best.items, 1)[found]
        )
        counts = rng.integers(4, size=size)
        assert search.most_popular(counts, 11, k, given).tolist() == sorted_items(
            np.tile(counts, (11, 1)), left_out, k
        )
