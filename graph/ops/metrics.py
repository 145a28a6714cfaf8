"""Streaming metrics. The step hands their operands to the host, which keeps the totals in float64."""

from slotgraph.graph.opdef import Role, declare, expect
from slotgraph.graph.types import TensorType


def _metric_type(*operands: TensorType, metric: str, operands_are: tuple[str, ...]) -> TensorType:
    expect(len(operands) == len(operands_are), "each operand needs a role")
    for role, type in zip(operands_are, operands, strict=True):
        one_each = type.batched and type.sequence is None and type.item_size == 1
        expect(one_each, f"the {role} must be one number for each example")
        expect(role != "group" or type.is_integer, "the group must be int64 or uint64")
    return TensorType(())


declare("metric", _metric_type, role=Role.REPORT)
