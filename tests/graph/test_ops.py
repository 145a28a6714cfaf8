"""Each op, compiled and padded, against NumPy; and its gradient against finite differences."""

import numpy as np
import pytest
from scipy import special

import slotgraph as sg
from slotgraph.executor.data.columns import values_of
from tests.support import assert_gradient, assert_same_state, started, state

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(2, 5, 3, 4)).astype(np.float32)
LENGTHS = [2, 0, 3, 1, 0]
ITEMS = RNG.normal(size=(6, 2)).astype(np.float32)
ROWS = np.split(ITEMS, np.cumsum(LENGTHS)[:-1])
CLASSES = np.array([[0], [3], [1], [3], [2]])
FEED = {"x": X, "y": Y, "items": sg.Ragged.from_lengths(ITEMS, LENGTHS), "classes": CLASSES}
P, BINARY = special.expit(X[:, 0, :1]), CLASSES % 2


class Inputs:
    def __init__(self):
        self.x, self.y = sg.data("x", [-1, 3, 4]), sg.data("y", [-1, 3, 4])
        self.items = sg.data("items", [-1, 2], lod_level=1)
        self.classes = sg.data("classes", [-1, 1], "int64")


def pooled(reduce):
    return np.array([reduce(rows) if len(rows) else np.zeros(2) for rows in ROWS])


def standardised(x, axis):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def pairwise(groups):
    examples = list(zip(X[:, 0, 0], CLASSES, groups, strict=True))
    losses = [
        [np.log1p(np.exp(other - score)) for other, worse, its in examples if worse < label and its == group]
        for score, label, group in examples
    ]
    return np.array([[np.mean(each or [0])] for each in losses])


def lambda_rank():
    scores, gains = X[:, 0, 0], CLASSES[:, 0]
    discounts = 1 / np.log2(2 + (-scores).argsort().argsort())
    ideal = np.sort(gains)[::-1] @ (1 / np.log2(2 + np.arange(len(gains))))
    changes = np.maximum(gains[:, None] - gains, 0) * np.abs(discounts[:, None] - discounts) / ideal
    return (changes * np.log1p(np.exp(scores - scores[:, None]))).sum(1, keepdims=True)


def attended(items, heads, window):
    found = []
    for at, item in enumerate(items):
        seen = items[max(at + 1 - window, 0) : at + 1].reshape(-1, heads, len(item) // heads)
        weights = special.softmax((seen[-1] * np.tanh(seen)).sum(2) / np.sqrt(seen.shape[2]), 0)
        found.append((weights[..., None] * seen**2).sum(0).ravel())
    return np.reshape(found, items.shape)


def sampled_softmax(v):
    negatives = sg.constant(Y[:4, 0]) * sg.mean(v.y)
    ids, log_q = sg.constant([3, 1, 3, 9]), sg.constant(X[0, 0])
    return sg.nn.sampled_cross_entropy(
        v.x[:, 0], v.x[:, 1], negatives, ids=v.classes, negative_ids=ids, log_q=log_q
    )


RIVALS = np.where(CLASSES == [3, 1, 3, 9], -np.inf, X[:, 0] @ Y[:4, 0].T * Y.mean() - X[0, 0])
SAMPLED = -special.log_softmax(np.hstack([(X[:, 0] * X[:, 1]).sum(1, keepdims=True), RIVALS]), 1)[:, :1]
LOGISTIC = -(BINARY * np.log(P) + (1 - BINARY) * np.log(1 - P))
CROSS_ENTROPY = -np.take_along_axis(special.log_softmax(X[:, 0], -1), CLASSES, 1)
SAME_CLASS = (CLASSES == CLASSES.T) & ~np.eye(5, dtype=bool)
CASES = {
    "sampled softmax": (sampled_softmax, SAMPLED),
    "in-batch softmax with log Q": (
        lambda v: sg.nn.in_batch_cross_entropy(v.x[:, 0], v.y[:, 0], log_q=v.y[:, 1, :1]),
        -np.diag(special.log_softmax(X[:, 0] @ Y[:, 0].T - Y[:, 1, 0], 1))[:, None],
    ),
    "positions": (lambda v: sg.nn.sequence_position(v.items), np.array([[0], [1], [0], [1], [2], [0]])),
    "an item of each example": (
        lambda v: sg.nn.sequence_take(v.items, v.classes),
        np.array([ITEMS[0], [0, 0], ITEMS[3], [0, 0], [0, 0]]),
    ),
    "the item before": (
        lambda v: sg.nn.sequence_take(v.items, sg.nn.sequence_position(v.items) - 1),
        np.array([[0, 0], ITEMS[0], [0, 0], ITEMS[2], ITEMS[3], [0, 0]]),
    ),
    "attention among items": (
        lambda v: sg.nn.sequence_attention(
            v.items, sg.nn.tanh(v.items), sg.square(v.items), heads=2, window=2
        ),
        np.concatenate([attended(rows, 2, 2) for rows in ROWS]),
    ),
    "arithmetic": (lambda v: (v.x + 1) * v.y - 2 / (3 + abs(v.y)) - -v.x, (X + 1) * Y - 2 / (3 + abs(Y)) + X),
    "power": (lambda v: abs(v.x) ** 1.5 + 2**v.y, abs(X) ** 1.5 + 2**Y),
    "array operand": (lambda v: np.arange(4.0) * v.x, np.arange(4.0) * X),
    "logs": (
        lambda v: sg.log(sg.exp(v.x) + 1) + sg.log1p(sg.square(v.y)),
        np.log(np.exp(X) + 1) + np.log1p(Y**2),
    ),
    "sqrt": (lambda v: sg.sqrt(abs(v.x)), np.sqrt(abs(X))),
    "extremes": (
        lambda v: sg.maximum(v.x, v.y) - sg.minimum(v.x, 0.2),
        np.maximum(X, Y) - np.minimum(X, 0.2),
    ),
    "clip": (lambda v: sg.clip(v.x, -0.5, 1), X.clip(-0.5, 1)),
    "where": (
        lambda v: sg.where((v.x > 0) & ~(v.y <= 0) | (v.x < -1), v.x, 7),
        np.where((X > 0) & (Y > 0) | (X < -1), X, 7),
    ),
    "integers": (lambda v: (v.classes * 2**40 + 5) // 3 % 7, (CLASSES * 2**40 + 5) // 3 % 7),
    "integers and floats": (lambda v: v.classes / 2 + v.classes * 0.5, CLASSES * 1.0),
    "equal": (
        lambda v: sg.equal(sg.argmax(v.x[:, 0], keepdim=True), v.classes),
        X[:, 0].argmax(1)[:, None] == CLASSES,
    ),
    "cast": (lambda v: sg.cast(v.x * 2.0**40, "int64"), (X * 2.0**40).astype(np.int64)),
    "relu": (lambda v: sg.nn.relu(v.x), np.maximum(X, 0)),
    "sigmoid": (lambda v: sg.nn.sigmoid(v.x), special.expit(X)),
    "tanh": (lambda v: sg.nn.tanh(v.x), np.tanh(X)),
    "softsign": (lambda v: sg.nn.softsign(v.x), X / (1 + abs(X))),
    "softplus": (lambda v: sg.nn.softplus(v.x * 100), np.logaddexp(0, X * 100)),
    "silu": (lambda v: sg.nn.silu(v.x), X * special.expit(X)),
    "gelu": (lambda v: sg.nn.gelu(v.x), X * special.expit(1.5957691216 * (X + 0.044715 * X**3))),
    "softmax": (lambda v: sg.nn.softmax(v.x + 100, 1), special.softmax(X, 1)),
    "stop_gradient": (lambda v: sg.stop_gradient(v.x) * v.x, X * X),
    "reshape": (lambda v: v.x.reshape([-1, 2, -1]), X.reshape(5, 2, 6)),
    "axes": (lambda v: sg.squeeze(sg.unsqueeze(sg.transpose(v.x, [0, 2, 1]), -1), 3), X.transpose(0, 2, 1)),
    "index": (
        lambda v: v.x[:, ::-2, None, -1] + v.y[..., :1, :2][:, 0, :, None],
        X[:, ::-2, None, -1] + Y[:, 0, :2, None],
    ),
    "concat": (lambda v: sg.concat([v.x, v.y[..., :1]]), np.concatenate([X, Y[..., :1]], -1)),
    "stack": (lambda v: sg.stack([v.x, v.y], 2), np.stack([X, Y], 2)),
    "split": (lambda v: sg.split(v.x, [1, 3])[1] * sg.split(v.y, 4)[2], X[..., 1:] * Y[..., 2:3]),
    "sum": (lambda v: sg.sum(v.x, [1, -1], keepdim=True), X.sum((1, 2), keepdims=True)),
    "batch sum": (lambda v: sg.sum(v.x, 0), X.sum(0)),
    "batch mean": (lambda v: sg.mean(v.x, [0, 2]), X.mean((0, 2))),
    "batch extremes": (lambda v: sg.max(v.x, 0) - sg.min(v.y), X.max(0) - Y.min()),
    "items mean": (lambda v: sg.mean(v.items, 0), ITEMS.mean(0)),
    "matmul": (lambda v: sg.matmul(v.x, v.y, transpose_y=True), X @ Y.transpose(0, 2, 1)),
    "matmul with a matrix": (lambda v: Y[0].T @ (v.x @ Y[1].T), Y[0].T @ (X @ Y[1].T)),
    "fc": (
        lambda v: sg.nn.fc(
            v.x, 2, weight_attr=sg.initializer.Constant(0.5), bias_attr=sg.initializer.Constant(1)
        ),
        np.tile(X.sum((1, 2))[:, None] / 2 + 1, 2),
    ),
    "cosine": (lambda v: sg.nn.cosine_similarity(v.x, v.y), (unit(X) * unit(Y)).sum(-1, keepdims=True)),
    "normalize": (lambda v: sg.nn.normalize(v.x), unit(X)),
    "layer_norm": (lambda v: sg.nn.layer_norm(v.x), standardised(X, -1)),
    "batch_norm": (lambda v: sg.nn.batch_norm(v.x), standardised(X, (0, 1))),
    "batch_norm of items": (lambda v: sg.nn.batch_norm(v.items), standardised(ITEMS, 0)),
    "logistic loss": (
        lambda v: sg.nn.binary_cross_entropy_with_logits(v.x[:, 0, :1], v.classes % 2),
        LOGISTIC,
    ),
    "log_loss": (lambda v: sg.nn.log_loss(sg.nn.sigmoid(v.x[:, 0, :1]), v.classes % 2), LOGISTIC),
    "cross_entropy": (lambda v: sg.nn.cross_entropy(v.x[:, 0], v.classes), CROSS_ENTROPY),
    "cross_entropy of chances": (
        lambda v: sg.nn.cross_entropy(sg.nn.softmax(v.x[:, 0]), v.classes, use_softmax=False),
        CROSS_ENTROPY,
    ),
    "square error": (
        lambda v: sg.nn.square_error_cost(v.x[:, 0, 0], v.classes),
        (X[:, 0, 0] - CLASSES[:, 0]) ** 2,
    ),
    "hinge": (lambda v: sg.nn.pairwise_hinge(v.x, v.y, margin=0.3), np.maximum(0, 0.3 - X + Y)),
    "pool sum": (lambda v: sg.nn.sequence_pool(v.items, "sum"), pooled(lambda r: r.sum(0))),
    "pool mean": (lambda v: sg.nn.sequence_pool(v.items, "AVERAGE"), pooled(lambda r: r.mean(0))),
    "pool sqrt": (lambda v: sg.nn.sequence_pool(v.items, "sqrt"), pooled(lambda r: r.sum(0) / len(r) ** 0.5)),
    "pool max": (lambda v: sg.nn.sequence_pool(v.items, "max"), pooled(lambda r: r.max(0))),
    "pool first": (lambda v: sg.nn.sequence_pool(v.items, "first"), pooled(lambda r: r[0])),
    "pool last": (lambda v: sg.nn.sequence_pool(v.items, "last"), pooled(lambda r: r[-1])),
    "sequence_softmax": (
        lambda v: sg.nn.sequence_softmax(v.items + 90),
        np.vstack([special.softmax(r, 0) for r in ROWS if len(r)]),
    ),
    "sequence_expand": (
        lambda v: sg.nn.sequence_expand(v.x[:, 0, :2], v.items) * v.items,
        X[:, 0, :2].repeat(LENGTHS, 0) * ITEMS,
    ),
    "sequence_length": (lambda v: sg.nn.sequence_length(v.items * 2), np.array(LENGTHS)[:, None]),
    "sequence_window": (
        lambda v: sg.nn.sequence_window(v.items, 3),
        np.array([np.pad(r, [(1, 1), (0, 0)])[at : at + 3] for r in ROWS for at in range(len(r))]),
    ),
    "in-batch loss": (
        lambda v: sg.nn.in_batch_cross_entropy(v.x[:, 0], v.y[:, 0]),
        -special.log_softmax(X[:, 0] @ Y[:, 0].T, 1).diagonal()[:, None],
    ),
    "in-batch loss with groups": (
        lambda v: sg.nn.in_batch_cross_entropy(v.x[:, 0], v.y[:, 0], group=v.classes * 2**40),
        -special.log_softmax(X[:, 0] @ Y[:, 0].T - 1e9 * SAME_CLASS, 1).diagonal()[:, None],
    ),
    "abs and pow": (lambda v: sg.add(sg.pow(sg.abs(v.x), 1.5), sg.multiply(v.x, v.y)), abs(X) ** 1.5 + X * Y),
    "exact gelu": (lambda v: sg.nn.gelu(v.x, approximate=False), X * special.ndtr(X)),
    "leaky_relu": (lambda v: sg.nn.leaky_relu(v.x, 0.2), np.where(X > 0, X, 0.2 * X)),
    "prelu": (
        lambda v: sg.nn.prelu(v.x, sg.constant([0.1, 0.2, 0.3])),
        np.where(X > 0, X, X * [[0.1], [0.2], [0.3]]),
    ),
    "dice": (lambda v: sg.nn.dice(v.x), X * special.expit((X - X.mean((0, 1))) / X.std((0, 1)))),
    "data_norm": (lambda v: sg.nn.data_norm(v.x), X),
    "batch_norm of axis 1": (lambda v: sg.nn.batch_norm(v.x, data_layout="NCHW"), standardised(X, (0, 2))),
    "more shapes": (
        lambda v: sg.squeeze(sg.unsqueeze(sg.flatten(sg.reshape(v.x, [0, 0, 2, 2]), 1, 2), [1, -1]), [1, 4]),
        X.reshape(5, 6, 2),
    ),
    "tile": (lambda v: sg.tile(v.x, [1, 2, 3]) + sg.tile(v.y, [2, 3]), np.tile(X + Y, [1, 2, 3])),
    "cumsum": (lambda v: sg.cumsum(v.x, 1) + sg.cumsum(v.y, -1), X.cumsum(1) + Y.cumsum(2)),
    "gather": (lambda v: sg.gather(v.x, [3, 0, 3], -1), X[..., [3, 0, 3]]),
    "gather for each example": (
        lambda v: sg.gather(v.x, v.classes, 2),
        np.take_along_axis(X, CLASSES[:, None], 2),
    ),
    "gather from a shared value": (
        lambda v: sg.gather(sg.constant(Y[0].T), v.classes),
        Y[0].T[CLASSES[:, 0]],
    ),
    "top_k": (lambda v: sg.top_k(v.x, 2, 1)[0], np.sort(X, 1)[:, :-3:-1]),
    "top_k's positions": (lambda v: sg.top_k(v.x, 3)[1], np.argsort(-X)[..., :3]),
    "gather of the top": (
        lambda v: sg.gather(v.y, sg.top_k(v.x[:, :, 0], 2)[1], 1),
        np.take_along_axis(Y, np.argsort(-X[:, :, 0])[:, :2, None], 1),
    ),
    "einsum": (
        lambda v: sg.einsum("bid,ide,bje->bji", v.x, X[:3, :1].repeat(4, 1), v.y),
        np.einsum("bid,ide,bje->bji", X, X[:3, :1].repeat(4, 1), Y),
    ),
    "focal loss": (
        lambda v: sg.nn.sigmoid_focal_loss(v.x[:, 0, :1], v.classes % 2, gamma=1.5),
        LOGISTIC * np.where(BINARY, 0.25 * (1 - P) ** 1.5, 0.75 * P**1.5),
    ),
    "huber loss": (lambda v: sg.nn.smooth_l1_loss(v.x, v.y, delta=0.7), special.huber(0.7, X - Y)),
    "poisson loss": (
        lambda v: sg.nn.poisson_nll_loss(v.x[:, 0, :1], v.classes),
        np.exp(X[:, 0, :1]) - CLASSES * X[:, 0, :1],
    ),
    "pairwise loss": (
        lambda v: sg.nn.in_batch_pairwise_loss(v.x[:, 0, :1], v.classes),
        pairwise(0 * CLASSES),
    ),
    "pairwise loss in groups": (
        lambda v: sg.nn.in_batch_pairwise_loss(v.x[:, 0, :1], v.classes, group=v.classes % 2),
        pairwise(BINARY),
    ),
    "lambda rank": (
        lambda v: sg.nn.lambda_rank_loss(v.x[:, 0, :1], v.classes, group=v.classes * 0),
        lambda_rank(),
    ),
    "sequence_pad from the end": (
        lambda v: sg.nn.sequence_pad(v.items, 2, from_end=True),
        np.array([np.vstack([np.zeros((2, 2)), r])[-2:] for r in ROWS]),
    ),
    "sequence_pad": (
        lambda v: sg.nn.sequence_pad(v.items, 2),
        np.array([np.vstack([r, np.zeros((2, 2))])[:2] for r in ROWS]),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_value_and_gradient(case, program):
    build, expected = CASES[case]
    inputs = Inputs()
    result = build(inputs)
    used = program.graph.ancestors([result.name])
    wanted = [
        each for each in (inputs.x, inputs.y, inputs.items) if each.name in used and result.dtype == "float32"
    ]
    loss = sg.sum(sg.nn.tanh(result * 0.3 + 0.1))
    gradients = sg.gradients(loss, wanted)
    executor = started()
    before = state()
    value, *fetched = executor.run(feed=FEED, fetch_list=[result, *gradients])

    assert isinstance(value, sg.Ragged) == bool(result.lod_level)
    value = values_of(value)
    assert value.dtype == result.dtype
    assert value.shape == expected.shape
    assert result.type.item_shape == (value.shape[1:] if result.type.batched else value.shape)
    np.testing.assert_allclose(value, expected, rtol=0 if result.type.is_integer else 1e-4, atol=1e-5)
    for variable, gradient in zip(wanted, fetched, strict=True):
        assert_gradient(
            program.graph, FEED, before, loss.name, variable.name, gradient, np.random.default_rng(1)
        )


def recurrence(cell, steps, w, u, b):
    """One example's outputs, from the textbook equations."""
    h = c = np.zeros(len(u))
    for x in steps:
        given, recalled = (x @ w + b).reshape(-1, len(u)), (h @ u).reshape(-1, len(u))
        gates = special.expit(given + recalled)
        if cell == "gru":
            h = gates[0] * h + (1 - gates[0]) * np.tanh(given[2] + gates[1] * recalled[2])
        else:
            c = gates[2] * c + gates[0] * np.tanh(given[3] + recalled[3])
            h = gates[1] * np.tanh(c)
        yield h


@pytest.mark.parametrize(("cell", "order"), [("gru", 1), ("lstm", -1)])
def test_recurrent_layers(cell, order, program):
    inputs = Inputs()
    every, last = getattr(sg.nn, cell)(inputs.x, 2, inputs.classes, reverse=order < 0, name="cell")
    loss = sg.sum(sg.nn.tanh(every + 0.1)) + sg.sum(last * last)
    wanted = [inputs.x, *program.all_parameters()]
    gradients = sg.gradients(loss, wanted)
    outputs, lasts, *fetched = started().run(feed=FEED, fetch_list=[every, last, *gradients])
    values = state()
    for x, (length,), found, found_last in zip(X, CLASSES, outputs, lasts, strict=True):
        states = [np.zeros(2), *recurrence(cell, x[:length][::order], *(values[f"cell.{p}"] for p in "wub"))]
        np.testing.assert_allclose(found, states[1:][::order] + states[:1] * (3 - length), atol=1e-5)
        np.testing.assert_allclose(found_last, states[-1], atol=1e-5)
    for variable, gradient in zip(wanted, fetched, strict=True):
        assert_gradient(program.graph, FEED, values, loss.name, variable.name, gradient, RNG)


def test_a_zero_vector_has_a_cosine_of_zero_and_a_finite_gradient():
    x = sg.data("x", [-1, 2])
    cosine = sg.nn.cosine_similarity(x, x + 1)
    value, gradient = started().run(
        feed={"x": [[0, 0]]}, fetch_list=[cosine, *sg.gradients(sg.sum(cosine), [x])]
    )
    assert value == 0
    assert np.isfinite(gradient).all()


def test_a_batch_with_no_items_at_all(kernels):
    ids = sg.data("ids", [-1, 1], "int64", lod_level=1)
    vectors = sg.nn.embedding(ids, [5, 3])
    pools = [sg.nn.sequence_pool(vectors, how) for how in ("sum", "mean", "max", "last")]
    sg.optimizer.SGD(1).minimize(sg.sum(sg.concat(pools)))
    executor = started()
    *values, gradient = executor.run(feed={"ids": [[], []]}, fetch_list=[*pools, "embedding_0.w@GRAD"])
    np.testing.assert_array_equal(values, np.zeros((4, 2, 3)))
    assert gradient.ids.size == 0


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_ids_keep_all_64_bits(dtype):
    ids = sg.data("ids", [-1, 1], dtype)
    rows = sg.nn.embedding(ids % 1000, [1000, 1], param_attr=sg.initializer.Assign(np.arange(1000)[:, None]))
    given = [0, 2**32 + 1, 2**63 + 7, 2**64 - 1]
    fetched, found = started().run(feed={"ids": given}, fetch_list=[ids, rows])
    assert fetched.ravel().tolist() == given
    assert found.ravel().tolist() == [id % 1000 for id in given]


@pytest.mark.parametrize(
    "transform",
    [
        lambda e, w, x: e / w,
        lambda e, w, x: e * sg.log(w),
        lambda e, w, x: e / sg.sqrt(sg.sum(e * e, 1, keepdim=True)),
        lambda e, w, x: e - sg.max(e),
        lambda e, w, x: sg.nn.sequence_expand(sg.nn.fc(x, 3), e) / w,
        lambda e, w, x: sg.nn.batch_norm(e / w),
    ],
)
def test_a_slot_that_is_empty_in_the_whole_batch_changes_nothing(transform, kernels):
    ids, x = sg.data("ids", [-1, 1], "int64", lod_level=1), sg.data("x", [-1, 1])
    items = transform(sg.nn.embedding(ids, [5, 3]), sg.data("w", [-1, 1], lod_level=1, aligned_with=ids), x)
    sg.optimizer.SGD(1).minimize(sg.sum(sg.nn.sequence_pool(sg.nn.fc(items, 3), "sum")))
    executor = started()
    before = state()
    executor.run(feed={"ids": [[], []], "w": [[], []], "x": [1, 2]})
    assert_same_state(state(), before | {"clock_0": [1, 2]})
