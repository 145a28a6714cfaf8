"""Reads the side tables that a spec joins."""

from collections.abc import Collection
from typing import Any

import numpy as np

from slotgraph.executor.data.events.catalogue import catalogue_join, with_catalogue
from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.executor.data.features.joins import SideTable, state_name
from slotgraph.executor.data.features.log_spec import Join
from slotgraph.executor.data.features.plan.reference import Extractor, rules_of
from slotgraph.executor.data.features.source import RawSource
from slotgraph.executor.data.features.spec import FeatureSpec
from slotgraph.executor.data.formats.format import ReadOptions
from slotgraph.executor.data.rows import find_name, is_table
from slotgraph.graph.errors import DataError, suggestion


def read_side_table(join: Join, spec: FeatureSpec, data: Any = None) -> SideTable:
    """Reads a side table from `data`, which is files or a table, or by default from the join's file."""
    if data is None and join.file is None:
        raise DataError(f"the join by {join.name!r} names no `file`")
    source = RawSource(join.file, join.format, None) if data is None else RawSource(data, None, None)
    chunks = source.rows(ReadOptions((*join.file_columns, *source.partitions), everything=True))
    return SideTable.of(join, list(chunks), rules_of(spec), spec.time.format if spec.time else None)


def read_joins(spec: FeatureSpec, own_columns: Collection[str]) -> tuple[FeatureSpec, dict[str, np.ndarray]]:
    """Reads a spec's side tables.

    Returns the spec as it is stored, and the tables with only the used columns.
    """
    unjoined = Extractor(spec.model_copy(update={"joins": None}), period=(0, 0)).request().columns
    read = [*unjoined, *(key for join in spec.joins or () for key in join.keys)]
    taken = list(own_columns)
    joins = []
    states = {}
    for join in spec.joins or ():
        table = read_side_table(join, spec)
        taken += (offered := join.columns or table.names_beside(join, taken))
        if not (columns := [name for name in dict.fromkeys(read) if find_name(name, offered)]):
            raise DataError(
                f"no feature reads a column of {join.file}, which has {', '.join(offered) or 'only its key'}"
            )
        joins.append(stored := join.model_copy(update={"file": None, "format": None, "columns": columns}))
        states[state_name(join)] = table.only(stored, str(join.file)).to_state()
    return spec.model_copy(update={"joins": joins}), states


def _stated(spec: FeatureSpec, key: str) -> Join:
    is_name = find_name(key, [join.name for join in spec.joins or ()])
    return Join.model_validate({"key": key} if is_name else Join.parsed(key))


def join_for(spec: FeatureSpec, key: str) -> Join | None:
    joins = {join.name: join for join in spec.joins or ()}
    return joins.get(find_name(_stated(spec, key).name, joins) or "")


def with_side_table(features: FittedFeatures, key: str, data: Any) -> FittedFeatures:
    """Returns the features with `data` in place of the side table that is joined by this key.

    The key may be written as on the command line, to give the new table's own names for its columns.
    """
    stated, known = _stated(features.spec, key), join_for(features.spec, key)
    if known is None:
        names = [join.name for join in features.spec.joins or ()]
        raise DataError(f"the model joins no table by {key!r}{suggestion(key, names)}")
    if stated.time and not known.time:
        raise DataError(
            f"the model's table for {known.name!r} has no times, so its replacement can have none"
        )
    join = known.model_copy(update=stated.model_dump(include={"file_key", "time"}, exclude_none=True))
    table = read_side_table(join, features.spec, data)
    used = table.only(join, "the table" if is_table(data) else str(data))
    features = features.with_states({state_name(join): used.to_state()})
    return with_catalogue(features, table) if known == catalogue_join(features) else features
