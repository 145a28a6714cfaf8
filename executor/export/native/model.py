"""Describes a whole artifact to the native scorer: its tables, program, features, counters and histories."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from slotgraph.executor.data.events.catalogue import first_item_id
from slotgraph.executor.data.events.event_log import EVENT_ID, ITEM_KEY, event_features
from slotgraph.executor.data.events.histories import Events
from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.executor.data.features.log_spec import (
    COUNTERS,
    HIDDEN_KEY,
    HIDDEN_PRESENCE,
    HIDDEN_VALUE,
    USER_KEY,
)
from slotgraph.executor.data.features.plan.reference import KNOWN_LABEL, NANOSECONDS, TIME
from slotgraph.executor.data.features.plan.times import ORDER
from slotgraph.executor.export.artifact import Artifact
from slotgraph.executor.export.native.arrays import type_code
from slotgraph.executor.export.native.program import describe_program, describe_table
from slotgraph.executor.tables.rows import ArrayRows, read_all
from slotgraph.graph.passes.shared_rows import read_shared_rows

# The native core's ColumnNames::Need.
_IGNORED, _OPTIONAL, _OMISSIBLE, _NEEDED = range(4)
_LARGEST_UTC_OFFSET = 14 * 3600


def _encoder(features: FittedFeatures, omissible: Collection[str | None]) -> dict[str, Any]:
    plan = features.plan
    request, columns = plan.extraction.request, plan.extraction.inputs
    needs = dict.fromkeys(request.optional, _OPTIONAL) | dict.fromkeys(request.columns, _NEEDED)
    needs |= {name: _OMISSIBLE for name in needs if name in omissible}
    return {
        "columns": columns,
        "needs": [needs.get(name, _IGNORED) for name in columns],
        "plan": plan.extraction.for_the_core,
        "encodings": plan.encodings,
        "fields": [field.name for field in plan.layout.fields],
        # A time is passed on as the bits of a float64.
        "types": [
            1 if each.dtype.kind == "T" else 2 if each.dtype == np.float64 else type_code(each.dtype)
            for each in plan.layout.fields
        ],
    }


def _histories(features: FittedFeatures, events: Events) -> dict[str, Any] | None:
    spec = features.spec
    if not (histories := spec.histories):
        return None
    return {
        "length": histories.length,
        "delay": histories.delay,
        "needs_positive": [each.kind for each in spec.labels[:1]] == ["binary"],
        "keeps_seen": histories.retrieves,
        "first_item": first_item_id(features) if histories.retrieves else -(2**63),
        "users": events.users,
        "times": events.times.real,
        "nanoseconds": events.times.imag,
        "items": events.items.astype(np.int64, copy=False),
    }


def _events(features: FittedFeatures) -> dict[str, Any]:
    spec, counters = features.spec, features.spec.counters
    events = features.events or Events(np.empty(0, np.uint64), np.empty(0), np.empty(0, np.int64))
    fields: dict[str, Any] = {"time": TIME, "nanoseconds": NANOSECONDS, "label": KNOWN_LABEL, "id": EVENT_ID}
    fields |= {"user": USER_KEY, "item": spec.histories and spec.histories.item, "item_key": ITEM_KEY}
    if counters:
        fields["keys"] = [[HIDDEN_KEY + name for name in each.key] for each in counters.keys]
        fields["compared"] = [HIDDEN_KEY + name for name in counters.compared]
        fields["averaged"] = [
            {"presence": HIDDEN_PRESENCE + name, "value": HIDDEN_VALUE + name} for name in counters.averaged
        ]
    is_order = not spec.time or spec.time.format == ORDER
    has_offset = spec.time and (spec.notations or {}).get(spec.time.column) == "offset_time"
    return {
        "fields": fields,
        "feed": COUNTERS if counters else "",
        "history": features.history_name or "",
        "histories": _histories(features, events),
        "has_binary_label": [each.kind for each in spec.labels[:1]] == ["binary"],
        # How far its times may be ahead of the clock's.
        "clock_lead": math.inf if is_order else 0 if has_offset else _LARGEST_UTC_OFFSET,
        "watermark": features.watermark,
        "delay": 0,
        "width": 0,
        **(features.counter_state.for_the_core() if features.counter_state else {}),
    }


def describe_features(features: FittedFeatures) -> dict[str, Any]:
    """Describes features that are for prediction, with their counters and histories."""
    spec = features.spec
    described = {"encoder": _encoder(features, [spec.id, features.history_name])}
    if spec.reads_events:
        labels = [each.source for each in spec.labels[:1]]
        described |= {"observer": _encoder(event_features(features), labels), "events": _events(features)}
    return described


def describe_ops(artifact: Artifact) -> dict[str, Any]:
    """Describes an artifact's program and its tables. It raises NotNative if only XLA can run the program."""
    tables = artifact.tables
    graph, shared = read_shared_rows(artifact.graph, lambda table, ids: tables[table].by_id(ids).decoded())
    arrays = artifact.arrays | {name: ArrayRows(rows) for name, rows in shared.items()}
    return {
        "program": describe_program(graph, artifact.output_names, lambda name: read_all(arrays[name])),
        "tables": [describe_table(op.output, tables[op.output]) for op in graph.of_kind("table")],
    }
