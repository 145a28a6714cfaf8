"""Notes how the training data writes its values, so that other files and requests are read alike."""

import numpy as np

from slotgraph.executor.data.features.infer.first_rows import Sample
from slotgraph.executor.data.features.plan.cells import Cells, has_null_words
from slotgraph.executor.data.features.plan.reference import Extractor, rules_of
from slotgraph.executor.data.features.side_files import read_side_table
from slotgraph.executor.data.features.source import RawSource
from slotgraph.executor.data.features.spec import FeatureSpec, Notation, Text, Time
from slotgraph.executor.data.formats.format import ReadOptions
from slotgraph.executor.data.rows import find_name
from slotgraph.executor.data.tokens import MISSING

_TRUTH = {"true": True, "1": True, "false": False, "0": False}
_PEEKED_TIMES = 1000


def _is_boolean(cells: Cells) -> bool:
    """Returns whether a column holds only true and false, and spells each in one way."""
    distinct = cells.strings().unique()
    if len(distinct) > 8:  # with room for the spellings of a missing value
        return False
    is_present = Cells(cells.rows, cells.name, distinct).try_numbers()[1] != MISSING
    spellings = {text.strip().removesuffix(".0") for text in distinct.filter(is_present).to_pylist()}
    meanings = {_TRUTH.get(text.lower()) for text in spellings}
    return None not in meanings and 0 < len(meanings) == len(spellings)


def _time_notation(cells: Cells, format: str | None) -> Notation | None:
    """Returns "local_time" if all times are local, "offset_time" if any has a non-zero offset, else None."""
    distinct = cells.strings().unique()
    some = Cells(cells.rows, cells.name, distinct[:: len(distinct) // _PEEKED_TIMES + 1])
    offsets = some.moments(format, lambda at: np.inf if at.offset is None else at.offset.total_seconds())
    if offsets[np.isfinite(offsets)].any():
        return "offset_time"
    return "local_time" if np.isinf(offsets).any() and not np.isfinite(offsets).any() else None


def notations_of(spec: FeatureSpec, sample: Sample) -> dict[str, Notation]:
    """Returns the notation of each of the spec's columns that has one in the sample."""
    formats = {feature.source: feature.format for feature in spec.features if isinstance(feature, Time)}
    notations: dict[str, Notation | None] = {}
    for name in _noted_columns(spec):
        if found := find_name(name, sample.arrays):
            cells = sample.cells(found)
            if name in formats:
                notations[name] = _time_notation(cells, formats[name])
            elif _is_boolean(cells):
                notations[name] = "boolean"
    return {name: notation for name, notation in notations.items() if notation}


def _noted_columns(spec: FeatureSpec) -> list[str]:
    names = [name for feature in spec.features if not isinstance(feature, Text) for name in feature.sources]
    names += [label.source for label in spec.labels if label.kind == "class"]
    return list(dict.fromkeys(names))


def with_notations(spec: FeatureSpec, source: RawSource) -> FeatureSpec:
    """Returns the spec with `null_words` and `notations` from the training data, where they are unset."""
    if spec.version < 3:
        return spec
    if spec.null_words is None:
        spec = spec.model_copy(update={"null_words": has_null_words(source.format)})
    if spec.notations is None:
        columns = Extractor(spec.model_copy(update={"joins": None})).request().columns
        sample = Sample.of(source, ReadOptions(columns, everything=bool(spec.joins)), rules_of(spec))
        for join in spec.joins or ():
            table = read_side_table(join, spec)
            sample.arrays |= zip(table.names_beside(join, sample.arrays), table.columns.values(), strict=True)
        spec = spec.model_copy(update={"notations": notations_of(spec, sample)})
    return spec
