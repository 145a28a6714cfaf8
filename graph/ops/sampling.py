"""Ops that draw candidates for a whole batch to share, and compute a softmax against them."""

import numpy as np

from slotgraph.graph.backend import Array, Backend
from slotgraph.graph.opdef import Role, define, expect, expect_float
from slotgraph.graph.randomness import Streams, stream_key
from slotgraph.graph.types import BATCH, TensorType

DRAWS = 2**31  # a draw is a whole number below this


def _sample_type(global_step: TensorType, *edges: TensorType, count: int, size: int) -> TensorType:
    expect(
        isinstance(size, int) and 0 < size < DRAWS, f"size lies between 1 and {DRAWS - 1}, unlike {size!r}"
    )
    expect(edges in ((), (TensorType((max(size - 1, 1),), "int64"),)), "each id but the last needs an edge")
    return TensorType((count, 1), "int64")


@define("sample", _sample_type, role=Role.OPAQUE)
def _sample(backend: Backend, global_step: Array, *edges: Array, count: int, size: int) -> Array:
    """Draws `count` ids below `size`. They are uniform, unless `edges` gives their cumulative weights."""
    xp, step = backend.xp, global_step[:1]
    streams = Streams(stream_key(backend.seed, backend.op.output), step, step * np.uint32(0))
    draws = (streams.bits(xp.arange(count, dtype=np.uint32)) >> 1).astype(backend.dtype("int64"))
    return (xp.searchsorted(edges[0], draws, side="right") if edges else draws % size)[:, None]


def _rivals_type(
    query: TensorType, ids: TensorType, candidates: TensorType, candidate_ids: TensorType, bias: TensorType
) -> TensorType:
    expect_float(query, candidates, bias)
    expect(query.batched and len(query.shape) == 2, "a query is one vector for each row")
    expect(
        not candidates.batched and candidates.shape[1:] == query.shape[1:],
        "the candidates are [count, width], with the queries' width and no batch axis",
    )
    one_each = query.with_shape((BATCH, 1))
    expect(ids.is_integer and ids.with_dtype("float32") == one_each, "each query has one id")
    expect(candidate_ids.is_integer, "ids must be integers")
    expect(
        candidate_ids.shape == bias.shape == (candidates.shape[0], 1),
        "each candidate has one id, and one log Q",
    )
    return one_each


@define("rivals", _rivals_type, on_host=False)
def _rivals(
    backend: Backend, query: Array, ids: Array, candidates: Array, candidate_ids: Array, bias: Array
) -> Array:
    """Returns each query's log-sum-exp of dot product plus bias, over the candidates with another id."""
    return backend.mirrored(
        backend.rivals(query, ids, candidates, candidate_ids, backend.stop_gradient(bias)), backend.op.type
    )
