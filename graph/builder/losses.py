"""Losses. Each gives a value for every example; `mean` makes the scalar that an optimizer takes."""

from slotgraph.graph.builder import elementwise, reductions
from slotgraph.graph.builder.shapes import reshape
from slotgraph.graph.program import Variable, apply, cast, variables
from slotgraph.graph.source import fail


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
    return cast(shaped_like(function, label, prediction), "float32")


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
    return elementwise.square(input - cast(shaped_like("square_error_cost", label, input), "float32"))


def pairwise_hinge(positive: Variable, negative: Variable, *, margin: float = 0.1) -> Variable:
    """max(0, margin - positive + negative): zero once the positive score leads by the margin."""
    return elementwise.relu(margin - positive + shaped_like("pairwise_hinge", negative, positive))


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
