"""Gives a job's features their counters: those that it states, an earlier run's, or the best for its data."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from slotgraph.executor.data.columns import Block
from slotgraph.executor.data.events.counters import columns_of_feed
from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.executor.data.features.infer.leaks import giveaways
from slotgraph.executor.data.features.log_spec import (
    HIDDEN,
    HIDDEN_KEY,
    HIDDEN_PRESENCE,
    HIDDEN_VALUE,
    Counter,
    Counters,
)
from slotgraph.executor.data.features.spec import Categorical, Feature, FeatureSpec, Numeric, Time
from slotgraph.executor.data.rows import find_name
from slotgraph.executor.distributed.process_group import notice
from slotgraph.graph import builder as sg
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.features import target_means
from slotgraph.jobs.features.inputs import only_feed

_DAY, _LEAST_LONGEST_DAYS, _HALF_LIVES_TO_EXPIRY = 86_400, 60, 3
USUAL_HALF_LIVES = ("1h", "1d", "7d")  # with the longest, for a counter that states none


def countable(spec: FeatureSpec) -> list[str]:
    """Returns the features that have one id in each example, and the same one when it is scored."""
    return [
        each.name
        for each in spec.own_features
        if each.at_prediction is None
        and (isinstance(each, Categorical | Time) or (isinstance(each, Numeric) and each.buckets is not None))
    ]


def periods(span: float) -> tuple[str, str]:
    """Returns the longest half-life and the expiry, for a log of this span that later days may follow."""
    days = max(math.ceil(span / _DAY), _LEAST_LONGEST_DAYS)
    return f"{days}d", f"{_HALF_LIVES_TO_EXPIRY * days}d"


def _key(name: str, spec: FeatureSpec) -> Feature:
    """Returns a feature that gives raw keys, so that a value which training never saw is counted too."""
    feature, hidden = next((each for each in spec.own_features if each.name == name), None), HIDDEN_KEY + name
    if find_name(name, [label.source for label in spec.labels]):
        raise JobError(f"counters: {name!r} is a label, which no example may see of itself")
    if feature is None:
        return Categorical(name=hidden, column=name, encoding="hash")
    if name not in countable(spec):
        raise JobError(
            f"counters: {name!r} cannot be a key, which has one id in each example, also when it is scored"
        )
    if isinstance(feature, Numeric):
        return feature.model_copy(update={"name": hidden, "column": feature.source})
    same = feature.model_dump(include={"part", "format", "timezone"})
    return type(feature).model_validate(
        {"name": hidden, "column": feature.source, "encoding": "hash", **same}
    )


def with_counters(
    features: FittedFeatures, counters: Counters, more_keys: Iterable[str] = ()
) -> FittedFeatures:
    """Returns the features with these counters, and the hidden features that they read."""
    spec, states = features.spec, features.states
    names = dict.fromkeys([*(name for each in counters.keys for name in each.own_values), *more_keys])
    hidden = [_key(name, spec) for name in names]
    states = {name: each for name, each in states.items() if not name.startswith(HIDDEN_KEY)}
    states |= {
        HIDDEN_KEY + name: states[name]
        for name, each in zip(names, hidden, strict=True)
        if isinstance(each, Numeric) and name in states
    }
    for name in counters.averaged:
        hidden.append(Numeric(name=HIDDEN_VALUE + name, column=name))
        hidden.append(Numeric(name=HIDDEN_PRESENCE + name, column=name, buckets=[]))
    own = [each for each in spec.features if not each.name.startswith(HIDDEN)]
    return FittedFeatures(
        FeatureSpec.of(spec.model_copy(update={"features": [*own, *hidden], "counters": counters}).to_json()),
        states,
    )


def completed(keys: Sequence[Counter], longest: str, *, is_sampled: bool) -> list[Counter]:
    """Gives every counter half-lives, and adds one for the whole log, which tells the state's age.

    In a log whose negatives were sampled, the number of events would give their labels away.
    """
    keys = keys if any(not each.key for each in keys) else [Counter(), *keys]
    changes: dict[str, Any] = {"labels_only": True} if is_sampled else {}
    usual = list(dict.fromkeys([*USUAL_HALF_LIVES, longest]))
    return [each.model_copy(update={"half_lives": each.half_lives or usual, **changes}) for each in keys]


def warn_of_giveaways(sample: Block, spec: FeatureSpec, keys: Sequence[Counter]) -> None:
    """Checks the columns that only counters read of an example. The features have been checked."""
    names = {name for each in keys for name in each.own_values} - set(countable(spec))
    hidden = spec.model_copy(update={"features": [_key(name, spec) for name in sorted(names)]})
    for warning in giveaways(sample, hidden, "out of the counters' `key` and `same`"):
        notice(f"warning: {warning}")


def declared(features: FittedFeatures) -> sg.Variable | None:
    """Declares the counters' feed, and returns it on the scales that a model takes."""
    if (feed := only_feed(features, "counters")) is None or not (spec := features.spec.counters):
        return None
    kinds = [each.kind for each in columns_of_feed(spec)]
    labels, fractions = np.cumsum([kinds.count("label"), kinds.count("fraction")]).tolist()
    parts = [target_means.evidence(feed[:, labels:fractions])]
    if labels:
        means, moments = feed[:, :labels], sg.constant(np.array(spec.moments, np.float32))
        parts.append(target_means.log_odds_change(means, moments) if spec.label == "binary" else means)
    if fractions < len(kinds):  # a column's mean may have any size, and this keeps 0 and 1 apart
        plain = feed[:, fractions:]
        parts.append(sg.log1p(sg.maximum(plain, 0.0)) - sg.log1p(sg.maximum(-plain, 0.0)))
    return sg.stop_gradient(sg.concat(parts))
