"""Summarises the data: examples, labels, and each feature's coverage, cardinality and lengths."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from slotgraph.executor.data.columns import Block, Column, Ragged, values_of
from slotgraph.executor.data.features.infer import leaks
from slotgraph.executor.data.features.plan.buffers import Extracted
from slotgraph.executor.data.features.plan.cells import MISSING_KEY
from slotgraph.executor.data.features.plan.extraction import ExtractionPlan
from slotgraph.executor.data.features.source import RawSource
from slotgraph.executor.data.features.spec import Feature, Numeric
from slotgraph.executor.data.id_map import new_id_map

_SAMPLE_ROWS = 100_000


@dataclass(frozen=True)
class SlotProfile:
    """What one feature's values look like in the data."""

    name: str
    kind: str
    coverage: float  # the share of examples with a value
    cardinality: int
    min_length: int
    mean_length: float
    max_length: int


@dataclass(frozen=True)
class Overview:
    """What a data set holds: its size, its bad lines, its labels' means and each feature's profile."""

    rows: int
    skipped_lines: int
    first_skipped: str | None
    label_means: dict[str, float]  # for a binary label, its positive rate. Classes have none
    slots: list[SlotProfile]
    warnings: list[str]


class _Tally:
    """One feature's running counts, from which its profile is made."""

    def __init__(self, feature: Feature) -> None:
        self._feature = feature
        self._keys = new_id_map()
        self._covered = self._values = self._longest = 0
        self._shortest = 2**63

    def add(self, column: Column) -> None:
        keys = values_of(column)
        if isinstance(self._feature, Numeric):
            keys = np.where(np.isnan(keys), MISSING_KEY, (keys.astype(np.float64) + 0).view(np.uint64))
        self._keys.insert(keys[keys != MISSING_KEY])
        lengths = column.lengths if isinstance(column, Ragged) else (keys != MISSING_KEY).sum(axis=1)
        self._covered += int(np.count_nonzero(lengths))
        self._values += int(lengths.sum())
        self._shortest = min(self._shortest, int(lengths.min()))
        self._longest = max(self._longest, int(lengths.max()))

    def result(self, rows: int) -> SlotProfile:
        feature, distinct = self._feature, len(self._keys)
        lengths = (self._shortest, self._values / rows, self._longest)
        return SlotProfile(feature.name, feature.kind, self._covered / rows, distinct, *lengths)


def profile(
    plan: ExtractionPlan,
    source: RawSource,
    held_out: float | None = None,
    validation: Iterable[Extracted] | None = None,
) -> Overview:
    """Profiles the data in one pass, and warns of leaks.

    The rows checked for overlap with training are `validation`, or else the last `held_out` share of the
    data.
    """
    spec = plan.extractor.spec
    tallies = {feature.name: _Tally(feature) for feature in spec.features}
    sums = dict.fromkeys((label.name for label in spec.labels if label.kind != "class"), 0.0)
    sample: list[Block] = []
    keys = []
    for block in (examples.block(plan.fields) for examples in source.extracted(plan)):
        for name, tally in tallies.items():
            tally.add(block.columns[name])
        for name in sums:
            sums[name] += float(values_of(block.columns[name]).sum(dtype=np.float64))
        source.summary.count_unmatched(block)
        if sum(each.size for each in sample) < _SAMPLE_ROWS:
            sample.append(block)
        keys += [leaks.example_keys(block, spec)] if held_out or validation is not None else []
    summary, warnings = source.summary, leaks.giveaways(Block.concat(sample).slice(0, _SAMPLE_ROWS), spec)
    if validation is not None:
        others = [leaks.example_keys(examples.block(plan.fields), spec) for examples in validation]
        warnings += leaks.overlap(np.concatenate(keys), np.concatenate(others))
    elif held_out and 0 < (count := round(summary.examples * held_out)) < summary.examples:
        warnings += leaks.overlap(*np.split(np.concatenate(keys), [summary.examples - count]))
    means = {name: total / summary.examples for name, total in sums.items()}
    slots = [tally.result(summary.examples) for tally in tallies.values()]
    return Overview(
        summary.examples,
        summary.skipped_lines,
        summary.first_skipped,
        means,
        slots,
        [*summary.join_warnings, *warnings],
    )
