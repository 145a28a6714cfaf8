"""Softmaxes in plain XLA that work a block at a time: against shared candidates, and within examples."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from slotgraph.graph.backend import HIDDEN

_BLOCK_SCORES = 1 << 22

# Takes (queries, their ids, how many are real, keys, their ids, how many are real, the keys' biases, values).
# Returns each query's log-sum-exp over the keys with another id, and the softmax-weighted mean of their
# values.
Attend = Callable[..., tuple[Array, Array]]


def _in_blocks(x: Array, size: int) -> Array:
    return jnp.pad(x, [(0, -len(x) % size), *[(0, 0)] * (x.ndim - 1)]).reshape(-1, size, *x.shape[1:])


def xla_attend(
    queries: Array,
    ids: Array,
    count: Array,
    keys: Array,
    key_ids: Array,
    key_count: Array,
    biases: Array,
    values: Array,
) -> tuple[Array, Array]:
    def attend(block: tuple[Array, Array]) -> tuple[Array, Array]:
        is_seen = (block[1] != key_ids.T) & (jnp.arange(len(keys)) < key_count)
        scores = jnp.where(is_seen, block[0] @ keys.T + biases.T, HIDDEN)
        largest = scores.max(1, keepdims=True)
        weights = jnp.where(is_seen, jnp.exp(scores - largest), 0)
        total = jnp.maximum(weights.sum(1, keepdims=True), 1)
        return largest + jnp.log(total), weights @ values / total

    blocks = -(-len(queries) * len(keys) // _BLOCK_SCORES)
    size = -(-len(queries) // blocks)
    totals, means = jax.lax.map(attend, (_in_blocks(queries, size), _in_blocks(ids, size)))
    return totals.reshape(-1, 1)[: len(queries)], means.reshape(-1, values.shape[1])[: len(queries)]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def rivals(
    attend: Attend,
    query: Array,
    ids: Array,
    count: Array,
    candidates: Array,
    candidate_ids: Array,
    bias: Array,
) -> Array:
    return _forward(attend, query, ids, count, candidates, candidate_ids, bias)[0]


def _forward(attend: Attend, *operands: Array) -> tuple[Array, tuple[Array, ...]]:
    query, ids, count, candidates, candidate_ids, bias = operands
    totals, means = attend(
        query, ids, count, candidates, candidate_ids, jnp.int32(len(candidates)), bias, candidates
    )
    return totals, (*operands, totals, means)


def _backward(attend: Attend, kept: tuple[Array, ...], cotangent: Array) -> tuple[Array | None, ...]:
    """Computes the gradients. The candidates' gradient is another `attend`, with queries and keys swapped."""
    query, ids, count, candidates, candidate_ids, bias, totals, means = kept
    scales, sums = attend(
        candidates, candidate_ids, jnp.int32(len(candidates)), query, ids, count, -totals, cotangent * query
    )
    return cotangent * means, None, None, jnp.exp(scales + bias) * sums, None, None


rivals.defvjp(_forward, _backward)


def banded_attention(query: Array, key: Array, value: Array, starts: Array, window: int) -> Array:
    """Computes causal attention over the last `window` items of each example.

    Items are concatenated, so a block of `window` items attends only to itself and the block before it.
    `starts` has the first item of each item's example.
    """

    def with_earlier(x: Array) -> Array:
        blocks = _in_blocks(x, window)
        return jnp.concatenate([jnp.roll(blocks, 1, 0), blocks], 1)

    places = _in_blocks(jnp.arange(len(query)), window)[:, :1, None] + jnp.arange(window)[:, None]
    others = places[:, :1] + jnp.arange(-window, window)
    is_seen = (
        (others <= places) & (others > places - window) & (others >= _in_blocks(starts, window)[..., None])
    )
    scores = jnp.einsum("bqhd,bkhd->bhqk", _in_blocks(query, window), with_earlier(key))
    weights = jax.nn.softmax(jnp.where(is_seen[:, None], scores, HIDDEN))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, with_earlier(value)).reshape(-1, *query.shape[1:])[
        : len(query)
    ]
