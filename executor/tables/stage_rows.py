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
    """Every worker makes one, in the same order. Reading asks the stage's first worker."""

    def __init__(self, name: str, value: np.ndarray, mesh: Mesh) -> None:
        self.mesh, self.shape, self.dtype = mesh, value.shape, value.dtype.name
        self.array: Any = mesh.copies(value) if mesh.is_here else None
        self._name = f"{name}#{next(_serials[name, mesh.workers])}"
        mesh.workers.answerers[self._name] = self

    def frozen(self, values: np.ndarray) -> "StageRows":
        """With a copy of its array, which a checkpoint is written from."""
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
