"""The parts that click models share."""

import math
from collections.abc import Sequence

from slotgraph.graph import builder as sg
from slotgraph.models.inputs import Field, Inputs, Outputs, Task, mean_loss, summed

SMALL = sg.initializer.Uniform(-0.01, 0.01)


def linear_term(fields: Sequence[Field], dense: Sequence[sg.Variable]) -> sg.Variable:
    """A bias, plus a weight for each id and each dense value."""
    terms = [summed(field.vectors(1, "linear", sg.initializer.Constant(0.0))) for field in fields]
    if dense:
        terms.append(sg.nn.fc(sg.concat(dense), 1, name="linear_dense", weight_attr=SMALL, bias_attr=False))
    return sg.sum(sg.concat(terms), 1, keepdim=True) + sg.create_parameter([1], attr="bias")


def embedded(fields: Sequence[Field], dim: int) -> list[sg.Variable]:
    """One vector for each field."""
    return [summed(field.vectors(dim, "factors", SMALL)) for field in fields]


def dense_vectors(dense: Sequence[sg.Variable], dim: int) -> list[sg.Variable]:
    """Each dense value times a vector of its own, as one [batch, values, dim], or nothing."""
    if not dense:
        return []
    values = sg.concat(dense)
    attr = sg.ParamAttr("factors_dense", initializer=SMALL)
    return [sg.unsqueeze(values, 2) * sg.create_parameter([values.shape[1], dim], attr=attr)]


def feature_matrix(inputs: Inputs, dim: int) -> sg.Variable:
    """[batch, features, dim]: the fields, and then the dense values."""
    rows = [sg.unsqueeze(vector, 1) for vector in embedded(inputs.fields, dim)]
    return sg.concat([*rows, *dense_vectors(inputs.dense, dim)], 1)


def dropped(x: sg.Variable, share: float) -> sg.Variable:
    return sg.nn.dropout(x, share) if share else x


def mlp(x: sg.Variable, sizes: Sequence[int], dropout: float, name: str = "deep") -> sg.Variable:
    for depth, size in enumerate(sizes):
        x = dropped(sg.nn.fc(x, size, activation="relu", name=f"{name}_{depth}"), dropout)
    return x


def probability(logit: sg.Variable, task: Task) -> sg.Variable:
    """Keeping a share of the negatives divided the odds by it, which this undoes."""
    return sg.nn.sigmoid(logit if task.negatives_kept == 1 else logit + math.log(task.negatives_kept))


def score_and_losses(output: sg.Variable, task: Task) -> tuple[sg.Variable, sg.Variable]:
    """The output is a logit, or a number in standard units so that one learning rate suits any scale."""
    if task.moments is None:
        return probability(output, task), sg.nn.binary_cross_entropy_with_logits(output, task.label)
    mean, deviation = task.moments
    return output * deviation + mean, sg.nn.square_error_cost(output, (task.label - mean) / deviation)


def predicting(output: sg.Variable, inputs: Inputs) -> Outputs:
    score, losses = score_and_losses(output, inputs.task)
    return Outputs({inputs.task.label.name: score}, mean_loss(losses, inputs.weight))
