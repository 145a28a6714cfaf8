"""Adds a traced function to a program."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from slotgraph.executor.nnx.primitives import RULES, MixesExamples, Value, ir_dtype, reshaped, with_rows
from slotgraph.executor.nnx.tracing import Equation, ExampleShape, Operand, Trace, Traced
from slotgraph.graph.errors import ProgramError
from slotgraph.graph.program import Program, Variable, constant_in

_REMEDIES = {
    "gather": "; for a table use embedding(), and pass the module its vectors",
    "scan": "; for a recurrent layer use gru() or lstm()",
    "conv_general_dilated": "; over a sequence, use sequence_window() and fc()",
}


class _Translation:
    """The variables that a trace's values have become so far."""

    def __init__(self, program: Program, shapes: dict[int, ExampleShape]) -> None:
        self._program, self._shapes = program, shapes
        self._held: dict[int, Value | np.ndarray] = {}

    def bind(self, slot: Traced, variable: Variable) -> None:
        self._held[slot.number] = Value(variable, self._shapes[slot.number])

    def _read(self, operand: Operand) -> Value | np.ndarray:
        return self._held[operand.number] if isinstance(operand, Traced) else operand

    def value(self, operand: Operand) -> Value:
        held = self._read(operand)
        if isinstance(held, Value):
            return held
        constant = constant_in(self._program, held, ir_dtype(held.dtype))
        return Value(constant, ExampleShape(held.shape, None, held.dtype))

    def add(self, step: Equation) -> None:
        params, held = dict(step.params), [self._read(operand) for operand in step.operands]
        primitive, shapes = params.pop("primitive"), [self._shapes[slot.number] for slot in step.results]
        fixed = all(shape.batch_axis is None for shape in shapes) and step.name not in ("relu", "dropout")
        if fixed and not any(isinstance(each, Value) for each in held):
            # Evaluate constants such as masks and position codes now, so their primitives need no rule.
            results = primitive.bind(*held, **params)
            for slot, result in zip(
                step.results, results if primitive.multiple_results else [results], strict=True
            ):
                self._held[slot.number] = np.asarray(result)
            return
        if step.name not in RULES:
            raise ProgramError(
                f"the JAX primitive {step.name!r} is not supported{_REMEDIES.get(step.name, '')}"
            )
        try:
            results = RULES[step.name](shapes[0], *map(self.value, step.operands), **params)
        except MixesExamples:
            raise ProgramError(f"its {step.name!r} mixes the examples of a batch") from None
        except ProgramError as error:
            raise ProgramError(f"in its {step.name!r}: {error}") from None
        for slot, result in zip(
            step.results, results if isinstance(results, list) else [results], strict=True
        ):
            self.bind(slot, result)

    def result(self, operand: Operand, rows: Variable) -> Variable:
        value = self.value(operand)
        if value.shape.batch_axis is None:
            return value.whole
        if value.shape.batch_axis != 0 or value.shape.sizes[0] != 1:
            raise ProgramError("the first axis of each result must be the batch's")
        return reshaped(with_rows(value.whole, rows), value.shape.sizes[1:])


def _needed(steps: Sequence[Equation], results: Sequence[Operand]) -> list[Equation]:
    wanted, kept = {each.number for each in results if isinstance(each, Traced)}, []
    for step in reversed(steps):
        if any(slot.number in wanted for slot in step.results):
            wanted.update(each.number for each in step.operands if isinstance(each, Traced))
            kept.append(step)
    return kept[::-1]


def add_trace(
    program: Program, traced: Trace, shapes: dict[int, ExampleShape], inputs: Sequence[Variable]
) -> Any:
    """Adds a trace's ops to the program. Returns variables, arranged as the function's results are."""
    translation, rows = _Translation(program, shapes), next(x for x in inputs if x.type.batched)
    arguments = [reshaped(x, [1, *x.type.item_shape]) if x.type.batched else x for x in inputs]
    for slot, argument in zip(traced.arguments, arguments, strict=True):
        translation.bind(slot, argument)
    for step in _needed(traced.steps, traced.results):
        translation.add(step)
    return traced.structure.unflatten([translation.result(each, rows) for each in traced.results])
