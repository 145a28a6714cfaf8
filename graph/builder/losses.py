"""Losses. Each gives a value for every example; `mean` makes the scalar that an optimizer takes."""

from slotgraph.graph.builder import elementwise, reductions
from slotgraph.graph.builder.shapes import concat, reshape
from slotgraph.graph.program import Variable, apply, cast, variables
from slotgraph.graph.source import fail

_LARGEST_COUNT = 1e30


def one_hot(x: Variable, num_classes: int) -> Variable:
    """Returns a float32 vector with a 1 at each class number. A last axis of size 1 is dropped."""
    checked = apply("within", x, low=0, high=num_classes - 1, what="a class number")
    return apply("one_hot", checked, num_classes=num_classes)


def shaped_like(function: str, label: Variable, prediction: Variable) -> Variable:
    """Reshapes the label to the prediction's shape. It never broadcasts, since that would hide a mistake."""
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
    """Returns the logistic loss of labels between 0 and 1, computed without overflow."""
    return elementwise.softplus(logit) - logit * binary_label(
        "binary_cross_entropy_with_logits", label, logit
    )


def log_loss(input: Variable, label: Variable, *, epsilon: float = 1e-7) -> Variable:
    """Returns the logistic loss of probabilities. `epsilon` is added inside each logarithm."""
    label = binary_label("log_loss", label, input)
    positive, negative = (elementwise.log(p + epsilon) for p in (input, 1.0 - input))
    return -(label * positive + (1.0 - label) * negative)


def sigmoid_focal_loss(
    logit: Variable, label: Variable, *, alpha: float = 0.25, gamma: float = 2.0
) -> Variable:
    """Returns the focal loss (Lin et al., 2017).

    That is the logistic loss, times the wrong class's probability to the power `gamma`. Positives have the
    weight `alpha`, and negatives `1 - alpha`.
    """
    if not (0 <= alpha <= 1 and gamma >= 0):
        fail(
            f"sigmoid_focal_loss: alpha lies in [0, 1] and gamma is not negative, unlike {alpha} and {gamma}"
        )
    label = binary_label("sigmoid_focal_loss", label, logit)
    wrong = label * elementwise.sigmoid(-logit) + (1.0 - label) * elementwise.sigmoid(logit)
    # The floor keeps the slope of a fractional power finite.
    weight = (alpha * label + (1 - alpha) * (1.0 - label)) * elementwise.maximum(wrong, 1e-30) ** gamma
    return weight * (elementwise.softplus(logit) - logit * label)


def smooth_l1_loss(input: Variable, label: Variable, *, delta: float = 1.0) -> Variable:
    """Returns the Huber loss: half the squared error up to `delta`, and linear beyond it."""
    if not delta > 0:
        fail(f"smooth_l1_loss: delta must be positive, unlike {delta}")
    error = abs(input - cast(shaped_like("smooth_l1_loss", label, input), "float32"))
    return elementwise.where(error <= delta, 0.5 * error * error, delta * (error - 0.5 * delta))


def poisson_nll_loss(input: Variable, label: Variable) -> Variable:
    """Returns the Poisson loss exp(input) - label * input, where `input` is the log of the expected count."""
    count = apply("within", cast(label, "float32"), low=0, high=_LARGEST_COUNT, what="a count")
    return elementwise.exp(input) - shaped_like("poisson_nll_loss", count, input) * input


def cross_entropy(input: Variable, label: Variable, *, use_softmax: bool = True) -> Variable:
    """Returns the cross-entropy of class scores along the last axis, which is kept with size 1.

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
    """Returns (input - label) squared."""
    return elementwise.square(input - cast(shaped_like("square_error_cost", label, input), "float32"))


def pairwise_hinge(positive: Variable, negative: Variable, *, margin: float = 0.1) -> Variable:
    """Returns max(0, margin - positive + negative), which is zero once the positive leads by the margin."""
    return elementwise.relu(margin - positive + shaped_like("pairwise_hinge", negative, positive))


def in_batch_cross_entropy(
    query: Variable, candidate: Variable, *, group: Variable | None = None, log_q: Variable | None = None
) -> Variable:
    """Returns the softmax loss with in-batch negatives, scoring queries and candidates by their dot products.

    Examples of one `group`, such as those with the same item, are not each other's negatives. `log_q`, the
    log of each candidate's share of the data, is subtracted from its scores, so that popular candidates are
    not penalised.
    """
    if log_q is not None:  # one more dimension makes each dot product subtract it
        log_q = elementwise.stop_gradient(log_q)
        query, candidate = concat([query, log_q * 0.0 - 1.0]), concat([candidate, log_q])
    return apply("in_batch_cross_entropy", query, candidate, *_groups(group))


def in_batch_pairwise_loss(score: Variable, label: Variable, *, group: Variable | None = None) -> Variable:
    """Returns each example's mean pairwise logistic loss against the batch's examples with a lower label.

    It is 0 if there are none. With `group`, only examples of one group are compared.
    """
    label = cast(shaped_like("in_batch_pairwise_loss", label, score), "float32")
    return apply("in_batch_pairwise", score, label, *_groups(group))


def lambda_rank_loss(score: Variable, label: Variable, *, group: Variable) -> Variable:
    """Returns each example's pairwise logistic losses against its group's lower labels in the batch, summed.

    A pair's weight is the change in the group's NDCG, with labels as gains, if the two swapped places.
    """
    label = cast(shaped_like("lambda_rank_loss", label, score), "float32")
    return apply("lambda_rank", score, label, *_groups(group))


def _groups(group: Variable | None) -> list[Variable]:
    # Integers have 32 bits on the device, so two groups may collide, though hardly ever within one batch.
    return [] if group is None else [group % (2**31 - 1)]
