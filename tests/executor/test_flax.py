"""Modules rewritten in our ops, against Flax itself."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import slotgraph as sg
from tests.support import assert_same_state, reference, started, state

X = np.random.default_rng(0).normal(size=(5, 3, 4)).astype(np.float32)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.attention = nnx.MultiHeadAttention(2, 4, decode=False, rngs=rngs)
        self.norm, self.other_norm = nnx.LayerNorm(4, rngs=rngs), nnx.RMSNorm(6, rngs=rngs)
        self.layers = nnx.List([nnx.Linear(4, 6, rngs=rngs), nnx.Linear(18, 2, rngs=rngs)])
        self.temperature = nnx.Param(jnp.asarray(0.7))

    def __call__(self, x, scale):
        x = self.norm(x + self.attention(x, mask=jnp.tril(jnp.ones((3, 3), bool))))
        x = nnx.gelu(self.other_norm(nnx.relu(self.layers[0](x.reshape(-1, 4)))))
        logits = self.layers[1](x.reshape(len(scale), -1)) * scale / self.temperature
        return {"logits": logits, "chances": nnx.softmax(logits)}


class Function(nnx.Module):
    def __init__(self, function):
        self.function = function

    def __call__(self, x):
        return self.function(x)


def test_a_module_trains_as_in_flax_and_its_artifact_needs_none_of_it(program, tmp_path):
    module, feed = Block(nnx.Rngs(0)), {"x": X, "scale": X[:, 0, :1]}
    results = sg.nn.flax_module(module, sg.data("x", [-1, 3, 4]), sg.data("scale", [-1, 1]), name="mine")
    sg.optimizer.SGD(0.1).minimize(sg.mean(sg.square(results["logits"])))
    executor = started()
    (chances,) = executor.run(feed=feed, fetch_list=results["chances"])

    structure, weights = nnx.split(module)
    call = jax.jit(lambda weights, *inputs: nnx.merge(structure, weights)(*inputs))
    np.testing.assert_allclose(chances, call(weights, *feed.values())["chances"], atol=1e-5)
    slopes = jax.jit(jax.grad(lambda weights: jnp.mean(call(weights, *feed.values())["logits"] ** 2)))(
        weights
    )
    weights = jax.tree.map(
        lambda weight, slope: np.asarray(weight) - 0.1 * np.asarray(slope), weights, slopes
    )
    expected = {".".join(map(str, ("mine", *path))): each[...] for path, each in nnx.to_flat_state(weights)}
    assert expected.keys() == {each.name for each in program.all_parameters()}
    for name, value in expected.items():
        np.testing.assert_allclose(sg.global_scope().get(name), value, atol=1e-5, err_msg=name)

    trained = state()
    sg.save(program, tmp_path / "state")
    started()
    sg.load(program, tmp_path / "state")
    assert_same_state(state(), trained)
    sg.save_inference_model(tmp_path / "model", list(feed), results["logits"], executor)
    assert "Block" not in (tmp_path / "model/program.json").read_text()
    loaded, _, fetches = sg.load_inference_model(tmp_path / "model")
    (logits,) = sg.Executor().run(loaded, {name: rows[:2] for name, rows in feed.items()}, fetches)
    np.testing.assert_allclose(logits, call(weights, *feed.values())["logits"][:2], atol=1e-5)


FUNCTIONS = {
    "activations": lambda x: (
        nnx.elu(x) + nnx.softplus(x) * nnx.silu(x) - nnx.leaky_relu(x) + nnx.log_softmax(x)
    ),
    "powers": lambda x: x**3 + (1 + x * x) ** -2 + abs(x) ** 1.5 * jnp.sign(x) + jnp.clip(x, -0.5, 1),
    "indexing": lambda x: x[:, -1, ::2] + x[:, 0, ::-1][:, 1:3] * jnp.split(x, 2, -1)[1][:, 1],
    "joining": lambda x: jnp.concatenate([jnp.ones((len(x), 1, 4)), jnp.stack([x[:, 0], x[:, 2]], 1)], 1),
    "batch axis moved": lambda x: jnp.einsum("ibk,bjk->jbi", x.transpose(1, 0, 2), x).max(0),
    "broadcast then summed": lambda x: jnp.broadcast_to(x[:, :1], x.shape).sum(1) + x.var(1),
    "position codes": lambda x: x + jnp.sin(jnp.arange(4.0)) + (x.argmax(-1, keepdims=True) > 1),
    "the same for all": lambda x: jnp.full((len(x), 2), 3.0),
}


@pytest.mark.parametrize("case", FUNCTIONS)
def test_primitives(case, program):
    result = sg.nn.flax_module(Function(FUNCTIONS[case]), sg.data("x", [-1, 3, 4]))
    found, expected = reference(program.graph, {"x": X}, {})[result.name], jax.jit(FUNCTIONS[case])(X)
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_dropout_is_ours_and_a_name_shares_parameters(program):
    rngs = nnx.Rngs(0)
    module = nnx.Sequential(nnx.Linear(2, 200, rngs=rngs), nnx.Dropout(0.25, rngs=rngs))
    items, feed = sg.data("items", [-1, 2], lod_level=1), {"items": [[[1, 2], [3, 4]], []]}
    first, second = (sg.nn.flax_module(module, items, name="shared") for _ in range(2))
    assert first.lod_level and len(program.all_parameters()) == 2
    started()
    plain = np.array([[1, 2], [3, 4]]) @ np.asarray(module.layers[0].kernel[...])
    trained, tested = (
        reference(each.graph, feed, state()) for each in (program, program.clone(for_test=True))
    )
    kept = trained[first.name] != 0
    assert 0.65 < kept.mean() < 0.85 and (kept != (trained[second.name] != 0)).any()
    np.testing.assert_allclose(trained[first.name], kept * plain / 0.75, atol=1e-5)
    np.testing.assert_allclose(tested[first.name], plain, atol=1e-5)
    assert type(module.layers[1]) is nnx.Dropout


class Counter(nnx.Module):
    def __init__(self):
        self.calls = nnx.Variable(jnp.zeros(()))

    def __call__(self, x):
        self.calls[...] += 1
        return x


@jax.custom_jvp
def straight_through(x):
    return jnp.sign(x)


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), tangents[0]))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Function(lambda x: x - x.max(0)), "'reduce_max' mixes the examples"),
        (lambda: Function(lambda x: x[::-1]), "'rev' mixes the examples"),
        (lambda: Function(lambda x: x - x[:1]), "'slice' mixes the examples"),
        (lambda: Function(lambda x: x @ x.T @ x), "'dot_general' mixes the examples"),
        (lambda: Function(lambda x: x @ (x.T @ x)), "'dot_general' mixes the examples"),
        (lambda: Function(lambda x: x.reshape(4, -1).T), "'reshape' mixes the examples"),
        (lambda: Function(lambda x: x / len(x)), "'div' depends on the size of the batch"),
        (lambda: Function(lambda x: x.T), "first axis of each result"),
        (lambda: Function(jnp.sort), "primitive 'sort' is not supported"),
        (lambda: Function(straight_through), "custom_jvp rule for straight_through"),
        (lambda: Function(lambda x: x.astype(jnp.bfloat16)), "bfloat16"),
        (lambda: nnx.Sequential(nnx.BatchNorm(4, rngs=nnx.Rngs(0))), "BatchNorm 'layers.0' mixes"),
        (Counter, "changes 'calls'"),
        (lambda: Counter, "an instance"),
    ],
)
def test_what_cannot_be_stored_is_refused_by_name(make, message):
    with pytest.raises(sg.ProgramError, match=rf"(?s){re.escape(message)}.*test_flax.py"):
        sg.nn.flax_module(make(), sg.data("x", [-1, 4]))
