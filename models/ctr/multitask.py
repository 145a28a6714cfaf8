"""Several labels at once: MMoE (Ma et al., KDD 2018) and ESMM (Ma et al., SIGIR 2018)."""

from collections.abc import Sequence

from slotgraph.graph import builder as sg
from slotgraph.graph.errors import ProgramError
from slotgraph.models.ctr.layers import embedded, mlp, probability, score_and_losses
from slotgraph.models.inputs import Inputs, Outputs, Task, mean_loss
from slotgraph.models.options import Depth, Share, Size, Sizes, SomeSizes


def _tower(x: sg.Variable, task: Task, sizes: Sequence[int], dropout: float) -> sg.Variable:
    name = task.label.name
    return sg.nn.fc(mlp(x, sizes, dropout, f"tower_{name}"), 1, name=f"head_{name}")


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
    if len(inputs.tasks) > 1 and any(task.negatives_kept < 1 for task in inputs.tasks):
        raise ProgramError(
            "sampling by one label skews mmoe's others in a way that cannot be undone; "
            "give the kept negatives a sample weight instead of `negatives_kept`"
        )
    x = sg.concat([*embedded(inputs.fields, dim), *inputs.dense])
    opinions = sg.stack([mlp(x, hidden, dropout, f"expert_{number}") for number in range(experts)])
    scores, losses = {}, []
    for task in inputs.tasks:
        gate = sg.nn.fc(x, experts, activation="softmax", bias_attr=False, name=f"gate_{task.label.name}")
        mixture = sg.sum(opinions * sg.unsqueeze(gate, 2), 1)
        scores[task.label.name], own = score_and_losses(_tower(mixture, task, tower, dropout), task)
        losses.append(own)
    return Outputs(scores, mean_loss(sum(losses[1:], losses[0]), inputs.weight))


def esmm(inputs: Inputs, *, dim: Size = 16, hidden: Sizes = (200, 80), dropout: Share = 0.0) -> Outputs:
    """The labels are a click and a conversion, which counts only after a click.

    The chance of converting given a click is learned from all impressions, as a factor of that of both.
    """
    if len(inputs.tasks) != 2 or any(task.moments for task in inputs.tasks):
        raise ProgramError("esmm takes two labels of 0 or 1: first the click, then the conversion")
    click, conversion = inputs.tasks
    x = sg.concat([*embedded(inputs.fields, dim), *inputs.dense])
    clicks, converts = (_tower(x, task, hidden, dropout) for task in inputs.tasks)
    # sigmoid(a) * sigmoid(b) has the logit a + b - log(1 + exp(a) + exp(b)), which cannot round to 0 or 1.
    both = clicks + sg.nn.log_softmax(sg.concat([converts, clicks, clicks * 0.0]))[:, :1]
    losses = sg.nn.binary_cross_entropy_with_logits(clicks, click.label)
    losses += sg.nn.binary_cross_entropy_with_logits(both, click.label * conversion.label)
    click_rate, conversion_rate = probability(clicks, click), sg.nn.sigmoid(converts)
    scores = {
        click.label.name: click_rate,
        conversion.label.name: click_rate * conversion_rate,
        f"{conversion.label.name}_given_{click.label.name}": conversion_rate,
    }
    return Outputs(scores, mean_loss(losses, inputs.weight))
