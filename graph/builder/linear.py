"""Builds matrix products and fully connected layers."""

from collections.abc import Callable

from slotgraph.graph.builder import elementwise, reductions
from slotgraph.graph.builder.shapes import reshape, transpose
from slotgraph.graph.builder.state import Attr, layer_name, make_parameter
from slotgraph.graph.initializers import Constant, XavierUniform
from slotgraph.graph.program import Variable, apply, program_of, variables
from slotgraph.graph.source import fail

_LEAST_LENGTH = 1e-6

ACTIVATIONS: dict[str, Callable[[Variable], Variable]] = {
    "relu": elementwise.relu,
    "leaky_relu": elementwise.leaky_relu,
    "sigmoid": elementwise.sigmoid,
    "tanh": elementwise.tanh,
    "softsign": elementwise.softsign,
    "softplus": elementwise.softplus,
    "silu": elementwise.silu,
    "gelu": elementwise.gelu,
    "softmax": reductions.softmax,
}


def _swap_last_axes(x: Variable) -> Variable:
    rank = len(x.shape)
    return transpose(x, [*range(rank - 2), rank - 1, rank - 2])


def matmul(
    x: elementwise.Operand, y: elementwise.Operand, *, transpose_x: bool = False, transpose_y: bool = False
) -> Variable:
    """Returns the matrix product of the last two axes, broadcast over the others."""
    x, y = elementwise.as_variables(x, y)
    return apply("matmul", _swap_last_axes(x) if transpose_x else x, _swap_last_axes(y) if transpose_y else y)


def fc(
    x: Variable,
    size: int,
    *,
    activation: str | None = None,
    num_flatten_dims: int = 1,
    weight_attr: Attr = None,
    bias_attr: Attr | bool = None,
    name: str | None = None,
) -> Variable:
    """Applies a fully connected layer to the axes after the first `num_flatten_dims`.

    `bias_attr=False` leaves the bias out. Layers with the same `name` share their parameters.
    """
    program = program_of(*variables("fc", x))
    if activation is not None and activation not in ACTIVATIONS:
        fail(f"activation {activation!r} is not one of {', '.join(ACTIVATIONS)}")
    if not x.type.is_float:
        fail(
            f"fc({x.name}: {x.type}): it needs float32; look ids up with embedding(), or convert with cast()"
        )
    if not 1 <= num_flatten_dims <= len(x.shape):
        fail(f"fc({x.name}: {x.type}): num_flatten_dims cannot be {num_flatten_dims}")
    if len(x.shape) != num_flatten_dims + 1:
        x = reshape(x, (*x.shape[:num_flatten_dims], -1))
    name = layer_name(program, "fc", name)
    y = x @ make_parameter(
        program, "parameter", [x.shape[-1], size], weight_attr, f"{name}.w", XavierUniform()
    )
    if bias_attr is not False:
        attr = None if isinstance(bias_attr, bool) else bias_attr
        y = y + make_parameter(program, "parameter", [size], attr, f"{name}.b", Constant(0.0))
    return y if activation is None else ACTIVATIONS[activation](y)


def _squared_length(x: Variable, axis: int) -> Variable:
    return reductions.sum(elementwise.square(x), axis, keepdim=True)


def _inverse_root(squared: Variable, least: float = _LEAST_LENGTH) -> Variable:
    # Clamp before the square root, so that a zero vector has a finite gradient.
    return 1.0 / elementwise.sqrt(elementwise.maximum(squared, least**2))


def normalize(x: Variable, axis: int = -1, *, epsilon: float = _LEAST_LENGTH) -> Variable:
    """Divides by the L2 norm along an axis, or by `epsilon` if that is larger. A zero vector stays zero."""
    return x * _inverse_root(_squared_length(x, axis), epsilon)


def cosine_similarity(x: Variable, y: Variable, axis: int = -1, *, eps: float | None = None) -> Variable:
    """Returns the cosine of the angle between x and y. The axis is kept, with size 1; a zero vector gives 0.

    Each norm is clamped to at least 1e-6. With `eps`, their product is clamped to at least `eps` instead.
    """
    product = reductions.sum(x * y, axis, keepdim=True)
    if eps is not None:
        return product * _inverse_root(_squared_length(x, axis) * _squared_length(y, axis), eps)
    return product * _inverse_root(_squared_length(x, axis)) * _inverse_root(_squared_length(y, axis))
