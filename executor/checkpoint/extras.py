"""What is stored beside a program's state: metrics' totals, fitted features, and their background."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from slotgraph.executor.metrics.base import Accumulator
from slotgraph.executor.metrics.registry import ACCUMULATORS
from slotgraph.executor.tables.rows import ArrayRows, Rows, read_all

if TYPE_CHECKING:
    from slotgraph.executor.data.features.background import Background
    from slotgraph.executor.data.features.fitted import FittedFeatures

_PREFIX = "@extras/"


@dataclass
class Extras:
    """The plain data and named arrays that a checkpoint or an artifact holds besides its weights."""

    data: dict[str, Any] = field(default_factory=dict)
    arrays: dict[str, Rows] = field(default_factory=dict)

    @staticmethod
    def owns(name: str) -> bool:
        return name.startswith(_PREFIX)

    def _put(self, owner: str, arrays: Mapping[str, np.ndarray]) -> list[str]:
        self.arrays |= {f"{_PREFIX}{owner}/{key}": ArrayRows(array) for key, array in arrays.items()}
        return list(arrays)

    def _get(self, owner: str, keys: list[str]) -> dict[str, np.ndarray]:
        return {key: read_all(self.arrays[f"{_PREFIX}{owner}/{key}"]) for key in keys}

    def add_metrics(self, owner: str, accumulators: Mapping[str, Accumulator]) -> None:
        self.data.setdefault("metrics", {})[owner] = {
            name: {"metric": each.name, "arrays": self._put(f"{owner}/{name}", each.totals())}
            for name, each in accumulators.items()
        }

    def metrics(self, owner: str) -> dict[str, Accumulator]:
        return {
            name: ACCUMULATORS[entry["metric"]](self._get(f"{owner}/{name}", entry["arrays"]))
            for name, entry in self.data["metrics"][owner].items()
        }

    def add_background(self, background: "Background | None") -> None:
        if background:
            self.data["background"], content = background.to_state()
            self._put("background", {"content": content})

    def background(self) -> "Background | None":
        if "background" not in self.data:
            return None
        from slotgraph.executor.data.features.background import Background

        return Background.from_state(self.data["background"], self._get("background", ["content"])["content"])

    def add_features(self, features: "FittedFeatures | None") -> None:
        if features is not None:
            document, arrays = features.to_state()
            self.data["features"] = {"document": document, "arrays": self._put("features", arrays)}

    def features(self) -> "FittedFeatures | None":
        if "features" not in self.data:
            return None
        from slotgraph.executor.data.features.fitted import FittedFeatures

        stored = self.data["features"]
        return FittedFeatures.from_state(stored["document"], self._get("features", stored["arrays"]))
