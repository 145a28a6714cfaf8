"""Chooses which of a step's dense ops the native core runs, and fuses those that it runs together."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from slotgraph.executor.kernels.cpu_layers import (
    LEAST_MOMENTS,
    LEAST_SIZE,
    native_moments,
    native_recurrent,
)
from slotgraph.executor.kernels.lanes.partition import REGION, with_regions
from slotgraph.executor.kernels.lanes.region import Region
from slotgraph.executor.kernels.mirrored_products import (
    MIRRORED_PRODUCTS,
    mirrored_products,
    with_mirrored_products,
)
from slotgraph.graph.ir import Graph, Op
from slotgraph.graph.types import TensorType

_FEW_PARTS = 4
_HANDING_ON = "moments, handing on"


def _reading_parts(op: Op, joins: Mapping[str, Op]) -> Op:
    """Adds a concatenation's parts to the inputs of a layer that reads it, so that it need not be made."""
    join = joins.get(op.inputs[0]) if op.kind == "layer" else None
    if not join or join.type.shape[-1] < LEAST_SIZE or len(join.inputs) > _FEW_PARTS:
        return op
    if join.attrs["axis"] not in (-1, len(join.type.shape) - 1):
        return op
    return replace(op, inputs=op.inputs + join.inputs, attrs={**op.attrs, "parts": len(join.inputs)})


def _with_fields_handed_on(ops: Sequence[Op], graph: Graph) -> list[Op]:
    """Moves each moments op before the other readers of its input, and passes that input through it.

    The input keeps its name. `native_moments` says why this helps.
    """
    ops = list(ops)
    for op in [op for op in ops if op.kind == "moments" and op.type.shape[-1] >= LEAST_MOMENTS]:
        (fields,) = op.inputs
        first = next(at for at, each in enumerate(ops) if fields in each.inputs)
        ops.remove(op)
        outputs, types = (*op.outputs, fields), (*op.types, graph.types[fields])
        ops.insert(first, replace(op, kind=_HANDING_ON, outputs=outputs, types=types))
    return ops


class NativeOps:
    """Implements `fused` and `evaluate` for the native kernels."""

    def __init__(self) -> None:
        # A step is traced again for each padded size, and its regions' programs serve them all.
        self._fused: dict[Graph, Sequence[Op]] = {}
        self._regions: dict[Op, Region] = {}

    def fused(self, ops: Sequence[Op], graph: Graph) -> Sequence[Op]:
        if graph not in self._fused:
            ops = _with_fields_handed_on(with_regions(*with_mirrored_products(ops, graph)), graph)
            joins = {op.output: op for op in ops if op.kind == "concat"}
            self._fused[graph] = [_reading_parts(op, joins) for op in ops]
        return self._fused[graph]

    def evaluate(
        self, op: Op, types: Mapping[str, TensorType], operands: Sequence[Array], count: Array | None
    ) -> list[Array] | None:
        if op.kind == _HANDING_ON:
            return list(native_moments(operands[0]))
        if op.kind == MIRRORED_PRODUCTS:
            return [mirrored_products(op, operands)]
        if op.kind == REGION:
            return self._regions.setdefault(op, Region(op, types))(operands, jnp.int32(count))
        if op.kind == "recurrent":
            x, lengths, weight, recurrence, bias = operands
            if min(len(weight), len(recurrence)) >= LEAST_SIZE // 2 and len(recurrence) % 4 == 0:
                return native_recurrent(x, lengths, weight, recurrence, bias, op.attrs["reverse"])
        return None
