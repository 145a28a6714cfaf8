"""Optimizers, learning-rate schedules and gradient clipping."""

from slotgraph.graph.builder.optimizers import SGD, Adagrad, Adam, AdamW, Ftrl, Momentum, RowWiseAdagrad
from slotgraph.graph.builder.pipelining import PipelineOptimizer
from slotgraph.graph.ops.training import ClipGradByGlobalNorm
from slotgraph.graph.schedules import (
    CosineDecay,
    ExponentialDecay,
    LinearWarmup,
    PiecewiseDecay,
    PolynomialDecay,
)

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "ClipGradByGlobalNorm",
    "CosineDecay",
    "ExponentialDecay",
    "Ftrl",
    "LinearWarmup",
    "Momentum",
    "PiecewiseDecay",
    "PipelineOptimizer",
    "PolynomialDecay",
    "RowWiseAdagrad",
]
