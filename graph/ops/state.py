"""Values that outlive a step: parameters, tables, running statistics and the clock."""

from dataclasses import dataclass
from typing import Any

from slotgraph.graph.growth import Growth
from slotgraph.graph.initializers import Assign, Initializer
from slotgraph.graph.opdef import Role, declare, expect
from slotgraph.graph.specs import Spec
from slotgraph.graph.types import TensorType

STATE_KINDS = ("parameter", "table", "state", "clock")
GLOBAL_STEP_TYPE = TensorType((2,), "int64")  # steps and examples so far
MOST_TABLE_ROWS = 2**31 - 1


@dataclass(frozen=True)
class L2Decay(Spec):
    """Adds `coeff * weight` to the gradient. In a table, only the rows that a batch touches decay."""

    coeff: float

    def check(self) -> None:
        self.require(self.coeff >= 0, "coeff must not be negative")


def _state_type(*, shape: tuple[int, ...], dtype: str = "float32", keyed: bool = False) -> TensorType:
    type = TensorType(shape, dtype, keyed=keyed)
    expect(not type.batched, "state has no batch axis")
    return type


def _parameter_type(
    *, shape: tuple[int, ...], learning_rate: float, regularizer: L2Decay | None, trainable: bool
) -> TensorType:
    return _state_type(shape=shape)


def _table_type(*, shape: tuple[int, ...], growth: Growth | None = None, **traits: Any) -> TensorType:
    expect(len(shape) == 2, f"a table's size is [rows, width], not {list(shape)}")
    expect(
        shape[0] <= MOST_TABLE_ROWS, f"a table has at most {MOST_TABLE_ROWS:,} rows; see sparse_embedding()"
    )
    if growth is None:
        return _parameter_type(shape=shape, **traits)
    expect(shape[0] == 0, "a growing table starts with no rows")
    return _state_type(shape=shape, keyed=True)


def _initialize_type(
    *, shape: tuple[int, ...], dtype: str, initializer: Initializer, keyed: bool = False
) -> TensorType:
    if isinstance(initializer, Assign):
        given = initializer.value.shape
        expect(given == shape, f"the assigned value has shape {list(given)}, not {list(shape)}")
    return _state_type(shape=shape, dtype=dtype, keyed=keyed)


def _assign_type(state: TensorType, value: TensorType) -> tuple[()]:
    expect(state == value, "the types differ")
    return ()


declare("parameter", _parameter_type, role=Role.INPUT)
declare("table", _table_type, role=Role.INPUT)
declare("state", _state_type, role=Role.INPUT)
declare("clock", lambda: GLOBAL_STEP_TYPE, role=Role.INPUT)
declare("initialize", _initialize_type, role=Role.EFFECT)
declare("assign", _assign_type, role=Role.EFFECT, for_test=lambda op: None)
