"""The instructions that lane_kernels.cc runs, and a tape on which they are recorded."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

Code = IntEnum(
    "Code",
    "ADD SUBTRACT MULTIPLY DIVIDE MAXIMUM MINIMUM LESS LESS_EQUAL EQUAL SELECT "
    "EXP_OF_DIFFERENCE LOG LOG1P SQRT SIGMOID TANH COPY "
    "SUM SUM_OF_PRODUCTS LARGEST MATRIX_PRODUCT LOAD SHARE STORE ACCUMULATE",
    start=0,
)
Slots = np.ndarray  # slot numbers, in a tensor's shape
_TILE = 4  # the fewest rows and columns of a MATRIX_PRODUCT


class Instruction(NamedTuple):
    """One operation on slots. An operand has a slot for each result or, in a reduction, a row of slots.

    A matrix product's operands are `[matrices, depth, rows]` and `[matrices, depth, columns]`.
    """

    code: Code
    results: Slots
    operands: tuple[Slots, ...] = ()
    array: int = 0  # the number of the kernel's array that it loads or stores


class Tape:
    """Records instructions, and gives every result a new slot.

    Constants are loaded from one shared array, which the kernel gets after the inputs.
    """

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.size = 0
        self.constants: dict[bytes, int] = {}
        self._products: list[Instruction] = []

    def _new_slots(self, count: int) -> Slots:
        self.size += count
        return np.arange(self.size - count, self.size)

    def record(self, code: Code, count: int, *operands: Slots, array: int = 0) -> Slots:
        self.instructions.append(instruction := Instruction(code, self._new_slots(count), operands, array))
        if code is Code.MULTIPLY:
            self._products.append(instruction)
        return instruction.results

    def constant(self, values: np.ndarray | float) -> Slots:
        distinct, places = np.unique(np.asarray(values, np.float32).view(np.int32), return_inverse=True)
        for value in distinct:
            if value.tobytes() not in self.constants:
                self.constants[value.tobytes()] = int(self._new_slots(1)[0])
        slots = np.array([self.constants[value.tobytes()] for value in distinct], int)
        return np.asarray(slots[places.reshape(np.shape(values))])

    def each(self, code: Code, *operands: Slots) -> Slots:
        """Records an elementwise instruction. Operands that broadcasting repeats are computed only once."""
        shape = np.broadcast_shapes(*(each.shape for each in operands))
        columns = [np.broadcast_to(each, shape).ravel() for each in operands]
        keys = np.sort(columns, 0) if code in (Code.ADD, Code.MULTIPLY) else columns
        numbered = np.ravel_multi_index(tuple(keys), (self.size,) * len(columns))
        _, firsts, places = np.unique(numbered, return_index=True, return_inverse=True)
        kept = np.sort(firsts)
        results = self.record(code, len(kept), *(each[kept] for each in columns))
        return results[np.searchsorted(kept, firsts)[places]].reshape(shape)

    def reduce(self, code: Code, *operands: Slots) -> Slots:
        """Records a reduction along the last axis. A sum of products is fused, so they are never stored."""
        *shape, terms = operands[0].shape
        if terms == 1:
            return (operands[0] if len(operands) == 1 else self.each(Code.MULTIPLY, *operands))[..., 0]
        low, high = operands[0].min(), operands[0].max()
        for product in self._products if code is Code.SUM else ():
            if product.results[0] <= low and high <= product.results[-1]:
                factors = (each[operands[0] - product.results[0]] for each in product.operands)
                return self.reduce(Code.SUM_OF_PRODUCTS, *factors)
        rows = [each.reshape(-1, terms) for each in operands]
        return self.record(code, len(rows[0]), *rows).reshape(shape)

    def matmul(self, x: Slots, y: Slots) -> Slots:
        shape = (*np.broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-1])
        if min(shape[-2:]) < _TILE:
            factors = np.broadcast_arrays(x[..., None, :], y.swapaxes(-1, -2)[..., None, :, :])
            return self.reduce(Code.SUM_OF_PRODUCTS, *factors)
        stacks = (
            np.broadcast_to(each, (*shape[:-2], *each.shape[-2:])).reshape(-1, *each.shape[-2:])
            for each in (x.swapaxes(-1, -2), y)
        )
        return self.record(Code.MATRIX_PRODUCT, int(np.prod(shape)), *stacks).reshape(shape)
