"""The native kernels at each vector width, on the processor's own instructions and emulated."""

import jax
import numpy as np
import pytest

import slotgraph as sg
from slotgraph.executor import native
from slotgraph.executor.kernels import Layer
from slotgraph.executor.kernels.cpu import NativeKernels, register_kernels
from slotgraph.executor.kernels.cpu_layers import native_layer
from slotgraph.graph.initializers import Draw
from tests.executor.serving.support import assert_outputs, randomised, trained_answers
from tests.executor.vector_widths import using_lanes
from tests.support import random_lists

pytestmark = pytest.mark.skipif(not native.core(), reason="there is no native core")


@pytest.fixture(autouse=True)
def registered():
    assert register_kernels()


def layer_and_gradients(x, weight, cotangent):
    def layer(x, weight):
        return native_layer(Layer([x], weight, relu=True), np.int32(len(x)))

    y, pull_back = jax.vjp(layer, x, weight)
    return [np.asarray(each) for each in (y, *pull_back(cotangent))]


def operands(rows, depth, columns, density=1.0):
    rng = np.random.default_rng(depth)
    shapes = (rows, depth), (depth, columns), (rows, columns)
    x, weight, cotangent = (rng.normal(size=shape).astype(np.float32) for shape in shapes)
    return x * (rng.random(x.shape) < density), weight, cotangent


@pytest.mark.parametrize("density", [1.0, 0.1], ids=["dense", "sparse"])
def test_emulated_products_have_the_bits_of_the_baseline(density):
    """Neither fuses a multiplication with its addition, unless every processor of its kind does."""
    arrays = operands(40, 45, 141, density)
    with using_lanes(4):
        expected = layer_and_gradients(*arrays)
    np.testing.assert_allclose(expected[0], np.maximum(arrays[0] @ arrays[1], 0), atol=1e-4)
    for lanes in (8, 16):
        with using_lanes(lanes, emulated=True):
            for found, wanted in zip(layer_and_gradients(*arrays), expected, strict=True):
                np.testing.assert_array_equal(found, wanted)


def test_a_value_rounds_alike_in_a_wide_vector_a_narrow_one_and_alone(lanes):
    """A single unit's gradient takes 31 inputs in all three ways, and here they are all the same."""
    x, weight, cotangent = operands(300, 1, 1)
    of_weight = layer_and_gradients(x.repeat(31, 1), weight.repeat(31, 0), cotangent)[2]
    assert of_weight[0] != 0
    np.testing.assert_array_equal(of_weight, of_weight[0, 0])


def test_items_are_taken_summed_and_maximised(lanes):
    rng, kernels = np.random.default_rng(0), NativeKernels()
    x, positions = rng.normal(size=(30, 37)).astype(np.float32), rng.permutation(30).astype(np.int32) % 7
    np.testing.assert_array_equal(kernels.take_items(x, positions), x[positions])
    for largest, combine in ((False, np.sum), (True, np.max)):
        expected = [combine(x[positions == row], 0) for row in range(7)]
        np.testing.assert_allclose(
            kernels.combine_items(x, positions, 7, largest=largest), expected, atol=1e-6
        )


def test_new_rows_are_drawn_as_the_reference_draws_them(lanes):
    keys, ids = np.uint32([[1, 2, 3, 4]]), np.uint64([0, 7, 1 << 50])
    native.core().draw_rows(keys, np.zeros(3, np.int32), ids, 0, values := np.empty((3, 37), np.float32))
    np.testing.assert_array_equal(values, Draw(keys[0], values.shape, ids).uniform())


def test_a_predictor_pools_rows_of_any_width(program, tmp_path):
    words = sg.data("words", [-1, 1], "int64", lod_level=1)
    pooled = [sg.nn.sequence_pool(sg.nn.embedding(words, [9, width]), "mean") for width in (1, 4, 8, 16, 37)]
    sg.save_inference_model(tmp_path / "model", ["words"], pooled, randomised())
    feed = {"words": random_lists(np.random.default_rng(0), 8, 9)}
    predictor = sg.Predictor(tmp_path / "model", batch_sizes=[8])
    for lanes in (4, 8, 16):
        with using_lanes(lanes):
            assert_outputs(predictor.run(feed), trained_answers(program, feed, pooled))
