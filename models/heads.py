"""From a model's last layer to its score and its loss."""

import math
from collections.abc import Callable
from typing import Annotated

import numpy as np
from annotated_types import Ge, Gt, Lt

import slotgraph as sg
from slotgraph.models.embedding import embed
from slotgraph.models.inputs import Inputs, Objective, Outputs, Scored
from slotgraph.models.options import Positive

_LARGEST_LOGIT = 30.0
_HISTORIES_HIDDEN, _NEW_USER_SCALE = 0.1, 2.0


def _expect(holds: object, loss: str, label: str, task: Objective) -> None:
    if not holds:
        raise sg.ProgramError(f"the {loss} loss needs {label}, which {task.name!r} is not")


def _shifted(logit: sg.Variable, offset: float) -> sg.Variable:
    return logit + offset if offset else logit


def logistic(logit: sg.Variable, task: Objective, inputs: Inputs) -> Scored:
    _expect(task.is_binary, "logistic", "a label of 0 or 1", task)
    logit = _shifted(logit, task.log_odds)
    score = task.probability(logit)
    return Scored(score, "probability", sg.nn.binary_cross_entropy_with_logits(logit, task.label))


def _best_focal_logit(log_odds: float, alpha: float, gamma: float) -> float:
    """Returns the constant output whose focal loss is least, on labels with these odds."""
    logits = np.linspace(-_LARGEST_LOGIT, _LARGEST_LOGIT, 60_001)
    of_positive, of_negative = np.logaddexp(0, -logits), np.logaddexp(0, logits)
    positives = math.exp(log_odds) * alpha * np.exp(-gamma * of_negative) * of_positive
    negatives = (1 - alpha) * np.exp(-gamma * of_positive) * of_negative
    return round(float(logits[np.argmin(positives + negatives)]), 3)


def focal(
    logit: sg.Variable,
    task: Objective,
    inputs: Inputs,
    *,
    alpha: Annotated[float, Gt(0), Lt(1)] = 0.5,
    gamma: Annotated[float, Ge(0)] = 2.0,
) -> Scored:
    """This loss draws outputs towards the middle, so the score is the rate for which the output is best."""
    _expect(task.is_binary, "focal", "a label of 0 or 1", task)
    logit = logit + _best_focal_logit(task.log_odds, alpha, gamma) if task.class_shares else logit
    held = sg.clip(logit, -_LARGEST_LOGIT, _LARGEST_LOGIT)

    def log_slope(z: sg.Variable) -> sg.Variable:
        return sg.log(sg.nn.sigmoid(z) + gamma * sg.nn.sigmoid(-z) * sg.nn.softplus(z))

    true_logit = gamma * held + log_slope(held) - log_slope(-held) + math.log((1 - alpha) / alpha)
    losses = sg.nn.sigmoid_focal_loss(logit, task.label, alpha=alpha, gamma=gamma)
    return Scored(task.probability(true_logit), "probability", losses)


def _in_standard_units(
    name: str, loss: Callable[..., sg.Variable], output: sg.Variable, task: Objective
) -> Scored:
    """So that one learning rate suits a label of any scale."""
    _expect(task.moments, name, "a label of `kind: number`", task)
    mean, deviation = task.moments or (0, 1)
    return Scored(output * deviation + mean, "number", loss(output, (task.label - mean) / deviation))


def squared(output: sg.Variable, task: Objective, inputs: Inputs) -> Scored:
    return _in_standard_units("squared", sg.nn.square_error_cost, output, task)


def huber(output: sg.Variable, task: Objective, inputs: Inputs, *, delta: Positive = 1.0) -> Scored:
    """`delta` is in standard deviations of the label."""
    return _in_standard_units("huber", lambda x, y: sg.nn.smooth_l1_loss(x, y, delta=delta), output, task)


def poisson(output: sg.Variable, task: Objective, inputs: Inputs) -> Scored:
    """The output is the logarithm of the count over its mean."""
    mean = task.moments[0] if task.moments else 0
    _expect(mean > 0, "poisson", "a label of `kind: number` that holds counts", task)
    losses = sg.nn.poisson_nll_loss(output + math.log(mean), task.label) / mean
    return Scored(sg.exp(output) * mean, "number", losses)


def softmax(logits: sg.Variable, task: Objective, inputs: Inputs) -> Scored:
    _expect(task.classes, "softmax", "a label of `kind: class`", task)
    logits = logits + np.log(task.class_shares) if task.class_shares else logits
    return Scored(sg.nn.softmax(logits), "classes", sg.nn.cross_entropy(logits, task.label.astype("int64")))


def pairwise(score: sg.Variable, task: Objective, inputs: Inputs) -> Scored:
    is_ordered = task.is_binary or (task.moments and inputs.group is not None)
    _expect(is_ordered, "pairwise", "a label of 0 or 1, or a number that is compared within groups", task)
    if task.negatives_kept < 1:
        raise sg.ProgramError("`negatives_kept` corrects a probability, and a pairwise score is not one")
    return Scored(score, "rank", sg.nn.in_batch_pairwise_loss(score, task.label, group=inputs.group))


def listwise(score: sg.Variable, task: Objective, inputs: Inputs) -> Scored:
    """Weights each pair of a group by the change in NDCG if the two swapped places (Burges et al., 2006)."""
    if inputs.group is None:
        raise sg.ProgramError("the listwise loss orders the rows of a group; name its column with --group")
    kind = pairwise(score, task, inputs).kind  # which checks the label
    return Scored(score, kind, sg.nn.lambda_rank_loss(score, task.label, group=inputs.group))


LOSSES: dict[str, Callable[..., Scored]] = {
    loss.__name__: loss for loss in (logistic, focal, pairwise, listwise, softmax, squared, huber, poisson)
}
RANKING_LOSSES = ("pairwise", "listwise")  # they compare the rows of a group, whose labels may be grades
# The kind of a label that states none.
LABEL_KINDS = {"softmax": "class", "squared": "number", "huber": "number", "poisson": "number"}


def head(output: sg.Variable, inputs: Inputs, task: Objective | None = None) -> Outputs:
    """The score and the job's loss, from a last layer of `[batch, task.width]` with no activation.

    An output of 0 predicts the label's mean. `task` chooses among several labels.
    """
    task = task or inputs.task
    if not isinstance(output, sg.Variable) or output.shape != (-1, task.width) or output.lod_level:
        raise sg.ProgramError(
            f"head: {task.name!r} needs a last layer of [batch, {task.width}], "
            f"which is its task's `width`, not {output!r}"
        )
    if inputs.position:
        # A dense weight, since the tables' decay would hand a position's effect to the items.
        attr = sg.ParamAttr(f"position_{task.name}", initializer=sg.initializer.Constant(0.0))
        effects = sg.create_parameter([inputs.position.rows or 1, task.width], attr=attr)
        output += sg.gather(effects, inputs.position.ids)
    loss = inputs.loss or (softmax if task.classes else squared if task.moments else logistic)
    score, kind, losses = loss(output, task, inputs)
    return Outputs({task.name: score}, inputs.mean(losses), kinds={task.name: kind}, losses=losses)


def _new_user(inputs: Inputs, dim: int) -> sg.Variable:
    """Returns the vector of a user who has attributes but no history."""
    parts = [*embed(inputs, dim, name="new_user"), *inputs.dense]
    return sg.nn.fc(sg.concat(parts), dim, name="new_user_output") * _NEW_USER_SCALE


def retrieval_head(
    user: sg.Variable,
    item_tower: Callable[[sg.Variable], sg.Variable],
    inputs: Inputs,
    *,
    negatives: int = 1024,
) -> Outputs:
    """The softmax loss of picking the next item, by the dot product of a user's vector and an item's.

    `user` has a vector for each example or, for a model that is trained on sequences, one after each item of
    the history. `item_tower` makes vectors of ids. A catalogue of more items than `negatives` is sampled.
    A user who has attributes but no history gets a vector from those alone.
    """
    if (catalogue := inputs.catalogue) is None or bool(user.lod_level) != (catalogue.after is not None):
        raise sg.ProgramError(
            'retrieval_head: set the model\'s `retrieves` to "events" for one vector for each example, '
            'or to "sequences" for one after each item of the history'
        )
    if len(catalogue.ids) <= negatives:
        others, log_q = sg.constant(catalogue.ids[:, None]), None
    else:
        # Popular items weigh most in the softmax, but rare ones must be met too.
        drawn, log_q = sg.nn.sample_ids(negatives, frequencies=np.sqrt(catalogue.counts + 1))
        others = sg.gather(sg.constant(catalogue.ids[:, None]), drawn)
    queries, targets = user, catalogue.targets
    if catalogue.after is not None:
        queries, user = sg.nn.sequence_take(user, catalogue.after), sg.nn.sequence_pool(user, "last")
    towers = {}
    if inputs.fields or inputs.dense:
        towers["new_user"] = new = _new_user(inputs, user.shape[1])
        # Training hides some histories, so that attributes alone learn to place a user.
        length = sg.nn.dropout(sg.nn.sequence_length(catalogue.history).astype("float32"), _HISTORIES_HIDDEN)
        user = sg.where(length > 0, user, new)
        if catalogue.after is not None:
            length, new = (sg.nn.sequence_expand(each, targets) for each in (length, new))
        queries = sg.where(length > 0, queries, new)
    bias = None
    if catalogue.exposures is not None and catalogue.exposures.min() < 1:
        # An item that came late has had less time to be picked, which must not count against its score.
        offsets = sg.constant(np.log(catalogue.exposures.astype(np.float32))[:, None])
        bias, of_others = sg.gather(offsets, targets), sg.gather(offsets, others)
        log_q = -of_others if log_q is None else log_q - of_others
    vectors = queries, item_tower(targets), item_tower(others)
    losses = sg.nn.sampled_cross_entropy(
        *vectors, ids=targets, negative_ids=others, log_q=log_q, positive_bias=bias
    )
    item = item_tower(catalogue.item)
    score = sg.sum(user * item, 1, keepdim=True)
    return Outputs(
        {"score": score},
        sg.mean(losses),
        towers={"user": user, "item": item, **towers},
        kinds={"score": "rank"},
    )
