"""What defines an op: its type rule, its meaning, and how passes may treat it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypeVar

from slotgraph.graph.errors import ProgramError
from slotgraph.graph.ir import Op
from slotgraph.graph.types import TensorType

Function = TypeVar("Function", bound=Callable[..., Any])


class Role(Enum):
    """What kind of thing an op is, which says how passes may treat it."""

    PURE = "a function of its inputs"
    INPUT = "a feed or a piece of state"
    OPAQUE = "a function of its inputs that is never folded or shared"
    REPORT = "a value that can only be fetched"
    EFFECT = "a change to state"


@dataclass(frozen=True)
class OpDef:
    """All that defines one kind of op."""

    infer: Callable[..., TensorType | Sequence[TensorType]]  # (*input types, **attrs)
    compute: Callable[..., Any] | None = None  # (backend, *input arrays, **attrs)
    role: Role = Role.PURE
    differentiable: bool = True
    # Whether the host computes it if it depends on feeds alone. By default integer ops do, to keep 64 bits.
    on_host: bool | None = None
    elementwise: bool = False  # each output element depends only on the inputs at its position
    for_test: Callable[[Op], Op | None] = lambda op: op


DEFINITIONS: dict[str, OpDef] = {}  # filled as graph/ops is imported; look kinds up through the registry


def declare(kind: str, infer: Callable[..., Any], **traits: Any) -> None:
    DEFINITIONS[kind] = OpDef(infer, **traits)


def define(kind: str, infer: Callable[..., Any], **traits: Any) -> Callable[[Function], Function]:
    """Declares an op that the decorated function computes, for both NumPy and JAX."""

    def register(compute: Function) -> Function:
        declare(kind, infer, compute=compute, **traits)
        return compute

    return register


def expect(holds: bool, problem: str) -> None:
    """Rejects operands in a type rule.

    The builder adds the op, its operands and the user's line to the message.
    """
    if not holds:
        raise ProgramError(problem)


def expect_float(*types: TensorType) -> None:
    expect(all(type.is_float for type in types), "it needs float32; convert with cast(x, 'float32')")


def resolve_axis(axis: int, rank: int) -> int:
    expect(isinstance(axis, int) and -rank <= axis < rank, f"axis {axis} is out of range for {rank} axes")
    return axis % rank


def item_axis(type: TensorType, axis: int) -> int:
    """Resolves a possibly negative axis, and rejects the batch axis."""
    axis = resolve_axis(axis, len(type.shape))
    expect(axis > 0 or not type.batched, "it cannot work along the batch axis")
    return axis
