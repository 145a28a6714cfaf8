"""Builds sampled negatives that a whole batch shares, and the softmax loss against them."""

from collections.abc import Sequence

import numpy as np

from slotgraph.graph.builder import elementwise, reductions
from slotgraph.graph.builder.shapes import reshape
from slotgraph.graph.builder.state import global_step
from slotgraph.graph.ops.sampling import DRAWS
from slotgraph.graph.program import Variable, apply, constant_in, default_main_program, program_of, variables
from slotgraph.graph.source import fail


def sample_ids(
    count: int, size: int | None = None, *, frequencies: Sequence[float] | np.ndarray | None = None
) -> tuple[Variable, Variable]:
    """Draws `count` ids for the whole batch, with replacement.

    Returns the ids and the log of each one's expected count, both `[count, 1]`. Ids are uniform below `size`,
    or in proportion to their `frequencies`. They depend on the seed and the step alone.
    """
    program = default_main_program()
    if (size is None) == (frequencies is None):
        fail("sample_ids: give either `size` or `frequencies`")
    if frequencies is None:
        ids = apply("sample", global_step(program), count=count, size=size)
        return ids, constant_in(program, np.full((count, 1), np.log(count / int(size or 1))), "float32")
    weights = np.asarray(frequencies, float)
    if weights.ndim != 1 or not (np.all(weights >= 0) and 0 < weights.sum() < np.inf):
        fail("sample_ids: frequencies are a number from 0 up for each id, and not all 0")
    edges = np.rint(weights.cumsum() / weights.sum() * DRAWS).astype(np.int64)
    edges = edges[: np.searchsorted(edges, DRAWS) + 1]  # no id after these is ever drawn
    inner = [constant_in(program, edges[:-1], "int64")] if len(edges) > 1 else []
    ids = apply("sample", global_step(program), *inner, count=count, size=len(edges))
    expected = np.maximum(np.diff(edges, prepend=0), 1) * (count / DRAWS)
    return ids, apply("take", constant_in(program, np.log(expected), "float32"), ids, axis=0)


def sampled_cross_entropy(
    query: Variable,
    positive: Variable,
    negatives: Variable,
    *,
    ids: Variable,
    negative_ids: Variable,
    log_q: Variable | None = None,
    positive_bias: Variable | None = None,
) -> Variable:
    """Returns the sampled softmax loss of each row's positive against shared negatives, by dot product.

    A negative with the row's own id doesn't count. `log_q`, as `sample_ids` gives it, is subtracted from the
    negatives' scores, which makes their sum an unbiased estimate of all the other items'. With every item as
    a negative, it is the full softmax. Scores are computed a block at a time, and never all held in memory.
    `positive_bias` is added to the positives' scores.
    """
    program = program_of(*variables("sampled_cross_entropy", query, positive, negatives, ids, negative_ids))
    if positive.type != query.type:
        fail(f"sampled_cross_entropy: the queries are {query.type}, but the positives are {positive.type}")
    column = [max(negatives.shape[0], 1), 1]
    bias = constant_in(program, np.zeros(column), "float32") if log_q is None else -reshape(log_q, column)
    rivals = apply("rivals", query, ids, negatives, reshape(negative_ids, column), bias)
    rivals = rivals if positive_bias is None else rivals - positive_bias
    return elementwise.softplus(rivals - reductions.sum(query * positive, 1, keepdim=True))
