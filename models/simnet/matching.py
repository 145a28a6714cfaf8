"""SimNet's frame: a tower for the query and one for the title, the cosine of their vectors, and a loss."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from slotgraph.graph import builder as sg
from slotgraph.graph.errors import ProgramError
from slotgraph.models.inputs import Field, Inputs, Outputs, mean_loss
from slotgraph.models.options import Positive, Size

_MARGIN, _TEMPERATURE = 0.1, 0.1


def _texts(inputs: Inputs) -> tuple[Field, Field]:
    plain = all(field.ids.lod_level and field.weights is None for field in inputs.fields)
    if len(inputs.fields) != 2 or inputs.dense or not plain:
        names = [field.ids.name for field in inputs.fields] + [values.name for values in inputs.dense]
        raise ProgramError(f"a matching model takes two texts, a query and a title, not {', '.join(names)}")
    return inputs.fields[0], inputs.fields[1]


def _simnet(
    inputs: Inputs,
    encode: Callable[[sg.Variable, str], sg.Variable],
    *,
    dim: Size = 256,
    hidden: Size = 256,
    shared_tower: bool = True,
    title_prior: bool = True,
    loss: Literal["hinge", "pointwise", "softmax"] = "hinge",
    margin: Positive | None = None,
    temperature: Positive | None = None,
) -> Outputs:
    """Texts with words in common start out alike, which little data can't teach.

    A cosine cannot say that a title is a good answer to any query; `title_prior` adds a term that can.
    """
    query, title = _texts(inputs)
    label = inputs.task.label
    if (temperature if loss == "hinge" else margin) is not None:
        raise ProgramError("`margin` belongs to the hinge loss, and `temperature` to the other two")

    def tower(text: Field, side: str) -> sg.Variable:
        name = "tower" if shared_tower else f"{side}_tower"
        encoded = encode(text.vectors(dim, "embedding", sg.initializer.Uniform(-0.1, 0.1)), f"{name}_encoder")
        # A random layer would blur the overlap of words that the score starts from.
        unchanged = sg.initializer.Assign(np.eye(encoded.shape[1], hidden))
        vector = sg.nn.normalize(sg.nn.fc(encoded, hidden, name=name, weight_attr=unchanged))
        if not title_prior:
            return vector
        # As one more coordinate, against the query's 1, so that the score is still a dot product.
        if side == "query":
            return sg.concat([vector, vector[:, :1] * 0.0 + 1.0])
        merits = text.vectors(1, "prior", sg.initializer.Constant(0.0))
        return sg.concat([vector, sg.nn.sequence_pool(merits, "sum")])

    towers = {"query": tower(query, "query"), "title": tower(title, "title")}
    score, negatives = sg.sum(towers["query"] * towers["title"], 1, keepdim=True), {}
    sharpness = 1 / (temperature or _TEMPERATURE)
    if loss == "pointwise":
        logit = sharpness * (score - sg.create_parameter([1], attr="threshold"))
        losses = sg.nn.binary_cross_entropy_with_logits(logit, label)
    else:
        negative = sg.data(f"{title.ids.name}_negative", title.ids.shape, title.ids.dtype, lod_level=1)
        negatives[title.ids.name] = negative.name
        worse = sg.sum(towers["query"] * tower(replace(title, ids=negative), "title"), 1, keepdim=True)
        if loss == "hinge":
            losses = sg.nn.pairwise_hinge(score, worse, margin=margin or _MARGIN)
        else:
            losses = sg.nn.in_batch_cross_entropy(
                sharpness * towers["query"], towers["title"], group=inputs.group
            )
            losses += sg.nn.softplus(
                sharpness * (worse - score) - losses
            )  # its own negative joins the batch's
    return Outputs({label.name: score}, mean_loss(losses, inputs.weight), negatives, towers)


def _options(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(function).parameters
    return {name: each for name, each in parameters.items() if each.kind is each.KEYWORD_ONLY}


def with_encoder(encoder: Callable[..., sg.Variable]) -> Callable[..., Outputs]:
    """A model whose options are the frame's and the encoder's."""

    def model(inputs: Inputs, **options: Any) -> Outputs:
        own = {name: options.pop(name) for name in _options(encoder) if name in options}
        return _simnet(inputs, functools.partial(encoder, **own), **options)

    model.__signature__ = inspect.Signature([*_options(_simnet).values(), *_options(encoder).values()])  # type: ignore[attr-defined]
    return model
