"""Starting a job's tables from vectors that are keyed by raw values."""

import numpy as np

from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.executor.data.features.plan.reference import rules_of
from slotgraph.executor.data.features.spec import FeatureSpec, IdFeature
from slotgraph.executor.data.features.vectors import Vectors, read_vectors
from slotgraph.executor.scope import Scope
from slotgraph.graph.errors import suggestion
from slotgraph.graph.program import Program
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.features.inputs import own_width_tables
from slotgraph.jobs.progress import log
from slotgraph.jobs.settings.schema import Settings


def _by_table(spec: FeatureSpec) -> dict[str, IdFeature]:
    return {each.table_name: each for each in spec.features if isinstance(each, IdFeature)}


class PretrainedVectors:
    """The vectors that a new run's tables start from."""

    def __init__(self, settings: Settings, spec: FeatureSpec) -> None:
        self._given, self._vectors, tables = settings.pretrained, dict[str, Vectors](), _by_table(spec)
        for table, given in settings.pretrained.items():
            if table not in tables:
                hint = suggestion(table, tables) or "; a column of whole numbers may need --categorical"
                raise JobError(f"pretrained: {table!r} is no table of ids{hint}")
            vectors = self._vectors[table] = read_vectors(given.file, given.format, rules_of(spec))
            if tables[table].dim not in (None, width := vectors.values.shape[1]):
                raise JobError(f"{table!r} has a `dim` of {tables[table].dim}, but {given.file} has {width}")

    def widened(self, spec: FeatureSpec) -> FeatureSpec:
        """Returns the spec with each pretrained table as wide as its vectors."""
        features = [
            each.model_copy(update={"dim": self._vectors[each.table_name].values.shape[1]})
            if isinstance(each, IdFeature) and each.table_name in self._vectors
            else each
            for each in spec.features
        ]
        return spec.model_copy(update={"features": features})

    def extended(self, features: FittedFeatures) -> FittedFeatures:
        """Adds every value that has a vector to its vocabulary, however rare it was in training."""
        states, tables = features.states, _by_table(features.spec)
        for table, (keys, _) in self._vectors.items():
            if (known := states.get(table)) is not None:
                is_known, most = np.isin(keys, known), tables[table].max_size
                log(f"{table}: {is_known.sum():,} of its {len(known):,} common values have a vector")
                if len(known) and not is_known.any():
                    raise JobError(f"{self._given[table].file} has none of the values of {table!r}")
                states[table] = np.append(known, keys[~is_known])[:most]
        return features.with_states(states) if self._vectors else features

    def write(
        self, program: Program, scope: Scope, features: FittedFeatures, earlier: FittedFeatures | None
    ) -> None:
        """Writes the vectors into the tables, but for trained rows of an earlier run that are not frozen."""
        kept = features.continuing(earlier)[1] if earlier else set()
        for table, (keys, values) in self._vectors.items():
            feature, states = _by_table(features.spec)[table], features.states
            wanted = np.isin(keys, states[table]) if table in states else np.ones(len(keys), bool)
            wanted &= keys < (feature.rows if feature.encoding == "raw" and feature.rows else np.inf)
            ids, firsts = np.unique(features.table_rows(table, keys[wanted]), return_index=True)
            for rows in map(scope.table, own_width_tables(program, features, table)):
                is_new = np.ones(len(ids), bool)
                if earlier and table in kept and not self._given[table].frozen:
                    is_new = (
                        ~np.isin(keys[wanted][firsts], earlier.states[table])
                        if table in states
                        else ~rows.holds(ids)
                    )
                rows.write(ids[is_new], values[wanted][firsts][is_new])
