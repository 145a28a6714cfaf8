"""Streaming metrics. The step hands their operands to the host, which keeps the totals in float64."""

from slotgraph.graph.opdef import Role, declare, expect
from slotgraph.graph.ops import elementwise, losses, reductions
from slotgraph.graph.ops.inputs import check_name
from slotgraph.graph.program import program_of, variables
from slotgraph.graph.source import fail
from slotgraph.graph.types import TensorType
from slotgraph.graph.variable import Variable


def _metric_type(*operands: TensorType, metric: str, operands_are: tuple[str, ...]) -> TensorType:
    expect(len(operands) == len(operands_are), "each operand needs a role")
    for role, type in zip(operands_are, operands, strict=True):
        one_each = type.batched and type.sequence is None and type.item_size == 1
        expect(one_each, f"the {role} must be one number for each example")
    return TensorType(())


declare("metric", _metric_type, role=Role.REPORT)


def _metric(metric: str, name: str | None, default: str, **operands: Variable | None) -> Variable:
    given = {role: operand for role, operand in operands.items() if operand is not None}
    program = program_of(*variables(default, *given.values()))
    if name is None:
        name = program.unique_name(default) if default in program else default
    check_name(name)
    return program.append("metric", list(given.values()), [name], metric=metric, operands_are=list(given))[0]


def _positive_score(function: str, input: Variable) -> Variable:
    return input[:, 1:] if variables(function, input)[0].shape[1:] == (2,) else input


def auc(
    input: Variable, label: Variable, *, weight: Variable | None = None, name: str | None = None
) -> Variable:
    """The area under the ROC curve. `input` is a score or two class probabilities. One class gives NaN."""
    score = _positive_score("auc", input)
    return _metric(
        "auc", name, "auc", score=score, label=losses.binary_label("auc", label, score), weight=weight
    )


def mean_average_precision(
    input: Variable, label: Variable, group: Variable, *, name: str | None = None
) -> Variable:
    """Average precision within each group, over the groups that have a positive.

    Tied scores get the precision expected under a random order, never that of the input's order.
    """
    score = _positive_score("mean_average_precision", input)
    if not variables("mean_average_precision", group)[0].type.is_integer:
        fail(f"mean_average_precision: the group {group.name!r} must be int64 or uint64, not {group.dtype}")
    label = losses.binary_label("mean_average_precision", label, score)
    return _metric("map", name, "map", score=score, label=label, group=group)


def mean(x: Variable, *, weight: Variable | None = None, name: str | None = None) -> Variable:
    """The mean of one number for each example."""
    return _metric("mean", name, "mean", value=x, weight=weight)


def log_loss(
    input: Variable, label: Variable, *, weight: Variable | None = None, name: str | None = None
) -> Variable:
    """The mean logistic loss of probabilities."""
    value = losses.log_loss(_positive_score("log_loss", input), label)
    return _metric("mean", name, "log_loss", value=value, weight=weight)


def accuracy(
    input: Variable, label: Variable, *, weight: Variable | None = None, name: str | None = None
) -> Variable:
    """The share of examples whose likeliest class is the label. One column is a probability, cut at 0.5."""
    single = variables("accuracy", input)[0].type.item_size == 1
    predicted = elementwise.cast(input > 0.5 if single else reductions.argmax(input, keepdim=True), "float32")
    actual = elementwise.cast(losses.shaped_like("accuracy", label, predicted), "float32")
    return _metric("mean", name, "accuracy", value=elementwise.equal(predicted, actual), weight=weight)
