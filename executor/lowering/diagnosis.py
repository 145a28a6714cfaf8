"""Finds the op that first produced a NaN or an infinity, by repeating a failed step one op at a time."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from slotgraph.executor.lowering.step import StepTrace
from slotgraph.executor.lowering.updates import Arrays
from slotgraph.graph.analysis import reaching
from slotgraph.graph.ir import Op
from slotgraph.graph.printer import format_op


def _forward(trace: StepTrace) -> Iterator[tuple[str, Op, jax.Array]]:
    graph = trace.plan.graph
    trace.pull({})
    # An infinity that never gets as far as the loss, such as a fetched log(0), is not the cause.
    guarded = graph.ancestors(name for op in graph.of_kind("optimize", "assign") for name in op.inputs)
    for op in graph.ops:
        if op in trace.plan.dense_ops:
            trace.values |= trace.backend.evaluate(op, graph.types, trace.values)
        for name in guarded.intersection(op.outputs, trace.values).difference(
            each.output for each in graph.of_kind("constant")
        ):
            yield "the value of", op, trace.values[name]


def _backward(trace: StepTrace) -> Iterator[tuple[str, Op, jax.Array]]:
    graph, loss, values = trace.plan.graph, trace.plan.loss, trace.values
    if loss is None:
        return
    reached = reaching(graph, loss)
    learned = {name for op in graph.of_kind("parameter", "lookup") for name in op.outputs}
    for op in trace.plan.dense_ops:
        if not learned.isdisjoint(op.inputs):
            learned.update(op.outputs)
    cotangents = {loss: jnp.ones_like(values[loss])}
    for op in reversed(trace.plan.dense_ops):
        inputs = {name: values[name] for name in op.inputs if name in reached and name in learned}
        if inputs and not cotangents.keys().isdisjoint(op.outputs):

            def compute(inputs: Arrays, op: Op = op) -> Arrays:
                return trace.backend.evaluate(op, graph.types, values | inputs)

            outputs, pull_back = jax.vjp(compute, inputs)
            given = {name: cotangents.get(name, jnp.zeros_like(value)) for name, value in outputs.items()}
            for name, cotangent in pull_back(given)[0].items():
                cotangents[name] = cotangents.get(name, 0) + cotangent
                yield "the gradient through", op, cotangents[name]


def first_non_finite(trace: StepTrace) -> str:
    for stage in (_forward, _backward):
        for what, op, value in stage(trace):
            if not np.isfinite(value).all():
                source = op.source.quoted() if op.source else ""
                return f"The first to be so was {what}\n  {format_op(op, sources=False, full=False)}{source}"
    return "Every op's result was finite, but the gradients were so large that their squares were not."
