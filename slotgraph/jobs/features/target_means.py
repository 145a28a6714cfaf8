"""Target encoding: the label's mean for an id, or for a combination of ids, as a dense input.

A vector that is trained for several epochs learns its own examples' labels by heart. In training a mean
leaves the example out, so the layers learn how far to trust it for new ones. The means are counted, in
tables that no optimizer trains.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from slotgraph.executor.data.columns import Block, values_of
from slotgraph.executor.data.features.fitted import FittedFeatures, Output
from slotgraph.executor.scope import Scope
from slotgraph.graph import builder as sg
from slotgraph.graph.builder.state import global_step
from slotgraph.graph.errors import suggestion
from slotgraph.graph.ops.lookups import crossed
from slotgraph.graph.program import apply
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.settings.schema import Settings
from slotgraph.jobs.settings.values import TargetMean, parsed_means
from slotgraph.models.inputs import Inputs

_MOMENTS = "target_mean@label"  # the label's mean and deviation, and the prior's examples
_INPUT_SCALE = 2.0  # about that of log odds
_NUMBERS_PRIOR = 10.0
_LEAST_REST = 1e-3  # of a mean, beside one example. Less would magnify its rounding


def countable(features: FittedFeatures) -> dict[str, Output]:
    """Returns the features that have one id for each example, from a fixed table."""
    ids = (each for each in features.outputs if each.role == "ids" and each.rows)
    return {each.name: each for each in ids if each.type and not each.type.sequence}


def label_of(features: FittedFeatures) -> Output | None:
    """Returns the label whose means are counted: the first, unless it has several classes."""
    label = next((each for each in features.outputs if each.role == "label"), None)
    return label if label and not label.classes else None


def prior_examples(label: Output, deviation: float) -> float:
    """Returns how many examples at the overall mean smooth each mean. A rare click needs more."""
    return _NUMBERS_PRIOR if label.moments else 2 / deviation**2


def _rows(mean: TargetMean, features: FittedFeatures) -> int:
    return 2**mean.bits if mean.features[1:] else int(countable(features)[mean.features[0]].rows or 0)


def _check(means: Sequence[TargetMean], features: FittedFeatures) -> None:
    known = countable(features)
    if unknown := [name for mean in means for name in mean.features if name not in known]:
        hint = suggestion(unknown[0], known)
        raise JobError(f"target_means: {unknown[0]!r} is no feature of one id from a fixed table{hint}")
    if label_of(features) is None:
        raise JobError("`target_means` needs a first label of 0 or 1, or one that is a number")


def _left_out(means: sg.Variable, weights: sg.Variable, inputs: Inputs) -> sg.Variable:
    """Takes each example's own label out of its means, and adds noise of their standard error.

    Without the noise, an id's mean would take one value for each label, which the layers could read.
    """
    moments = sg.create_parameter([3], attr=sg.ParamAttr(_MOMENTS, trainable=False))
    own = (inputs.tasks[0].label - moments[:1]) / moments[1:2]
    share = weights if inputs.weight is None else weights * inputs.weight
    variances = weights * sg.maximum(1 - share - weights * moments[2:], 0.0)
    noise = apply("noise", sg.sqrt(variances), global_step(means.program))
    return (means - share * own + noise) / sg.maximum(1 - share, _LEAST_REST)


def declared(plan: Settings, features: FittedFeatures, inputs: Inputs) -> list[sg.Variable]:
    """Declares the job's means, as one variable of [batch, means] or as none.

    A row holds the mean, in standard units, and the weight that one example has in it.
    """
    if not (entries := parsed_means(plan.target_means)):
        return []
    _check(entries, features)
    ids, found = {field.name: field.ids for field in inputs.fields}, []
    for mean in entries:
        parts = [ids[name] for name in mean.features]
        table = sg.ParamAttr(mean.table, initializer=sg.initializer.Constant(0.0), trainable=False)
        row = apply("cross", *parts, bits=mean.bits) if parts[1:] else parts[0]
        found.append(sg.unsqueeze(sg.nn.embedding(row, [_rows(mean, features), 2], param_attr=table), 1))
    rows = sg.concat(found, 1)
    means, weights = rows[:, :, 0], rows[:, :, 1]
    if not plan.source.is_stream:  # whose examples are never counted
        means = apply("in_training", _left_out(means, weights, inputs), means)
    return [sg.stop_gradient(means * _INPUT_SCALE)]


def tables(plan: Settings, features: FittedFeatures) -> dict[str, set[str | None]]:
    """Returns the table of each mean, with the features' tables whose ids it is read by."""
    known = countable(features)
    return {
        mean.table: {known[name].table for name in mean.features} for mean in parsed_means(plan.target_means)
    }


def _column(block: Block, name: str) -> np.ndarray:
    return values_of(block.columns[name]).ravel()


def count(
    plan: Settings, features: FittedFeatures, scope: Scope, blocks: Iterable[Block], *, adding: bool = False
) -> None:
    """Fills the tables from the examples that training will see, perhaps `adding` to what they hold."""
    if not (plan.target_means and (label := label_of(features))):
        return
    totals = {mean: np.zeros((2, _rows(mean, features))) for mean in parsed_means(plan.target_means)}
    powers = np.zeros(3)
    for block in blocks:
        labels = _column(block, label.name).astype(float)
        weights = (
            _column(block, weight).astype(float) if (weight := features.spec.weight) else np.ones(block.size)
        )
        powers += weights.sum(), weights @ labels, weights @ np.square(labels)
        for mean, (counts, sums) in totals.items():
            rows = crossed([_column(block, name).astype(np.int64) for name in mean.features], mean.bits)
            np.add.at(counts, rows, weights)
            np.add.at(sums, rows, weights * labels)
    centre, square = powers[1:] / (powers[0] or 1)
    deviation = np.sqrt(max(square - centre**2, 0)) or 1.0
    scope.set(_MOMENTS, np.array([centre, deviation, prior := prior_examples(label, deviation)], np.float32))
    for mean, (counts, sums) in totals.items():
        table, rows = scope.table(mean.table), np.arange(len(counts))
        before, weights = table.read(rows).T if adding else np.zeros((2, len(rows)))
        earlier = np.full(len(rows), prior)
        np.divide(1, weights, out=earlier, where=weights > 0)
        total = before * earlier + (sums - counts * centre) / deviation
        table.write(rows, np.stack([total, np.ones(len(rows))], 1) / (earlier + counts)[:, None])
