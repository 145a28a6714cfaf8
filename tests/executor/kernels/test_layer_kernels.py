"""The native core's fully connected layers, against NumPy and plain JAX."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import slotgraph as sg
from slotgraph.executor import native
from slotgraph.executor.kernels import Layer, Repeats
from slotgraph.executor.kernels.cpu import register_kernels
from slotgraph.executor.kernels.cpu_layers import native_layer

pytestmark = pytest.mark.skipif(not native.core(), reason="there is no native core")


def layer(x, weight, bias, relu):
    return native_layer(Layer([x], weight, bias, relu), np.int32(len(x)))


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [(9, 128, 32), (130, 131, 67), (70, 429, 450), (3000, 129, 200), (300, 301, 1)],
)
def test_a_weights_gradient_skips_the_zeros_of_the_cotangent_too(rows, inputs, outputs, both):
    rng = np.random.default_rng(rows)
    x, cotangent = (rng.normal(size=(rows, size)).astype(np.float32) for size in (inputs, 4 * outputs))
    cotangent[:, :outputs] *= rng.random((rows, outputs)) < 0.1

    def gradient(cotangent):
        weight = jnp.zeros((inputs, cotangent.shape[1]))
        return np.asarray(jax.vjp(lambda weight: layer(x, weight, None, False), weight)[1](cotangent)[0])

    # Beside dense columns, the same ones take the dense product.
    np.testing.assert_array_equal(gradient(cotangent[:, :outputs]), gradient(cotangent)[:, :outputs])
    np.testing.assert_allclose(gradient(cotangent[:, :outputs]), x.T @ cotangent[:, :outputs], atol=1e-4)


@pytest.mark.parametrize("relu", [False, True])
def test_a_layer_gives_any_choice_of_its_gradients(relu, both):
    rng, count = np.random.default_rng(2), 70
    shapes = {"first": (80, 50), "second": (80, 20), "weight": (70, 64), "bias": (64,)}
    values = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    cotangent = np.float32(rng.normal(size=(80, 64)) * (np.arange(80) < count)[:, None])

    def ours(first, second, weight, bias):
        return native_layer(Layer([first, second], weight, bias, relu), np.int32(count))

    def plain(first, second, weight, bias):
        y = jnp.concatenate([first, second], 1) @ weight + bias
        return jax.nn.relu(y) if relu else y

    def gradients(function, names):
        chosen = {name: values[name] for name in names}
        return jax.grad(lambda chosen: jnp.vdot(function(**values | chosen), cotangent))(chosen)

    expected = gradients(plain, values)
    for names in (*itertools.combinations(values, 1), *itertools.combinations(values, 2)):
        for name, gradient in gradients(ours, names).items():
            np.testing.assert_allclose(gradient, expected[name], atol=1e-4)


@pytest.mark.parametrize("seed", range(7))
def test_a_layer_and_its_gradients(seed, both):
    rng = np.random.default_rng(seed)
    sizes = [
        (1, 16, 16),
        (7, 17, 33),
        (131, 129, 81),
        (530, 270, 100),
        (40, 45, 521),
        (400, 277, 1),
        (20, 90, 700),
    ][seed]
    (rows, depth, columns), relu, biased = sizes, seed % 2 == 1 or seed == 2, seed != 1
    x, weight, cotangent = (
        rng.normal(size=shape) for shape in ((rows, depth), (depth, columns), (rows, columns))
    )
    bias = rng.normal(size=columns) * biased
    y = x @ weight + bias
    through = cotangent * (y > 0 if relu else 1)
    expected = [np.maximum(y, 0) if relu else y, through @ weight.T, x.T @ through, through.sum(0)][
        : 3 + biased
    ]

    @jax.jit
    def both_ways(x, weight, bias):
        y, pull_back = jax.vjp(lambda *operands: layer(*operands, relu), x, weight, bias)
        return jax.tree.leaves([y, pull_back(cotangent.astype(np.float32))])

    for got, wanted in zip(both_ways(x, weight, bias if biased else None), expected, strict=True):
        np.testing.assert_allclose(got, wanted, atol=2e-4)


@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(33, 130, 129), (430, 65, 429), (64, 257, 168), (1000, 600, 129)]
)
def test_skipping_zeros_changes_no_bit(rows, depth, columns, both):
    rng = np.random.default_rng(rows)
    x, cotangent = (rng.normal(size=(4 * rows, size)).astype(np.float32) for size in (depth, columns))
    x[:rows] *= rng.random((rows, depth)) < 0.2
    cotangent[:rows] *= rng.random((rows, columns)) < 0.2
    weight, bias = (rng.normal(size=shape).astype(np.float32) for shape in ((depth, columns), columns))
    bias += np.float32(depth**0.5)  # so that the ReLU leaves the dense rows' gradients dense

    def both_ways(x, cotangent):
        y, pull_back = jax.vjp(lambda x, weight: layer(x, weight, bias, True), x, weight)
        return [np.asarray(each) for each in (y, *pull_back(cotangent))]

    # Among the dense rows that follow, the same ones take the dense product.
    (y, of_x, of_weight), among_dense = both_ways(x[:rows], cotangent[:rows]), both_ways(x, cotangent)
    np.testing.assert_array_equal(y, among_dense[0][:rows])
    np.testing.assert_array_equal(of_x, among_dense[1][:rows])
    through = cotangent[:rows] * (y > 0)
    np.testing.assert_allclose(y, np.maximum(x[:rows] @ weight + bias, 0), atol=2e-4)
    np.testing.assert_allclose(of_x, through @ weight.T, atol=2e-4)
    np.testing.assert_allclose(of_weight, x[:rows].T @ through, atol=2e-4)


def with_gradients(parts, weight, bias, cotangent, **options):
    def function(parts, weight, bias):
        return native_layer(Layer(parts, weight, bias, True, **options), np.int32(len(cotangent)))

    y, pull_back = jax.vjp(function, parts, weight, bias)
    of_parts, of_weight, of_bias = pull_back(cotangent)
    return np.asarray(y), np.hstack(of_parts), np.asarray(of_weight), np.asarray(of_bias)


def drawn(rng, *shapes):
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


@pytest.mark.parametrize("widths", [(1, 40), (150, 3, 7), (9, 130, 1, 20)])
def test_a_layer_reads_its_parts_as_their_concatenation(widths, both):
    rng = np.random.default_rng(widths)
    x, *others = drawn(rng, (90, sum(widths)), (sum(widths), 140), 140, (90, 140))
    x *= rng.random(x.shape) < 0.2
    in_parts = with_gradients(np.split(x, np.cumsum(widths)[:-1], 1), *others)
    for found, expected in zip(in_parts, with_gradients([x], *others), strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("rows", "fields", "width", "units"), [(50, 1, 16, 32), (1100, 5, 9, 45), (700, 7, 16, 150)]
)
def test_a_layer_worked_out_for_each_distinct_id_is_the_same(rows, fields, width, units, both):
    rng, distinct = np.random.default_rng(rows), rows * fields // 3
    positions = (rng.zipf(1.1, (rows, fields)) % distinct).astype(np.int32)  # the fields share a table
    table, dense, weight, bias, cotangent = drawn(
        rng, (distinct, width), (rows, 3), (3 + fields * width, units), units, (rows, units)
    )
    parts, repeats = (
        [dense, table[positions].reshape(rows, -1)],
        [None, Repeats(positions, np.int32(distinct))],
    )
    y, of_x, of_weight, _ = with_gradients(parts, weight, bias, cotangent, repeats=repeats)
    through, of_table = cotangent * (y > 0), np.zeros((2, distinct, width))
    for total, terms in zip(of_table, (of_x, through @ weight.T), strict=True):
        np.add.at(total, positions, terms[:, 3:].reshape(rows, fields, width))
    np.testing.assert_allclose(y, np.maximum(np.hstack(parts) @ weight + bias, 0), atol=1e-4)
    np.testing.assert_allclose(of_weight, np.hstack(parts).T @ through, atol=2e-3)
    np.testing.assert_allclose(*of_table, atol=2e-3)
    assert np.mean(of_x[:, 3:] == 0) > 0.3  # a repeated id's gradient went to its first row


@pytest.mark.parametrize("table", ["fixed", "growing", "tiered"])
def test_training_on_repeated_ids_matches_xla(table, monkeypatch):
    def trained(setting):
        monkeypatch.setenv("SLOTGRAPH_NATIVE", setting)
        rng, program, startup, scope = np.random.default_rng(0), sg.Program(), sg.Program(), sg.Scope()
        with sg.program_guard(program, startup):
            ids = [sg.data(name, [-1, 1], "int64") for name in "abc"]
            if table == "growing":  # the first batches have ids without a row
                entry = sg.nn.CountFilterEntry(6)
                fields = [sg.nn.sparse_embedding(each, 8, entry=entry, param_attr="table") for each in ids]
            else:
                fields = [sg.nn.embedding(each, [5000, 8], param_attr="table") for each in ids]
            y = sg.nn.fc(sg.concat([*fields, sg.data("x", [-1, 2])]), 32, activation="relu", name="layer")
            sg.optimizer.SGD(0.5).minimize(sg.mean(sg.square(y - 1)))
        executor = sg.Executor(scope=scope, table_budget="20kB" if table == "tiered" else None)
        executor.run(startup)
        for size in (200, 200, 170):
            feed = {name: rng.zipf(1.5, (size, 1)) % 60 for name in "abc"} | {"x": rng.random((size, 2))}
            executor.run(program, feed)
        (by_example,) = executor.run(program, feed, [f"{fields[0].name}@GRAD"])
        return scope.table("table").read(np.arange(60)), scope.get("layer.w"), by_example

    for found, expected in zip(trained("1"), trained("feed"), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("rows", "widths", "units"), [(1, [16], 16), (77, [33, 5], 47), (301, [450, 13], 270), (600, [900], 130)]
)
@pytest.mark.parametrize("density", [1, 0.1])
def test_bfloat16_products_round_their_operands_alone(rows, widths, units, density):
    if not (register_kernels() and native.core().has_rounded_products()):
        pytest.skip("this processor has no bfloat16 products")

    def rounded(values):
        return np.asarray(values).astype(jnp.bfloat16).astype(np.float64)

    rng = np.random.default_rng(rows)
    x, weight, bias, cotangent = drawn(rng, (rows, sum(widths)), (sum(widths), units), units, (rows, units))
    x, cotangent = (each * (rng.random(each.shape) < density) for each in (x, cotangent))
    y, *gradients = with_gradients(
        np.split(x, np.cumsum(widths)[:-1], 1), weight, bias, cotangent, rounds=True
    )
    through = cotangent * (y > 0)
    expected = [rounded(through) @ rounded(weight).T, rounded(x).T @ rounded(through), through.sum(0)]
    np.testing.assert_allclose(y, np.maximum(rounded(x) @ rounded(weight) + bias, 0), atol=3e-4)
    for found, wanted in zip(gradients, expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=3e-4)
