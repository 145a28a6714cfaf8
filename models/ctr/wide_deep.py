"""The wide-and-deep network of Paddle's CTR example."""

from collections.abc import Sequence

from slotgraph.graph import builder as sg
from slotgraph.graph.errors import ProgramError, suggestion
from slotgraph.models.ctr.layers import SMALL, linear_term, mlp
from slotgraph.models.inputs import Field, Inputs, Outputs, mean_loss, summed


def _chosen(fields: Sequence[Field], names: Sequence[str] | None) -> list[Field]:
    by_name = {field.ids.name: field for field in fields}
    for name in names or ():
        if name not in by_name:
            raise ProgramError(f"{name!r} is not a field of ids{suggestion(name, by_name)}")
    return [by_name[name] for name in names or by_name]


def wide_deep(
    inputs: Inputs,
    *,
    dim: int = 128,
    hidden: Sequence[int] = (128, 64, 32),
    dropout: float = 0.0,
    deep: Sequence[str] | None = None,
    wide: Sequence[str] | None = None,
) -> Outputs:
    """`deep` and `wide` name the fields of each side. By default both get them all."""
    vectors = [summed(field.vectors(dim, "deep", SMALL)) for field in _chosen(inputs.fields, deep)]
    pooled = [sg.sum(sg.stack(vectors), 1)] if vectors else []
    hidden_units = mlp(sg.concat([*pooled, *inputs.dense]), hidden, dropout)
    # The deep side ends in a single ReLU, which a bias of zero would leave dead as often as not.
    deep_side = sg.nn.fc(hidden_units, 1, activation="relu", bias_attr=sg.initializer.Constant(1.0))
    wide_side = linear_term(_chosen(inputs.fields, wide), inputs.dense)
    # The head starts as the sum of the sides. A random one might all but ignore either.
    head = sg.initializer.Assign([[-0.5, 0.5], [-0.5, 0.5]])
    logits = sg.nn.fc(
        sg.concat([deep_side, wide_side]), 2, weight_attr=head, bias_attr=sg.initializer.Assign([1.0, 0.0])
    )
    losses = sg.nn.cross_entropy(logits, sg.concat([1.0 - inputs.label, inputs.label]))
    return Outputs(sg.nn.softmax(logits)[:, 1:], mean_loss(losses, inputs.weight))
