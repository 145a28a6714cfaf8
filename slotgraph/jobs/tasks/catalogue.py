"""A retrieval model's catalogue, in which the items' side features are constants of the program."""

import functools

import numpy as np

from slotgraph.executor.data.columns import Column, Ragged, values_of
from slotgraph.executor.data.events.catalogue import Items
from slotgraph.executor.data.events.event_log import places_name, targets_name
from slotgraph.executor.data.features.fitted import FittedFeatures, Output
from slotgraph.executor.data.rows import find_name
from slotgraph.graph import builder as sg
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.settings.schema import Settings
from slotgraph.models.inputs import Catalogue, Field

_LONGEST_LIST = 32  # of an item's feature. Its first values are kept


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


def _padded(column: Column) -> np.ndarray:
    if not isinstance(column, Ragged):
        return column
    places = np.arange(np.clip(column.lengths.max(), 2, _LONGEST_LIST))
    values = np.append(column.values, 0).astype(column.values.dtype)
    return values[np.where(places < column.lengths[:, None], column.offsets[:-1, None] + places, -1)]


def catalogue(features: FittedFeatures, outputs: list[Output], on_sequences: bool) -> Catalogue:
    """Declares the catalogue in the default program. `outputs` are the item's features."""
    histories, items, (own, *sides) = features.spec.histories, Items.of(features), outputs
    assert histories
    read = features.only([each.of or each.name for each in outputs], ids=False)
    columns = dict(read.transform(dict.fromkeys(features.columns_of(own.name), items.names.tolist())).columns)
    for name in (each.name for each in sides if each.role == "ids"):
        if isinstance(lists := columns[name], Ragged):
            given = next((columns[each.name] for each in sides if each.of == name), None)
            # A list's vectors are averaged, so that a long one doesn't drown the item's own.
            weights = 1 / lists.lengths.repeat(lists.lengths) if given is None else values_of(given)
            columns[f"{name}@weights"] = Ragged(weights.astype(np.float32), lists.offsets)

    @functools.cache
    def by_id(name: str) -> sg.Variable:
        return sg.constant(np.pad(_padded(columns[name]), [(items.first, 0), (0, 0)]))

    def features_of(ids: sg.Variable) -> tuple[list[Field], list[sg.Variable]]:
        fields = [Field(ids, own.rows, str(own.table), dim=own.dim, first_known=own.first_known)]
        for each in (each for each in sides if each.role == "ids"):
            is_list = f"{each.name}@weights" in columns
            weights = sg.unsqueeze(sg.gather(by_id(f"{each.name}@weights"), ids), 2) if is_list else None
            fields.append(
                Field(sg.gather(by_id(each.name), ids), each.rows, str(each.table), weights, dim=each.dim)
            )
        return fields, [sg.gather(by_id(each.name), ids) for each in sides if each.role == "dense"]

    history, item = sg.data(histories.name, [-1, 1], "int64", 1), sg.data(own.name, [-1, 1], "int64")
    targets, after = item, None
    if on_sequences:
        targets = sg.data(targets_name(own.name), [-1, 1], "int64", 1)
        after = sg.data(places_name(own.name), [-1, 1], "int64", 1, aligned_with=targets)
    ids = items.first + np.arange(len(items.names))
    return Catalogue(ids, items.counts, history, histories.length, item, targets, after, features_of)
