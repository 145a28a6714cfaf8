"""Ids that a batch shares, ids that the model computes, and the kernels that go with them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import slotgraph as sg
from slotgraph.executor.kernels import attending
from slotgraph.executor.kernels.choice import choose_kernels
from tests.graph.test_ops import attended
from tests.support import assert_gradient, assert_same_state, dataset_of, reference, started, state

ROWS = 40
FEED = {"user": np.arange(44) % 7, "item": np.arange(44) * 3 % 11}


def items(ids):
    return sg.nn.embedding(
        ids, [ROWS, 4], param_attr=sg.ParamAttr("items", initializer=sg.initializer.Normal())
    )


def declared(kind):
    user, item = (sg.data(name, [-1, 1], "int64") for name in FEED)
    query = sg.nn.dropout(sg.nn.embedding(user, [7, 4], param_attr=sg.initializer.Normal()), 0.2)
    ids, log_q = (
        (sg.constant(np.arange(ROWS)), None)
        if kind == "full"
        else sg.nn.sample_ids(6, frequencies=np.arange(ROWS) % 3)
    )
    losses = sg.nn.sampled_cross_entropy(
        query, items(item), items(ids), ids=item, negative_ids=ids, log_q=log_q
    )
    if kind == "computed":
        best = sg.top_k(sg.matmul(query, items(sg.constant(np.arange(5))), transpose_y=True), 2)[1]
        next_best = sg.argmax(sg.sum(items(best + 20), 1), keepdim=True) + 30
        losses += (
            sg.sum(query * items(next_best), 1, keepdim=True) + sg.mean(items(best + 20), [1, 2])[:, None]
        )
    return sg.mean(losses), losses


@pytest.mark.parametrize("kind", ["sampled", "full", "computed"])
def test_values_and_sparse_gradients_equal_the_reference(kind, program, kernels):
    loss, losses = declared(kind)
    sg.gradients(loss, [program.var("items")])
    executor = started()
    for _ in range(2):
        before = state()
        expected = reference(program.graph, FEED, before)
        found, gradient = executor.run(feed=FEED, fetch_list=[losses, "items@GRAD"])
        np.testing.assert_allclose(found, expected[losses.name], atol=1e-5)
        assert_gradient(program.graph, FEED, before, loss.name, "items", gradient, np.random.default_rng(0))
        read = [
            expected[op.inputs[1]].ravel()
            for op in program.graph.of_kind("embedding")
            if op.inputs[0] == "items"
        ]
        assert set(gradient.ids) <= set(np.concatenate(read))
        assert (len(gradient.ids) < ROWS) == (kind != "full")
    if kind == "full":
        scores = expected["dropout_0"] @ before["items"].T
        np.testing.assert_allclose(
            found.ravel(), -special.log_softmax(scores, 1)[np.arange(44), FEED["item"]], atol=1e-5
        )


@pytest.mark.parametrize("kind", ["sampled", "computed"])
def test_training_is_the_same_in_windows_after_a_resume_and_on_shards(kind, program, tmp_path):
    sg.optimizer.Adagrad(0.3, initial_accumulator_value=0.1).minimize(declared(kind)[0])

    def trained(passes, **options):
        executor = sg.Executor(scope=(scope := sg.Scope()), **options)
        executor.run(program.startup)
        passes(executor, scope)
        return state(scope)

    def whole(executor, scope):
        executor.train_from_dataset(program, dataset_of(FEED, 8))

    def steps(executor, scope, starts):
        for start in starts:
            executor.train_from_dataset(
                program, dataset_of({name: ids[start : start + 8] for name, ids in FEED.items()}, 8)
            )

    expected = trained(whole)
    trained(lambda *own: (steps(*own, [0, 8]), sg.save(program, tmp_path / "saved", scope=own[1])))
    resumed = trained(
        lambda *own: (sg.load(program, tmp_path / "saved", scope=own[1]), steps(*own, [16, 24, 32, 40]))
    )
    assert_same_state(resumed, expected)
    for sharding in ("row_wise", "replicated"):
        assert_same_state(trained(whole, devices=3, sharding={"items": sharding}), expected, atol=1e-5)


def test_a_sampler_follows_its_frequencies_and_the_step():
    frequencies = np.array([0, 5, 1, 0, 2, 0])
    drawn = [*sg.nn.sample_ids(4000, frequencies=frequencies), *sg.nn.sample_ids(4000, 5)]
    executor = started()
    (ids, log_q, uniform, uniform_log_q), (later, *_) = (executor.run(fetch_list=drawn) for _ in range(2))
    np.testing.assert_allclose(np.bincount(ids.ravel(), minlength=6), frequencies * 500, rtol=0.12)
    np.testing.assert_allclose(np.exp(log_q), frequencies[ids] * 500, rtol=1e-5)
    np.testing.assert_allclose(np.bincount(uniform.ravel()), np.exp(uniform_log_q[:5, 0]), rtol=0.12)
    assert (ids != later).mean() > 0.4


def test_what_cannot_be_looked_up_or_saved_is_named(tmp_path):
    x = sg.data("x", [-1, 4])
    with pytest.raises(sg.ProgramError, match="constants and sample_ids"):
        items(sg.argmax(sg.mean(x, 0), keepdim=True))
    with pytest.raises(sg.ProgramError, match="growing table"):
        sg.nn.sparse_embedding(sg.constant([1]), 4)
    with pytest.raises(sg.ProgramError, match="not all 0"):
        sg.nn.sample_ids(3, frequencies=[0, 0])
    outside, score = items(sg.constant([3, ROWS])), x * items(sg.nn.sample_ids(1, ROWS)[0])
    with pytest.raises(sg.ProgramError, match="id 40 is outside the table 'items'"):
        started().run(fetch_list=[outside])
    with pytest.raises(sg.ProgramError, match="for training"):
        sg.save_inference_model(tmp_path / "model", [x], [score], started())


@pytest.mark.parametrize(
    ("rows", "real", "size", "width"), [(400, 391, 700, 64), (9, 9, 1, 3), (30, 0, 20, 300), (7, 5, 259, 21)]
)
def test_the_softmax_against_candidates_equals_plain_jax(
    rows, real, size, width, lanes_or_reference, monkeypatch
):
    monkeypatch.setattr(attending, "_BLOCK_SCORES", 1 << 16)
    rng = np.random.default_rng(0)
    query, candidates, bias, scale = (
        rng.normal(size=shape).astype("f") for shape in ((rows, width), (size, width), (size, 1), (real, 1))
    )
    ids, candidate_ids = (rng.integers(3, size=(count, 1), dtype=np.int32) for count in (rows, size))

    def ours(query, candidates):
        totals = attending.rivals(
            choose_kernels().attend, query, ids, jnp.int32(real), candidates, candidate_ids, bias
        )
        return (scale * jax.nn.softplus(totals[:real])).sum()

    def plain(query, candidates):
        scores = jnp.where(ids == candidate_ids.T, -jnp.inf, query @ candidates.T + bias.T)
        return (scale * jax.nn.logsumexp(jnp.pad(scores, [(0, 0), (0, 1)]), 1, keepdims=True)[:real]).sum()

    found, expected = (
        jax.tree.leaves(jax.jit(jax.value_and_grad(each, (0, 1)))(query, candidates))
        for each in (ours, plain)
    )
    for own, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(own, other, rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize(("width", "heads", "window"), [(64, 2, 50), (21, 1, 7), (6, 3, 1)])
def test_attention_among_items_equals_numpy(width, heads, window, program, lanes_or_reference):
    rng = np.random.default_rng(0)
    rows = [rng.normal(size=(length, width)).astype("f") for length in (3, 0, 70, 1, 12)]
    x = sg.data("x", [-1, width], lod_level=1)
    y = sg.nn.sequence_attention(x, sg.nn.tanh(x), sg.square(x), heads=heads, window=window)
    loss = sg.mean(sg.nn.tanh(y))
    found, gradient = started().run(feed={"x": rows}, fetch_list=[y, *sg.gradients(loss, [x])])
    np.testing.assert_allclose(
        found.values, np.concatenate([attended(each, heads, window) for each in rows]), atol=2e-5
    )
    assert_gradient(program.graph, {"x": rows}, state(), loss.name, "x", gradient, rng)
