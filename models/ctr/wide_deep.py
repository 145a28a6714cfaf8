"""Wide & Deep (Cheng et al., 2016). The wide side's crosses are `cross` features."""

import slotgraph as sg
from slotgraph.models import Inputs, Outputs, embed, head
from slotgraph.models.ctr.layers import linear_term, mlp, only_fields
from slotgraph.models.defaults import regularised_and_narrow, with_defaults
from slotgraph.models.options import Share, Size, Sizes


@with_defaults(regularised_and_narrow)
def wide_deep(
    inputs: Inputs,
    *,
    dim: Size = 16,
    hidden: Sizes = (256, 128),
    dropout: Share = 0.0,
    batch_norm: bool = False,
    deep: tuple[str, ...] | None = None,
    wide: tuple[str, ...] | None = None,
) -> Outputs:
    """`deep` and `wide` name the fields of each side. By default both get them all."""
    units = mlp(
        sg.concat([*embed(only_fields(inputs, deep), dim), *inputs.dense]),
        hidden,
        dropout,
        batch_norm=batch_norm,
    )
    wide_side = linear_term(only_fields(inputs, wide))
    return head(wide_side + sg.nn.fc(units, inputs.task.width, bias_attr=False, name="head"), inputs)
