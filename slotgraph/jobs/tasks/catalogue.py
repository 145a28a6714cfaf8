"""A retrieval model's catalogue, in which the items' side features are constants of the program."""

import functools
from dataclasses import replace

import numpy as np

from slotgraph.executor.data.events.catalogue import ITEMS, OWN_ROWS, WEIGHTS, Items, attribute_arrays
from slotgraph.executor.data.events.event_log import places_name, targets_name
from slotgraph.executor.data.features.fitted import FittedFeatures, Output
from slotgraph.executor.data.rows import find_name
from slotgraph.graph import builder as sg
from slotgraph.graph.program import apply, default_main_program
from slotgraph.graph.specs import ArrayData
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.settings.schema import Settings
from slotgraph.models.inputs import Catalogue, Field

_IDS_HIDDEN, _DRAWS = 0.5, 1021
_ROWS_OF_DOUBT, _LEAST_CHANCE, _TIMES_KEPT = 3, 1e-6, 4096


class Arrivals:
    """Finds when each item first appears in a log, which is read in parts of about equal size."""

    def __init__(self, items: int) -> None:
        self._firsts, self._rows, self._times = np.full(items, np.inf), np.zeros(items), [np.empty(0)]

    def add(self, places: np.ndarray, times: np.ndarray, is_event: np.ndarray) -> None:
        np.fmin.at(self._firsts, places, times)
        self._rows += np.bincount(places, minlength=len(self._rows))
        self._times.append(np.sort(times[is_event])[:: is_event.sum() // _TIMES_KEPT + 1])

    def exposures(self) -> np.ndarray:
        """Returns the share of the events from each item's first row on. Few rows may be late by chance."""
        times = np.sort(np.concatenate(self._times))
        missed = times.searchsorted(self._firsts) / (len(times) + 1)
        by_chance = (1 - missed) ** self._rows  # that an item which was always there has no earlier row
        belief = self._rows / (self._rows + _ROWS_OF_DOUBT) / (1 + by_chance / _LEAST_CHANCE)
        return np.maximum(1 - missed * belief, 1e-3).astype(np.float16)


def outputs_by_side(plan: Settings, features: FittedFeatures) -> tuple[list[Output], list[Output]]:
    """Returns the user's features, and the item's, which start with its id."""
    histories = features.spec.histories
    assert histories
    own, sides = {each.name for each in features.spec.own_features}, (list[Output](), list[Output]())
    for output in (each for each in features.outputs if (each.of or each.name) in own):
        columns = features.columns_of(output.of or output.name)
        is_its = [all(find_name(name, [str(side)]) for name in columns) for side in (plan.user, plan.item)]
        if not any(is_its):
            raise JobError(
                f"{output.name!r} is made from {', '.join(sorted(columns))}, but each feature of "
                "a retrieval model comes from the user alone or from the item alone"
            )
        sides[is_its[1]].append(output)
    if growing := [each.name for each in sides[1] if each.role == "ids" and not each.rows]:
        raise JobError(
            f"{growing[0]!r} is an item's feature, so its table cannot grow; give it `rows` or a vocabulary"
        )
    return sides[0], sorted(sides[1], key=lambda each: each.name != histories.item)


def catalogue(features: FittedFeatures, outputs: list[Output], on_sequences: bool) -> Catalogue:
    """Declares the catalogue in the default program. `outputs` are the item's features."""
    histories, items, (own, *sides) = features.spec.histories, Items.of(features), outputs
    assert histories
    ids = items.first + np.arange(len(items.names))
    arrays = attribute_arrays(features, sides, items.names, {}) if sides else {}
    arrays[OWN_ROWS] = np.where(items.is_new, 0, ids)[:, None]

    @functools.cache
    def constant(name: str) -> sg.Variable:
        value = ArrayData.of(np.pad(arrays[name], [(items.first, 0), (0, 0)]))
        return default_main_program().append("constant", (), [name], value=value)[0]

    def of_items(name: str, ids: sg.Variable) -> sg.Variable:
        """Unlike `gather`, this doesn't fix the number of items, which another catalogue changes."""
        return apply("take", constant(name), ids.reshape(ids.shape[:-1]), axis=0)

    @functools.cache
    def keeps_ids() -> sg.Variable:
        """Hides some items' ids for a step, so that attributes alone learn to place an item."""
        is_kept = sg.nn.sample_ids(_DRAWS, _DRAWS)[0] >= round(_IDS_HIDDEN * _DRAWS)
        return apply("in_training", is_kept.astype("float32"), sg.constant(np.ones((_DRAWS, 1), np.float32)))

    def features_of(ids: sg.Variable) -> tuple[list[Field], list[sg.Variable]]:
        fields = [Field(ids, own.rows, str(own.table), dim=own.dim, first_known=own.first_known)]
        if sides:
            rows = of_items(OWN_ROWS, ids)
            is_known = (rows > 0).astype("float32") * sg.gather(keeps_ids(), ids % _DRAWS)
            fields = [replace(fields[0], ids=rows, weights=is_known)]
        for each in (each for each in sides if each.role == "ids"):
            name = ITEMS + each.name
            weights = sg.unsqueeze(of_items(name + WEIGHTS, ids), 2) if name + WEIGHTS in arrays else None
            fields.append(Field(of_items(name, ids), each.rows, str(each.table), weights, dim=each.dim))
        return fields, [of_items(ITEMS + each.name, ids) for each in sides if each.role == "dense"]

    history, item = sg.data(histories.name, [-1, 1], "int64", 1), sg.data(own.name, [-1, 1], "int64")
    targets, after = item, None
    if on_sequences:
        targets = sg.data(targets_name(own.name), [-1, 1], "int64", 1)
        after = sg.data(places_name(own.name), [-1, 1], "int64", 1, aligned_with=targets)
    # A new item has had no chance of an event, so it is no negative.
    is_rival = ~items.is_new if sides else slice(None)
    return Catalogue(
        ids[is_rival],
        items.counts[is_rival],
        history,
        histories.length,
        item,
        targets,
        after,
        features_of,
        bool(features.spec.time),
        np.pad(items.exposures, (items.first, 0), constant_values=1),
    )
