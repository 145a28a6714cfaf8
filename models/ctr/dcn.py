"""DCN V2 (Wang et al., 2021)."""

from typing import Literal

import slotgraph as sg
from slotgraph.models import Inputs, Outputs, embed, head
from slotgraph.models.ctr.layers import mlp
from slotgraph.models.defaults import regularised_and_narrow, with_defaults
from slotgraph.models.options import Depth, Share, Size, Sizes


@with_defaults(regularised_and_narrow)
def dcn_v2(
    inputs: Inputs,
    *,
    dim: Size = 16,
    layers: Depth = 2,
    rank: Size | None = 64,
    hidden: Sizes = (256, 128),
    dropout: Share = 0.0,
    batch_norm: bool = False,
    structure: Literal["parallel", "stacked"] = "parallel",
) -> Outputs:
    """A cross layer is `first * (W x + b) + x`. With a `rank`, W is the product of two thin matrices."""
    first = crossed = sg.concat([*embed(inputs, dim), *inputs.dense])
    for depth in range(layers):
        thin = sg.nn.fc(crossed, rank, bias_attr=False, name=f"project_{depth}") if rank else crossed
        crossed = first * sg.nn.fc(thin, first.shape[1], name=f"cross_{depth}") + crossed
    if structure == "stacked":
        units = mlp(crossed, hidden, dropout, batch_norm=batch_norm)
    else:
        units = sg.concat([crossed, mlp(first, hidden, dropout, batch_norm=batch_norm)])
    return head(sg.nn.fc(units, inputs.task.width, name="head"), inputs)
