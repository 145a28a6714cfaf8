"""The public builder: what `slotgraph` offers for declaring programs, and all that the models may use."""

from slotgraph.graph.builder import initializer, metrics, nn, optimizer
from slotgraph.graph.builder.elementwise import (
    clip,
    equal,
    exp,
    log,
    log1p,
    maximum,
    minimum,
    sqrt,
    square,
    stop_gradient,
    where,
)
from slotgraph.graph.builder.inputs import constant, data
from slotgraph.graph.builder.linear import matmul
from slotgraph.graph.builder.reductions import argmax, max, mean, min, sum
from slotgraph.graph.builder.shapes import (
    concat,
    flatten,
    reshape,
    split,
    squeeze,
    stack,
    transpose,
    unsqueeze,
)
from slotgraph.graph.builder.state import ParamAttr, create_parameter
from slotgraph.graph.builder.training import gradients
from slotgraph.graph.ops.state import L2Decay
from slotgraph.graph.placement import device_guard
from slotgraph.graph.program import Variable, cast

__all__ = [
    "L2Decay",
    "ParamAttr",
    "Variable",
    "argmax",
    "cast",
    "clip",
    "concat",
    "constant",
    "create_parameter",
    "data",
    "device_guard",
    "equal",
    "exp",
    "flatten",
    "gradients",
    "initializer",
    "log",
    "log1p",
    "matmul",
    "max",
    "maximum",
    "mean",
    "metrics",
    "min",
    "minimum",
    "nn",
    "optimizer",
    "reshape",
    "split",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "stop_gradient",
    "sum",
    "transpose",
    "unsqueeze",
    "where",
]
