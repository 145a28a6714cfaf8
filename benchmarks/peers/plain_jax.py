"""The workloads as JAX with Optax is usually written: one jitted step, which differentiates whole tables."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from protocol import FIELDS, Peer

Arrays = dict[str, jax.Array]


def layer(x: jax.Array, weights: Arrays, name: str) -> jax.Array:
    return x @ weights[f"{name}.w"] + weights[f"{name}.b"]


def mlp(x: jax.Array, weights: Arrays) -> jax.Array:
    for number in range(3):
        x = jax.nn.relu(layer(x, weights, f"layer{number}"))
    return layer(x, weights, "layer3")


def loss_of(model: str, weights: Arrays, batch: Arrays) -> jax.Array:
    def pooled(table: str, slot: str) -> jax.Array:
        return weights[table][batch[slot]].sum(1)

    if model == "simnet":
        query, better, worse = (
            layer(jax.nn.soft_sign(pooled("words", slot)), weights, f"{tower}_tower")
            for slot, tower in (("query", "query"), ("better", "title"), ("worse", "title"))
        )
        margins = optax.cosine_similarity(query, better) - optax.cosine_similarity(query, worse)
        return jax.nn.relu(0.1 - margins).mean()
    if model == "ctr":
        logit = mlp(pooled("deep", "deep_ids"), weights) + pooled("wide", "wide_ids")
    else:
        factors = jnp.stack([pooled(f"factors{n}", f"field{n}") for n in range(FIELDS)], 1)
        logit = 0.5 * (factors.sum(1) ** 2 - (factors**2).sum(1)).sum(1, keepdims=True)
        logit += sum(pooled(f"linear{n}", f"field{n}") for n in range(FIELDS))
        if model == "deepfm":
            logit += mlp(jnp.concatenate([factors.reshape(len(factors), -1), batch["dense"]], 1), weights)
    return optax.sigmoid_binary_cross_entropy(logit, batch["label"]).mean()


class PlainJax(Peer):
    """A workload as one jitted step."""

    def build(self, weights: dict[str, np.ndarray]) -> None:
        # Optax's own Adagrad has its epsilon under the root. This one matches the other systems'.
        def adagrad(gradients: Any, squares: Any, weights: Any = None) -> Any:
            squares = jax.tree.map(lambda total, each: total + each * each, squares, gradients)
            return jax.tree.map(
                lambda each, total: each / (jnp.sqrt(total) + 1e-6), gradients, squares
            ), squares

        optimizer = optax.chain(
            optax.GradientTransformation(optax.tree.zeros_like, adagrad), optax.scale(-self.learning_rate)
        )

        def step(weights: Arrays, state: Any, batch: Arrays) -> Any:
            loss, gradients = jax.value_and_grad(functools.partial(loss_of, self.model))(weights, batch)
            updates, state = optimizer.update(gradients, state)
            return optax.apply_updates(weights, updates), state, loss

        self.weights = jax.tree.map(jnp.array, weights)
        self.state, self.jitted = optimizer.init(self.weights), jax.jit(step, donate_argnums=(0, 1))

    def step(self, number: int) -> jax.Array:
        self.weights, self.state, loss = self.jitted(self.weights, self.state, self.batches[number])
        return loss.block_until_ready()

    def tune(self) -> str:
        return f"JAX {jax.__version__}, Optax {optax.__version__}"


if __name__ == "__main__":
    PlainJax.serve()
