"""Fuses the weighted sum of `x[i, j] * x[j, i]` over a square of vectors, as a field-aware model has it.

In SIMD lanes, turning the square's values into lanes and back would take several times as long as the sum.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from slotgraph.executor.kernels.cpu_layers import floats
from slotgraph.graph.ir import Graph, Op
from slotgraph.graph.ops.reductions import resolve_axes
from slotgraph.graph.passes.moments import scaled_vectors

MIRRORED_PRODUCTS = "mirrored products"


def _matched(total: Op, graph: Graph) -> list[Op] | None:
    """Returns the constant weights, the two products, the transposition and the square of such a sum."""
    if total.kind != "sum" or not total.type.batched or len(total.type.shape) != 2 or not total.type.is_float:
        return None
    weighted = graph.producers[total.inputs[0]]
    if weighted.kind != "multiply" or resolve_axes(weighted.type, total.attrs["axis"]) != (1, 2):
        return None
    weights, products = sorted((graph.producers[name] for name in weighted.inputs), key=lambda op: op.kind)
    if (weights.kind, products.kind) != ("constant", "multiply") or products.type != weighted.type:
        return None
    for square, mirrored in (products.inputs, products.inputs[::-1]):
        turned, size = graph.producers[mirrored], products.type.shape[1]
        is_mirrored = turned.kind == "transpose" and tuple(turned.attrs["perm"]) == (0, 2, 1, 3)
        is_square = graph.types[square] == products.type and weights.type.shape == (size, size, 1)
        if is_mirrored and is_square and turned.inputs == (square,):
            return [weights, weighted, products, turned, graph.producers[square]]
    return None


def with_mirrored_products(ops: Sequence[Op], graph: Graph) -> tuple[list[Op], Graph]:
    """Replaces each such sum among the graph's `ops` by one op, which reads the square's parts in place."""
    reads, own = Counter([*graph.results, *(name for op in graph.ops for name in op.inputs)]), set(ops)
    changes: dict[Op, Op | None] = {}
    for total in ops:
        if not (found := _matched(total, graph)):
            continue
        weights, *inside, square = found
        if any(reads[op.output] > 1 or op not in own for op in inside):
            continue
        parts = inside[-1].inputs
        if square.kind == "reshape" and square in own and reads[square.output] == 2:
            inside, parts = [*inside, square], square.inputs
            join = graph.producers[parts[0]]
            is_by_row = (
                join.kind == "concat"
                and join.attrs["axis"] == 1
                and join.type.shape[1] == square.type.shape[1]
            )
            if is_by_row and join in own and reads[join.output] == 1:
                inside, parts = [*inside, join], join.inputs
        last = graph.producers[parts[-1]]
        scaled = (
            len(parts) > 1 and last in own and reads[last.output] == 1 and scaled_vectors(graph.types, last)
        )
        if scaled:
            inside, parts = [*inside, last], (*scaled, *parts[:-1])
        attrs = {"weights": weights.attrs["value"], "is_scaled": bool(scaled)}
        changes |= dict.fromkeys(inside)
        changes[total] = replace(total, kind=MIRRORED_PRODUCTS, inputs=parts, attrs=attrs)

    def changed(given: Sequence[Op]) -> list[Op]:
        return [new for op in given if (new := changes.get(op, op))]

    return changed(ops), replace(graph, ops=tuple(changed(graph.ops))) if changes else graph


def mirrored_products(op: Op, operands: Sequence[Array]) -> Array:
    """Runs the op. If it `is_scaled`, its first operands are the numbers and shared rows of the last part."""
    given, width = op.attrs["weights"].array()[:, :, 0].astype(np.float32), op.type.shape[1]
    both, examples, row_width = given + given.T, len(operands[0]), len(given) * width

    @jax.custom_vjp
    def total(*arrays: Array) -> Array:
        call = jax.ffi.ffi_call("slotgraph_mirrored_products", floats(examples, width))
        return call(jnp.array(both - np.diag(given.diagonal())), *arrays)

    def backward(arrays: tuple[Array, ...], cotangent: Array) -> tuple[Array, ...]:
        shapes, aliases = (
            [floats(*each.shape) for each in arrays],
            {at + 2: at for at in range(2, len(arrays))},
        )
        call = jax.ffi.ffi_call("slotgraph_mirrored_products_gradient", shapes, input_output_aliases=aliases)
        return tuple(call(jnp.array(both), cotangent, *arrays))

    total.defvjp(lambda *arrays: (total(*arrays), arrays), backward)
    none = [] if op.attrs["is_scaled"] else [jnp.zeros((examples, 0, 1)), jnp.zeros((0, row_width))]
    numbers, shared, *parts = (*none, *operands)
    return total(numbers, shared, *(each.reshape(examples, -1, row_width) for each in parts))
