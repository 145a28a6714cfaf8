"""Optimizers against their textbook formulas in NumPy, on a table with duplicate ids and a dense weight."""

import math

import numpy as np
import pytest

import slotgraph as sg
from tests.support import assert_same_state, started, state

OPT = sg.optimizer
RATE, ROWS, WIDTH = 0.1, 12, 5


def sgd(w, g, a, b, step):
    return w - RATE * g, a, b


def momentum(w, g, velocity, b, step):
    velocity = 0.8 * velocity + g
    return w - RATE * velocity, velocity, b


def nesterov(w, g, velocity, b, step):
    velocity = 0.8 * velocity + g
    return w - RATE * (g + 0.8 * velocity), velocity, b


def adagrad(w, g, squares, b, step):
    squares = squares + g**2
    return w - RATE * g / (np.sqrt(squares + 0.1) + 1e-6), squares, b


def row_wise_adagrad(w, g, squares, b, step):
    squares = squares + (g**2).mean(1, keepdims=True)
    return w - RATE * g / (np.sqrt(squares + 0.1) + 1e-6), squares, b


def adam(w, g, m, v, step):
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
    return w - RATE * m / (1 - 0.9**step) / (np.sqrt(v / (1 - 0.999**step)) + 1e-8), m, v


def adamw(w, g, m, v, step):
    return adam(w * (1 - RATE * 0.3), g, m, v, step)


def ftrl(w, g, z, n, step):
    z = np.where(n == 0, -w / RATE, z)
    z, n = z + g - (np.sqrt(n + g**2) - np.sqrt(n)) / RATE * w, n + g**2
    return np.where(abs(z) <= 0.4, 0, -(z - np.sign(z) * 0.4) / ((1 + np.sqrt(n)) / RATE + 0.2)), z, n


CASES = {
    sgd: lambda **more: OPT.SGD(RATE, **more),
    momentum: lambda **more: OPT.Momentum(RATE, 0.8, **more),
    nesterov: lambda **more: OPT.Momentum(RATE, 0.8, use_nesterov=True, **more),
    adagrad: lambda **more: OPT.Adagrad(RATE, initial_accumulator_value=0.1, **more),
    row_wise_adagrad: lambda **more: OPT.RowWiseAdagrad(RATE, initial_accumulator_value=0.1, **more),
    adam: lambda **more: OPT.Adam(RATE, **more),
    adamw: lambda **more: OPT.AdamW(RATE, weight_decay=0.3, **more),
    ftrl: lambda **more: OPT.Ftrl(RATE, l1=0.4, l2=0.2, **more),
}


def declare(**attr):
    """Two lookups of one table. The loss is a tenth of the squared length of (pooled + single) * scale."""
    words, word = sg.data("words", [-1, 1], "int64", lod_level=1), sg.data("word", [-1, 1], "int64")
    shared = sg.ParamAttr("table", initializer=sg.initializer.Normal(), **attr)
    pooled = sg.nn.sequence_pool(
        sg.nn.embedding(words, [ROWS, WIDTH], padding_idx=0, param_attr=shared), "sum"
    )
    scale = sg.create_parameter(
        [1, WIDTH], attr=sg.ParamAttr("scale", initializer=sg.initializer.Normal(), **attr)
    )
    return 0.1 * sg.sum(sg.square((pooled + sg.nn.embedding(word, [ROWS, WIDTH], param_attr=shared)) * scale))


def batches():
    rng = np.random.default_rng(0)
    for _ in range(6):
        yield {
            "words": [[3, 3, 0, int(rng.integers(1, 10))], [], [5, 3]],
            "word": rng.integers(1, 10, size=3),
        }


@pytest.mark.parametrize("extras", [False, True], ids=["plain", "l2 and clipping"])
@pytest.mark.parametrize("formula", CASES, ids=lambda formula: formula.__name__)
def test_against_numpy(formula, extras, kernels):
    l2, limit = (0.05, 0.5) if extras else (0.0, math.inf)
    loss = declare(regularizer=sg.L2Decay(l2))
    CASES[formula](grad_clip=OPT.ClipGradByGlobalNorm(limit) if extras else None).minimize(loss)
    executor, scope = started(), sg.global_scope()
    table, scale = (
        [scope.get(name).astype(float), *np.zeros((2, *scope.get(name).shape))] for name in ("table", "scale")
    )
    for step, feed in enumerate(batches(), 1):
        bags = [
            [id for id in words if id] + [word]
            for words, word in zip(feed["words"], feed["word"], strict=True)
        ]
        sums = np.array([table[0][bag].sum(0) for bag in bags])
        table_gradient, scale_gradient = (
            np.zeros((ROWS, WIDTH)),
            (0.2 * sums**2 * scale[0]).sum(0, keepdims=True),
        )
        for bag, total in zip(bags, sums, strict=True):
            np.add.at(table_gradient, bag, 0.2 * total * scale[0][0] ** 2)
        shrink = min(1, limit / math.hypot(np.linalg.norm(table_gradient), np.linalg.norm(scale_gradient)))
        unique_rows = np.unique(np.concatenate(bags))
        rows = [array[unique_rows] for array in table]
        new = formula(rows[0], shrink * table_gradient[unique_rows] + l2 * rows[0], *rows[1:], step)
        for array, values in zip(table, new, strict=True):
            array[unique_rows] = values
        dense_formula = adagrad if formula is row_wise_adagrad else formula
        scale = dense_formula(scale[0], shrink * scale_gradient + l2 * scale[0], *scale[1:], step)
        executor.run(feed=feed)
        np.testing.assert_allclose(scope.get("table"), table[0], rtol=2e-4, atol=2e-5)
        np.testing.assert_allclose(scope.get("scale"), scale[0], rtol=2e-4, atol=2e-5)


def trained(minimize, **attr):
    with sg.program_guard(sg.Program(), sg.Program()), sg.scope_guard(sg.Scope()):
        minimize(declare(**attr))
        executor = started()
        for feed in batches():
            executor.run(feed=feed)
        return state()


def test_a_multiplier_scales_the_rate():
    halved = trained(OPT.Adam(0.2).minimize, learning_rate=0.5)
    assert_same_state(halved, trained(OPT.Adam(0.1).minimize), rtol=1e-6)


def test_weight_decay_is_the_default_regularizer():
    decayed = trained(OPT.Adagrad(0.1, weight_decay=0.5).minimize)
    assert_same_state(
        decayed, trained(OPT.Adagrad(0.1, weight_decay=9).minimize, regularizer=sg.L2Decay(0.5))
    )
    assert not np.allclose(decayed["table"], trained(OPT.Adagrad(0.1).minimize)["table"])


def test_two_optimizers_share_a_loss_and_a_row(kernels):
    ids = sg.data("ids", [-1, 1], "int64")
    one = sg.initializer.Constant(1.0)
    wide, deep, frozen = (
        sg.nn.embedding(
            ids, [3, 2], param_attr=sg.ParamAttr(name, initializer=one, trainable=name != "frozen")
        )
        for name in ("wide", "deep", "frozen")
    )
    loss = sg.sum(frozen * (3 * wide + 4 * deep))
    OPT.SGD(0.1).minimize(loss, parameters=["wide"])
    assert [each.name for each in OPT.Adagrad(0.5).minimize(loss)] == ["deep"]
    started().run(feed={"ids": [1]})
    for name, expected in {"wide": 0.7, "deep": 0.5, "frozen": 1}.items():
        np.testing.assert_allclose(sg.global_scope().get(name)[:, 0], [1, expected, 1], rtol=1e-5)


def test_rows_behind_stop_gradient_are_not_touched(kernels):
    first, second = (
        sg.nn.embedding(sg.data(name, [-1, 1], "int64"), [4, 2], param_attr="table") for name in "ab"
    )
    OPT.SGD(0.1, weight_decay=1.0).minimize(sg.sum(first * sg.stop_gradient(second)))
    executor = started()
    before = sg.global_scope().get("table")
    executor.run(feed={"a": [1], "b": [2]})
    assert (sg.global_scope().get("table") != before).any(1).tolist() == [False, True, False, False]


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (OPT.ExponentialDecay(8, 0.5), [8, 4, 2, 1, 0.5]),
        (OPT.ExponentialDecay(8, 0.5, decay_steps=2, staircase=True), [8, 8, 4, 4, 2]),
        (OPT.PolynomialDecay(5, 2, end_lr=1, power=2), [5, 2, 1, 1, 1]),
        (OPT.CosineDecay(5, 3, end_lr=1), [5, 4, 2, 1, 1]),
        (OPT.PiecewiseDecay([1, 3], [3, 2, 1]), [3, 2, 2, 1, 1]),
        (OPT.LinearWarmup(OPT.ExponentialDecay(4, 0.5), 2), [0, 2, 4, 2, 1]),
    ],
)
def test_schedules(schedule, rates):
    weight = sg.create_parameter([1])
    row = sg.nn.embedding(sg.data("id", [-1, 1], "int64"), [1, 1], param_attr=sg.initializer.Constant(0))
    OPT.SGD(schedule).minimize(-sg.sum(row + weight))
    executor = started()
    for total in np.cumsum(rates):
        np.testing.assert_allclose(
            np.ravel(executor.run(feed={"id": [0]}, fetch_list=[weight])), total, rtol=1e-5
        )
        np.testing.assert_allclose(sg.global_scope().get("embedding_0.w"), total, rtol=1e-5)


@pytest.mark.parametrize("optimizer", [OPT.SGD, OPT.Momentum, OPT.Adagrad, OPT.Adam, OPT.AdamW, OPT.Ftrl])
def test_a_tiny_rate_leaves_the_weights_where_they_were(optimizer, kernels):
    optimizer(1e-7).minimize(declare())
    executor = started()
    before = state()
    for feed in batches():
        executor.run(feed=feed)
    for name in ("table", "scale"):
        np.testing.assert_allclose(state()[name], before[name], atol=1e-4)
