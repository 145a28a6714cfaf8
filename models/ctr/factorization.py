"""Logistic regression, the factorization machine (Rendle, 2010) and DeepFM (Guo et al., 2017)."""

from collections.abc import Sequence

from slotgraph.graph import builder as sg
from slotgraph.models.ctr.layers import SMALL, bias, linear_term, logistic, mlp
from slotgraph.models.inputs import Inputs, Outputs, summed


def lr(inputs: Inputs) -> Outputs:
    return logistic(bias() + linear_term(inputs.fields, inputs.dense), inputs)


def _interactions(inputs: Inputs, dim: int) -> tuple[sg.Variable, list[sg.Variable]]:
    """The sum of the dot products of all pairs of features, and the factors of each field of ids."""
    factors = [field.vectors(dim, "factors", SMALL) for field in inputs.fields]
    # A feature pairs with every other, those of its own field too; only its pair with itself is taken out.
    single = [sg.unsqueeze(vector, 1) for vector in factors if not vector.lod_level]
    if inputs.dense:
        values = sg.concat(inputs.dense)
        dense_factors = sg.create_parameter(
            [values.shape[1], dim], attr=sg.ParamAttr("factors_dense", initializer=SMALL)
        )
        single.append(sg.unsqueeze(values, 2) * dense_factors)
    sums = [summed(vectors) for vectors in factors if vectors.lod_level]
    squares = [summed(sg.square(vectors)) for vectors in factors if vectors.lod_level]
    if single:
        stacked = sg.concat(single, 1)
        sums.append(sg.sum(stacked, 1))
        squares.append(sg.sum(sg.square(stacked), 1))
    pairs = sg.square(sum(sums[1:], sums[0])) - sum(squares[1:], squares[0])
    return 0.5 * sg.sum(pairs, 1, keepdim=True), [summed(vectors) for vectors in factors]


def fm(inputs: Inputs, *, dim: int = 16) -> Outputs:
    pairs, _ = _interactions(inputs, dim)
    return logistic(bias() + linear_term(inputs.fields, inputs.dense) + pairs, inputs)


def deepfm(
    inputs: Inputs, *, dim: int = 16, hidden: Sequence[int] = (256, 128), dropout: float = 0.0
) -> Outputs:
    pairs, factors = _interactions(inputs, dim)
    deep = sg.nn.fc(mlp(sg.concat([*factors, *inputs.dense]), hidden, dropout), 1, bias_attr=False)
    return logistic(bias() + linear_term(inputs.fields, inputs.dense) + pairs + deep, inputs)
