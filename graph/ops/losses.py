"""Losses. Each gives a value for every example; `mean` makes the scalar that an optimizer takes."""

import math

from slotgraph.graph.backend import Array, Backend
from slotgraph.graph.opdef import Role, define, expect, expect_float
from slotgraph.graph.types import BATCH, TensorType


def _within_type(x: TensorType, *, low: float, high: float, what: str) -> TensorType:
    expect(x.dtype != "bool", "it takes numeric values")
    return x


@define("within", _within_type, on_host=True, elementwise=True)
def _within(backend: Backend, x: Array, *, low: float, high: float, what: str) -> Array:
    backend.check(lambda: (x >= low) & (x <= high), x, f"{what} lies between {low} and {high}")
    return x


def _one_hot_type(x: TensorType, *, num_classes: int) -> TensorType:
    expect(x.is_integer, "class numbers must be integers")
    shape = x.shape[:-1] if x.shape[-1:] == (1,) else x.shape
    return x.with_shape((*shape, num_classes)).with_dtype("float32")


@define("one_hot", _one_hot_type, on_host=False)
def _one_hot(backend: Backend, x: Array, *, num_classes: int) -> Array:
    column = x if x.ndim == len(backend.op.type.shape) else x[..., None]
    return (column == backend.xp.arange(num_classes)).astype(backend.float_dtype)


def _in_batch_type(query: TensorType, candidate: TensorType, *groups: TensorType) -> TensorType:
    expect_float(query)
    vectors = query == candidate == TensorType((BATCH, *query.shape[-1:]))
    expect(vectors, "it takes two vectors of one width for each example")
    one_each = [
        (group.shape, group.sequence, group.is_integer) == ((BATCH, 1), None, True) for group in groups
    ]
    expect(all(one_each), "a group is one integer for each example")
    return TensorType((BATCH, 1))


# Opaque, since each example's value depends on the others, so the host cannot compute it in advance.
@define("in_batch_cross_entropy", _in_batch_type, role=Role.OPAQUE)
def _in_batch_cross_entropy(backend: Backend, query: Array, candidate: Array, *groups: Array) -> Array:
    xp, type = backend.xp, backend.op.type
    candidates, rival, first = backend.whole_batch(candidate, type)
    for group in groups:
        rival = rival & (group != backend.whole_batch(group, type).rows.T)
    own = xp.arange(len(candidates)) == first + xp.arange(len(query))[:, None]
    logits = xp.where(own | rival, query @ candidates.T, -xp.inf)
    logits = logits - backend.stop_gradient(logits.max(1, keepdims=True))
    losses = xp.log(xp.exp(logits).sum(1)) - xp.where(own, logits, 0).sum(1)
    return backend.mirrored(losses[:, None], type)


def _pairwise_type(score: TensorType, label: TensorType, *groups: TensorType) -> TensorType:
    expect(score == label == TensorType((BATCH, 1)), "it takes one score and one label for each example")
    return _in_batch_type(score, label, *groups)


@define("in_batch_pairwise", _pairwise_type, role=Role.OPAQUE)
def _in_batch_pairwise(backend: Backend, score: Array, label: Array, *groups: Array) -> Array:
    xp, type = backend.xp, backend.op.type
    scores, is_worse, _ = backend.whole_batch(score, type)
    is_worse = is_worse & (label > backend.whole_batch(label, type).rows.T)
    for group in groups:
        is_worse = is_worse & (group == backend.whole_batch(group, type).rows.T)
    total = xp.where(is_worse, xp.logaddexp(scores.T - score, 0), 0).sum(1, keepdims=True)
    return backend.mirrored(total / xp.maximum(is_worse.astype(score.dtype).sum(1, keepdims=True), 1), type)


@define("lambda_rank", _pairwise_type, role=Role.OPAQUE)
def _lambda_rank(backend: Backend, score: Array, label: Array, group: Array) -> Array:
    xp, type = backend.xp, backend.op.type
    scores, is_real, first = backend.whole_batch(score, type)
    labels, groups = (backend.whole_batch(each, type).rows for each in (label, group))
    is_peer, places = is_real & (groups == groups.T), xp.arange(len(scores))

    def discounts(values: Array) -> Array:
        # The lower label wins a tie, so that the order of a group's rows hardly matters.
        wins_tie = (labels > labels.T) | ((labels == labels.T) & (places < places[:, None]))
        is_ahead = (values < values.T) | ((values == values.T) & wins_tie)
        return math.log(2) / xp.log(2 + (is_peer & is_ahead).astype(score.dtype).sum(1, keepdims=True))

    own, present = first + xp.arange(len(score)), discounts(backend.stop_gradient(scores))
    ideal = xp.where(is_peer[own], (xp.maximum(labels, 0) * discounts(labels)).T, 0).sum(1, keepdims=True)
    changes = xp.where(is_peer[own], xp.maximum(label - labels.T, 0), 0) * abs(present[own] - present.T)
    total = (changes * xp.logaddexp(scores.T - score, 0)).sum(1, keepdims=True)
    return backend.mirrored(total / xp.where(ideal > 0, ideal, 1), type)
