"""The background that scores are explained against: a few values of each column, which form no real row."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from slotgraph.executor.data.columns import Block, Column, Ragged, take_column, values_of
from slotgraph.executor.data.events.counters import columns_of_feed
from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.executor.data.features.log_spec import COUNTERS

_LEAST_ROWS, _MOST_ROWS, _CELLS = 32, 128, 1600  # a wide model gets fewer rows, as each costs more
_MOST_SORTED, _TRIED, _COMPARED = 4096, 64, 8


class Unit(NamedTuple):
    """A feed, or one of its columns, with the raw columns that it is made from."""

    feed: str
    sources: tuple[str, ...]
    place: slice = slice(None)


def units_of(features: FittedFeatures) -> list[Unit]:
    """Lists the feeds that vary among the rows to score. A history is its user's, and a counter its key's."""
    spec, units = features.spec, []
    by_name = {each.name: each for each in spec.features}

    def sources(*names: str) -> tuple[str, ...]:
        if spec.histories and names == (spec.histories.name,):
            return (spec.histories.user,)
        own = (by_name[name] for name in names)
        parts = (part for each in own for part in (each, *spec.parts_of(each)) if part.at_prediction is None)
        return tuple(
            dict.fromkeys(
                name for each in parts for name in each.sources[: None if each.kind == "cross" else 1]
            )
        )

    for output in (each for each in features.outputs if each.role in ("ids", "dense", "id_weights")):
        units.append(Unit(output.name, sources(output.of or output.name)))
    for at, column in enumerate(columns_of_feed(spec.counters) if spec.counters else ()):
        assert spec.time
        same = [name for name in column.counter.same if column.name == f"same {name}"]
        own = sources(*column.counter.key, *same) or (spec.time.column,)
        units.append(Unit(COUNTERS, own, slice(at, at + 1)))
    return [each for each in units if each.sources]


def _unlike(others: list[np.ndarray], size: int, rng: np.random.Generator) -> np.ndarray:
    """Returns the one of some random orders whose quarters meet those of the `others` most evenly."""
    tried = rng.permuted(np.tile(np.arange(size), (_TRIED, 1)), axis=1)
    own, theirs = (np.eye(4)[np.array(each, int).reshape(-1, size) * 4 // size] for each in (tried, others))
    return tried[np.square(np.tensordot(own, theirs, (1, 1))).sum((1, 2, 3)).argmin()]


def draw_background(units: list[Unit], rows: Block) -> Block:
    """Draws evenly from each raw column's encoded values. Columns and lists' items are shuffled apart."""
    rng, groups = np.random.default_rng(0), defaultdict[tuple[str, ...], list[Unit]](list)
    among = np.sort(rng.choice(rows.size, min(rows.size, _MOST_SORTED), replace=False))
    for unit in units:
        groups[unit.sources].append(unit)
    size = int(np.clip(_CELLS // max(len(groups), 1), _LEAST_ROWS, _MOST_ROWS))
    found, orders = dict[str, Column](), list[np.ndarray]()
    for seed, own in enumerate(groups.values()):
        first = rows.columns[own[0].feed]
        keys = first.lengths[among] if isinstance(first, Ragged) else first[among, own[0].place][:, 0]
        evenly = ((np.arange(size) + 0.5) * len(among) / size).astype(int)
        orders.append(_unlike(orders[-_COMPARED:], size, rng))
        chosen = among[np.lexsort((rng.random(len(among)), keys))][evenly[orders[-1]]]
        for feed, _, place in own:
            if isinstance(drawn := take_column(rows.columns[feed], chosen), Ragged):
                # Ids and their weights get the same order.
                found[feed] = Ragged(np.random.default_rng(seed).permutation(drawn.values), drawn.offsets)
            else:
                values_of(found.setdefault(feed, np.zeros_like(drawn)))[:, place] = drawn[:, place]
    return Block(found, size)


class Background(NamedTuple):
    """What a model stores to be explained."""

    rows: Block
    centres: dict[str, Any]  # by output: each column's mean part on the training rows

    def to_state(self) -> tuple[dict[str, Any], np.ndarray]:
        """Returns JSON data and one array of bytes, since a file for each feed would be slow to store."""
        feeds, parts = [], [np.zeros(1, np.uint8)]
        for name, column in self.rows.columns.items():
            values, lengths = (
                values_of(column),
                column.lengths.tolist() if isinstance(column, Ragged) else None,
            )
            feeds.append([name, values.dtype.name, list(values.shape), lengths])
            parts.append(np.frombuffer(values.tobytes(), np.uint8))
        return {"rows": self.rows.size, "feeds": feeds, "centres": self.centres}, np.concatenate(parts)

    @classmethod
    def from_state(cls, document: Mapping[str, Any], content: np.ndarray) -> "Background":
        columns, start = dict[str, Column](), 1
        for name, dtype, shape, lengths in document["feeds"]:
            values = np.frombuffer(content, dtype, int(np.prod(shape)), start).reshape(shape).copy()
            columns[name] = values if lengths is None else Ragged.from_lengths(values, lengths)
            start += values.nbytes
        return cls(Block(columns, document["rows"]), document["centres"])
