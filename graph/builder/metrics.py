"""Streaming metrics. Each is a variable whose fetched value covers all the examples so far."""

from slotgraph.graph.ops.metrics import accuracy, auc, log_loss, mean, mean_average_precision

__all__ = ["accuracy", "auc", "log_loss", "mean", "mean_average_precision"]
