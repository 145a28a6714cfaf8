"""Fits a feature spec in one pass over training data."""

import logging
from collections import Counter
from collections.abc import Container, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from slotgraph.executor.data.columns import Block, values_of
from slotgraph.executor.data.features.fit.class_counts import ClassCounts
from slotgraph.executor.data.features.fit.counting import VocabularyCounts
from slotgraph.executor.data.features.fit.quantiles import numeric_state
from slotgraph.executor.data.features.fit.sampling import RowSample
from slotgraph.executor.data.features.fitted import TRAINED, FittedFeatures, crossed_numbers, fitted_extractor
from slotgraph.executor.data.features.infer.classes import with_classes
from slotgraph.executor.data.features.infer.notations import with_notations
from slotgraph.executor.data.features.joins import match_name
from slotgraph.executor.data.features.plan.buffers import Extracted
from slotgraph.executor.data.features.plan.cells import Cells
from slotgraph.executor.data.features.plan.encoders import needs_fitting, table_of
from slotgraph.executor.data.features.plan.extraction import ExtractionPlan
from slotgraph.executor.data.features.side_files import read_joins
from slotgraph.executor.data.features.source import RawSource
from slotgraph.executor.data.features.spec import Cross, FeatureSpec, Label, Numeric, Time
from slotgraph.executor.data.formats.format import ReadOptions
from slotgraph.executor.data.tokens import quoted
from slotgraph.executor.data.workers.shared_chunks import HeldChunk
from slotgraph.executor.distributed.process_group import ALONE, ProcessGroup, notice
from slotgraph.graph.errors import DataError

Period = tuple[float, float] | None


class Prepared(NamedTuple):
    """A spec with its label classes, notations and side tables, which extracting its rows needs."""

    spec: FeatureSpec
    states: dict[str, np.ndarray]

    def plan(self, period: Period = None) -> ExtractionPlan:
        """Returns the extraction plan. Crosses of features are left out until their buckets are fitted."""
        spec = self.spec
        unknown = [
            each for each in crossed_numbers(spec) if needs_fitting(each) and each.name not in self.states
        ]
        if unknown:
            spec = spec.model_copy(
                update={
                    "features": [
                        each for each in spec.features if not (isinstance(each, Cross) and each.features)
                    ]
                }
            )
        return ExtractionPlan(replace(fitted_extractor(spec, self.states), period=period))


def prepare(spec: FeatureSpec, source: RawSource) -> Prepared:
    """Finds a spec's notations and label classes in the data, and reads the tables that it joins."""
    spec = with_classes(with_notations(spec, source), source)
    if not spec.joins:
        return Prepared(spec, {})
    with closing(source.rows(ReadOptions(tuple(spec.joins[0].keys), everything=True))) as chunks:
        return Prepared(*read_joins(spec, [*next(chunks).columns, *source.partitions]))


class Fit(NamedTuple):
    """Fitted features, and what else the pass found."""

    features: FittedFeatures
    waiting: dict[str, np.ndarray]  # each vocabulary's keys that are still too rare, with their counts
    one_class: list[tuple[Label, int]]  # the labels that never vary, with their class
    class_shares: dict[str, list[float]]  # for each label that has classes, their shares of the weight
    mean_weight: float
    sample: Extracted


def fit_features(
    spec: FeatureSpec | Mapping[str, Any],
    data: Any,
    *,
    format: str | Mapping[str, Any] | None = None,
    **reading: Any,
) -> FittedFeatures:
    """Learns vocabularies, bucket boundaries and moments from files or a table.

    `reading` is `pipe_command`, `thread_num`, `max_bad_lines` and `rows`, as for a dataset.
    """
    spec = FeatureSpec.of(spec)
    if spec.counters:
        raise DataError("counters need the whole log in order of time, which a job arranges; use sg.train()")
    source = RawSource(data, format, spec.format, **reading)
    fit = fit_on(prepare(spec, source), source)
    for label, value in fit.one_class:
        if label.positive is not None and not value:
            raise one_class_error(label, value, source)
    return fit.features


def fit_on(
    prepared: Prepared,
    source: RawSource,
    period: Period = None,
    waiting: Mapping[str, np.ndarray] | None = None,
    workers: ProcessGroup = ALONE,
) -> Fit:
    """Fits the features in one pass, which several `workers` share. `waiting` has earlier counts."""
    workers = source.sharers(workers)
    plan, (spec, states) = prepared.plan(period), prepared
    numbers = [Numeric(name=label.name, standardize=True) for label in spec.labels if label.kind == "number"]
    fitted = [each for each in (*plan.extractor.spec.features, *numbers) if needs_fitting(each)]
    sample = RowSample(plan.fields)
    ids = [each for each in fitted if not isinstance(each, Numeric)]
    classes = ClassCounts(spec)
    watched = {*classes.columns, *map(match_name, plan.extractor.joins)}
    with VocabularyCounts(ids, plan.fields, source.reading.thread_num, workers) as counts:
        for examples in source.shared(plan, workers):
            sample.add(examples)
            if isinstance(examples, HeldChunk):
                counts.skip(examples.nbytes)
                continue
            counts.add(examples)
            source.summary.count_unmatched(block := examples.block(plan.fields, watched))
            classes.add(block)
        vocabularies = counts.vocabularies(waiting or {})
    if workers.count > 1:
        source.summary.pool(workers)
        classes.pool(workers)
    drawn, numeric = sample.result(workers), {each.name: each for each in fitted if isinstance(each, Numeric)}
    found = {table: each.keys for table, each in vocabularies.items()}
    for name, column in drawn.block(plan.fields, numeric).columns.items():
        found[name] = numeric_state(numeric[name], values_of(column))
    if plan.extractor.spec is not spec:  # a second pass, now that the crosses can be made
        boundaries = {each.name: found[each.name] for each in crossed_numbers(spec) if each.name in found}
        return fit_on(Prepared(spec, boundaries | states), source, period, waiting, workers)
    states = {table: found[table] for table in map(table_of, fitted)} | states  # their order is in the digest
    for table in (each.table_name for each in ids if each.stand_ins):
        states[TRAINED + table] = np.array([vocabularies[table].common])
    return Fit(
        FittedFeatures(spec.model_copy(update={"format": source.format or spec.format}), states),
        {table: each.rare for table, each in vocabularies.items()},
        classes.one_class(),
        classes.shares(),
        classes.mean_weight(),
        drawn,
    )


def without_lone_weekdays(fit: Fit, sample: Block, names: Container[str], period: Period) -> Fit:
    """Leaves these weekday features out if the log has no two weeks. `sample` is the fit's, decoded.

    A weekday would stand for one date there, and bring that date's luck to a later one.
    """
    features = fit.features
    times = (each for each in features.spec.features if isinstance(each, Time) and each.name in names)
    weekdays = {each.name: values_of(sample.columns[each.name]) for each in times if each.part == "weekday"}
    lone = [name for name, days in weekdays.items() if np.count_nonzero(np.diff(days.ravel())) < 13]
    if not 0 < len(lone) < len(features.spec.features):
        return fit
    notice(f"{', '.join(lone)} is left out, as the log is shorter than two weeks", logging.INFO)
    kept = [each for each in features.spec.features if each.name not in lone]
    states = {table: state for table, state in features.states.items() if table not in lone}
    features = FittedFeatures(features.spec.model_copy(update={"features": kept}), states)
    packed = Extracted.of(sample, features.within(period).plan.extraction.fields, fit.sample.slots)
    waiting = {table: rare for table, rare in fit.waiting.items() if table not in lone}
    return fit._replace(features=features, sample=packed, waiting=waiting)


def one_class_error(label: Label, value: int, source: RawSource) -> DataError:
    found = Counter[str]()
    with closing(source.rows(ReadOptions((label.source,)))) as chunks:
        for rows in islice(chunks, 16):
            found.update(map(str.strip, Cells.of(rows, label.source).as_written().to_pylist()))
    listed = ", ".join(f"{quoted(text)} ({count:,})" for text, count in found.most_common(12))
    rule = f", with `positive` {', '.join(map(repr, label.positives))}" if label.positives else ""
    advice = (
        "name those that mean 1 with `positive` (--positive)"
        if len(found) > 1
        else "a model needs examples of both classes"
    )
    return DataError(
        f"the label {label.name!r} is {value} in every training example{rule}. The column's first rows hold "
        f"{listed}{', and more' if len(found) > 12 else ''}; {advice}"
    )


def sample_rows(
    plan: ExtractionPlan, source: RawSource, workers: ProcessGroup = ALONE
) -> tuple[Extracted, int]:
    """Returns a uniform sample of the rows, and their number."""
    sample, workers = RowSample(plan.fields), source.sharers(workers)
    for examples in source.shared(plan, workers):
        sample.add(examples)
    return sample.result(workers), sample.seen
