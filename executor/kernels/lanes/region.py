"""Runs a region of ops as one differentiable call. Its gradient recomputes the region, in the cache."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from slotgraph.executor.kernels.cpu_layers import floats
from slotgraph.executor.kernels.lanes.arrays import LaneArray, LaneBackend
from slotgraph.executor.kernels.lanes.assembly import assemble
from slotgraph.executor.kernels.lanes.gradients import Cotangents
from slotgraph.executor.kernels.lanes.instructions import Code, Instruction, Slots, Tape
from slotgraph.graph.ir import Op
from slotgraph.graph.types import TensorType


class RegionProgram(NamedTuple):
    """An assembled program for the lane kernel, with its constants and the types of its results."""

    words: np.ndarray
    constants: np.ndarray
    results: Sequence[TensorType]

    def run(self, count: Array, operands: Sequence[Array], rows: int, *, is_gradient: bool) -> list[Array]:
        shapes = [
            floats(rows, *each.item_shape) if each.batched else floats(*each.item_shape)
            for each in self.results
        ]
        call = jax.ffi.ffi_call("slotgraph_run_in_lanes", shapes)
        return list(
            call(
                self.words, count, *operands, self.constants, capacity=np.int64(rows), is_gradient=is_gradient
            )
        )


def _loaded(tape: Tape, type: TensorType, array: int) -> LaneArray:
    slots = tape.record(Code.LOAD if type.batched else Code.SHARE, type.item_size, array=array)
    shape = [1, *type.item_shape] if type.batched else list(type.item_shape)
    return LaneArray(tape, slots.reshape(shape))


def _program(tape: Tape, operands: int, results: Sequence[tuple[Slots, TensorType]]) -> RegionProgram:
    for at, (slots, type) in enumerate(results, operands + 1):
        tape.record(Code.STORE if type.batched else Code.ACCUMULATE, slots.size, slots.ravel(), array=at)
    shared = Instruction(Code.SHARE, np.array(list(tape.constants.values()), int), array=operands)
    constants = np.frombuffer(b"".join(tape.constants), np.float32)
    return RegionProgram(
        assemble([shared, *tape.instructions], tape.size), constants, [type for _, type in results]
    )


class Region:
    """An op whose `body` works within examples, with its programs for any number of rows."""

    def __init__(self, op: Op, types: Mapping[str, TensorType]) -> None:
        self._op, self._types = op, types
        self._backward_program = functools.cache(self._differentiate)

    def _record(self) -> tuple[Tape, list[LaneArray], list[LaneArray]]:
        op, tape, backend = self._op, Tape(), LaneBackend()
        values = {name: _loaded(tape, self._types[name], at) for at, name in enumerate(op.inputs)}
        for each in op.attrs["body"]:
            values |= backend.evaluate(each, self._types, values)
        return tape, [values[name] for name in op.inputs], [values[name] for name in op.outputs]

    @functools.cached_property
    def _forward_program(self) -> RegionProgram:
        tape, inputs, outputs = self._record()
        return _program(
            tape, len(inputs), list(zip((each.slots for each in outputs), self._op.types, strict=True))
        )

    def _differentiate(self, wanted: tuple[int, ...], given: tuple[int, ...]) -> RegionProgram:
        """Returns the program for the `wanted` inputs' gradients, from the `given` outputs' cotangents."""
        tape, inputs, outputs = self._record()
        forward, cotangents = list(tape.instructions), Cotangents(tape)
        for array, at in enumerate(given, len(inputs)):
            cotangents.add(outputs[at], _loaded(tape, self._op.types[at], array), 1)
        cotangents.flow_back(forward)
        results = [(cotangents.of(inputs[at]), self._types[self._op.inputs[at]]) for at in wanted]
        return _program(tape, len(inputs) + len(given), results)

    def __call__(self, operands: Sequence[Array], count: Array) -> list[Array]:
        """Runs the region. Rows from `count` on are padding."""
        rows = next(
            len(x) for x, name in zip(operands, self._op.inputs, strict=True) if self._types[name].batched
        )

        @jax.custom_vjp
        def run(operands: Sequence[Array], count: Array) -> list[Array]:
            return self._forward_program.run(count, operands, rows, is_gradient=False)

        def forward(primals: Sequence[Any], count: Any) -> tuple[list[Array], Any]:
            values = [each.value for each in primals]
            wanted = {at: () for at, each in enumerate(primals) if each.perturbed}
            return run(values, count.value), (values, count.value, wanted)

        def backward(kept: Any, cotangents: Sequence[Any]) -> tuple[list[Array | None], None]:
            values, count, wanted = kept
            given = {at: each for at, each in enumerate(cotangents) if not isinstance(each, SymbolicZero)}
            program = self._backward_program(tuple(wanted), tuple(given))
            gradients = program.run(count, [*values, *given.values()], rows, is_gradient=True)
            return list(map(dict(zip(wanted, gradients, strict=True)).get, range(len(values)))), None

        run.defvjp(forward, backward, symbolic_zeros=True)
        results = run([jnp.asarray(each, jnp.float32) for each in operands], count)
        return [x if type.is_float else x != 0 for x, type in zip(results, self._op.types, strict=True)]
