"""A tower for users and one for items (Covington et al., 2016; Yi et al., 2019)."""

import slotgraph as sg
from slotgraph.models import Inputs, Outputs, embed, embed_items, retrieval_head
from slotgraph.models.ctr.layers import dropped, mlp
from slotgraph.models.defaults import for_retrieval, with_defaults
from slotgraph.models.options import Positive, Share, Size, Sizes


@with_defaults(for_retrieval)
def two_tower(
    inputs: Inputs,
    *,
    dim: Size = 64,
    hidden: Sizes = (128,),
    dropout: Share = 0.3,
    temperature: Positive = 0.1,
    negatives: Size = 1024,
) -> Outputs:
    """A user is the mean of their items, in which later ones weigh more, and what layers add to that."""
    assert inputs.catalogue
    history = inputs.catalogue.history

    def item_tower(ids: sg.Variable) -> sg.Variable:
        own, *sides = embed_items(inputs, ids, dim)
        return sum(sides, own)

    age = sg.nn.sequence_expand(sg.nn.sequence_length(history), history) - sg.nn.sequence_position(history)
    weights = 1.0 / age.astype("float32") if inputs.catalogue.is_ordered else 1.0
    recent = sg.nn.sequence_pool(item_tower(history) * weights, "sum")
    past = dropped(sg.nn.normalize(recent), dropout)
    units = mlp(sg.concat([past, *embed(inputs, dim), *inputs.dense]), hidden, dropout, "user")
    user = sg.nn.normalize(
        past + sg.nn.fc(units, dim, weight_attr=sg.initializer.Constant(0.0), name="user_output")
    )
    return retrieval_head(
        user / temperature, lambda ids: sg.nn.normalize(item_tower(ids)), inputs, negatives=negatives
    )


vars(two_tower)["retrieves"] = "events"
