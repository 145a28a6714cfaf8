"""Reverse-mode differentiation of a tape, slot by slot. Slopes at ties and corners are JAX's."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from slotgraph.executor.kernels.lanes.arrays import LaneArray
from slotgraph.executor.kernels.lanes.instructions import Code, Instruction, Slots, Tape

_NONE = -1  # the cotangent of a slot that nothing differentiable reads
_WITHOUT_SLOPES = (Code.LESS, Code.LESS_EQUAL, Code.EQUAL, Code.COPY, Code.LOAD, Code.SHARE)
Term = tuple[Any, Any, Any]  # (target, a, b): the target's cotangent gains a * b


def _terms(code: Code, given: Any, result: Any, x: Any, y: Any = None, z: Any = None) -> Sequence[Term]:
    match code:
        case Code.ADD:
            return (x, given, 1), (y, given, 1)
        case Code.SUBTRACT:
            return (x, given, 1), (y, given, -1)
        case Code.MULTIPLY | Code.SUM_OF_PRODUCTS:
            return (x, given, y), (y, given, x)
        case Code.DIVIDE:
            return (x, share := given / y, 1), (y, share, -result)
        case Code.MAXIMUM | Code.MINIMUM:
            share = np.where(x == y, 0.5, x == result)
            return (x, given, share), (y, given, 1 - share)
        case Code.SELECT:
            return (y, np.where(x, given, 0), 1), (z, np.where(x, 0, given), 1)
        case Code.EXP_OF_DIFFERENCE:
            return (x, given, result), (y, given, -result)
        case Code.LARGEST:
            return ((x, given / (is_largest := x == result).sum(1, True), is_largest),)
    slopes = {
        Code.SUM: lambda: 1,
        Code.LOG: lambda: 1 / x,
        Code.LOG1P: lambda: 1 / (1 + x),
        Code.SQRT: lambda: 0.5 / result,
        Code.SIGMOID: lambda: result * (1 - result),
        Code.TANH: lambda: 1 - result * result,
    }
    return ((x, given, slopes[code]()),)


class Cotangents:
    """Accumulates cotangents. Once all of a slot's terms are known, one instruction sums their products."""

    def __init__(self, tape: Tape) -> None:
        self._tape, self._zero, self._one = tape, tape.constant(0), tape.constant(1)
        self._waiting: list[np.ndarray] = []  # each has three rows: the targets, and their two factors

    def add(self, target: LaneArray, *factors: Any) -> None:
        self._waiting.append(
            np.reshape(np.broadcast_arrays(*map(target.slots_of, (target, *factors))), (3, -1))
        )

    def _take(self, slots: Slots) -> Slots:
        """Sums the waiting terms of one instruction's result slots, and returns their cotangents."""
        own = [np.empty((3, 0), int)]
        for at, terms in enumerate(self._waiting):
            if (is_own := (terms[0] >= slots[0]) & (terms[0] <= slots[-1])).any():
                own.append(terms[:, is_own])
                self._waiting[at] = terms[:, ~is_own]
        self._waiting = [terms for terms in self._waiting if terms.size]
        targets, *factors = np.concatenate(own, 1)
        order = np.argsort(targets, kind="stable")
        counts = np.bincount(targets - slots[0], minlength=len(slots))
        found, starts = np.full(len(slots), _NONE), counts.cumsum() - counts
        for count in np.unique(counts[counts > 0]):
            x, y = (each[order[starts[counts == count, None] + np.arange(count)]] for each in factors)
            operands = (Code.SUM, x) if (y == self._one).all() else (Code.SUM_OF_PRODUCTS, x, y)
            found[counts == count] = self._tape.reduce(*operands)
        return found

    def of(self, loaded: LaneArray) -> Slots:
        found = self._take(loaded.slots.ravel())
        return np.where(found == _NONE, self._zero, found)

    def _terms_of(self, instruction: Instruction) -> Iterator[Term]:
        (code, results, operands, _), tape = instruction, self._tape
        is_read = (given := self._take(results)) != _NONE
        if is_read.any() and code is Code.MATRIX_PRODUCT:
            x, y = operands
            given = np.where(is_read, given, self._zero).reshape(len(x), x.shape[2], y.shape[2])
            for target, slots in ((x, tape.matmul(y, given.swapaxes(1, 2))), (y, tape.matmul(x, given))):
                yield LaneArray(tape, target), LaneArray(tape, slots), 1
        elif is_read.any():
            shape = (-1, 1)[: operands[0].ndim]
            arrays = (given.reshape(shape), results.reshape(shape), *operands)
            yield from _terms(code, *(LaneArray(tape, each[is_read]) for each in arrays))

    def flow_back(self, instructions: Sequence[Instruction]) -> None:
        for instruction in reversed(instructions):
            for term in () if instruction.code in _WITHOUT_SLOPES else self._terms_of(instruction):
                self.add(*term)
