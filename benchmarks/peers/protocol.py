"""The protocol between step/compare.py and a peer in its own environment: JSON lines, one answer each."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

FIELDS = 26
CORES = os.cpu_count() or 1
# For each slot, the tables that it reads.
_FM = {f"field{n}": (f"factors{n}", f"linear{n}") for n in range(FIELDS)}
SLOTS = {
    "ctr": {"deep_ids": ("deep",), "wide_ids": ("wide",)},
    "fm": _FM,
    "deepfm": _FM,
    "simnet": dict.fromkeys(["query", "better", "worse"], ("words",)),
}


class Peer:
    """A system to compare with.

    It starts from slotgraph's initial weights, and trains on the same batches.
    """

    def __init__(self, workload: str, folder: str, batch_size: int, learning_rate: float) -> None:
        self.workload, self.model, self.folder = workload, workload.partition("-")[0], Path(folder)
        self.batch_size, self.learning_rate = batch_size, learning_rate
        self.examples = dict(np.load(self.folder / "examples.npz"))
        count = len(next(iter(self.examples.values()))) // batch_size
        columns = {name: np.split(column, count) for name, column in self.examples.items()}
        self.batches = [{name: each[number] for name, each in columns.items()} for number in range(count)]
        self._next = 0
        self.build(dict(np.load(self.folder / "weights.npz")))

    @property
    def slots(self) -> dict[str, tuple[str, ...]]:
        return SLOTS[self.model]

    def build(self, weights: dict[str, np.ndarray]) -> None:
        raise NotImplementedError

    def step(self, number: int) -> Any:
        """Trains on one batch, and returns the loss."""
        raise NotImplementedError

    def tune(self) -> str:
        """Chooses the fastest configuration, and describes it."""
        raise NotImplementedError

    def losses(self, steps: int) -> list[float]:
        return [self.step(number).item() for number in range(steps)]

    def round(self, seconds: float) -> float:
        """Returns examples per second.

        Each round continues through the batches from where the last stopped.
        """
        steps, start = 0, time.perf_counter()
        while not steps or time.perf_counter() - start < seconds:
            loss = self.step(self._next)
            steps, self._next = steps + 1, (self._next + 1) % len(self.batches)
        loss.item()
        return steps * self.batch_size / (time.perf_counter() - start)

    @classmethod
    def serve(cls) -> None:
        answers = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)  # keep what libraries print out of the answers
        peer = cls(**json.loads(sys.argv[1]))
        for line in sys.stdin:
            request = json.loads(line)
            print(json.dumps(getattr(peer, request.pop("call"))(**request)), file=answers, flush=True)
