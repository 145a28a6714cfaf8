"""Extracts keys and numbers from raw rows, and checks them. This half of a feature needs no fitting.

This is the reference for the native core's extraction.cc.
"""

from collections.abc import Mapping
from collections.abc import Sequence as Many
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from slotgraph.executor.data import tokens
from slotgraph.executor.data.arrow_columns import NOT_TEXT
from slotgraph.executor.data.columns import Block, Column, Ragged, Slot, range_indices, values_of
from slotgraph.executor.data.features.joins import SideTable, match_name
from slotgraph.executor.data.features.log_spec import HIDDEN_VALUE, Join
from slotgraph.executor.data.features.plan.cells import MISSING_KEY, Cells, keys_of, text_of_scalar, to_numpy
from slotgraph.executor.data.features.plan.encoders import Buckets
from slotgraph.executor.data.features.plan.labels import read_label
from slotgraph.executor.data.features.plan.times import part_of
from slotgraph.executor.data.features.spec import (
    Categorical,
    Cross,
    Feature,
    FeatureSpec,
    IdFeature,
    Label,
    Numeric,
    Sequence,
    Text,
    Time,
    TimeColumn,
)
from slotgraph.executor.data.files import chunks
from slotgraph.executor.data.files.chunks import BadLines
from slotgraph.executor.data.formats.format import ReadOptions
from slotgraph.executor.data.rows import RawRows, Rules, find_name

# Models multiply their inputs with each other, and float32 ends at 3e38.
LARGEST_INPUT = 1e15
TOO_LARGE = (
    f"would reach the model as a value beyond {LARGEST_INPUT:g}, whose products overflow; scale it down"
)


TIME = "@time"  # the name of the examples' times, in seconds
NANOSECONDS = "@nanoseconds"  # as in `times.Moment`
SEGMENT = "@segment"
KNOWN_LABEL = "@label"  # the first label of an event, or NaN if it has none yet


def rules_of(spec: FeatureSpec) -> Rules:
    rules = Rules(spec.version, null_words=spec.null_words is not False, notations=spec.notations or {})
    return rules._replace(
        missing=tuple(keys_of(spec.missing or (), rules)),
        missing_numbers=tuple(keys_of(spec.missing or (), rules, by_value=True)),
    )


def missing_numbers(feature: Numeric, rules: Rules) -> tuple[int, ...]:
    """Returns the keys, by value, of everything that stands for a missing number in this feature."""
    return (*rules.missing_numbers, *keys_of(feature.missing or (), rules, by_value=True))


def stand_in_key(feature: Categorical, rules: Rules) -> list[int]:
    """Returns the key of the value that stands for a missing one, if the feature has one."""
    values = [] if feature.missing is None else [feature.missing]
    return keys_of(values, rules, feature.source, by_value=feature.encoding == "raw")


@dataclass(frozen=True)
class Extractor:
    """Reads the columns that a spec names from raw rows."""

    spec: FeatureSpec
    training: bool = True  # otherwise, training-only features take their fixed values, unless it is labelled
    labelled: bool = True  # whether labels, sample weights and groups are read
    tables: Mapping[str, SideTable] = field(default_factory=dict)  # by their joins' names
    boundaries: Mapping[str, np.ndarray] = field(default_factory=dict)  # of the numbers that are crossed
    period: tuple[float, float] | None = None  # of the examples that are wanted, in seconds
    observes: bool = False  # whether the rows are events too, whose labels later rows may see
    checks_labels: bool = False  # otherwise an event's bad label counts as none
    may_lack: tuple[str, ...] = ()  # columns that need not be there
    segment: str | None = None  # the column that metrics are broken down by
    named: Mapping[str, str] = field(default_factory=dict)  # further text outputs, with their columns

    @property
    def texts(self) -> dict[str, str]:
        """Returns the source column of each output that stays text."""
        if self.segment:
            return {SEGMENT: self.segment, **self.named}
        return {**({self.spec.id: self.spec.id} if self.spec.id else {}), **self.named}

    @cached_property
    def rules(self) -> Rules:
        return rules_of(self.spec)

    @cached_property
    def fixed(self) -> dict[str, str]:
        features = [] if self.training or self.labelled else self.spec.features
        return {f.source: text_of_scalar(f.at_prediction) for f in features if f.at_prediction is not None}

    @property
    def time(self) -> TimeColumn | None:
        """Returns the column of the examples' times, if they are read."""
        return self.spec.time if self.period or self.spec.reads_events else None

    @property
    def needs_time(self) -> bool:
        """Otherwise a row without a time is taken to be the latest."""
        return bool(self.period or self.spec.counters) and not (
            self.time and self.time.column in self.may_lack
        )

    @property
    def orders_events(self) -> bool:
        """Whether the times are read to the nanosecond."""
        return bool(self.spec.histories and self.spec.version > 2)

    @property
    def observed_label(self) -> Label | None:
        return next((each for each in self.spec.labels[:1] if self.observes and each.kind != "class"), None)

    @cached_property
    def _needs(self) -> tuple[list[str], list[Join], list[str]]:
        """Returns the columns that must be there, the joins, and the columns that are read if they are."""
        spec = self.spec
        names, optional = list[str](), list[str]()
        for feature in spec.features:
            is_outcome = feature.name.startswith(HIDDEN_VALUE)  # it may be known as late as the label
            (optional if is_outcome else names).extend(feature.sources)
        roles = [*(label.source for label in spec.labels), spec.weight, spec.group] if self.labelled else []
        names = [name for name in names if name not in self.fixed]
        names += filter(None, [*roles, *self.texts.values()])
        if self.time:
            (names if self.needs_time else optional).append(self.time.column)
        if self.observed_label:
            optional.append(self.observed_label.source)
        joins: list[Join] = []
        for join in reversed(spec.joins or ()):  # an earlier table may give a later one's key
            if given := set(join.columns or ()).intersection([*names, *optional]):
                names, optional = ([name for name in each if name not in given] for each in (names, optional))
                names += [key for key in join.keys if key not in self.fixed]
                names += [spec.time.column] if join.time and spec.time else []
                joins.insert(0, join)
        optional += [name for name in names if name in self.may_lack]
        names = [name for name in dict.fromkeys(names) if name not in self.may_lack]
        return names, joins, [name for name in dict.fromkeys(optional) if name not in names]

    @property
    def joins(self) -> list[Join]:
        """Returns the joins that supply a column that is read."""
        return self._needs[1]

    def request(self) -> ReadOptions:
        """Returns the `ReadOptions` that ask a format for the columns that are needed."""
        labels = () if self.labelled else tuple(dict.fromkeys(label.source for label in self.spec.labels))
        joined = (name for join in self.joins for name in join.columns or () if name not in self.fixed)
        optional = tuple(joined) if self.spec.version > 2 else ()  # a row's own values win over a table's
        return ReadOptions(
            tuple(self._needs[0]),
            optional=(*optional, *self._needs[2]),
            omissible=labels,
            scoring=not self.labelled,
        )

    @cached_property
    def _separators(self) -> dict[str, str]:
        """Returns the separator of each column that is read as lists."""
        return {
            name: feature.separator
            for feature in self.spec.features
            if isinstance(feature, Sequence) or (isinstance(feature, Numeric) and feature.width > 1)
            for name in feature.sources
        }

    def _prepare(self, rows: RawRows) -> dict[str, Column]:
        rows.rules = self.rules
        for name, value in self.fixed.items():
            rows.columns[name] = pa.repeat(value, rows.size)
        for name in self._needs[2]:
            if find_name(name, rows.columns) is None:
                rows.columns[name] = pa.repeat("", rows.size)
        return {
            match_name(each): self.tables[each.name].add_columns(
                each, rows, self._join_times(each, rows), self.fixed, self._separators
            )
            for each in self.joins
        }

    def _join_times(self, join: Join, rows: RawRows) -> np.ndarray | None:
        """A request without a time gets the latest row. In training that would leak, so it gets none."""
        if not (join.time and self.spec.time):
            return None
        seconds = Cells.of(rows, self.spec.time.column).single().seconds(self.spec.time.format)
        return np.where(np.isnan(seconds), -np.inf if self.training else np.inf, seconds)

    def check_labels(self, rows: RawRows) -> None:
        self._prepare(rows := replace(rows, columns=dict(rows.columns)))
        for label in self.spec.labels if self.labelled else ():
            read_label(label, rows)

    def __call__(self, rows: RawRows) -> Block:
        spec, columns = self.spec, self._prepare(rows)
        if self.labelled:
            columns |= {label.name: read_label(label, rows) for label in spec.labels}
            if spec.weight:
                columns[spec.weight] = _sample_weights(Cells.of(rows, spec.weight).single())
            if spec.group and spec.group_name:
                columns[spec.group_name] = _groups(Cells.of(rows, spec.group).single())
        for feature in spec.features:
            is_cross = isinstance(feature, Cross)
            columns |= {feature.name: self._cross(feature, rows)} if is_cross else _feature(feature, rows)
        for name, column in self.texts.items():
            if not self.labelled and find_name(column, rows.columns) is None:
                rows.columns[column] = pa.repeat("", rows.size)
            text = pc.ascii_trim_whitespace(Cells.of(rows, column).single().as_written())
            if name == spec.id:  # it is only printed, and never becomes a key
                text = pc.utf8_ltrim(text, NOT_TEXT)
            columns[name] = to_numpy(text).astype(np.dtypes.StringDType())
        if label := self.observed_label:
            labels = read_label(label, scratch := replace(rows, bad=BadLines()))
            if self.checks_labels:
                cells = Cells.of(rows, label.source).single()
                cells.refuse(
                    scratch.refused & (cells.try_keys(by_value=True)[1] != tokens.MISSING), "is not a label"
                )
            columns[KNOWN_LABEL] = np.where(scratch.refused[:, None], np.float32("nan"), labels)
        if time := self.time:
            cells = Cells.of(rows, time.column).single()
            columns[TIME] = (seconds := cells.seconds(time.format))[:, None]
            if self.needs_time:
                cells.refuse(np.isnan(seconds) & (cells.try_numbers()[1] == tokens.MISSING), "is not a time")
            if self.orders_events:
                nanoseconds = cells.moments(time.format, lambda moment: float(moment.nanoseconds))
                columns[NANOSECONDS] = nanoseconds[:, None]
        return rows.block(columns)

    def _cross(self, cross: Feature, rows: RawRows) -> Column:
        """Hashes every combination of a cross's parts' values, with the first part changing slowest."""
        parts: list[Column] = [_single(rows, name).keys() for name in cross.sources]
        for part in self.spec.parts_of(cross):
            column = _feature(part, rows)[part.name]
            is_number = isinstance(part, Numeric)
            parts.append(
                Buckets(self.boundaries[part.name])(values_of(column)).view(np.uint64)
                if is_number
                else column
            )
        keys, lengths = np.zeros(rows.size, np.uint64), np.ones(rows.size, np.int64)
        for column in parts:
            each = column if isinstance(column, Ragged) else Ragged(column, np.arange(rows.size + 1))
            counts, limit = each.lengths, chunks.MAX_EXAMPLE_VALUES
            if (too_many := lengths * counts > limit).any():
                rows.refuse(
                    np.flatnonzero(too_many),
                    f"{cross.name!r} has over {limit:,} combinations, the limit in an example",
                )
                counts = counts * ~too_many
            others = range_indices(each.offsets[:-1].repeat(lengths), counts.repeat(lengths))
            keys = (
                tokens.mix(keys + np.uint64(1)).repeat(counts.repeat(lengths)) ^ each.values.ravel()[others]
            )
            lengths = lengths * counts
        keys = tokens.mix(keys)[:, None]
        return Ragged.from_lengths(keys, lengths) if self.spec.is_ragged(cross) else keys


def _single(rows: RawRows, name: str) -> Cells:
    return Cells.of(rows, name).single().without_missing()


def _sample_weights(cells: Cells) -> np.ndarray:
    weights = cells.numbers()
    cells.refuse(~(weights >= 0), "is not a sample weight: a number from 0 up")
    return weights[:, None]


def _groups(cells: Cells) -> np.ndarray:
    keys = cells.keys()
    cells.refuse(keys == MISSING_KEY, "names no group")
    return keys[:, None]


def _feature(feature: Feature, rows: RawRows) -> dict[str, Column]:
    match feature:
        case Numeric():
            return {feature.name: _numbers(feature, rows)}
        case Categorical():
            return {feature.name: _category(feature, rows)[:, None]}
        case Time():
            cells = _single(rows, feature.source)
            seconds = cells.seconds(feature.format, feature.timezone)
            if not feature.timezone:
                cells.refuse_other_clocks(feature.format)
            distinct, places = np.unique(np.floor(seconds), return_inverse=True)
            parts = [
                MISSING_KEY if np.isnan(each) else part_of(each, feature.part) for each in distinct.tolist()
            ]
            return {feature.name: np.array(parts, np.uint64)[places, None]}
        case Text():
            cells = Cells.of(rows, feature.source).without_missing().words()
            as_words = replace(rows, rules=rows.rules._replace(null_words=False, notations={}))
            keys = replace(cells, rows=as_words).try_keys()[0]
            kept, lengths = _kept(cells, None, feature.max_length, from_end=False)
            # Before version 3, the words "null" and "nan" in a sentence are one word.
            keys[keys == MISSING_KEY] = tokens.hash_text(b"null")
            return {feature.name: Ragged.from_lengths(keys[kept, None], lengths)}
    assert isinstance(feature, Sequence)
    return _sequence(feature, rows)


def _keys(feature: IdFeature, cells: Cells) -> np.ndarray:
    keys = cells.keys(ids_only=feature.encoding == "raw")
    if feature.encoding == "raw" and feature.rows:
        cells.refuse(
            (keys >= feature.rows) & (keys != MISSING_KEY), f"is outside the table's {feature.rows} rows"
        )
    return keys


def _category(feature: Categorical, rows: RawRows) -> np.ndarray:
    cells = _single(rows, feature.source)
    keys = _keys(feature, cells)
    if feature.missing is not None:
        keys[keys == MISSING_KEY] = stand_in_key(feature, rows.rules)[0]
    elif feature.encoding == "raw":
        cells.refuse(
            keys == MISSING_KEY, "is not an id; set the feature's `missing` to the id that stands for it"
        )
    return keys


def _kept(
    cells: Cells, present: np.ndarray | None, max_length: int | None, *, from_end: bool
) -> tuple[np.ndarray | slice, np.ndarray]:
    """Selects the values that are `present`, up to `max_length` a row. Returns them and each row's count."""
    assert cells.offsets is not None
    kept: np.ndarray | slice = slice(None)
    offsets = cells.offsets
    if present is not None and not present.all():
        kept = np.flatnonzero(present)
        offsets = np.searchsorted(kept, offsets)
    lengths = np.diff(offsets)
    if max_length is not None:
        lengths = np.minimum(lengths, max_length)
        within = range_indices(offsets[1:] - lengths if from_end else offsets[:-1], lengths)
        kept = within if isinstance(kept, slice) else kept[within]
    return kept, lengths


def _sequence(feature: Sequence, rows: RawRows) -> dict[str, Column]:
    cells = Cells.of(rows, feature.source).split(feature.separator)
    if feature.weight_separator:
        cells, given = cells.weighted_items(feature.weight_separator)
    keys = _keys(feature, cells.without_missing())
    kept, lengths = _kept(cells, keys != MISSING_KEY, feature.max_length, from_end=True)
    ids = Ragged.from_lengths(keys[kept, None], lengths)
    if not feature.weights_name:
        return {feature.name: ids}
    if feature.weights:
        given = Cells.of(rows, feature.weights).split(feature.separator)
    values = given.numbers()
    given.refuse(np.isnan(values), "is not a number")
    given.refuse(np.abs(values) > LARGEST_INPUT, TOO_LARGE)
    weights = _fitted_to(cells.lengths, given, values, f"not one for each in {feature.source!r}")
    return {feature.name: ids, feature.weights_name: Ragged(weights[kept, None], ids.offsets)}


def _fitted_to(
    lengths: np.ndarray, cells: Cells, values: np.ndarray, why: str, filler: float = 0
) -> np.ndarray:
    """Returns the values with `lengths` of them in each row.

    A row with another number is refused, and filled with `filler`. An empty row is refused only if that is 0.
    """
    right = cells.lengths == lengths
    if right.all():
        return values
    cells.refuse_lengths(~right & ((cells.lengths > 0) | (filler == 0)), why)
    result = np.full(lengths.sum(), filler, values.dtype)
    result[np.repeat(right, lengths)] = values[np.repeat(right, cells.lengths)]
    return result


def _numbers(feature: Numeric, rows: RawRows) -> np.ndarray:
    cells = Cells.of(rows, feature.source)
    cells = cells.single() if feature.width == 1 else cells.split(feature.separator)
    advice = (
        "; if it stands for a missing value, list it in `missing` (--missing), "
        "and if the column holds categories, declare it as categorical (--categorical)"
    )
    values = cells.without(missing_numbers(feature, rows.rules), by_value=True).amounts(advice)
    widths = np.full(rows.size, feature.width)
    return _fitted_to(widths, cells, values, f"not {feature.width}", np.nan).reshape(-1, feature.width)


def variable_columns(rows: RawRows, variables: Many[Slot]) -> Block:
    """Reads each variable from the column of its name, unencoded, for use without a feature spec."""
    columns: dict[str, Column] = {}
    for variable in variables:
        type = variable.type
        cells = Cells.of(rows, variable.name)
        cells = cells.split(" ") if type.sequence or type.item_size > 1 else cells.single()
        values = cells.numbers() if type.is_float else cells.keys(ids_only=True)
        missing = np.isnan(values) if type.is_float else values == MISSING_KEY
        if type.sequence:
            kept, lengths = _kept(cells, ~missing, None, from_end=False)
            values = values[kept]
            cells = replace(cells, offsets=Ragged.from_lengths(values, lengths).offsets)
            counts, why = lengths // type.item_size, f"not a multiple of {type.item_size}"
        else:
            cells.refuse(missing, "is missing; a feature spec can say what stands for it")
            counts, why = np.ones(rows.size, np.int64), f"not {type.item_size}"
        if type.dtype == "bool":
            cells.refuse(values > 1, "is neither true nor false")
            values = values.astype(bool)
        values = _fitted_to(counts * type.item_size, cells, values, why).reshape(-1, *type.item_shape)
        columns[variable.name] = Ragged.from_lengths(values, counts) if type.sequence else values
    return rows.block(columns)
