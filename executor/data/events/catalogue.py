"""Keeps the catalogue of items that a retrieval model can return, as part of its fitted features."""

from typing import NamedTuple

import numpy as np

from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.executor.data.records import text_bytes, text_of

_TEXT, _OFFSETS, _COUNTS = "@items/text", "@items/offsets", "@items/counts"


def first_item_id(features: FittedFeatures) -> int:
    """Returns the id of the first known item. Lower ids stand for missing and unknown items."""
    assert features.spec.histories
    return next(
        each.first_known or 0 for each in features.outputs if each.name == features.spec.histories.item
    )


class Items(NamedTuple):
    """The catalogue's items in the order of their ids, which start at `first`."""

    first: int
    names: np.ndarray  # as the log writes them
    counts: np.ndarray  # of their events in training

    @classmethod
    def of(cls, features: FittedFeatures) -> "Items":
        states = features.states
        return cls(first_item_id(features), text_of(states[_TEXT], states[_OFFSETS]), states[_COUNTS])

    def to_states(self) -> dict[str, np.ndarray]:
        text = text_bytes(self.names)
        return {_TEXT: text.values, _OFFSETS: text.offsets, _COUNTS: self.counts}
