"""Builds dropout and normalisation layers."""

from collections.abc import Sequence
from typing import Any

from slotgraph.graph.builder import elementwise, reductions
from slotgraph.graph.builder.shapes import transpose
from slotgraph.graph.builder.state import Attr, ParamAttr, global_step, layer_name, make_parameter, make_state
from slotgraph.graph.initializers import Constant
from slotgraph.graph.program import Program, Variable, apply, program_of, variables
from slotgraph.graph.source import fail


def dropout(x: Variable, p: float = 0.5) -> Variable:
    """Zeroes each value with probability p in training, and scales up the rest.

    A test clone leaves x unchanged.
    """
    return apply("dropout", x, global_step(program_of(*variables("dropout", x))), p=p)


def _check_features(layer: str, x: Variable) -> None:
    variables(layer, x)
    if not (x.type.is_float and x.type.batched and len(x.shape) >= 2):
        fail(f"{layer}({x.name}: {x.type}): it needs float32 features after a batch axis")


def _scaled_and_shifted(x: Variable, name: str, weight_attr: Attr, bias_attr: Attr) -> Variable:
    program, shape = program_of(x), x.shape[-1:]
    scale = make_parameter(program, "parameter", shape, weight_attr, f"{name}.w", Constant(1.0))
    return x * scale + make_parameter(program, "parameter", shape, bias_attr, f"{name}.b", Constant(0.0))


def _latest(program: Program, states: Sequence[Variable]) -> list[Variable]:
    """Returns the states' latest values, so that each use of a shared layer continues from the one before."""
    assigned = {op.inputs[0]: op.inputs[1] for op in program.graph.of_kind("assign")}
    return [program.var(assigned.get(state.name, state.name)) for state in states]


def batch_norm(
    x: Variable,
    *,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    weight_attr: Attr = None,
    bias_attr: Attr = None,
    data_layout: str = "NHWC",
    name: str | None = None,
) -> Variable:
    """Standardises each feature over the batch. A test clone uses the running statistics.

    The features lie along the last axis, or with "NCHW" along axis 1.
    """
    _check_features("batch_norm", x)
    if data_layout not in ("NHWC", "NCHW"):
        fail(f"batch_norm: data_layout is 'NHWC' or 'NCHW', not {data_layout!r}")
    if data_layout == "NCHW" and (last := len(x.shape) - 1) > 1:
        swap = [0, last, *range(2, last), 1]
        attrs: dict[str, Any] = {"weight_attr": weight_attr, "bias_attr": bias_attr}
        return transpose(
            batch_norm(transpose(x, swap), momentum=momentum, epsilon=epsilon, name=name, **attrs), swap
        )
    program = program_of(x)
    name = layer_name(program, "batch_norm", name)
    states = [
        make_state(program, f"{name}.{what}", x.shape[-1:], first)
        for what, first in (("mean", 0.0), ("variance", 1.0))
    ]
    y, *updated = program.append(
        "batch_norm", [x, *_latest(program, states)], momentum=momentum, epsilon=epsilon, training=True
    )
    for state, value in zip(states, updated, strict=True):
        program.append("assign", [state, value])
    return _scaled_and_shifted(y, name, weight_attr, bias_attr)


def dice(x: Variable, *, name: str | None = None) -> Variable:
    """Applies Dice, a smooth PReLU that adapts to its input's mean and variance (Zhou et al., 2018)."""
    _check_features("dice", x)
    program, fixed = program_of(x), ParamAttr(trainable=False)
    name = layer_name(program, "dice", name)
    gate = elementwise.sigmoid(batch_norm(x, epsilon=1e-8, weight_attr=fixed, bias_attr=fixed, name=name))
    leak = (1.0 - gate) * make_parameter(
        program, "parameter", x.shape[-1:], None, f"{name}.slope", Constant(0.0)
    )
    return x * (gate + leak)


def data_norm(
    input: Variable,
    *,
    epsilon: float = 1e-5,
    summary_decay_rate: float = 0.9999999,
    enable_scale_and_shift: bool = False,
    name: str | None = None,
) -> Variable:
    """Standardises each feature of the last axis by decaying running sums over all earlier steps.

    The sums start as those of 10,000 values with a mean of 0 and a deviation of 1.
    """
    _check_features("data_norm", input)
    if not (0 <= summary_decay_rate <= 1 and epsilon >= 0):
        fail("data_norm: summary_decay_rate must lie in [0, 1], and epsilon not be negative")
    program = program_of(input)
    name, firsts = layer_name(program, "data_norm", name), {"size": 1e4, "sum": 0.0, "square_sum": 1e4}
    states = [
        make_state(program, f"{name}.batch_{what}", input.shape[-1:], first) for what, first in firsts.items()
    ]
    size, total, squares = states
    centred = input - total / size
    terms = (input * 0.0 + 1.0, input, elementwise.square(centred) + epsilon)
    for state, before, term in zip(states, _latest(program, states), terms, strict=True):
        added = reductions.sum(term, list(range(len(input.shape) - 1)))
        program.append("assign", [state, before * summary_decay_rate + added])
    y = centred * elementwise.sqrt(size / squares)
    return _scaled_and_shifted(y, name, None, None) if enable_scale_and_shift else y


def layer_norm(
    x: Variable,
    *,
    epsilon: float = 1e-5,
    weight_attr: Attr = None,
    bias_attr: Attr = None,
    name: str | None = None,
) -> Variable:
    """Standardises along the last axis."""
    _check_features("layer_norm", x)
    centred = x - reductions.mean(x, -1, keepdim=True)
    y = centred / elementwise.sqrt(reductions.mean(elementwise.square(centred), -1, keepdim=True) + epsilon)
    return _scaled_and_shifted(y, layer_name(program_of(x), "layer_norm", name), weight_attr, bias_attr)
