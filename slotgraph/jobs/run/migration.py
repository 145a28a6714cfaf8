"""Brings the checkpoints of runs that stored no plan to today's form."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from slotgraph.executor.data.features.spec import Label
from slotgraph.graph.ir import Graph
from slotgraph.jobs.settings.schema import Settings

# Those runs stored these with their defaults filled in, so nothing says what the user wrote of them.
_FILLED_IN = {"optimizer", "table_optimizer", "schedule", "rate_growth", "rate_fields", "shuffle_buffer"}
_KINDS = {"binary": "probability", "number": "number", "class": "classes"}


def _signature(model: str, labels: Sequence[Label], graph: Graph) -> list[Any]:
    """Finds the outputs in the program of a model that those releases bundled."""
    used = {name for op in graph.ops for name in op.inputs}
    unused = [op.output for op in graph.ops if len(op.outputs) == 1 and op.output not in used]
    unused = [name for name in unused if graph.types[name].batched]
    names, kinds = [each.name for each in labels], ["rank"] * max(len(labels), 1)
    feeds = [op.output for op in graph.of_kind("feed")]
    negatives = {name: f"{name}_negative" for name in feeds if f"{name}_negative" in feeds[-1:]}
    if model in ("two-tower", "sasrec"):
        names, scores, sides = ["score"], unused[-1:], ["user", "item"]
    elif model.startswith("simnet"):
        scores, sides = ["sum_2"], ["query", "title"]
    elif model == "knrm":
        scores, sides = [graph.of_kind("subtract")[-1].inputs[1]], []
    elif model == "esmm":
        click, given_click = graph.producers[unused[-1]].inputs
        names, kinds = [*names, f"{names[1]}_given_{names[0]}"], ["probability"] * 3
        scores, sides, negatives = [click, unused[-1], given_click], [], {}
    elif pairwise := graph.of_kind("in_batch_pairwise"):
        scores, sides, negatives = [op.inputs[0] for op in pairwise], [], {}
    else:
        scores, sides, negatives = unused[-len(labels) :], [], {}
        kinds = [_KINDS[each.kind] for each in labels]
    towers = graph.producers[graph.producers[scores[0]].inputs[0]].inputs if sides else ()
    return [list(zip(names, kinds, scores, strict=True)), dict(zip(sides, towers, strict=True)), negatives]


def migrated(state: Mapping[str, Any], labels: Sequence[Label], graph: Graph) -> dict[str, Any]:
    """Returns the record of a run, from the loop's state that release 0.1 or an earlier one stored."""
    chosen, values = state.get("chosen", {}), state.get("resolved", state["settings"]) | state.get("job", {})
    given = {
        key: {"name": value["name"]} if key in ("model", "loss") else value
        for key, value in state["settings"].items()
        if key not in {*chosen, *_FILLED_IN} and value != Settings.model_fields[key].default
    }
    values = {"train": [each[0] for each in state["files"]], "epochs": chosen.get("epochs", 1)} | values
    plan = {"values": values, "given": given, "reasons": dict.fromkeys(chosen, "chosen from the data")}
    signature = None
    with contextlib.suppress(LookupError, ValueError):  # a user's own model, which is built again anyway
        signature = _signature(given["model"]["name"], labels, graph)
    return {"plan": plan, "signature": signature, "pace": state["pace"], "class_shares": {}, "side_files": []}
