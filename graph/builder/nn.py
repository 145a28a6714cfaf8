"""Layers, activations and losses."""

from slotgraph.graph.growth import CountFilterEntry, ProbabilityEntry, Retention
from slotgraph.graph.ops.elementwise import gelu, relu, sigmoid, silu, softplus, softsign, tanh
from slotgraph.graph.ops.linear import cosine_similarity, fc, normalize
from slotgraph.graph.ops.lookups import embedding, sparse_embedding
from slotgraph.graph.ops.losses import (
    binary_cross_entropy_with_logits,
    cross_entropy,
    in_batch_cross_entropy,
    log_loss,
    one_hot,
    pairwise_hinge,
    square_error_cost,
)
from slotgraph.graph.ops.recurrent import gru, lstm
from slotgraph.graph.ops.reductions import log_softmax, softmax
from slotgraph.graph.ops.regularization import batch_norm, dropout, layer_norm
from slotgraph.graph.ops.sequences import (
    sequence_expand,
    sequence_length,
    sequence_pad,
    sequence_pool,
    sequence_softmax,
    sequence_window,
)

__all__ = [
    "CountFilterEntry",
    "ProbabilityEntry",
    "Retention",
    "batch_norm",
    "binary_cross_entropy_with_logits",
    "cosine_similarity",
    "cross_entropy",
    "dropout",
    "embedding",
    "fc",
    "gelu",
    "gru",
    "in_batch_cross_entropy",
    "layer_norm",
    "log_loss",
    "log_softmax",
    "lstm",
    "normalize",
    "one_hot",
    "pairwise_hinge",
    "relu",
    "sequence_expand",
    "sequence_length",
    "sequence_pad",
    "sequence_pool",
    "sequence_softmax",
    "sequence_window",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "softsign",
    "sparse_embedding",
    "square_error_cost",
    "tanh",
]
