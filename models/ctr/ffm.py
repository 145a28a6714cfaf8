"""The field-aware factorization machine (Juan et al., 2016)."""

import numpy as np

import slotgraph as sg
from slotgraph.models import Inputs, Outputs, head
from slotgraph.models.ctr.layers import feature_matrix, linear_term, summed_pairs
from slotgraph.models.defaults import for_wide_factors, with_defaults
from slotgraph.models.options import Size


@with_defaults(for_wide_factors)
def ffm(inputs: Inputs, *, dim: Size = 4) -> Outputs:
    """A feature has a vector for each other field, and meets that field's feature with it."""
    count = (
        len(inputs.fields)
        + sum(values.shape[1] for values in inputs.numbers)
        + (inputs.target_means is not None)
    )
    vectors = feature_matrix(inputs, count * dim).reshape([-1, count, count, dim])
    each_pair_once = np.triu(np.ones((count, count)), 1)[:, :, None]
    pairs = sg.sum(vectors * sg.transpose(vectors, [0, 2, 1, 3]) * each_pair_once, [1, 2])
    return head(linear_term(inputs) + summed_pairs(pairs, inputs.task.width), inputs)
