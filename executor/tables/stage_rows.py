"""A dense value that only the workers of one pipeline stage hold."""

import copy
import itertools
from collections import defaultdict
from typing import Any

import numpy as np

from slotgraph.executor.distributed.mesh import Mesh
from slotgraph.executor.distributed.process_group import Message
from slotgraph.executor.tables.rows import ArrayRows

_serials: dict[Any, itertools.count] = defaultdict(itertools.count)


class StageRows:
    """Reads a dense value from the first worker of the stage that holds it.

    Every worker must create these in the same order, so that their names agree.
    """

    def __init__(self, name: str, value: np.ndarray, mesh: Mesh) -> None:
        self.mesh, self.shape, self.dtype = mesh, value.shape, value.dtype.name
        self.array: Any = mesh.copies(value) if mesh.is_here else None
        self._name = f"{name}#{next(_serials[name, mesh.workers])}"
        mesh.workers.answerers[self._name] = self

    def frozen(self, values: np.ndarray) -> "StageRows":
        """Returns a snapshot for writing a checkpoint. `values` is a copy of the array."""
        frozen = copy.copy(self)
        frozen.array = values
        return frozen

    def answer(self, question: Message) -> Message:
        if self.mesh.workers.index != self.mesh.holders[0]:
            return {}
        return {"values": ArrayRows(self.array).read(question["start"], question["stop"])}

    def read(self, start: int, stop: int) -> np.ndarray:
        answers = self.mesh.workers.ask(self, self._name, {"start": start, "stop": stop})
        return answers[self.mesh.holders[0]]["values"]
