"""Decides what becomes of the rarest values of a vocabulary, where the job doesn't say.

Values that were seen once often differ from the rest: in TalkingData, such an address converts seven times as
often. But when a value comes back, it was no one-off. So it must not get the row that one-offs have trained.
"""

from collections import Counter
from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from slotgraph.executor.data.features.fit.counting import SMALL_TABLE
from slotgraph.executor.data.features.fit.fitting import Fit
from slotgraph.executor.data.features.fitted import TRAINED, FittedFeatures
from slotgraph.executor.data.features.plan.encoders import table_of
from slotgraph.executor.data.features.spec import Categorical, Cross, FeatureSpec, Sequence
from slotgraph.executor.data.rows import find_name
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.settings.schema import Settings

_DEFAULTS = {"min_count": 2, "stand_ins": None}


def _changed(spec: FeatureSpec, changes: Mapping[str, dict[str, Any]]) -> FeatureSpec:
    features = [each.model_copy(update=changes.get(each.name)) for each in spec.features]
    return spec.model_copy(update={"features": features})


def with_stand_ins(spec: FeatureSpec, settings: Settings) -> tuple[FeatureSpec, set[str]]:
    """Gives stand-ins to the ids that the job leaves open. Returns the spec and their names."""
    written = [
        *(settings.features or ()),
        *({"name": name} | own for name, own in settings.overrides.items()),
    ]
    stated = {str(each["name"]) for each in written if each.keys() & _DEFAULTS}
    sharers = Counter(map(table_of, spec.features))
    names = {
        each.name
        for each in spec.features
        if isinstance(each, Categorical | Sequence | Cross)
        and each.encoding == "vocabulary"
        and (each.stand_ins or (each.min_count, each.stand_ins) == (2, None))  # perhaps from an earlier run
        and not (each.name in stated or each.max_size or each.table_name in settings.pretrained)
        and sharers[each.table_name] == 1
        and not find_name(each.source, filter(None, [settings.item]))  # the history will share its table
    }
    spec = _changed(spec, dict.fromkeys(names, _DEFAULTS))
    for each in (each for each in spec.features if getattr(each, "stand_ins", None)):
        if settings.source.is_stream or table_of(each) in settings.pretrained:
            raise JobError(
                f"{each.name}: `stand_ins` is not for a stream, or a table with pretrained vectors"
            )
    if settings.source.is_stream:  # its later rows were not counted
        return spec, set()
    return _changed(spec, {name: {"stand_ins": True} for name in names}), names


def with_singletons(
    fit: Fit, names: Container[str], learned: Container[str], examples: int, earlier: FittedFeatures | None
) -> Fit:
    """Gives the values that were seen once rows of their own, for those of `names` that have few.

    They are then the stand-ins. Those of the `learned` features train their own rows, if their table is small
    and most examples have other values.
    """
    spec, states, waiting = fit.features.spec, fit.features.states, dict(fit.waiting)
    known, changes = earlier.states if earlier else {}, dict[str, dict[str, Any]]()
    for each in (each for each in spec.features if each.name in names):
        keys, rare = states[table := table_of(each)], waiting[table]
        if len(rare) and len(rare) + len(known.get(table, ())) > SMALL_TABLE:
            continue
        states[table], waiting[table] = np.append(keys, rare[:, 0]), rare[:0]
        del states[TRAINED + table]
        if not len(rare):
            changes[each.name] = _DEFAULTS
        elif each.name in learned and 2 * len(rare) < examples and len(states[table]) <= SMALL_TABLE:
            changes[each.name] = {"min_count": 1, "stand_ins": None}
        else:
            changes[each.name], states[TRAINED + table] = {"min_count": 1}, np.array([len(keys)])
    return fit._replace(features=FittedFeatures(_changed(spec, changes), states), waiting=waiting)
