"""The public builder: what `slotgraph` offers for declaring programs, and all that the models may use."""

from slotgraph.graph.builder import initializer, metrics, nn, optimizer
from slotgraph.graph.ops.elementwise import (
    cast,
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
from slotgraph.graph.ops.inputs import constant, data
from slotgraph.graph.ops.linear import matmul
from slotgraph.graph.ops.reductions import argmax, max, mean, min, sum
from slotgraph.graph.ops.shapes import concat, flatten, reshape, split, squeeze, stack, transpose, unsqueeze
from slotgraph.graph.ops.state import L2Decay, ParamAttr, create_parameter
from slotgraph.graph.ops.training import gradients
from slotgraph.graph.placement import device_guard
from slotgraph.graph.variable import Variable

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
