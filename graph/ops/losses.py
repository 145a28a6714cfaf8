"""Losses. Each gives a value for every example; `mean` makes the scalar that an optimizer takes."""

from slotgraph.graph.backend import Array, Backend
from slotgraph.graph.opdef import Role, define, expect, expect_float
from slotgraph.graph.ops import elementwise, reductions
from slotgraph.graph.ops.shapes import reshape
from slotgraph.graph.program import apply, variables
from slotgraph.graph.source import fail
from slotgraph.graph.types import BATCH, TensorType
from slotgraph.graph.variable import Variable


def _within_type(x: TensorType, *, low: float, high: float, what: str) -> TensorType:
    expect(x.dtype != "bool", "it takes numeric values")
    return x


@define("within", _within_type, on_host=True)
def _within(backend: Backend, x: Array, *, low: float, high: float, what: str) -> Array:
    backend.check(lambda: (x >= low) & (x <= high), x, f"{what} lies between {low} and {high}")
    return x


def _one_hot_type(x: TensorType, *, num_classes: int) -> TensorType:
    expect(x.is_integer, "class numbers must be integers")
    shape = x.shape[:-1] if x.shape[-1:] == (1,) else x.shape
    return x.with_shape((*shape, num_classes)).with_dtype("float32")


@define("one_hot", _one_hot_type, on_host=False)
def _one_hot(backend: Backend, x: Array, *, num_classes: int) -> Array:
    column = x if x.ndim == len(backend.op.type.shape) else x[..., None]
    return (column == backend.xp.arange(num_classes)).astype(backend.float_dtype)


def one_hot(x: Variable, num_classes: int) -> Variable:
    """A float32 vector with a 1 at each class number. A last axis of size 1 is dropped."""
    checked = apply("within", x, low=0, high=num_classes - 1, what="a class number")
    return apply("one_hot", checked, num_classes=num_classes)


def shaped_like(function: str, label: Variable, prediction: Variable) -> Variable:
    """The label in the prediction's shape. Broadcasting here would hide a mistake."""
    variables(function, label, prediction)
    given, wanted = label.type, prediction.type
    if (given.batched, given.sequence, given.item_size) != (
        wanted.batched,
        wanted.sequence,
        wanted.item_size,
    ):
        fail(f"{function}: {label.name!r} is {given}, which does not match {prediction.name!r}, {wanted}")
    return label if given.shape == wanted.shape else reshape(label, wanted.shape)


def binary_label(function: str, label: Variable, prediction: Variable) -> Variable:
    if variables(function, label)[0].dtype != "bool":
        label = apply("within", label, low=0, high=1, what="a label")
    return elementwise.cast(shaped_like(function, label, prediction), "float32")


def binary_cross_entropy_with_logits(logit: Variable, label: Variable) -> Variable:
    """The logistic loss of labels between 0 and 1, computed without overflow."""
    return elementwise.softplus(logit) - logit * binary_label(
        "binary_cross_entropy_with_logits", label, logit
    )


def log_loss(input: Variable, label: Variable, *, epsilon: float = 1e-7) -> Variable:
    """The logistic loss of probabilities, which `epsilon` keeps away from 0 and 1."""
    label = binary_label("log_loss", label, input)
    positive, negative = (elementwise.log(elementwise.maximum(p, epsilon)) for p in (input, 1.0 - input))
    return -(label * positive + (1.0 - label) * negative)


def cross_entropy(input: Variable, label: Variable, *, use_softmax: bool = True) -> Variable:
    """The loss of class scores along the last axis, kept with size 1.

    `label` holds class numbers, or float32 probabilities shaped like `input`. With `use_softmax=False`
    the scores are probabilities already.
    """
    variables("cross_entropy", input, label)
    if input.shape[-1:] in ((), (1,), (-1,)):
        fail(f"cross_entropy({input.name}: {input.type}): it needs two classes or more; see log_loss")
    target = label if label.type.is_float else one_hot(label, input.shape[-1])
    log_p = (
        reductions.log_softmax(input) if use_softmax else elementwise.log(elementwise.maximum(input, 1e-30))
    )
    return -reductions.sum(shaped_like("cross_entropy", target, input) * log_p, -1, keepdim=True)


def square_error_cost(input: Variable, label: Variable) -> Variable:
    """(input - label) squared."""
    return elementwise.square(
        input - elementwise.cast(shaped_like("square_error_cost", label, input), "float32")
    )


def pairwise_hinge(positive: Variable, negative: Variable, *, margin: float = 0.1) -> Variable:
    """max(0, margin - positive + negative): zero once the positive score leads by the margin."""
    return elementwise.relu(margin - positive + shaped_like("pairwise_hinge", negative, positive))


def _in_batch_type(query: TensorType, candidate: TensorType, *groups: TensorType) -> TensorType:
    expect_float(query)
    vectors = query == candidate == TensorType((BATCH, *query.shape[-1:]))
    expect(vectors, "it takes two vectors of one width for each example")
    one_each = [
        (group.shape, group.sequence, group.is_integer) == ((BATCH, 1), None, True) for group in groups
    ]
    expect(all(one_each), "a group is one integer for each example")
    return TensorType((BATCH, 1))


# Opaque, since each example's value depends on the others, so the host cannot work it out ahead.
@define("in_batch_cross_entropy", _in_batch_type, role=Role.OPAQUE)
def _in_batch_cross_entropy(backend: Backend, query: Array, candidate: Array, *groups: Array) -> Array:
    xp, type = backend.xp, backend.op.type
    candidates, rival, first = backend.whole_batch(candidate, type)
    for group in groups:
        rival = rival & (group != backend.whole_batch(group, type).rows.T)
    own = xp.arange(len(candidates)) == first + xp.arange(len(query))[:, None]
    logits = xp.where(own | rival, query @ candidates.T, -xp.inf)
    logits = logits - backend.stop_gradient(logits.max(1, keepdims=True))
    losses = xp.log(xp.exp(logits).sum(1)) - xp.where(own, logits, 0).sum(1)
    return backend.mirrored(losses[:, None], type)


def in_batch_cross_entropy(
    query: Variable, candidate: Variable, *, group: Variable | None = None
) -> Variable:
    """The softmax loss of picking each example's candidate out of all the batch's, by their dot products.

    Examples of one `group` are not each other's negatives.
    """
    if group is None:
        return apply("in_batch_cross_entropy", query, candidate)
    # The device has 32 bits. Two groups that collide only lose each other as negatives.
    return apply("in_batch_cross_entropy", query, candidate, group % (2**31 - 1))
