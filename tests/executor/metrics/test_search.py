"""Exact search against a full sort. Small whole numbers make every product exact, and many of them ties."""

import numpy as np
import pytest

import slotgraph as sg
from slotgraph.executor.metrics import search
from slotgraph.executor.serving.retrieval.exact import ExactSearch
from slotgraph.executor.serving.retrieval.index import ItemIndex


def sorted_items(scores, seen, k):
    orders = (
        [item for item in np.argsort(-own, kind="stable") if item not in its]
        for own, its in zip(scores, seen, strict=True)
    )
    return [(order + [search.NONE] * k)[: min(k, scores.shape[1])] for order in orders]


@pytest.mark.parametrize("seed", range(20))
def test_the_best_items_equal_a_full_sort(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(search, "_LEAST_ITEMS", width := int(rng.choice([7, 200, 1000])))
    monkeypatch.setattr(search, "_SCORES", 4 * width)
    monkeypatch.setattr(search, "_ITEMS_FOR_EACH_WANTED", 1)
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
        assert search.first_items(np.argsort(-counts, kind="stable"), 11, k, given).tolist() == sorted_items(
            np.tile(counts, (11, 1)), left_out, k
        )
        for share in (0, 0.1, 0.7):
            allowed = rng.random(size) < share
            refused = [{*own, *np.flatnonzero(~allowed)} for own in left_out]
            best, expected = (
                search.best_items(users, items, k, given, allowed).items,
                sorted_items(users @ items.T, refused, k),
            )
            assert [[*own, *[search.NONE] * (min(k, size) - len(own))] for own in best.tolist()] == expected


@pytest.mark.parametrize("seed", range(12))
def test_the_search_through_codes_is_exact(seed):
    rng = np.random.default_rng(seed)
    width, size, k = (int(rng.choice(each)) for each in ([1, 7, 64], [4096, 5003], [1, 40, 6000]))
    centres = rng.normal(size=(50, width)) * rng.choice([0, 1, 1, 30], (50, 1))
    items = (
        centres[rng.integers(50, size=size)] + rng.normal(size=(size, width)) * 0.01 * (seed % 2)
    ).astype(np.float32)
    users = (rng.normal(size=(3, width)) * [[0], [1], [100]]).astype(np.float32)
    seen = [np.argsort(-items @ user)[:9:2] for user in users]
    excluded = sg.Ragged.from_lengths(np.concatenate(seen)[:, None], [5] * 3)
    for allowed in (None, rng.random(size) < 0.5, rng.random(size) < 0.001):
        found = ExactSearch(items).best_items(users, k, excluded, allowed).items
        for user, own, its in zip(users, found, seen, strict=True):
            order = np.argsort(-np.einsum("ij,ij->i", np.tile(user, (size, 1)), items), kind="stable")
            order = order[~np.isin(order, its) & (True if allowed is None else allowed[order])]
            assert own[own != search.NONE].tolist() == order[:k].tolist()


def test_an_index_searches_few_cells_and_finds_nearly_all_of_the_best():
    rng = np.random.default_rng(0)
    centres, kinds = rng.normal(size=(100, 16)), rng.integers(100, size=20_000)
    items, users = (
        (each + rng.normal(size=each.shape) / 4).astype(np.float32) for each in (centres[kinds], centres)
    )
    index = ItemIndex(ExactSearch(items), lambda: users[:50])
    assert 0.97 <= index.recall < 1
    seen = sg.Ragged.from_lengths(search.best_items(users[50:], items, 3).items.reshape(-1, 1), [3] * 50)
    for allowed in (None, rng.random(20_000) < 0.5, kinds < 50, kinds == 7):
        found, wanted = (
            index.best_items(users[50:], 20, seen, allowed),
            search.best_items(users[50:], items, 20, seen, allowed),
        )
        assert np.mean(list(map(np.isin, wanted.items, found.items))) > 0.93
        assert (found.items >= 0).all() and (allowed is None or allowed[found.items].all())
        assert not any(map(np.any, map(np.isin, seen.values.reshape(50, 3), found.items)))
