"""Tables and products of bfloat16."""

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import slotgraph as sg
from slotgraph.executor.kernels.choice import choose_kernels
from slotgraph.graph.builder.optimizers import smoothed
from slotgraph.graph.layout.halving import Halving
from slotgraph.graph.smoothing import Smoothing
from tests.support import assert_same_state, dataset_of, random_lists, state_by_id


def rounded(values):
    return np.asarray(values).astype(ml_dtypes.bfloat16).astype(np.float32)


@pytest.mark.parametrize(
    "halving", [Halving(1, ()), Halving(34, ()), Halving(37, (35, 36)), Halving(2, (1,))]
)
def test_rows_are_packed_alike_everywhere(halving, lanes_or_reference):
    rng, own = np.random.default_rng(0), choose_kernels()
    values, rows = (
        rng.normal(size=(9, halving.width)).astype(np.float32),
        rng.permutation(12)[:9].astype(np.int32),
    )
    exact = np.isin(range(halving.width), halving.exact)
    nearest = halving.widened(np, halving.narrowed(np, values))
    np.testing.assert_array_equal(nearest, np.where(exact, values, rounded(values)))

    table = own.narrow(jnp.zeros((12, halving.words)), rows, jnp.int32(8), values, jnp.uint32(5), halving)
    expected = halving.widened(np, halving.narrowed(np, values, np.array([5], np.uint32)))
    expected[8] = 0
    np.testing.assert_array_equal(own.widen(table, rows, jnp.int32(9), halving), expected)
    np.testing.assert_allclose(expected[:8], values[:8], rtol=2**-7)


def test_updates_too_small_for_bfloat16_add_up(kernels):
    ids = sg.data("ids", [-1, 1], "int64")
    attr = sg.ParamAttr("t", initializer=sg.initializer.Uniform(1, 1.5))
    sg.optimizer.SGD(2**-11).minimize(-sg.sum(sg.nn.embedding(ids, [8, 64], param_attr=attr)))
    (executor := sg.Executor(table_dtype="bfloat16")).run(sg.default_startup_program())
    executor.run(feed={"ids": [0]})
    before = sg.global_scope().get("t")
    executor.train_from_dataset(None, dataset_of({"ids": np.arange(8 * 512) % 8}, 8))
    assert np.mean(sg.global_scope().get("t") - before) == pytest.approx(0.25, abs=0.01)
    assert sg.global_scope().table("t").stats().device_bytes == 8 * 64 * 2


def trained(folder, crash_at=None, **settings):
    rng = np.random.default_rng(0)
    columns = {"item": rng.integers(300, size=160), "words": random_lists(rng, 160, 300)}
    with sg.program_guard(main := sg.Program(), sg.Program()), sg.scope_guard(scope := sg.Scope()):
        item, words = sg.data("item", [-1, 1], "int64"), sg.data("words", [-1, 1], "uint64", lod_level=1)
        fixed = sg.nn.embedding(item, [300, 3], param_attr="fixed")
        grown = sg.nn.sequence_pool(sg.nn.sparse_embedding(words, 3, param_attr="grown"), "mean")
        optimizer = smoothed(sg.optimizer.Adagrad(0.1, initial_accumulator_value=0.1), Smoothing(0.9, 0.01))
        optimizer.minimize(sg.sum(sg.square(fixed + grown - 1.0)))
        (executor := sg.Executor(**settings)).run(main.startup)

        def look(step):
            if step.steps == crash_at:
                raise KeyError

        for _ in sg.train_epoch_range(1, folder, save_every_steps=7):
            executor.train_from_dataset(main, dataset_of(columns, 16), callback=look if crash_at else None)
        return state_by_id(scope)


@pytest.mark.parametrize(
    "placement", [{}, {"table_budget": "8kB"}, {"devices": 2, "sharding": {"fixed": "row_wise"}}]
)
def test_training_is_close_to_that_in_float32_and_resumes_exactly(placement, tmp_path):
    found = trained(tmp_path / "whole", table_dtype="bfloat16", **placement)
    assert_same_state(found, trained(tmp_path / "float32"), rtol=0.03, atol=2e-3)
    np.testing.assert_array_equal(found["fixed@adagrad.squares"], rounded(found["fixed@adagrad.squares"]))
    with pytest.raises(KeyError):
        trained(tmp_path / "resumed", 9, table_dtype="bfloat16", **placement)
    assert_same_state(trained(tmp_path / "resumed", table_dtype="bfloat16", **placement), found)


def test_products_are_rounded_in_training_alone(program, kernels):
    rng = np.random.default_rng(0)
    feed = {"x": rng.normal(size=(8, 12)).astype(np.float32), "z": rng.normal(size=(8, 8)).astype(np.float32)}
    y = sg.nn.fc(sg.concat([sg.data("x", [-1, 12]), sg.data("z", [-1, 8])]), 16, name="layer")
    sg.optimizer.SGD(0.0).minimize(sg.sum(sg.square(y)) / 2)
    (executor := sg.Executor(product_dtype="bfloat16")).run(sg.default_startup_program())
    x, weight = np.hstack(list(feed.values())), sg.global_scope().get("layer.w")
    found, gradient = executor.run(feed=feed, fetch_list=[y, "layer.w@GRAD"])
    np.testing.assert_allclose(found, rounded(x) @ rounded(weight), atol=1e-5)
    np.testing.assert_allclose(gradient, rounded(x).T @ rounded(found), atol=1e-5)
    np.testing.assert_allclose(executor.run(program.clone(for_test=True), feed, y)[0], x @ weight, atol=1e-5)


def test_what_cannot_be_is_refused(monkeypatch):
    with pytest.raises(sg.ProgramError, match="table_dtype is 'float32' or 'bfloat16', not 'float16'"):
        sg.Executor(table_dtype="float16")
    with pytest.raises(sg.ProgramError, match="geo training"):
        sg.Executor(table_dtype="bfloat16", sync_every=4)
    monkeypatch.setattr(
        "slotgraph.executor.distributed.placement._job_options", {"sync_every": 4}
    )  # as fleet's strategy leaves them
    with pytest.raises(sg.ProgramError, match="geo training"):
        sg.Executor(table_dtype="bfloat16")
