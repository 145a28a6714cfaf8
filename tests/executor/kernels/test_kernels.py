"""The native core against its references."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from slotgraph.executor import native
from slotgraph.executor.kernels import Bags, DenseUpdate, PartUpdate, RowTerms, RuleAtStep
from slotgraph.executor.kernels.choice import choose_kernels
from slotgraph.executor.kernels.cpu import NativeKernels, register_kernels
from slotgraph.executor.kernels.cpu_layers import native_moments
from slotgraph.executor.kernels.xla import XlaKernels
from slotgraph.executor.tables import bags
from slotgraph.executor.tables.keys import Keys, KeysByStep
from slotgraph.graph import rules

HAS_COMPILER = any(map(shutil.which, [os.environ.get("CXX", "c++"), "g++", "clang++"]))
pytestmark = pytest.mark.skipif(not HAS_COMPILER and not native.core(), reason="there is no C++ compiler")

RULES = [
    rules.SGDRule(),
    rules.MomentumRule(0.9, True),
    rules.AdagradRule(1e-6, 0.0),
    rules.RowWiseAdagradRule(1e-6, 0.0),
    rules.AdamRule(0.9, 0.99, 1e-8, 0.1),
    rules.FtrlRule(0.5, 0.1, 1.0),
]


def test_the_native_core_is_built_and_used_wherever_there_is_a_compiler():
    assert native.core() is not None
    assert isinstance(
        choose_kernels(), NativeKernels if jnp.zeros(1).device.platform == "cpu" else XlaKernels
    )
    assert set(native.core().update_rules) == {rule.name for rule in RULES}


@pytest.fixture(autouse=True)
def registered():
    assert register_kernels()


def random_bags(rng, real, capacity, rows, singles=0):
    """The first `singles` bags are one id each."""
    sizes = np.concatenate(
        [np.ones(singles), rng.integers(4, size=real - singles), np.zeros(capacity - real)]
    )
    offsets = np.append(0, sizes.cumsum()).astype(np.int32)
    padded = np.append(rng.integers(rows, size=offsets[-1]), np.zeros(5)).astype(np.int32)
    weights = (
        jnp.asarray(rng.normal(size=len(padded)), jnp.float32) if rng.random() < 0.5 and not singles else None
    )
    return Bags(jnp.asarray(padded), jnp.asarray(offsets), weights)


@pytest.mark.parametrize("widths", [(1,), (16, 1), (3, 21), (149,)])
def test_pull_and_row_gradients(widths, both):
    rng = np.random.default_rng(sum(widths))
    table = jnp.asarray(rng.normal(size=(20, sum(widths) + 3)), jnp.float32)
    columns, shapes = np.cumsum([2, *widths[:-1]]).tolist(), [(8, 3, width) for width in widths]
    first, second = (random_bags(rng, 5 * 3, 8 * 3, 20) for _ in range(2))
    for ours, theirs in zip(
        *(each.pull(table, first, jnp.int32(5), columns, shapes) for each in both), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)
    cotangents = [jnp.asarray(rng.normal(size=shape), jnp.float32) for shape in shapes]
    pulls = [(first, cotangents), (second, [*[None] * (len(widths) - 1), cotangents[-1]])]
    (ours, our_squares), (theirs, squares) = (
        each.row_gradients(RowTerms(pulls, jnp.int32(20), 24, widths)) for each in both
    )
    np.testing.assert_allclose(ours[:20], theirs[:20], rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(our_squares, squares, rtol=1e-5)
    for each in both:
        alone, no_squares = each.row_gradients(RowTerms(pulls, jnp.int32(20), 24, widths), squared=False)
        np.testing.assert_allclose(alone[:20], theirs[:20], rtol=1e-5, atol=1e-6)
        assert not no_squares.size


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_push(rule, both):
    rng = np.random.default_rng(0)
    table = jnp.asarray(rng.uniform(0.1, 1, size=(30, 153)), jnp.float32)
    unique_rows, gradients = (
        jnp.asarray(rng.permutation(30)[:12], jnp.int32),
        jnp.asarray(rng.normal(size=(12, 40)), jnp.float32),
    )
    coefficients = rule.coefficients(jnp, 0.1, 3.0)
    parts = [
        PartUpdate(RuleAtStep(rule, 0.5, 0.01, coefficients), 0, 37, 1, (38, 76)[: len(rule.slots)]),
        PartUpdate(RuleAtStep(rule, 1.0, 0.0, coefficients), 37, 1, 38, (75, 113)[: len(rule.slots)]),
        # Neighbours that are updated alike, which the kernel takes as one.
        PartUpdate(RuleAtStep(rule, 1.0, 0.0, coefficients), 120, 9, 2, (131, 142)[: len(rule.slots)]),
        PartUpdate(RuleAtStep(rule, 1.0, 0.0, coefficients), 129, 2, 11, (140, 151)[: len(rule.slots)]),
    ]
    ours, theirs = (
        np.asarray(each.push(table, unique_rows, jnp.int32(9), gradients, parts, [])) for each in both
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)
    assert set(np.flatnonzero((ours != table).any(1))) == set(unique_rows[:9].tolist())


@pytest.mark.parametrize("l2", [0.0, 0.01])
@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_bags_with_cotangents_of_zeros_push_what_they_would_among_others(rule, l2, both):
    rng, (ours, theirs), widths = np.random.default_rng(1), both, (20, 1)
    table, unique_rows = rng.uniform(0.1, 1, (310, 63)).astype(np.float32), rng.permutation(310)[:303]
    pulls = []
    for count, singles in ((200, 0), (90, 90), (50, 0)):
        # Some are zeros only at their start, or only in one part.
        kept = (rng.random((count + 2, 1)) < 0.3) & (rng.random((count + 2, 21)) < 0.1)
        cotangents = np.split(np.float32(rng.normal(size=kept.shape) * kept), [20], 1)
        pulls.append((random_bags(rng, count, count + 2, 300, singles), cotangents))
    terms = RowTerms(pulls, jnp.int32(300), 303, widths)
    how = RuleAtStep(rule, 1.0, l2, rule.coefficients(jnp, 0.1, 3.0))
    parts = [PartUpdate(how, 0, 21, 0, (21, 42)[: len(rule.slots)])]
    summed, given, expected = (
        kernels.push(jnp.asarray(table), jnp.int32(unique_rows), terms.unique_rows, gradients, parts, [])
        for kernels, gradients in ((ours, terms), (ours, ours.row_gradients(terms)[0]), (theirs, terms))
    )
    np.testing.assert_array_equal(summed, given)
    np.testing.assert_allclose(summed, expected, rtol=1e-5, atol=1e-6)
    assert (summed != table).any()


@pytest.mark.parametrize("seed", range(6))
def test_a_rows_terms_are_added_in_the_order_of_the_ids(seed, both):
    rng, rows = np.random.default_rng(seed), 150
    widths = rng.choice([1, 2, 3, 16, 70], 3).tolist()
    pulls, expected = [], [np.zeros((rows + 20, width), np.float32) for width in widths]
    for count in rng.integers(1, 300, 1 + seed % 3):
        own = random_bags(rng, count, count, rows + 20, count * rng.integers(2))  # some are past the rows
        cotangents = [np.float32(rng.normal(size=(count, width))) for width in widths]
        cotangents[rng.integers(3)] = None
        pulls.append((own, cotangents))
        owners = np.arange(count).repeat(np.diff(own.offsets))
        weights = 1 if own.weights is None else np.asarray(own.weights)[: len(owners), None]
        for sums, cotangent in zip(expected, cotangents, strict=True):
            if cotangent is not None:
                np.add.at(sums, np.asarray(own.rows)[: len(owners)], weights * cotangent[owners])
    found, _ = both[0].row_gradients(RowTerms(pulls, jnp.int32(rows), rows + 20, widths))
    np.testing.assert_array_equal(found[:rows], np.hstack(expected)[:rows])


@pytest.mark.parametrize(("widths", "rows"), [((16, 1), 70_000), ((128,), 300), ((2, 2500), 5)])
def test_a_push_that_sums_its_gradients_is_the_same(widths, rows, both):
    rng, (ours, _), width = np.random.default_rng(0), both, sum(widths)
    table = jnp.asarray(rng.uniform(0.1, 1, (rows + 9, 2 * width)), jnp.float32)
    pulls = [
        (
            random_bags(rng, count, count + 2, rows),
            [jnp.asarray(rng.normal(size=(count + 2, each)), jnp.float32) for each in widths],
        )
        for count in (rows, 7)
    ]
    terms = RowTerms(pulls, jnp.int32(rows), rows + 3, widths)
    unique_rows = jnp.asarray(rng.permutation(rows + 9)[: rows + 3], jnp.int32)
    parts = [PartUpdate(RuleAtStep(RULES[2], 1.0, 0.0, (0.1, 1e-6)), 0, width, 0, (width,))]
    stored, _ = ours.row_gradients(terms)
    np.testing.assert_allclose(stored[:rows], both[1].row_gradients(terms)[0][:rows], rtol=1e-4, atol=1e-5)
    pushed = [
        ours.push(table, unique_rows, terms.unique_rows, each, parts, [])
        for each in (stored, ours.gradients_to_push(terms).rows)
    ]
    np.testing.assert_array_equal(*pushed)
    assert (pushed[0] != table).any()


@pytest.mark.parametrize(
    ("cotangents", "weight", "finite"),
    [
        ([1, 1, 1], 1, True),
        ([1, 1, np.nan], 1, True),  # of an empty bag
        ([1e19, -1e19, 0], 1, True),  # they cancel
        ([1e19, 1e19, 0], 1, False),  # only the sum's square overflows
        ([1e10, 0, 0], 1e10, False),
        ([1e-10, 0, 0], 1e30, False),
        ([0, 0, 0], np.inf, False),
        ([np.nan, 0, 0], 1, False),
    ],
)
def test_gradients_that_are_left_to_the_push_are_checked_exactly(cotangents, weight, finite, both):
    weights = None if weight == 1 else jnp.full(2, weight, jnp.float32)
    pull = (
        Bags(jnp.zeros(2, jnp.int32), jnp.array([0, 1, 2, 2]), weights),
        [jnp.array(cotangents, jnp.float32)],
    )
    for kernels in both:
        squares = kernels.gradients_to_push(RowTerms([pull], jnp.int32(1), 8, [1])).squares
        assert np.isfinite(squares).all() == finite


@pytest.mark.parametrize("shape", [(3, 1, 4), (5, 7, 39), (300, 26, 16)])
def test_moments(shape, both):
    rng = np.random.default_rng(0)
    x, *cotangents = (rng.normal(size=each).astype(np.float32) for each in (shape, shape[::2], shape[::2]))
    values, pull_back = jax.vjp(both[0].moments, jnp.asarray(x))
    np.testing.assert_allclose(values, [x.sum(1), (x * x).sum(1)], rtol=1e-5, atol=1e-5)
    expected = cotangents[0][:, None] + 2 * x * cotangents[1][:, None]
    np.testing.assert_allclose(pull_back(tuple(cotangents))[0], expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("all_finite", [True, False])
def test_dense_updates(all_finite, both):
    rng, updates = np.random.default_rng(0), []
    for rule, shape in zip(RULES, [(), (1,), (300, 500), (7, 3), (100_003,), (4, 2, 5)], strict=True):
        gradient, *state = (
            jnp.asarray(rng.uniform(0.1, 1, shape), jnp.float32) for _ in range(2 + len(rule.slots))
        )
        updates.append(
            DenseUpdate(
                RuleAtStep(rule.for_dense, -0.5, 0.01, rule.coefficients(jnp, 0.1, 3.0)), gradient, state
            )
        )
    for ours, theirs in zip(
        *(each.update_dense(updates, jnp.bool(all_finite)) for each in both), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(
        *(each.sums_of_squares([update.gradient for update in updates]) for each in both), rtol=1e-5
    )


def test_work_that_is_shared_among_threads(both):
    rng = np.random.default_rng(0)
    table, gradients = (jnp.asarray(rng.uniform(0.1, 1, (9000, width)), jnp.float32) for width in (64, 32))
    pulled = random_bags(rng, 9000, 9000, 9000, singles=5000)
    np.testing.assert_allclose(
        *(each.pull(table, pulled, jnp.int32(3000), [0], [(3000, 3, 32)])[0] for each in both), atol=1e-5
    )
    cotangents = [jnp.asarray(rng.normal(size=(3000, 3, width)), jnp.float32) for width in (16, 1)]
    sums = (
        each.row_gradients(RowTerms([(pulled, cotangents)], jnp.int32(9000), 9000, [16, 1])) for each in both
    )
    for ours, theirs in zip(*sums, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
    part = PartUpdate(RuleAtStep(RULES[2], 1.0, 0.0, (0.1, 1e-6)), 0, 32, 0, (32,))
    unique_rows = jnp.asarray(rng.permutation(9000), jnp.int32)
    np.testing.assert_allclose(
        *(each.push(table, unique_rows, jnp.int32(8999), gradients, [part], []) for each in both), atol=1e-6
    )


@pytest.mark.parametrize("size", [0, 1, 2, 3, 50, 70_000])
@pytest.mark.parametrize("kinds", [1, 40, 2**31])
def test_rows_are_numbered_in_the_order_of_their_first_appearance(size, kinds):
    rows = np.random.default_rng(size).integers(kinds, size=size).astype(np.int32)
    distinct, positions = bags.unique_rows(rows)
    assert distinct.tolist() == list(dict.fromkeys(rows.tolist()))
    np.testing.assert_array_equal(distinct[positions], rows)


@pytest.mark.parametrize("read", [(0, 1, 2), (0, 1), (1, 2), (2,)])
def test_moments_add_the_gradient_of_the_fields_that_they_hand_on(read, both):
    rng = np.random.default_rng(3)
    x = rng.normal(size=(9, 5, 37)).astype(np.float32)
    cotangents = [rng.normal(size=shape).astype(np.float32) for shape in ((9, 37), (9, 37), x.shape)]

    def gradient(outputs):
        return jax.grad(lambda x: sum(jnp.vdot(outputs(x)[at], cotangents[at]) for at in read))(x)

    expected = gradient(lambda x: (x.sum(1), (x * x).sum(1), x))
    np.testing.assert_allclose(gradient(native_moments), expected, rtol=1e-5, atol=1e-5)


def test_helping_threads_round_as_the_caller_does():
    """XLA flushes denormals, so a thread that didn't would make results depend on who did which rows."""
    table, ids = jnp.full((1, 64), 1e-30), jnp.zeros(50_000, jnp.int32)
    bagged = Bags(ids, jnp.arange(50_001), jnp.full(50_000, 1e-10))
    (vectors,) = NativeKernels().pull(table, bagged, jnp.int32(50_000), [0], [(50_000, 1, 64)])
    assert len(np.unique(np.asarray(vectors).view(np.int32))) == 1


def summed_gradients():
    rng, widths = np.random.default_rng(2), (37, 1)
    bagged = [random_bags(rng, 3000, 3000, 900, singles) for singles in (0, 0, 0, 2000)]
    pulls = [(each, [np.float32(rng.normal(size=(3000, width))) for width in widths]) for each in bagged]
    gradients, squares = NativeKernels().row_gradients(RowTerms(pulls, jnp.int32(800), 900, widths))
    return np.append(gradients[:800], squares).tobytes()


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="a process cannot choose its cores")
def test_a_single_core_sums_the_rows_gradients_to_the_same_bits():
    script = f"""
import os, sys
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from {__name__} import register_kernels, summed_gradients
register_kernels()
sys.stdout.buffer.write(summed_gradients())
"""
    alone = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[3])
    assert alone == summed_gradients()


def random_slot(rng, examples):
    pooling, rows = int(rng.integers(4)), int(rng.integers(1, 9))
    offsets = (
        np.append(0, rng.integers(4, size=examples).cumsum()) if pooling and rng.random() < 0.6 else None
    )
    per_row = 1 if offsets is not None else int(rng.integers(1, 4))
    count = examples * per_row if offsets is None else offsets[-1]
    weights = rng.normal(size=count).astype(np.float32) if rng.random() < 0.3 else None
    ids = rng.integers(rows, size=count).astype(np.uint64)
    clicks = rng.integers(2, size=examples).astype(np.float32) if rng.random() < 0.5 else None
    return bags.SlotIds(
        ids,
        offsets,
        weights,
        per_row,
        pooling,
        rows - 1,
        int(rng.integers(50)),
        rng.choice([None, 0]),
        float(rng.integers(2)),
        clicks,
    )


@pytest.mark.parametrize("seed", range(100))
def test_bags_their_numbering_and_their_rows(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    slots = [random_slot(rng, 12) for _ in range(rng.integers(1, 5))]
    ranges, together = np.sort(rng.integers(13, size=(4, 2))).tolist(), int(rng.choice([1, 2]))
    weighted, results = (
        seed % 3 > 0 or any(slot.weights is not None or slot.pooling > 1 for slot in slots),
        [],
    )

    def filled(reader, keys):
        rows, offsets, positions = np.full((4, 3, 160), -7, np.int32).swapaxes(0, 1)
        arrays = bags.BagArrays(
            rows, offsets, np.full((4, 160), -7, np.float32) if weighted else None, positions
        )
        edges, bad = bags.fill_bags(
            [arrays], [[(reader, *each) for each in ranges]], together, keys, threads=3
        )
        assert bad is None
        return arrays, edges

    for setting in "10":
        monkeypatch.setenv("SLOTGRAPH_NATIVE", setting)
        reader = bags.bag_reader(slots)
        fixed, _ = filled(reader, None)
        distinct = bags.deduplicate([fixed], 4, together)
        mapped, key_edges = filled(reader, room := Keys.empty(640))
        keys = KeysByStep(room, np.array(key_edges)).between(0, 4 // together)
        key_rows = (keys.keys.slices + keys.keys.ids).astype(np.int32)
        for part, count in enumerate(fixed.offsets[:, -1]):
            step, rows = part // together, fixed.rows[part, :count]
            own = distinct[step]
            np.testing.assert_array_equal(own[fixed.positions[part, :count]], rows)
            np.testing.assert_array_equal(key_rows[key_edges[step] + mapped.rows[part, :count]], rows)
            assert len(own) == len(set(own.tolist()))
        keys.keys.shows[:] = 1
        key_rows[(key_rows % 3 == 0) & (seed % 2 == 0)] = -1
        counts = bags.assign_rows(
            [mapped], together, keys, key_rows, unique := np.full((4, 640), -7, np.int32)
        )
        for part, count in enumerate(mapped.offsets[:, -1]):
            rows = fixed.rows[part, : fixed.offsets[part, -1]]
            np.testing.assert_array_equal(mapped.rows[part, :count], rows[(rows % 3 > 0) | (seed % 2 == 1)])
            np.testing.assert_array_equal(
                unique[part, mapped.positions[part, :count]], mapped.rows[part, :count]
            )
        sizes = [reader.count(*each) for each in ranges]
        results.append((sizes, *fixed, *distinct, *mapped, *keys.keys, counts, unique))
    for ours, theirs in zip(*results, strict=True):
        np.testing.assert_array_equal(ours, theirs)
