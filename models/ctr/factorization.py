"""Logistic regression, the factorization machine (Rendle, 2010) and DeepFM (Guo et al., 2017)."""

import slotgraph as sg
from slotgraph.models import Inputs, Outputs, embed, head
from slotgraph.models.ctr.layers import dense_vectors, linear_term, mlp, summed, summed_pairs
from slotgraph.models.defaults import for_factors, for_linear, regularised_and_narrow, with_defaults
from slotgraph.models.options import Share, Size, Sizes


@with_defaults(for_linear)
def lr(inputs: Inputs) -> Outputs:
    return head(linear_term(inputs), inputs)


def _interactions(inputs: Inputs, dim: int) -> tuple[sg.Variable, list[sg.Variable]]:
    """The sum of the dot products of all pairs of features, and the factors of each field of ids."""
    factors = embed(inputs, dim, pool=None)
    # A feature pairs with every other, those of its own field too; only its pair with itself is taken out.
    single = [sg.unsqueeze(vector, 1) for vector in factors if not vector.lod_level]
    single += dense_vectors(inputs.numbers, dim)
    sums = [summed(vectors) for vectors in factors if vectors.lod_level]
    squares = [summed(sg.square(vectors)) for vectors in factors if vectors.lod_level]
    if single:
        stacked = sg.concat(single, 1)
        sums.append(sg.sum(stacked, 1))
        squares.append(sg.sum(sg.square(stacked), 1))
    pairs = sg.square(sum(sums[1:], sums[0])) - sum(squares[1:], squares[0])
    return 0.5 * summed_pairs(pairs, inputs.task.width), [summed(vectors) for vectors in factors]


@with_defaults(for_factors)
def fm(inputs: Inputs, *, dim: Size = 16) -> Outputs:
    pairs, _ = _interactions(inputs, dim)
    return head(linear_term(inputs) + pairs, inputs)


@with_defaults(regularised_and_narrow)
def deepfm(
    inputs: Inputs,
    *,
    dim: Size = 16,
    hidden: Sizes = (256, 128),
    dropout: Share = 0.0,
    batch_norm: bool = False,
) -> Outputs:
    pairs, factors = _interactions(inputs, dim)
    units = mlp(sg.concat([*factors, *inputs.dense]), hidden, dropout, batch_norm=batch_norm)
    deep = sg.nn.fc(units, inputs.task.width, bias_attr=False, name="head")
    return head(linear_term(inputs) + pairs + deep, inputs)
