"""The native core's fully connected layers, against NumPy and plain JAX."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from slotgraph.executor import native
from slotgraph.executor.kernels.cpu_layers import native_layer

pytestmark = pytest.mark.skipif(not native.core(), reason="there is no native core")


def layer(x, weight, bias, relu):
    return native_layer(x, [x], np.int32(len(x)), weight, bias, relu)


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
        x = jnp.concatenate([first, second], 1)
        return native_layer(x, [first, second], np.int32(count), weight, bias, relu)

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
