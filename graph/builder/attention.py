"""Builds multi-head attention."""

import numpy as np

from slotgraph.graph.builder import reductions, regularization
from slotgraph.graph.builder.linear import fc, matmul
from slotgraph.graph.builder.shapes import reshape, transpose, unsqueeze
from slotgraph.graph.builder.state import layer_name
from slotgraph.graph.program import Variable, constant_in, program_of, variables
from slotgraph.graph.source import fail

_HIDDEN = 1e9  # subtracted from a masked key's score


def multi_head_attention(
    query: Variable,
    key: Variable | None = None,
    value: Variable | None = None,
    *,
    heads: int,
    head_dim: int | None = None,
    lengths: Variable | None = None,
    mask: Variable | None = None,
    causal: bool = False,
    dropout: float = 0.0,
    name: str | None = None,
) -> Variable:
    """Applies scaled dot-product attention to `[batch, steps, width]`, with a linear layer before and after.

    `key` defaults to the query, and `value` to the key. A query attends only to the first `lengths` keys; to
    those where `mask`, of `[batch, keys]` or `[batch, queries, keys]`, is true; and if `causal`, to none
    after its own position. A query with no visible key gets just the output layer's bias.
    """
    key = query if key is None else key
    value = key if value is None else value
    for x in variables("multi_head_attention", query, key, value):
        if len(x.shape) != 3 or not x.type.batched:
            fail(
                f"multi_head_attention: {x.name!r} is {x.type}, not [batch, steps, width]; see sequence_pad()"
            )
    (_, queries, width), keys, program = query.shape, key.shape[1], program_of(query)
    if heads < 1 or (head_dim is None and width % heads):
        fail(f"multi_head_attention: a width of {width} does not divide among {heads} heads; give `head_dim`")
    size, name = head_dim or width // heads, layer_name(program, "attention", name)

    def projected(x: Variable, part: str) -> Variable:
        x = fc(x, heads * size, num_flatten_dims=2, name=f"{name}.{part}")
        return transpose(reshape(x, [-1, x.shape[1], heads, size]), [0, 2, 1, 3])

    masks = [
        each
        for each in (mask, None if lengths is None else np.arange(keys) < reshape(lengths, [-1, 1]))
        if each is not None
    ]
    masks = [
        unsqueeze(each.astype("bool").astype("float32"), [1, 2][: 4 - len(each.shape)]) for each in masks
    ]
    masks += [constant_in(program, np.tri(queries, keys, keys - queries))] if causal else []
    scores = matmul(projected(query, "query"), projected(key, "key"), transpose_y=True) * size**-0.5
    for visible in masks:
        scores = scores + (visible - 1.0) * _HIDDEN
    weights = reductions.softmax(scores)
    for visible in masks:
        weights = weights * visible
    weights = regularization.dropout(weights, dropout) if dropout else weights
    attended = transpose(weights @ projected(value, "value"), [0, 2, 1, 3])
    return fc(attended, width, num_flatten_dims=2, name=f"{name}.output")
