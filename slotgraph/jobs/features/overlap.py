"""Tells whether a log repeats rows of an earlier run's log, as rolling windows do."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from slotgraph.executor.data.columns import Block, values_of
from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.executor.data.features.infer.leaks import one_key, row_keys
from slotgraph.executor.data.tokens import mix
from slotgraph.jobs.features.target_means import countable, is_list
from slotgraph.jobs.source import evenly

_PROBES, _DEVIATIONS = 1024, 3


def _hashes(block: Block, features: FittedFeatures) -> np.ndarray:
    """Hashes each row's ids and label. A value that was unknown in training with `features` is so again."""
    columns = [one_key(block.columns[each.name]) for each in features.spec.labels[:1]]
    for name, feature in countable(features).items():
        if not is_list(feature) and name in block.columns:
            ids = values_of(block.columns[name]).ravel().astype(np.uint64)
            columns.append(np.where(ids < (feature.rows or 0) - feature.stand_ins, ids, 1))
    return (mix(row_keys(columns)) >> np.uint64(32)).astype(np.int64)


def probes_of(sample: Block, features: FittedFeatures) -> list[int]:
    """Returns the hashes of some rows, by which a later run knows them again."""
    return _hashes(evenly(sample, _PROBES), features).tolist()


def repeats(probes: Sequence[int], earlier: FittedFeatures, sample: Block, blocks: Iterable[Block]) -> bool:
    """Returns whether more of the earlier probes are in this log than it has twins of its own rows."""
    wanted, places = np.unique([*probes, *(own := probes_of(sample, earlier))], return_inverse=True)
    counts = np.zeros(len(wanted), np.int64)
    for hashes in (_hashes(block, earlier) for block in blocks):
        np.add.at(counts, wanted.searchsorted(hashes[np.isin(hashes, wanted)]), 1)
    found, by_chance = np.mean(counts[places[: len(probes)]] > 0), np.mean(counts[places[len(probes) :]] > 1)
    variance = found * (1 - found) / len(probes) + by_chance * (1 - by_chance) / len(own)
    return bool(found - by_chance > _DEVIATIONS * math.sqrt(variance))
