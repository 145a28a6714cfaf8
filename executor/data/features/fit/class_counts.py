"""Counts the examples of each class of each label."""

import numpy as np

from slotgraph.executor.data.columns import Block, values_of
from slotgraph.executor.data.features.spec import FeatureSpec, Label
from slotgraph.executor.distributed.process_group import ProcessGroup


class ClassCounts:
    """Each class's number of examples, and their total weight."""

    def __init__(self, spec: FeatureSpec) -> None:
        self._labels, self._weight = [label for label in spec.labels if label.kind != "number"], spec.weight
        self._totals = {label.name: np.zeros((2, len(label.classes or (0, 1)))) for label in self._labels}
        self._weights = np.zeros(2)  # how many there are, and their sum
        self.columns = [*self._totals, *([spec.weight] if spec.weight else [])]

    def add(self, block: Block) -> None:
        weights = values_of(block.columns[self._weight]).ravel() if self._weight else None
        if weights is not None:
            self._weights += len(weights), weights.sum(dtype=float)
        for name, totals in self._totals.items():
            classes = values_of(block.columns[name]).ravel().astype(np.intp)
            totals += [np.bincount(classes, each, totals.shape[1]) for each in (None, weights)]

    def pool(self, workers: ProcessGroup) -> None:
        everyones = workers.gather("fitting", {name: own.tolist() for name, own in self._totals.items()})
        self._totals = {name: np.sum([each[name] for each in everyones], 0) for name in self._totals}
        self._weights = np.sum(
            [each["sums"] for each in workers.gather("fitting", {"sums": self._weights})], 0
        )

    def mean_weight(self) -> float:
        count, total = self._weights
        return float(f"{total / count:.5g}") if total else 1.0

    def one_class(self) -> list[tuple[Label, int]]:
        """Returns the binary labels that never vary, each with its one value."""
        counts = [(label, self._totals[label.name][0]) for label in self._labels if label.kind == "binary"]
        return [(label, int(own.argmax())) for label, own in counts if not own.all()]

    def shares(self) -> dict[str, list[float]]:
        """Returns each class's share of the weight, after half an example is added so that none is 0."""
        found = {}
        for name, (counts, weights) in self._totals.items():
            smoothed = weights * counts.sum() / (weights.sum() or 1) + 0.5
            # Rounded, since the order of the sums depends on the number of workers.
            found[name] = [float(f"{share:.5g}") for share in smoothed / smoothed.sum()]
        return found
