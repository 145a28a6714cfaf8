"""Stores fitted features with a program that was built by hand."""

from collections.abc import Sequence
from typing import Any

from slotgraph.executor.checkpoint.extras import Extras
from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.graph.errors import ProgramError, suggestion
from slotgraph.graph.ir import Graph


def _check_feeds(graph: Graph, feeds: Sequence[str], features: FittedFeatures) -> None:
    outputs = {output.name: output for output in features.for_prediction().outputs}
    for name in feeds:
        if name not in outputs or (given := outputs[name].type) is None:
            raise ProgramError(f"the features give no {name!r} at prediction{suggestion(name, outputs)}")
        own = graph.types[name]
        if (own.item_size, own.sequence is None) != (given.item_size, given.sequence is None):
            raise ProgramError(f"the features give {name!r} as {given}, but the program takes {own}")
    for table, ids in (op.inputs for op in graph.of_kind("embedding")):
        if (
            ids in feeds
            and not graph.types[table].keyed
            and (outputs[ids].rows or 0) > graph.types[table].shape[0]
        ):
            raise ProgramError(
                f"the features give {ids!r} {outputs[ids].rows:,} rows, but {table!r} has "
                f"{graph.types[table].shape[0]:,}; give the features that it was trained with"
            )


def _described(graph: Graph, fetches: Sequence[str], features: FittedFeatures) -> list[dict[str, Any]]:
    """Describes the outputs for the manifest.

    If there is one label, the first output of the right width is marked as its score, so that it can be
    evaluated.
    """
    outputs = [{"name": name, "kind": "vector"} for name in fetches]
    for label in features.spec.labels if len(features.spec.labels) == 1 else ():
        shape = (-1, len(label.classes or [None]))
        for output in [each for each in outputs if graph.types[each["name"]].shape == shape][:1]:
            is_chance = graph.producers[output["name"]].kind == "sigmoid"
            kinds = {"number": "number", "class": "classes", "binary": "probability" if is_chance else "rank"}
            output |= {"kind": kinds[label.kind], "label": label.name}
    return outputs


def extras_with(
    features: FittedFeatures, graph: Graph, feeds: Sequence[str], fetches: Sequence[str]
) -> Extras:
    if not isinstance(features, FittedFeatures):
        raise ProgramError(f"`features` are what fit_features() gives, not a {type(features).__name__}")
    _check_feeds(graph, feeds, features)
    extras = Extras({"outputs": _described(graph, fetches, features)})
    extras.add_features(features)
    return extras
