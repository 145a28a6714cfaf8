"""How many of the ids that a model is asked about have no row in its growing tables."""

import numpy as np

from slotgraph.executor.data.columns import Batch, values_of
from slotgraph.executor.training.saved_executor import SavedExecutor
from slotgraph.jobs.scoring.model import Model


class UnseenIds:
    """Counts the scored ids that have no row in the model's growing tables."""

    def __init__(self, model: Model) -> None:
        graph = model.program.graph
        lookups = (op.inputs for op in graph.of_kind("embedding"))
        self._tables = {ids: table for table, ids in lookups if graph.types[table].keyed}
        assert isinstance(model.executor, SavedExecutor)
        self._stored = model.executor.artifact.tables
        self.unseen = self.total = 0

    def count(self, batch: Batch) -> None:
        for slot in self._tables.keys() & batch.keys():
            held = self._stored[self._tables[slot]].has(values_of(batch[slot]).ravel().astype(np.uint64))
            self.unseen, self.total = self.unseen + int((~held).sum()), self.total + len(held)
