"""Initial values for parameters."""

from slotgraph.graph.initializers import Assign, Constant, KaimingNormal, Normal, Uniform, XavierUniform

__all__ = ["Assign", "Constant", "KaimingNormal", "Normal", "Uniform", "XavierUniform"]
