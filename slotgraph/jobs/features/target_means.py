"""Target encoding: the label's mean for an id, or for a combination of ids, as a dense input.

In training an example sees only the examples before it in the epoch's order, as CatBoost's do, so it never
sees its own label. For scoring, the means over all the examples are tables that no optimizer trains.
"""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np

from slotgraph.executor.data.columns import Block, values_of
from slotgraph.executor.data.datasets.spool import LATENESS
from slotgraph.executor.data.events.fold import Keys, add_sums, before_unit, combined, fold_sums
from slotgraph.executor.data.features.fitted import FittedFeatures, Output
from slotgraph.graph import builder as sg
from slotgraph.graph.errors import suggestion
from slotgraph.graph.ops.lookups import cross_multiplier
from slotgraph.graph.program import apply
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.settings.schema import Settings
from slotgraph.jobs.settings.values import TargetMean, parsed_means
from slotgraph.models.inputs import Inputs

if TYPE_CHECKING:  # it imports JAX, which scoring does without
    from slotgraph.executor.scope import Scope
FEED = "target_means@running"  # what each training example sees
MOMENTS = "target_mean@label"  # the label's mean and deviation, and the prior's examples
_NUMBERS_PRIOR = 2.0


def countable(features: FittedFeatures) -> dict[str, Output]:
    """Returns the features whose ids come from a fixed table."""
    return {each.name: each for each in features.outputs if each.role == "ids" and each.rows}


def is_list(feature: Output) -> bool:
    return bool(feature.type and feature.type.sequence)


def label_of(features: FittedFeatures) -> Output | None:
    """Returns the label whose means are counted: the first, unless it has several classes."""
    label = next((each for each in features.outputs if each.role == "label"), None)
    return label if label and not label.classes else None


def moments(label: Output, rate: float) -> np.ndarray:
    """Returns a label's mean and deviation, and how many examples at that mean smooth each key's."""
    centre, deviation = label.moments or (rate, np.sqrt(rate * (1 - rate)))
    prior = _NUMBERS_PRIOR if label.moments else 1 / deviation  # a rare click needs more
    return np.array([centre, deviation, prior], np.float32)


def moments_in_traffic(label: Output, shares: Mapping[str, Sequence[float]], plan: Settings) -> np.ndarray:
    """Returns the moments from the training rows' class shares, with the sampled-out negatives put back."""
    negative, positive = shares.get(label.name, (1, 1))
    return moments(label, positive / (positive + negative / plan.negatives_kept))


def log_odds_change(means: sg.Variable, moments: sg.Variable) -> sg.Variable:
    """Turns a binary label's means, in standard units, into values that stay modest for a rare click."""
    rate, change = moments[:1], means * moments[1:2]
    ups, downs = (sg.log1p(sg.maximum(change / each, -0.999)) for each in (rate, rate - 1))
    return ups - downs


def evidence(fractions: sg.Variable) -> sg.Variable:
    """Turns fractions that fall from 1 to 0, as evidence or age grows, into values that level off."""
    return -0.25 * sg.log(fractions + 1e-3)


def _rows(mean: TargetMean, features: FittedFeatures) -> int:
    return 2**mean.bits if mean.features[1:] else int(countable(features)[mean.features[0]].rows or 0)


def _check(means: Sequence[TargetMean], features: FittedFeatures) -> None:
    known = countable(features)
    for mean in means:
        if unknown := [name for name in mean.features if name not in known]:
            hint = suggestion(unknown[0], known)
            raise JobError(f"target_means: {unknown[0]!r} is no feature with ids from a fixed table{hint}")
        if sum(is_list(known[name]) for name in mean.features) > 1:
            raise JobError(f"target_means: {', '.join(mean.features)} has several lists, and may have one")
    if label_of(features) is None:
        raise JobError("`target_means` needs a first label of 0 or 1, or one that is a number")


def _looked_up(mean: TargetMean, ids: Sequence[sg.Variable], features: FittedFeatures) -> sg.Variable:
    row = ids[0]
    if lists := [each for each in ids if each.lod_level]:
        row, *others = (each if each.lod_level else sg.nn.sequence_expand(each, lists[0]) for each in ids)
        for each in others:
            row = (row * cross_multiplier(mean.bits) + each) % 2**mean.bits
    elif ids[1:]:
        row = apply("cross", *ids, bits=mean.bits)
    table = sg.ParamAttr(mean.table, initializer=sg.initializer.Constant(0.0), trainable=False)
    found = sg.nn.embedding(row, [_rows(mean, features), 2], param_attr=table)
    return sg.unsqueeze(sg.nn.sequence_pool(found, "mean") if found.lod_level else found, 1)


def declared(plan: Settings, features: FittedFeatures, inputs: Inputs) -> sg.Variable | None:
    """Declares the job's means and, with `target_counts`, how much evidence is behind each.

    A table's row holds the mean, in standard units, and one over the weight behind it.
    """
    if not (entries := parsed_means(plan.target_means)):
        return None
    _check(entries, features)
    ids = {field.name: field.ids for field in inputs.fields}
    rows = sg.concat(
        [_looked_up(mean, [ids[name] for name in mean.features], features) for mean in entries], 1
    )
    label = sg.create_parameter([3], attr=sg.ParamAttr(MOMENTS, trainable=False))
    if not plan.source.is_stream:  # whose examples are never counted
        rows = apply("in_training", sg.data(FEED, rows.shape), rows)
    means, shares = rows[:, :, 0], rows[:, :, 1]
    if not plan.target_counts:
        return sg.stop_gradient(means * 2.0)  # about the scale of log odds
    means = log_odds_change(means, label) if inputs.tasks[0].is_binary else means
    return sg.stop_gradient(sg.concat([means, evidence(shares * label[2:])]))


def tables(plan: Settings, features: FittedFeatures) -> dict[str, set[str | None]]:
    """Returns the table of each mean, with the features' tables whose ids it is read by."""
    known = countable(features)
    return {
        mean.table: {known[name].table for name in mean.features} for mean in parsed_means(plan.target_means)
    }


class TargetSums:
    """The weight and the sum of standardised labels that each key of each target mean has had so far."""

    def __init__(
        self, plan: Settings, features: FittedFeatures, scope: "Scope", *, stored: bool = False
    ) -> None:
        """Starts from nothing, or from the sums that are `stored` in the scope's tables."""
        self._plan, self._spec, self._scope = plan, features.spec, scope
        self._centre, self._deviation, self._prior = scope.get(MOMENTS).tolist()
        self._sums = {each: np.zeros((_rows(each, features), 2)) for each in parsed_means(plan.target_means)}
        for mean, sums in self._sums.items() if stored else ():
            means, shares = scope.get(mean.table).T.astype(float)
            weights = np.divide(1, shares, out=np.full(len(sums), self._prior), where=shares > 0)
            sums[:, 0], sums[:, 1] = np.maximum(weights - self._prior, 0), means * weights

    @staticmethod
    def _keys(mean: TargetMean, block: Block) -> Keys:
        return combined([block.columns[name] for name in mean.features], mean.bits)

    def _terms(self, block: Block, sign: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns each example's standardised label, and its weight."""
        labels = values_of(block.columns[self._spec.labels[0].name]).ravel().astype(float)
        weights = np.where(labels > 0, sign, sign / self._plan.negatives_kept)
        if self._spec.weight:
            weights *= values_of(block.columns[self._spec.weight]).ravel() / self._plan.mean_weight
        if self._plan.target_half_life and LATENESS in block.columns:
            weights *= 0.5 ** ((1 - values_of(block.columns[LATENESS]).ravel()) / self._plan.target_half_life)
        return (labels - self._centre) / self._deviation, weights

    def add(self, block: Block, is_first: np.ndarray) -> np.ndarray:
        """Adds a block's examples, and returns what each saw before its own unit was added."""
        (values, weights), visible = self._terms(block, 1), before_unit(is_first)
        seen = [
            fold_sums(sums, self._keys(mean, block), values, weights, visible, self._prior).view(np.uint64)
            for mean, sums in self._sums.items()
        ]
        return np.hstack(seen).view(np.float32).reshape(block.size, -1, 2)

    def add_all(self, blocks: Iterable[Block], sign: int = 1) -> "TargetSums":
        """Adds each block on a thread, while the next is read."""
        with ThreadPoolExecutor(1) as pool:
            adding = pool.submit(lambda: None)
            for block in blocks:
                adding.result()
                adding = pool.submit(self._add_only, block, sign)
            adding.result()
        return self

    def _add_only(self, block: Block, sign: int) -> None:
        values, weights = self._terms(block, sign)
        for mean, sums in self._sums.items():
            add_sums(sums, self._keys(mean, block), values, weights)

    def store(self) -> None:
        for mean, sums in self._sums.items():
            shares = 1 / (sums[:, 0] + self._prior)
            self._scope.set(mean.table, np.stack([sums[:, 1] * shares, shares], 1).astype(np.float32))
