"""Streaming metrics. Each is a variable whose fetched value covers all the examples so far.

All take `weight=`, `mask=` and `name=`.
"""

from slotgraph.graph.ops.metrics import (
    accuracy,
    auc,
    bucket_error,
    copc,
    count,
    log_loss,
    mae,
    mean,
    mean_average_precision,
    mean_reciprocal_rank,
    ndcg,
    normalized_entropy,
    pair_ratio,
    rmse,
    user_auc,
)

__all__ = [
    "accuracy",
    "auc",
    "bucket_error",
    "copc",
    "count",
    "log_loss",
    "mae",
    "mean",
    "mean_average_precision",
    "mean_reciprocal_rank",
    "ndcg",
    "normalized_entropy",
    "pair_ratio",
    "rmse",
    "user_auc",
]
