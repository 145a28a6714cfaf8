"""Layers, activations and losses."""

from slotgraph.graph.builder.elementwise import gelu, relu, sigmoid, silu, softplus, softsign, tanh
from slotgraph.graph.builder.linear import cosine_similarity, fc, normalize
from slotgraph.graph.builder.lookups import embedding, sparse_embedding
from slotgraph.graph.builder.losses import (
    binary_cross_entropy_with_logits,
    cross_entropy,
    in_batch_cross_entropy,
    log_loss,
    one_hot,
    pairwise_hinge,
    square_error_cost,
)
from slotgraph.graph.builder.recurrent import gru, lstm
from slotgraph.graph.builder.reductions import log_softmax, softmax
from slotgraph.graph.builder.regularization import batch_norm, dropout, layer_norm
from slotgraph.graph.builder.sequences import (
    sequence_expand,
    sequence_length,
    sequence_pad,
    sequence_pool,
    sequence_softmax,
    sequence_window,
)
from slotgraph.graph.growth import CountFilterEntry, ProbabilityEntry, Retention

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
