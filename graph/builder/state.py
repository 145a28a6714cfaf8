"""Declares parameters, tables, running statistics and the global step."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from slotgraph.graph.builder.inputs import check_name
from slotgraph.graph.initializers import Constant, Initializer, XavierUniform
from slotgraph.graph.ops.state import GLOBAL_STEP_TYPE, L2Decay
from slotgraph.graph.program import Program, Variable, default_main_program
from slotgraph.graph.source import fail
from slotgraph.graph.types import TensorType, dtype_name


@dataclass(frozen=True)
class ParamAttr:
    """How a layer makes a parameter. Layers that give the same `name` share one parameter."""

    name: str | None = None
    _: KW_ONLY
    initializer: Initializer | None = None
    learning_rate: float = 1.0  # multiplies the optimizer's learning rate
    regularizer: L2Decay | None = None  # replaces the optimizer's weight_decay
    trainable: bool = True

    def __post_init__(self) -> None:
        if self.name is not None:
            check_name(self.name)
        if not isinstance(self.initializer, Initializer | None):
            fail(f"initializer must come from slotgraph.initializer, unlike {self.initializer!r}")
        if not isinstance(self.regularizer, L2Decay | None):
            fail(f"regularizer must be an L2Decay, not {self.regularizer!r}")
        if not self.learning_rate >= 0:
            fail(f"learning_rate must not be negative, unlike {self.learning_rate}")


Attr = ParamAttr | str | Initializer | None


def layer_name(program: Program, kind: str, name: str | None) -> str:
    """Returns the name prefix for a layer's parameters.

    The startup program numbers automatic names, since all its main programs share it.
    """
    if name is not None:
        check_name(name)
        return name
    startup = program.paired_startup()
    while True:
        name = startup.unique_name(kind)
        if f"{name}.w" not in program and f"{name}.w" not in startup:  # a loaded program may use the name
            program.automatic_state.add(name)
            return name


def initialize(program: Program, name: str, type: TensorType, initializer: Initializer) -> None:
    """Adds this state's initializer to the startup program."""
    startup = program.paired_startup()
    if name not in startup:
        traits = {"initializer": initializer} | ({"keyed": True} if type.keyed else {})
        startup.append("initialize", (), [name], shape=type.shape, dtype=type.dtype, **traits)
        startup.users[name] = program
    elif startup.var(name).type != type:
        fail(f"{name!r} is {type} here, but {startup.var(name).type} at {startup.var(name).op.source}")


def as_param_attr(attr: Attr) -> ParamAttr:
    if isinstance(attr, ParamAttr):
        return attr
    return ParamAttr(attr) if isinstance(attr, str) else ParamAttr(initializer=attr)


def make_parameter(
    program: Program,
    kind: str,
    shape: Sequence[int],
    attr: Attr,
    name: str,
    initializer: Initializer,
    **traits: Any,
) -> Variable:
    """Creates a parameter, or returns the one that already has this name."""
    attr = as_param_attr(attr)
    name = attr.name or name
    traits |= {
        "learning_rate": attr.learning_rate,
        "regularizer": attr.regularizer,
        "trainable": attr.trainable,
    }
    if name not in program:
        (parameter,) = program.append(kind, (), [name], shape=shape, **traits)
        initialize(program, name, parameter.type, attr.initializer or initializer)
        return parameter
    shared = program.var(name)
    place = f" at {shared.op.source}" if shared.op.source else ""
    if shared.op.kind != kind or shared.shape != tuple(shape):
        fail(f"{name!r} is a {kind} of {list(shape)} here, but a {shared.op.kind} of {shared.type}{place}")
    first = dict(shared.op.attrs)
    if program.startup is not None and name in program.startup:
        first["initializer"] = program.startup.var(name).op.attrs["initializer"]
    for trait, value in first.items():
        given = getattr(attr, trait, value)
        if given != value and given != getattr(ParamAttr(), trait):
            fail(f"the shared parameter {name!r} has {trait}={given} here, but {trait}={value}{place}")
    return shared


def check_float32(function: str, dtype: Any) -> None:
    if dtype_name(dtype) != "float32":
        fail(f"{function}: parameters are float32, not {dtype}")


def create_parameter(
    shape: Sequence[int],
    dtype: Any = "float32",
    *,
    attr: Attr = None,
    is_bias: bool = False,
    default_initializer: Initializer | None = None,
) -> Variable:
    """Creates a dense float32 parameter.

    By default a matrix starts Xavier-uniform, and a bias or a vector at zero.
    """
    check_float32("create_parameter", dtype)
    program = default_main_program()
    usual = XavierUniform() if len(shape) > 1 and not is_bias else Constant(0.0)
    default = ParamAttr(initializer=default_initializer).initializer or usual
    return make_parameter(
        program, "parameter", shape, attr, f"{layer_name(program, 'parameter', None)}.w", default
    )


def make_state(program: Program, name: str, shape: Sequence[int], value: float) -> Variable:
    if name in program:
        return program.var(name)
    (state,) = program.append("state", (), [name], shape=shape)
    initialize(program, name, state.type, Constant(value))
    return state


def global_step(program: Program) -> Variable:
    """Returns the program's count of steps and examples, which schedules and dropout read."""
    existing = program.graph.of_kind("clock")
    name = existing[0].output if existing else program.paired_startup().unique_name("clock")
    if not existing:
        program.append("clock", (), [name])
        program.automatic_state.add(name)
    initialize(program, name, GLOBAL_STEP_TYPE, Constant(0))
    return program.var(name)
