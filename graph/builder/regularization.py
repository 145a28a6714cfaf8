"""Building dropout and normalisation layers."""

from slotgraph.graph.builder import elementwise, reductions
from slotgraph.graph.builder.state import Attr, global_step, layer_name, make_parameter, make_state
from slotgraph.graph.initializers import Constant
from slotgraph.graph.program import Variable, apply, program_of, variables
from slotgraph.graph.source import fail


def dropout(x: Variable, p: float = 0.5) -> Variable:
    """In training, zero each value with probability p and scale up the rest. A test clone leaves x alone."""
    return apply("dropout", x, global_step(program_of(*variables("dropout", x))), p=p)


def _check_features(layer: str, x: Variable) -> None:
    variables(layer, x)
    if not (x.type.is_float and x.type.batched and len(x.shape) >= 2):
        fail(f"{layer}({x.name}: {x.type}): it needs float32 features after a batch axis")


def _scaled_and_shifted(x: Variable, name: str, weight_attr: Attr, bias_attr: Attr) -> Variable:
    program, shape = program_of(x), x.shape[-1:]
    scale = make_parameter(program, "parameter", shape, weight_attr, f"{name}.w", Constant(1.0))
    return x * scale + make_parameter(program, "parameter", shape, bias_attr, f"{name}.b", Constant(0.0))


def batch_norm(
    x: Variable,
    *,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    weight_attr: Attr = None,
    bias_attr: Attr = None,
    name: str | None = None,
) -> Variable:
    """Standardise each feature of the last axis over the batch. A test clone uses the running statistics."""
    _check_features("batch_norm", x)
    program = program_of(x)
    name = layer_name(program, "batch_norm", name)
    states = [
        make_state(program, f"{name}.{what}", x.shape[-1:], first)
        for what, first in (("mean", 0.0), ("variance", 1.0))
    ]
    # Where a layer is shared, each use carries on from the statistics that the last one left.
    latest = {op.inputs[0]: op.inputs[1] for op in program.graph.of_kind("assign")}
    current = [program.var(latest.get(state.name, state.name)) for state in states]
    y, *updated = program.append(
        "batch_norm", [x, *current], momentum=momentum, epsilon=epsilon, training=True
    )
    for state, value in zip(states, updated, strict=True):
        program.append("assign", [state, value])
    return _scaled_and_shifted(y, name, weight_attr, bias_attr)


def layer_norm(
    x: Variable,
    *,
    epsilon: float = 1e-5,
    weight_attr: Attr = None,
    bias_attr: Attr = None,
    name: str | None = None,
) -> Variable:
    """Standardise along the last axis."""
    _check_features("layer_norm", x)
    centred = x - reductions.mean(x, -1, keepdim=True)
    y = centred / elementwise.sqrt(reductions.mean(elementwise.square(centred), -1, keepdim=True) + epsilon)
    return _scaled_and_shifted(y, layer_name(program_of(x), "layer_norm", name), weight_attr, bias_attr)
