"""Wide & Deep (Cheng et al., 2016). The wide side's crosses are `cross` features."""

from collections.abc import Sequence

from slotgraph.graph import builder as sg
from slotgraph.graph.errors import ProgramError, suggestion
from slotgraph.models.ctr.layers import embedded, linear_term, mlp, predicting
from slotgraph.models.inputs import Field, Inputs, Outputs
from slotgraph.models.options import Share, Size, Sizes


def _chosen(fields: Sequence[Field], names: Sequence[str] | None) -> list[Field]:
    by_name = {field.ids.name: field for field in fields}
    for name in names or ():
        if name not in by_name:
            raise ProgramError(f"{name!r} is not a field of ids{suggestion(name, by_name)}")
    return [by_name[name] for name in names or by_name]


def wide_deep(
    inputs: Inputs,
    *,
    dim: Size = 16,
    hidden: Sizes = (256, 128),
    dropout: Share = 0.0,
    deep: tuple[str, ...] | None = None,
    wide: tuple[str, ...] | None = None,
) -> Outputs:
    """`deep` and `wide` name the fields of each side. By default both get them all."""
    units = mlp(sg.concat([*embedded(_chosen(inputs.fields, deep), dim), *inputs.dense]), hidden, dropout)
    wide_side = linear_term(_chosen(inputs.fields, wide), inputs.dense)
    return predicting(wide_side + sg.nn.fc(units, 1, bias_attr=False, name="head"), inputs)
