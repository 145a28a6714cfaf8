"""Streaming metrics. Each is a variable whose fetched value covers all the examples so far.

All take `weight=`, `mask=` and `name=`.
"""

from typing import TypedDict, Unpack

from slotgraph.graph.builder import elementwise, losses, reductions
from slotgraph.graph.builder.inputs import check_name
from slotgraph.graph.errors import suggestion
from slotgraph.graph.program import Variable, apply, cast, program_of, variables
from slotgraph.graph.source import fail

__all__ = [
    "accuracy",
    "auc",
    "bucket_error",
    "copc",
    "count",
    "log_loss",
    "mae",
    "mean",
    "mean_average_precision",
    "mean_reciprocal_rank",
    "ndcg",
    "normalized_entropy",
    "pair_ratio",
    "rmse",
    "user_auc",
]


class Options(TypedDict, total=False):
    """The options that every metric takes."""

    weight: Variable | None  # a non-negative number for each example
    mask: Variable | None  # examples where it is 0 are left out, and their labels are not checked
    name: str | None


def _metric(metric: str, default: str, options: Options, **operands: Variable) -> Variable:
    for option in options.keys() - Options.__annotations__:
        fail(f"{default} has no option {option!r}{suggestion(option, Options.__annotations__)}")
    everything = {**operands, "weight": options.get("weight"), "mask": options.get("mask")}
    given = {role: operand for role, operand in everything.items() if operand is not None}
    program = program_of(*variables(default, *given.values()))
    if (name := options.get("name")) is None:
        name = program.unique_name(default) if default in program else default
    check_name(name)
    return program.append("metric", list(given.values()), [name], metric=metric, operands_are=list(given))[0]


def _known(function: str, label: Variable, options: Options) -> Variable:
    """Replaces masked labels with 0, since an unknown label is often written as -1."""
    if (mask := options.get("mask")) is None or variables(function, label)[0].dtype == "bool":
        return label
    return elementwise.where(losses.shaped_like(function, mask, label).astype("bool"), label, 0)


def _score(function: str, input: Variable) -> Variable:
    return input[:, 1:] if variables(function, input)[0].shape[1:] == (2,) else input


def _binary(function: str, input: Variable, label: Variable, options: Options) -> dict[str, Variable]:
    score = _score(function, input)
    return {"score": score, "label": losses.binary_label(function, _known(function, label, options), score)}


def _graded(function: str, input: Variable, label: Variable, options: Options) -> dict[str, Variable]:
    score = _score(function, input)
    grade = losses.shaped_like(function, _known(function, label, options), score).astype("float32")
    return {"score": score, "label": apply("within", grade, low=0, high=1e38, what="a grade of relevance")}


def auc(input: Variable, label: Variable, **options: Unpack[Options]) -> Variable:
    """Tracks the area under the ROC curve.

    `input` is a score or two class probabilities. The result is NaN if only one class was seen.
    """
    return _metric("auc", "auc", options, **_binary("auc", input, label, options))


def log_loss(input: Variable, label: Variable, **options: Unpack[Options]) -> Variable:
    """Tracks the mean logistic loss of probabilities."""
    value = losses.log_loss(*_binary("log_loss", input, label, options).values())
    return _metric("mean", "log_loss", options, value=value)


def normalized_entropy(input: Variable, label: Variable, **options: Unpack[Options]) -> Variable:
    """Tracks the log loss divided by that of always predicting the mean label.

    The result is NaN if only one class was seen.
    """
    score, label = _binary("normalized_entropy", input, label, options).values()
    value = losses.log_loss(score, label)
    return _metric("normalized_entropy", "normalized_entropy", options, value=value, label=label)


def accuracy(input: Variable, label: Variable, **options: Unpack[Options]) -> Variable:
    """Tracks the share of examples whose likeliest class is the label.

    A single column is a probability, with a threshold of 0.5.
    """
    single = variables("accuracy", input)[0].type.item_size == 1
    predicted = cast(input > 0.5 if single else reductions.argmax(input, keepdim=True), "float32")
    actual = cast(losses.shaped_like("accuracy", label, predicted), "float32")
    return _metric("mean", "accuracy", options, value=elementwise.equal(predicted, actual))


def copc(input: Variable, label: Variable, **options: Unpack[Options]) -> Variable:
    """Tracks the ratio of clicks to predicted clicks."""
    return _metric("copc", "copc", options, **_binary("copc", input, label, options))


def bucket_error(input: Variable, label: Variable, **options: Unpack[Options]) -> Variable:
    """Tracks calibration: the mean of |actual / predicted - 1| over narrow ranges of probability.

    Only ranges with enough examples count.
    """
    return _metric("bucket_error", "bucket_error", options, **_binary("bucket_error", input, label, options))


def mean(x: Variable, **options: Unpack[Options]) -> Variable:
    """Tracks the mean of `x`, which has one number for each example."""
    return _metric("mean", "mean", options, value=x)


def count(x: Variable, **options: Unpack[Options]) -> Variable:
    """Tracks the number of examples seen, or their total weight."""
    return _metric("count", "count", options, value=x)


def mae(input: Variable, label: Variable, **options: Unpack[Options]) -> Variable:
    """Tracks the mean absolute error."""
    error = input - losses.shaped_like("mae", label, input).astype("float32")
    return _metric("mean", "mae", options, value=abs(error))


def rmse(input: Variable, label: Variable, **options: Unpack[Options]) -> Variable:
    """Tracks the root mean squared error."""
    return _metric("root_mean", "rmse", options, value=losses.square_error_cost(input, label))


def user_auc(
    input: Variable,
    label: Variable,
    group: Variable,
    *,
    by_impressions: bool = True,
    **options: Unpack[Options],
) -> Variable:
    """Tracks the mean AUC of the groups that have both classes. `by_impressions` weights groups by size."""
    metric = "user_auc" if by_impressions else "unweighted_user_auc"
    return _metric(metric, "user_auc", options, **_binary("user_auc", input, label, options), group=group)


def mean_average_precision(
    input: Variable, label: Variable, group: Variable, **options: Unpack[Options]
) -> Variable:
    """Tracks the mean average precision of the groups that have a label above 0."""
    return _metric(
        "map", "map", options, **_graded("mean_average_precision", input, label, options), group=group
    )


def mean_reciprocal_rank(
    input: Variable, label: Variable, group: Variable, **options: Unpack[Options]
) -> Variable:
    """Tracks the mean of 1 / the rank of the first label above 0, over the groups that have one."""
    return _metric(
        "mrr", "mrr", options, **_graded("mean_reciprocal_rank", input, label, options), group=group
    )


def ndcg(
    input: Variable, label: Variable, group: Variable, *, k: int | None = None, **options: Unpack[Options]
) -> Variable:
    """Tracks the normalised discounted cumulative gain of each group's top `k`. The label is the gain."""
    operands = _graded("ndcg", input, label, options)
    if k is not None:
        if not isinstance(k, int) or k < 1:
            fail(f"ndcg: k is a whole number from 1 up, not {k!r}")
        operands["cutoff"] = operands["label"] * 0 + k
    return _metric("ndcg", "ndcg", options, **operands, group=group)


def pair_ratio(input: Variable, label: Variable, group: Variable, **options: Unpack[Options]) -> Variable:
    """Tracks the ratio of correctly to wrongly ordered pairs: those within a group, with unequal labels."""
    return _metric(
        "pair_ratio", "pair_ratio", options, **_graded("pair_ratio", input, label, options), group=group
    )
