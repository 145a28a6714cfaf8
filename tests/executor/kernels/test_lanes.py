"""Regions that run in lanes, and the other kernels for dense ops, against NumPy and finite differences."""

import numpy as np
import pytest

import slotgraph as sg
from slotgraph.executor import native
from tests.executor.vector_widths import using_lanes
from tests.support import assert_gradient, random_lists, reference, started, state

pytestmark = pytest.mark.skipif(not native.core(), reason="there is no native core")


def kinds_that_run(executor, fetches):
    step, _ = executor.compiled(sg.default_main_program(), tuple(fetches), sg.global_scope())
    return [op.kind for op in step.kernels[0].fused(step.plan.dense_ops, step.plan.graph)]


def check(output, feed, rng):
    """Its values and all gradients. Returns the kinds of the ops that ran."""
    loss = sg.sum(output * rng.normal(size=output.shape[1:]))
    sg.optimizer.SGD(0.0).minimize(loss)
    program, executor = sg.default_main_program(), started()
    names, values = [each.name for each in program.all_parameters()], state()
    fetches = [output.name, *(f"{name}@GRAD" for name in names)]
    found, *gradients = executor.run(feed=feed, fetch_list=fetches)
    expected = reference(program.graph, feed, values)[output.name]
    np.testing.assert_allclose(getattr(found, "values", found), expected, rtol=2e-4, atol=2e-5)
    for name, gradient in zip(names, gradients, strict=True):
        assert_gradient(program.graph, feed, values, loss.name, name, gradient, rng)
    return kinds_that_run(executor, fetches)


def parameter(*shape):
    return sg.create_parameter(shape, attr=sg.ParamAttr(initializer=sg.initializer.Normal(0, 0.5)))


def vectors(*shape, lod_level=0):
    ids = sg.data("ids", [-1, 1], "int64", lod_level=lod_level)
    attr = sg.ParamAttr(initializer=sg.initializer.Normal(0, 1))
    return sg.nn.embedding(ids, [50, int(np.prod(shape))], param_attr=attr).reshape([-1, *shape])


# Each keeps the shape [batch, 5, 6].
CHANGES = [
    lambda x, y: sg.nn.softmax(sg.matmul(x, y, transpose_y=True)) @ y,
    lambda x, y: x @ sg.nn.tanh(sg.matmul(x, y, transpose_x=True)),
    lambda x, y: sg.einsum("bfd,fde->bfe", x, parameter(5, 6, 6)),
    lambda x, y: sg.nn.layer_norm(x) - y,
    lambda x, y: sg.gather(x, [4, 0, 0, 2, 4], 1) * sg.nn.sigmoid(y),
    lambda x, y: sg.concat([y[:, 3:], sg.nn.log_softmax(x, 1)[:, :3]], 1),
    lambda x, y: sg.transpose(x, [0, 2, 1]).reshape([-1, 5, 6]) / (1 + sg.abs(y)),
    lambda x, y: sg.where(x < y * 0.7, sg.exp(-sg.square(x)), sg.max(y, 2, keepdim=True)),
    lambda x, y: sg.maximum(x, sg.mean(y, 1, keepdim=True)) + sg.minimum(y, parameter(6)),
    lambda x, y: sg.log1p(sg.square(x)) * sg.min(y, [1, 2], keepdim=True) + sg.log(2 + sg.nn.softsign(y)),
    lambda x, y: sg.nn.normalize(x) + sg.nn.gelu(y) * sg.nn.silu(parameter(5, 1)),
    lambda x, y: sg.nn.fc(x, 6, num_flatten_dims=2, activation="relu") + y,
    lambda x, y: sg.nn.softplus(x) * sg.stop_gradient(sg.sum(y, 2, keepdim=True)),  # which XLA must run
]


@pytest.mark.parametrize("seed", range(len(CHANGES)))
def test_random_regions(seed):
    rng, lod_level = np.random.default_rng(seed), seed % 2
    made = [vectors(5, 6, lod_level=lod_level)] * 2
    for number in (*rng.integers(len(CHANGES), size=3), seed):
        made.append(CHANGES[number](made[-1], made[rng.integers(len(made) - 1)]))
    examples = (1, 19, 70)[seed // 2 % 3]
    ids = [[1], *random_lists(rng, examples - 1, 50)] if lod_level else rng.integers(50, size=examples)
    with using_lanes((16, 8, 4)[seed % 3]):
        assert "region" in check(made[-1], {"ids": ids}, rng)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(4, 1, 4), (9, 16, 4), (4, 7, 9), (39, 16, 14)])
def test_products_of_each_examples_matrices(rows, depth, columns, lanes):
    rng = np.random.default_rng(rows)
    x, y = (
        rng.normal(size=(21, 2, *shape)).astype(np.float32) for shape in ((rows, depth), (depth, columns))
    )
    product, executor = sg.data("x", [-1, *x.shape[1:]]) @ sg.data("y", [-1, *y.shape[1:]]), started()
    np.testing.assert_allclose(executor.run(None, {"x": x, "y": y}, [product])[0], x @ y, atol=1e-5)
    assert kinds_that_run(executor, [product.name]) == ["region"]


def test_elementary_functions_keep_their_digits_and_their_special_values(lanes):
    sizes = np.geomspace(1e-30, 80, 997)
    values = np.float32([*sizes, *-sizes, 0, -1, 200, -200, 1e30, np.inf, -np.inf, np.nan]).reshape(-1, 2, 1)
    x = sg.transpose(sg.data("x", [-1, 2, 1]), [0, 2, 1])
    functions = {sg.exp: np.exp, sg.log: np.log, sg.log1p: np.log1p, sg.nn.tanh: np.tanh, sg.sqrt: np.sqrt}
    functions |= {sg.nn.sigmoid: lambda x: 1 / (1 + np.exp(-x)), sg.nn.relu: lambda x: np.maximum(x, 0)}
    functions |= {lambda x: sg.minimum(x, 1.0): lambda x: np.minimum(x, 1)}
    fetches, executor = [each(x).name for each in functions], started()
    for found, function in zip(executor.run(None, {"x": values}, fetches), functions.values(), strict=True):
        with np.errstate(all="ignore"):
            expected = np.float32(function(values.astype(float)))
        np.testing.assert_allclose(found.ravel(), expected.ravel(), rtol=1e-6, atol=0)
    assert set(kinds_that_run(executor, fetches)) == {"constant", "region"}


@pytest.mark.parametrize(("cell", "reverse"), [(sg.nn.gru, False), (sg.nn.lstm, True), (sg.nn.lstm, False)])
def test_recurrent_layers_skip_their_padding(cell, reverse, lanes):
    rng, words = np.random.default_rng(lanes), vectors(9, lod_level=1)
    outputs, last = cell(sg.nn.sequence_pad(words, 5), 20, sg.nn.sequence_length(words), reverse=reverse)
    check(sg.concat([sg.flatten(outputs), last]), {"ids": random_lists(rng, 70, 50, longest=7)}, rng)


def test_layers_take_their_parts_and_skip_padding(lanes):
    rng, words = np.random.default_rng(lanes), vectors(17, lod_level=1)
    joined = sg.concat([words, sg.nn.sequence_expand(sg.nn.sequence_pool(words, "max"), words), words[:, :1]])
    inputs = {18: joined, 3: joined * sg.nn.sigmoid(parameter(35)), 1: joined}
    layers = [sg.nn.fc(x, size, activation="relu") for size, x in inputs.items()] + [sg.nn.fc(joined, 5)]
    windows = sg.flatten(sg.nn.sequence_window(sg.concat(layers), 3))
    kinds = check(sg.nn.sequence_pool(windows, "sum"), {"ids": random_lists(rng, 40, 50)}, rng)
    assert kinds.count("layer") == 2


@pytest.mark.parametrize("activation", [None, "relu"])
def test_a_layer_over_an_outer_product_never_forms_it(activation):
    rng, x = np.random.default_rng(0), vectors(3, 20)
    products = sg.unsqueeze(x, 2) * sg.unsqueeze(sg.nn.tanh(x[:, :, :7]), 3)
    output = sg.nn.fc(products, 4, num_flatten_dims=2, activation=activation)
    check(output, {"ids": rng.integers(50, size=21)}, rng)
    step, _ = sg.Executor().compiled(sg.default_main_program(), (), sg.global_scope())
    assert max(op.type.item_size for op in step.plan.dense_ops if op.type.batched) == 3 * 7 * 4
