"""A handle on one value of a program, with Python's operators."""

import importlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from slotgraph.graph.ir import Op
from slotgraph.graph.source import fail
from slotgraph.graph.types import TensorType

if TYPE_CHECKING:
    from slotgraph.graph.program import Program


class Declared(NamedTuple):
    """A name and a type, apart from any program."""

    name: str
    type: TensorType


def _builder(module: str, name: str) -> Callable[..., "Variable"]:
    # Resolved on use, since the builders are written in terms of Variable.
    return getattr(importlib.import_module(f"slotgraph.graph.ops.{module}"), name)


def _operator(
    name: str, *, reflected: bool = False, module: str = "elementwise"
) -> Callable[..., "Variable"]:
    def method(*operands: Any) -> "Variable":
        return _builder(module, name)(*(operands[::-1] if reflected else operands))

    return method


class Variable:
    """A value that a program will compute. `==` compares handles; `equal()` compares values."""

    __array_ufunc__ = None  # NumPy then leaves `array * variable` to us

    def __init__(self, program: "Program", name: str, op: Op) -> None:
        self.program = program
        self.name = name
        self.op = op
        self.type = op.types[op.outputs.index(name)]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape

    @property
    def dtype(self) -> str:
        return self.type.dtype

    @property
    def lod_level(self) -> int:
        """1 for a variable-length value, otherwise 0."""
        return int(self.type.sequence is not None)

    def astype(self, dtype: Any) -> "Variable":
        return _builder("elementwise", "cast")(self, dtype)

    def reshape(self, shape: Sequence[int]) -> "Variable":
        return _builder("shapes", "reshape")(self, shape)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", reflected=True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", reflected=True)
    __pow__, __rpow__ = _operator("power"), _operator("power", reflected=True)
    __and__, __rand__ = _operator("logical_and"), _operator("logical_and", reflected=True)
    __or__, __ror__ = _operator("logical_or"), _operator("logical_or", reflected=True)
    __lt__, __gt__ = _operator("less"), _operator("less", reflected=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", reflected=True)
    __neg__, __abs__, __invert__ = _operator("negative"), _operator("absolute"), _operator("logical_not")
    __matmul__ = _operator("matmul", module="linear")
    __rmatmul__ = _operator("matmul", module="linear", reflected=True)
    __getitem__ = _operator("index", module="shapes")

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int | float):
            fail(f"== does not compare values; use equal({self.name}, {other!r})")
        return isinstance(other, Variable) and (self.op, self.name) == (other.op, other.name)

    def __hash__(self) -> int:
        return hash((self.op, self.name))

    def __bool__(self) -> NoReturn:
        fail(f"{self.name!r} has no value until the program runs; choose between values with where()")

    def __iter__(self) -> NoReturn:
        fail(f"{self.name!r} is one variable, where a list of them was expected")

    def __repr__(self) -> str:
        return f"<Variable {self.name}: {self.type}>"
