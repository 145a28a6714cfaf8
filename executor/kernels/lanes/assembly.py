"""Assembles a tape into a program's words. It drops dead code, and reuses scratch memory."""

from collections.abc import Sequence

import numpy as np

from slotgraph.executor.kernels.lanes.instructions import Code, Instruction, Slots

_HEADER_WORDS, _INSTRUCTION_WORDS = 2, 12
# The slots of these instructions last from one group of examples to the next.
_KEPT = (Code.SHARE, Code.ACCUMULATE)


def _needed(instructions: Sequence[Instruction], size: int) -> list[Instruction]:
    is_live, kept = np.zeros(size, bool), []
    for code, results, operands, array in reversed(instructions):
        is_wanted = is_live[results]
        if code < Code.MATRIX_PRODUCT:
            results, operands = results[is_wanted], tuple(each[is_wanted] for each in operands)
        if is_wanted.any() or code >= Code.STORE:
            kept.append(Instruction(code, results, operands, array))
            for operand in operands:
                is_live[operand] = True
    return kept[::-1]


def _schedule(instructions: Sequence[Instruction], reads: Sequence[set[int]]) -> list[int]:
    """Orders instructions so that an array is loaded just before its first use, and stored once complete."""

    def time(at: int) -> float:
        if instructions[at].code is Code.LOAD:
            return min(time_of_work(reader) for reader, read in enumerate(reads) if at in read) - 0.25
        return time_of_work(at)

    def time_of_work(at: int) -> float:
        return max(reads[at]) + 0.5 if instructions[at].code >= Code.STORE else at

    return sorted(
        range(len(instructions)), key=lambda at: (instructions[at].code is not Code.SHARE, time(at))
    )


def _first_gap(held: dict[int, range], size: int, start: int) -> int:
    for span in sorted(held.values(), key=lambda span: span.start):
        if span.start - start >= size:
            break
        start = span.stop
    return start


def _may_overwrite(instruction: Instruction, earlier: Slots) -> bool:
    """Returns whether an instruction can write its results over the `earlier` slots.

    It can if it reads each of those slots only for the result that would take its place.
    """
    readers = [each for each in instruction.operands if np.isin(each, earlier).any()]
    return instruction.code < Code.SUM and all(np.array_equal(each, earlier) for each in readers)


def assemble(instructions: Sequence[Instruction], size: int) -> np.ndarray:
    """Returns the words of a `Program` of lane_kernels.cc. Operands with the same offsets share a table."""
    instructions, writers, places = _needed(instructions, size), np.zeros(size, int), np.zeros(size, int)
    for at, instruction in enumerate(instructions):
        writers[instruction.results] = at
    reads = [
        {int(at) for operand in each.operands for at in np.unique(writers[operand])} for each in instructions
    ]
    order, starts, reserved = _schedule(instructions, reads), {}, 0
    last_readers = {read: at for at in order for read in reads[at]}
    for at in (at for at in order if instructions[at].code in _KEPT):
        starts[at], reserved = reserved, reserved + len(instructions[at].results)

    held: dict[int, range] = {}
    tables: dict[bytes, int] = {}
    words, end, slots = [], _HEADER_WORDS + _INSTRUCTION_WORDS * len(order), reserved
    for at in order:
        code, results, operands, array = instruction = instructions[at]
        ending = [read for read in sorted(reads[at]) if last_readers[read] == at and read in held]
        if code not in (*_KEPT, Code.STORE):
            reused = (
                held[each].start for each in ending if _may_overwrite(instruction, instructions[each].results)
            )
            starts[at] = next(reused, _first_gap(held, len(results), reserved))
            held[at] = range(starts[at], starts[at] + len(results))
            slots = max(slots, held[at].stop)
        for read in ending:
            del held[read]
        places[results] = starts.get(at, 0) + np.arange(len(results))
        sizes = [*operands[0].shape[1:], operands[-1].shape[-1]] if Code.SUM <= code < Code.LOAD else [array]
        own = [code, starts.get(at, 0), len(results), *[*sizes, 0, 0][:3]]
        for operand in (places[each] for each in operands):
            table = (8 * (operand - operand.min())).astype(np.int32).tobytes()
            if table not in tables:
                tables[table], end = end, end + operand.size
            own += [operand.min(), tables[table]]
        words += own + [0] * (_INSTRUCTION_WORDS - len(own))
    return np.frombuffer(
        np.array([slots, len(order), *words], np.int32).tobytes() + b"".join(tables), np.int32
    )
