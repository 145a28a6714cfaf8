"""The parts that click models share."""

from collections.abc import Sequence

from slotgraph.graph import builder as sg
from slotgraph.models.inputs import Field, Inputs, Outputs, mean_loss, summed

SMALL = sg.initializer.Uniform(-0.01, 0.01)


def linear_term(fields: Sequence[Field], dense: Sequence[sg.Variable]) -> sg.Variable:
    """A weight for each id and each dense value, summed."""
    terms = [summed(field.vectors(1, "linear", sg.initializer.Constant(0.0))) for field in fields]
    if dense:
        terms.append(sg.nn.fc(sg.concat(dense), 1, name="linear_dense", weight_attr=SMALL, bias_attr=False))
    return sg.sum(sg.concat(terms), 1, keepdim=True)


def bias() -> sg.Variable:
    return sg.create_parameter([1], attr="bias")


def mlp(x: sg.Variable, sizes: Sequence[int], dropout: float) -> sg.Variable:
    for size in sizes:
        x = sg.nn.fc(x, size, activation="relu")
        x = sg.nn.dropout(x, dropout) if dropout else x
    return x


def logistic(logit: sg.Variable, inputs: Inputs) -> Outputs:
    losses = sg.nn.binary_cross_entropy_with_logits(logit, inputs.label)
    return Outputs(sg.nn.sigmoid(logit), mean_loss(losses, inputs.weight))
