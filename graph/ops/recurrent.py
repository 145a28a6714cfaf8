"""Recurrent layers: one op that scans a cell along padded sequences. Gates are in ONNX's order."""

from collections.abc import Callable
from typing import NamedTuple

from slotgraph.graph.backend import Array, Backend
from slotgraph.graph.opdef import define, expect, expect_float
from slotgraph.graph.types import BATCH, TensorType

State = tuple[Array, ...]  # the output comes first


def _gru(backend: Backend, given: list[Array], recalled: list[Array], state: State) -> State:
    update, reset = (backend.sigmoid(given[gate] + recalled[gate]) for gate in (0, 1))
    candidate = backend.xp.tanh(given[2] + reset * recalled[2])
    return (update * state[0] + (1 - update) * candidate,)


def _lstm(backend: Backend, given: list[Array], recalled: list[Array], state: State) -> State:
    admit, emit, keep = (backend.sigmoid(given[gate] + recalled[gate]) for gate in (0, 1, 2))
    memory = keep * state[1] + admit * backend.xp.tanh(given[3] + recalled[3])
    return emit * backend.xp.tanh(memory), memory


class _Cell(NamedTuple):
    """A recurrent cell: its step function, the number of arrays in its state, and its initial biases."""

    step: Callable[[Backend, list[Array], list[Array], State], State]
    states: int
    biases: tuple[float, ...]  # one for each gate. The gate that keeps the state starts open


CELLS = {"gru": _Cell(_gru, 1, (1.0, 0.0, 0.0)), "lstm": _Cell(_lstm, 2, (0.0, 0.0, 1.0, 0.0))}


def _recurrent_type(
    x: TensorType,
    lengths: TensorType,
    weight: TensorType,
    recurrence: TensorType,
    bias: TensorType,
    *,
    cell: str,
    reverse: bool,
) -> tuple[TensorType, TensorType]:
    expect(cell in CELLS, f"the cell {cell!r} is not one of {', '.join(CELLS)}")
    expect_float(x, weight, recurrence, bias)
    one_each = (lengths.shape, lengths.sequence) == ((BATCH, 1), x.sequence)
    expect(one_each and lengths.is_integer, "lengths are integers of shape [batch, 1]")
    size = recurrence.shape[0]
    gates = size * len(CELLS[cell].biases)
    shapes = (x.shape[2:] + bias.shape, (size, gates), (gates,))
    expect((weight.shape, recurrence.shape, bias.shape) == shapes, "its weights do not fit one another")
    return x.with_shape((BATCH, x.shape[1], size)), x.with_shape((BATCH, size))


@define("recurrent", _recurrent_type)
def _recurrent(
    backend: Backend,
    x: Array,
    lengths: Array,
    weight: Array,
    recurrence: Array,
    bias: Array,
    *,
    cell: str,
    reverse: bool,
) -> tuple[Array, Array]:
    xp, rule = backend.xp, CELLS[cell]
    gates = [len(recurrence)] * len(rule.biases)

    def step(state: State, inputs: State) -> tuple[State, Array]:
        given, present = inputs
        new = rule.step(
            backend, backend.split(given, gates, 1), backend.split(state[0] @ recurrence, gates, 1), state
        )
        kept = tuple(xp.where(present, after, before) for after, before in zip(new, state, strict=True))
        return kept, xp.where(present, new[0], 0)

    present = xp.arange(x.shape[1])[:, None, None] < lengths
    first = (xp.zeros((len(x), len(recurrence)), x.dtype),) * rule.states
    last, outputs = backend.scan(step, first, (x.transpose(1, 0, 2) @ weight + bias, present), reverse)
    return outputs.transpose(1, 0, 2), last[0]
