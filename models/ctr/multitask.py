"""Several labels: MMoE (Ma et al., KDD 2018), PLE (Tang et al., 2020) and ESMM (Ma et al., SIGIR 2018)."""

import math
from collections.abc import Sequence

import slotgraph as sg
from slotgraph.models import Inputs, Outputs, embed, head
from slotgraph.models.ctr.layers import mlp
from slotgraph.models.defaults import regularised, with_defaults
from slotgraph.models.options import Depth, Share, Size, Sizes, SomeSizes


def _check_unsampled(inputs: Inputs, model: str) -> None:
    if len(inputs.tasks) > 1 and any(task.negatives_kept < 1 for task in inputs.tasks):
        raise sg.ProgramError(
            f"sampling by one label skews {model}'s others in a way that cannot be undone; "
            "give the kept negatives a sample weight instead of `negatives_kept`"
        )


def _tower(x: sg.Variable, label: str, width: int, sizes: Sequence[int], dropout: float) -> sg.Variable:
    return sg.nn.fc(mlp(x, sizes, dropout, f"tower_{label}"), width, name=f"head_{label}")


def _mixture(x: sg.Variable, opinions: sg.Variable, name: str) -> sg.Variable:
    gate = sg.nn.fc(x, opinions.shape[1], activation="softmax", bias_attr=False, name=name)
    return sg.sum(opinions * sg.unsqueeze(gate, 2), 1)


def _joined(heads: Sequence[Outputs], inputs: Inputs) -> Outputs:
    losses = [each.losses for each in heads if each.losses is not None]
    return Outputs(
        {name: score for each in heads for name, score in each.scores.items()},
        inputs.mean(sum(losses[1:], losses[0])),
        kinds={name: kind for each in heads for name, kind in each.kinds.items()},
    )


@with_defaults(regularised)
def mmoe(
    inputs: Inputs,
    *,
    dim: Size = 16,
    experts: Depth = 4,
    hidden: SomeSizes = (64,),
    tower: Sizes = (32,),
    dropout: Share = 0.0,
) -> Outputs:
    """Each task mixes the shared experts through a softmax gate of its own. The tasks' losses are added."""
    _check_unsampled(inputs, "mmoe")
    x = sg.concat([*embed(inputs, dim), *inputs.dense])
    opinions = sg.stack([mlp(x, hidden, dropout, f"expert_{number}") for number in range(experts)])
    heads = []
    for task in inputs.tasks:
        mixture = _mixture(x, opinions, f"gate_{task.name}")
        heads.append(head(_tower(mixture, task.name, task.width, tower, dropout), inputs, task))
    return _joined(heads, inputs)


@with_defaults(regularised)
def ple(
    inputs: Inputs,
    *,
    dim: Size = 16,
    layers: Depth = 2,
    experts: Depth = 1,
    shared_experts: Depth = 2,
    hidden: SomeSizes = (64,),
    tower: Sizes = (32,),
    dropout: Share = 0.0,
) -> Outputs:
    """In each layer a task mixes its own `experts` with the shared ones; the shared path mixes them all."""
    _check_unsampled(inputs, "ple")
    shared = sg.concat([*embed(inputs, dim), *inputs.dense])
    paths = {task.name: shared for task in inputs.tasks}

    def opinions(x: sg.Variable, count: int, name: str) -> list[sg.Variable]:
        return [mlp(x, hidden, dropout, f"{name}_{number}") for number in range(count)]

    for depth in range(layers):
        common = opinions(shared, shared_experts, f"shared_{depth}")
        own = {label: opinions(x, experts, f"expert_{depth}_{label}") for label, x in paths.items()}
        if depth < layers - 1:
            every = [*common, *(each for some in own.values() for each in some)]
            shared = _mixture(shared, sg.stack(every), f"shared_gate_{depth}")
        paths = {
            label: _mixture(x, sg.stack([*common, *own[label]]), f"gate_{depth}_{label}")
            for label, x in paths.items()
        }
    towers = (
        (_tower(paths[task.name], task.name, task.width, tower, dropout), task) for task in inputs.tasks
    )
    return _joined([head(output, inputs, task) for output, task in towers], inputs)


@with_defaults(regularised)
def esmm(inputs: Inputs, *, dim: Size = 16, hidden: Sizes = (200, 80), dropout: Share = 0.0) -> Outputs:
    """The labels are a click and a conversion, which counts only after a click.

    The chance of converting given a click is learned from all impressions, as a factor of that of both.
    """
    if len(inputs.tasks) != 2 or not all(task.is_binary for task in inputs.tasks):
        raise sg.ProgramError("esmm takes two labels of 0 or 1: first the click, then the conversion")
    click, conversion = inputs.tasks
    x = sg.concat([*embed(inputs, dim), *inputs.dense])
    clicks, converts = (_tower(x, task.name, 1, hidden, dropout) for task in inputs.tasks)
    if click.class_shares and conversion.class_shares:  # both start at their means
        given_click = min(conversion.class_shares[1] / click.class_shares[1], 0.99)
        clicks, converts = clicks + click.log_odds, converts + math.log(given_click / (1 - given_click))
    # sigmoid(a) * sigmoid(b) has the logit a + b - log(1 + exp(a) + exp(b)), which cannot round to 0 or 1.
    both = clicks + sg.nn.log_softmax(sg.concat([converts, clicks, clicks * 0.0]))[:, :1]
    losses = sg.nn.binary_cross_entropy_with_logits(clicks, click.label)
    losses += sg.nn.binary_cross_entropy_with_logits(both, click.label * conversion.label)
    click_rate, conversion_rate = click.probability(clicks), sg.nn.sigmoid(converts)
    scores = {
        click.name: click_rate,
        conversion.name: click_rate * conversion_rate,
        f"{conversion.name}_given_{click.name}": conversion_rate,
    }
    return Outputs(scores, inputs.mean(losses))
