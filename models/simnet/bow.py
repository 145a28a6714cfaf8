"""SimNet's bag of words, trained on pairs of a better and a worse title."""

from dataclasses import replace

from slotgraph.graph import builder as sg
from slotgraph.graph.errors import ProgramError
from slotgraph.models.inputs import Field, Inputs, Outputs, mean_loss, summed


def bow(
    inputs: Inputs, *, dim: int = 128, hidden: int = 128, margin: float = 0.1, shared_tower: bool = True
) -> Outputs:
    """The first field is the query, and the second the title.

    With a shared tower, texts with words in common start out alike, which little data can't teach.
    """
    if len(inputs.fields) != 2 or inputs.dense or any(field.weights is not None for field in inputs.fields):
        names = [field.ids.name for field in inputs.fields] + [values.name for values in inputs.dense]
        raise ProgramError(f"a matching model takes two texts, a query and a title, not {', '.join(names)}")
    query, title = inputs.fields
    negative = sg.data(f"{title.ids.name}_negative", title.ids.shape, title.ids.dtype, title.ids.lod_level)

    def encode(text: Field, tower: str) -> sg.Variable:
        bag = summed(text.vectors(dim, "embedding", sg.initializer.Uniform(-0.1, 0.1)))
        return sg.nn.fc(sg.nn.softsign(bag), hidden, name="tower" if shared_tower else tower)

    encoded = encode(query, "query_tower")
    better, worse = (
        sg.nn.cosine_similarity(encoded, encode(text, "title_tower"))
        for text in (title, replace(title, ids=negative))
    )
    loss = mean_loss(sg.nn.pairwise_hinge(better, worse, margin=margin), inputs.weight)
    return Outputs(better, loss, {title.ids.name: negative.name})
