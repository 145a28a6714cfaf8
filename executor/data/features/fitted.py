"""Defines fitted features: a spec with the vocabularies and statistics that turn raw rows into inputs."""

import copy
import hashlib
import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np

from slotgraph.executor.data.columns import Block, Column, Ragged, values_of
from slotgraph.executor.data.events.counters import CounterState, columns_of_feed
from slotgraph.executor.data.events.histories import Events, extended, times_of
from slotgraph.executor.data.features.joins import SideTable, state_name
from slotgraph.executor.data.features.log_spec import COUNTERS, HIDDEN, USER_KEY
from slotgraph.executor.data.features.plan.compiled import FeaturePlan
from slotgraph.executor.data.features.plan.encoders import (
    FeatureEncoder,
    Scaling,
    Vocabulary,
    boundaries_of,
    make_encoder,
    needs_fitting,
    table_of,
)
from slotgraph.executor.data.features.plan.reference import LARGEST_INPUT, TOO_LARGE, Extractor
from slotgraph.executor.data.features.spec import (
    VERSION,
    FeatureSpec,
    IdFeature,
    Label,
    Numeric,
    Sequence,
)
from slotgraph.executor.data.python.feeds import columns_by_name, name_of
from slotgraph.executor.data.rows import RawRows, find_name
from slotgraph.graph.errors import DataError, StorageError
from slotgraph.graph.types import BATCH, TensorType

# Before a table's name, the state that says how many of its keys training knows. The rest are stand-ins.
TRAINED = "@trained/"


@dataclass(frozen=True)
class Output:
    """A column of the blocks that the features give."""

    name: str
    role: Literal[
        "ids", "position", "dense", "counters", "id_weights", "label", "sample_weight", "group", "example_id"
    ]
    type: TensorType | None  # None for example ids, which are text
    rows: int | None = None  # for ids, the size of their table; None if they are any 64-bit ids
    table: str | None = None  # ids with the same one share a vocabulary
    of: str | None = None  # for id_weights, the ids that they weight
    ordered: bool = False  # for ids: whether they are buckets, which rise from 1
    moments: tuple[float, float] | None = None  # for a label that is a number, its mean and deviation
    dim: int | None = None  # for ids, the width of their embeddings, if not the model's
    classes: tuple[Any, ...] = ()  # for a class label, its classes; the column holds their indices
    first_known: int | None = None  # for ids in a vocabulary, the id of the most frequent value
    stand_ins: int = 0  # for ids, how many of the table's last rows training leaves as they are


def fitted_extractor(spec: FeatureSpec, states: Mapping[str, np.ndarray]) -> Extractor:
    """Returns a spec's extractor. `states` must hold the side tables and the crossed numbers' boundaries."""
    for join in spec.joins or ():
        if state_name(join) not in states:
            raise DataError(
                f"the table that is joined by {join.name!r} has to be read first, with fit_features()"
            )
    tables = {join.name: SideTable.from_state(join, states[state_name(join)]) for join in spec.joins or ()}
    boundaries = {
        each.name: boundaries_of(each, states.get(each.name), spec.version) for each in crossed_numbers(spec)
    }
    return Extractor(spec, tables=tables, boundaries=boundaries)


def crossed_numbers(spec: FeatureSpec) -> list[Numeric]:
    parts = {part.name: part for feature in spec.features for part in spec.parts_of(feature)}
    return [part for part in parts.values() if isinstance(part, Numeric)]


class FittedFeatures:
    """A feature spec with its fitted encoders, which turns raw rows into a model's feeds."""

    def __init__(self, spec: FeatureSpec, states: Mapping[str, np.ndarray]) -> None:
        """Builds the encoders. `states` has an array for each fitted table and for each side table."""
        self.spec = spec
        self._states = dict(states)
        self._encoders: dict[str, FeatureEncoder] = {}
        for feature in spec.features:
            table = table_of(feature)
            if table not in states and needs_fitting(feature):
                raise DataError(f"feature {feature.name!r} has to be fitted first, with fit_features()")
            if table not in self._encoders:
                self._encoders[table] = make_encoder(feature, states.get(table), spec.version)
        self._training_vocabularies: dict[str, Vocabulary] = {}  # made when needed, and shared with copies
        self.extractor = fitted_extractor(spec, states)
        self._live_events: Callable[[Block], Mapping[str, Column]] | None = None

    def __repr__(self) -> str:
        return f"FittedFeatures({self.spec.outline})"

    def _reading(self, **changes: Any) -> Self:
        other = copy.copy(self)
        other.extractor = replace(self.extractor, **changes)
        other._live_events = None  # they are read by this plan's fields
        for cached in ("plan", "outputs", "_by_output"):
            vars(other).pop(cached, None)
        return other

    def for_prediction(self, *, labels: bool = False) -> Self:
        """Returns a copy for prediction, in which training-only features take their fixed values.

        With `labels`, it is for evaluation: it reads labels, weights, groups, and those features as logged.
        """
        return self._reading(training=False, labelled=labels)

    def within(self, period: tuple[float, float] | None) -> Self:
        """Returns a copy that reads only the examples in `period`, which is [start, end) in seconds."""
        return self._reading(period=period)

    def observing(self, *, checks_labels: bool = False) -> Self:
        """Returns a copy that reads a log's rows as events, with their labels where they have any."""
        features = [each for each in self.spec.features if each.name != self.history_name]
        return self.respecified(features=features)._reading(observes=True, checks_labels=checks_labels)

    def with_live_events(self, read: Callable[[Block], Mapping[str, Column]]) -> Self:
        """Returns a copy whose rows get their counters and histories from `read`, not the stored state."""
        other = copy.copy(self)
        other._live_events = read
        return other

    def lacking(self, columns: Collection[str]) -> Self:
        """Returns a copy for which these columns are all missing values if they are not there."""
        return self._reading(may_lack=tuple(columns))

    @property
    def history_name(self) -> str | None:
        return self.spec.histories.name if self.spec.histories else None

    def segmented(self, column: str) -> Self:
        """Returns a copy whose blocks hold this column's text under SEGMENT, in place of example ids."""
        return self._reading(segment=column)

    @property
    def states(self) -> dict[str, np.ndarray]:
        return dict(self._states)

    def with_states(self, states: Mapping[str, np.ndarray]) -> "FittedFeatures":
        return FittedFeatures(self.spec, self._states | dict(states))

    def _stand_ins(self, table: str) -> int:
        trained = self._states.get(TRAINED + table)
        return 0 if trained is None else len(self._states[table]) - int(trained[0])

    def _encoder(self, table: str) -> FeatureEncoder:
        """Returns a table's encoder. For training, the stand-ins are left out of a vocabulary.

        A training row is among the occurrences that put its value in the vocabulary, and a later row is not.
        So only with one more required are the unknown values of the two alike.
        """
        encoder = self._encoders[table]
        if not (self.extractor.training and (count := self._stand_ins(table))):
            return encoder
        if table not in self._training_vocabularies:
            assert isinstance(encoder, Vocabulary)
            self._training_vocabularies[table] = Vocabulary(
                self._states[table][:-count], encoder.unknown_rows
            )
        return self._training_vocabularies[table]

    @cached_property
    def _by_output(self) -> dict[str, FeatureEncoder]:
        encoders = {each.name: self._encoder(table_of(each)) for each in self.spec.features}
        logged = (each for each in self.spec.features if isinstance(each, Sequence) and each.log_weights)
        return encoders | {str(each.weights_name): Scaling(True, None) for each in logged}

    @cached_property
    def plan(self) -> FeaturePlan:
        return FeaturePlan(self, self._by_output)

    def only(self, names: Collection[str], *, ids: bool = True) -> Self:
        """Returns a copy with only these features and no labels. `ids` keeps the examples' ids."""
        counters = self.spec.counters if COUNTERS in names else None
        histories = self.spec.histories if self.history_name in names else None
        parts = (self.spec.parts_of(each) for each in self.spec.features if each.name in names)
        names = {*names, *(part.name for own in parts for part in own)}
        names |= {*(counters.inputs if counters else ()), *([USER_KEY] if histories else ())}
        features = [each for each in self.spec.features if each.name in names]
        left: dict[str, Any] = {
            "labels": [],
            "weight": None,
            "group": None,
            "position": self.spec.position if self.spec.position in names else None,
            "id": self.spec.id if ids else None,
        }
        other = self.respecified(features=features, histories=histories, counters=counters, **left)
        tables = {*map(table_of, features), *map(state_name, self.spec.joins or ())}
        tables |= {TRAINED + table for table in tables}
        tables |= set(self.events.to_states() if histories and self.events else ())
        tables |= {name for name in self._states if counters and name.startswith(COUNTERS)}
        other._states = {table: state for table, state in self._states.items() if table in tables}
        return other

    def respecified(self, named: Mapping[str, str] | None = None, **changes: Any) -> Self:
        """Returns a copy with changes to the spec that need no fitting. It shares the vocabularies."""
        spec = self.spec.model_copy(update=changes)
        other = self._reading(spec=spec, named=named or {})
        new = (each for each in spec.features if table_of(each) not in self._encoders)
        other.spec = spec
        other._encoders = self._encoders | {
            table_of(each): make_encoder(each, None, spec.version) for each in new
        }
        for derived in ("digest", "events", "counter_state"):
            vars(other).pop(derived, None)
        return other

    @cached_property
    def events(self) -> Events | None:
        """Returns each user's latest events in training, which supply the history if a row has none."""
        return Events.from_states(self._states) if self.spec.histories else None

    @cached_property
    def counter_state(self) -> CounterState | None:
        """Returns the counters as training left them. Copy it before adding events."""
        return CounterState(self.spec.counters, self._states) if self.spec.counters else None

    @property
    def watermark(self) -> float:
        """The time of the latest event in the stored counters or histories, in seconds."""
        if self.counter_state:
            return self.counter_state.watermark
        return float(self.events.times.real.max(initial=-np.inf)) if self.events else -np.inf

    def columns_of(self, name: str) -> set[str]:
        """Returns the raw columns that a feature is made from, through any joins and crosses."""
        return set(self.only([name], ids=False).extractor.request().columns)

    def _moments(self, label: Label) -> tuple[float, float] | None:
        if label.kind != "number":
            return None
        mean, deviation = np.ravel(self._states.get(label.name, (0.0, 1.0))).tolist()
        return mean, deviation

    @cached_property
    def outputs(self) -> list[Output]:
        spec, outputs = self.spec, []
        for feature in spec.features:
            if feature.name == USER_KEY or feature.name.startswith(HIDDEN):
                continue
            name, encoder = feature.name, self._encoders[table_of(feature)]
            if isinstance(feature, Numeric) and feature.buckets is None:
                outputs.append(Output(name, "dense", TensorType((BATCH, feature.width))))
                continue
            type = TensorType((BATCH, 1), encoder.dtype, name if spec.is_ragged(feature) else None)
            ordered = isinstance(feature, Numeric)
            first = 1 + encoder.unknown_rows if isinstance(encoder, Vocabulary) else None
            outputs.append(
                Output(
                    name,
                    "position" if name == spec.position else "ids",
                    type,
                    encoder.rows,
                    table_of(feature),
                    ordered=ordered,
                    dim=feature.dim,
                    first_known=first,
                    stand_ins=self._stand_ins(table_of(feature)),
                )
            )
            if isinstance(feature, Sequence) and feature.weights_name:
                outputs.append(
                    Output(feature.weights_name, "id_weights", type.with_dtype("float32"), of=name)
                )
        if spec.counters:
            outputs.append(
                Output(COUNTERS, "counters", TensorType((BATCH, len(columns_of_feed(spec.counters)))))
            )
        if self.extractor.labelled:
            number = TensorType((BATCH, 1))
            outputs += [
                Output(
                    label.name,
                    "label",
                    number,
                    moments=self._moments(label),
                    classes=tuple(label.classes or ()),
                )
                for label in spec.labels
            ]
            if spec.weight:
                outputs.append(Output(spec.weight, "sample_weight", number))
            if spec.group_name:
                outputs.append(Output(spec.group_name, "group", number.with_dtype("uint64")))
        return outputs + [Output(name, "example_id", None) for name in self.extractor.texts]

    def transform(self, table: Any) -> Block:
        """Encodes a data frame, an Arrow table, a dict of columns or a list of dicts. A bad row raises.

        Each row gets its counters and its history from the stored state alone, as of its own time.
        """
        name = self.history_name
        if self.extractor.observes or not self.spec.reads_events:
            return self.plan.transform(table)
        if name and not isinstance(table, list | tuple):
            table = columns_by_name(table)
            if not find_name(name, map(name_of, table)):
                table = {**table, name: [None] * max(map(len, table.values()), default=0)}
        block = self.plan.transform(table)
        columns = dict(block.columns)
        if self._live_events:
            return replace(block, columns=columns | dict(self._live_events(block)))
        if self.counter_state:
            columns[COUNTERS] = self.counter_state.served(block)
        if name and self.events and self.spec.histories:
            given, users = columns[name], values_of(columns[USER_KEY]).ravel()
            assert isinstance(given, Ragged)
            span = self.events.before(users, times_of(block), self.spec.histories.delay)
            columns[name] = extended(span.of(self.events.items), given, self.spec.histories.length)
        return replace(block, columns=columns)

    def encode(self, rows: RawRows) -> Block:
        """Encodes raw rows in Python, as the reference for the plan. Refused rows are left out."""
        return self.encode_extracted(self.extractor(rows), rows)

    def encode_extracted(self, block: Block, rows: RawRows) -> Block:
        columns = dict(block.columns)
        for name, encoder in self._by_output.items():
            values = encoder(values_of(column := columns[name]))
            columns[name] = Ragged(values, column.offsets) if isinstance(column, Ragged) else values
        return self._within_range(Block(columns, block.size, block.origin), rows)

    def _within_range(self, block: Block, rows: RawRows) -> Block:
        """Refuses and drops the rows whose numbers are too large once they have been encoded."""
        for feature in (feature for feature in self.spec.features if isinstance(feature, Numeric)):
            values = values_of(block.columns[feature.name])
            if values.dtype.kind == "f" and (large := (np.abs(values) > LARGEST_INPUT).any(1)).any():
                first = values[large][0]
                odd = (
                    f": '{first[np.isinf(first)][0]}' is not a finite number; only `buckets` can place it"
                    if np.isinf(first).any()
                    else f" {TOO_LARGE}"
                )
                rows.refuse(np.flatnonzero(~rows.refused)[large], rows.describe(feature.source) + odd)
                block = block.take(np.flatnonzero(~large))
        return block

    def boundaries(self, name: str) -> np.ndarray:
        """Returns the bucket boundaries of a numeric feature."""
        return np.array(self._encoders[name].encoding.numbers)

    def table_rows(self, table: str, keys: np.ndarray) -> np.ndarray:
        """Returns the ids that a table's features give for these keys."""
        return self._encoders[table](keys[:, None]).ravel()

    def count_unseen(self, block: Block) -> tuple[int, int]:
        """Counts a transformed block's out-of-vocabulary values, and all its values that were looked up."""
        unseen = total = 0
        for feature in self.spec.features:
            encoder = self._encoders[table_of(feature)]
            if isinstance(encoder, Vocabulary):
                ids = values_of(block.columns[feature.name])
                present = np.count_nonzero(ids)
                unseen += int(present - np.count_nonzero(ids > encoder.unknown_rows))
                total += int(present)
        return unseen, total

    def continuing(self, earlier: "FittedFeatures") -> tuple["FittedFeatures", set[str]]:
        """Carries an earlier fit over to these features, for every table that is declared alike in both.

        Returns the new features and the names of those tables. A vocabulary keeps its rows and gains the new
        values after them. Buckets and moments don't change.
        """
        before = {table_of(feature): feature for feature in earlier.spec.features}
        states, kept = dict(self._states), set()
        for table, feature in {table_of(feature): feature for feature in self.spec.features}.items():
            old = before.get(table)
            if isinstance(feature, IdFeature) and isinstance(old, IdFeature):
                alike = all(
                    getattr(feature, key) == getattr(old, key) for key in ("encoding", "rows", "unknown_rows")
                )
            else:
                alike = feature == old
            if alike:
                kept.add(table)
            if alike and table in states:
                known, new = earlier._states[table], states[table]
                if isinstance(feature, IdFeature):
                    room = None if feature.max_size is None else max(feature.max_size - len(known), 0)
                    added = np.flatnonzero(~np.isin(new, known))[:room]
                    if (trained := states.get(TRAINED + table)) is not None:
                        states[TRAINED + table] = len(known) + added.searchsorted(trained)
                    known = np.append(known, new[added])
                states[table] = known
        for label in self.spec.labels:
            if label.kind == "number" and label in earlier.spec.labels and label.name in earlier._states:
                states[label.name] = earlier._states[label.name]
        return FittedFeatures(self.spec, states), kept

    def to_state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Returns JSON data and arrays to store. Empty arrays, such as an empty vocabulary, are left out."""
        arrays = {
            f"table_{number}": state for number, state in enumerate(self._states.values()) if state.size
        }
        spec = self.spec.to_json()
        return {"version": spec.pop("version"), "spec": spec, "tables": self._tables}, arrays

    @property
    def _tables(self) -> list[dict[str, Any]]:
        return [
            {"name": name, "dtype": a.dtype.name, "shape": list(a.shape)} for name, a in self._states.items()
        ]

    @classmethod
    def from_state(cls, document: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Self:
        if (found := document.get("version")) not in range(1, VERSION + 1):
            raise StorageError(
                f"the stored features have version {found}; this slotgraph reads 1 to {VERSION}"
            )
        try:
            states = {}
            for number, table in enumerate(document["tables"]):
                shape, dtype = tuple(table["shape"]), np.dtype(table["dtype"])
                state = np.empty(shape, dtype) if 0 in shape else np.asarray(arrays[f"table_{number}"])
                if (state.shape, state.dtype) != (shape, dtype):
                    raise ValueError(f"the array of {table['name']!r} is not {dtype}{list(shape)}")
                states[table["name"]] = state
            return cls(FeatureSpec.of({**document["spec"], "version": found}), states)
        except (KeyError, TypeError, ValueError) as error:
            what = f"{error} is missing" if isinstance(error, KeyError) else error
            raise StorageError(f"the stored features are damaged: {what}") from None

    @cached_property
    def digest(self) -> str:
        """Returns a hash of the spec and of everything fitted."""
        document, arrays = self.to_state()
        digest = hashlib.sha256(json.dumps(document, sort_keys=True).encode())
        for array in arrays.values():
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()[:16]
