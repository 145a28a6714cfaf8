"""Times each system for benchmarks/serving/latency.py, in whichever environment the system runs."""

import itertools
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

Feed = dict[str, np.ndarray]
_MOST_REQUESTS = 4096
_SETTLING_SECONDS = 0.1  # for the threads that the last system left spinning


def requests_of(folder: Path) -> Feed:
    return dict(np.load(folder / "examples.npz"))


class Timed:
    """Times one system. Each configuration takes a dict with an array for each slot, and returns scores."""

    def __init__(self, examples: Feed, configurations: Mapping[str, Callable[[Feed], np.ndarray]]) -> None:
        self._examples, self._configurations = examples, configurations

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self, method)(*arguments)

    def tune(self, rows: int, seconds: float) -> str:
        """Settles on the configuration with the best median for requests of this size."""
        total = len(next(iter(self._examples.values())))
        self._requests = [
            {name: column[start : start + rows] for name, column in self._examples.items()}
            for start in range(0, total - rows, rows)[:_MOST_REQUESTS]
        ]
        self._next, medians = itertools.cycle(self._requests), {}
        for name, run in self._configurations.items():
            self._run = run
            for request in self._requests[:3]:
                self._run(request)
            medians[name] = np.median(self.round(seconds))
        best = min(medians, key=medians.__getitem__)
        self._run = self._configurations[best]
        return best

    def scores(self) -> list[float]:
        return self._run(self._requests[0]).ravel().tolist()

    def round(self, seconds: float) -> list[float]:
        time.sleep(_SETTLING_SECONDS)
        run, timings, end = self._run, [], time.perf_counter() + seconds
        while time.perf_counter() < end:
            request = next(self._next)
            start = time.perf_counter()
            run(request)
            timings.append(1e6 * (time.perf_counter() - start))
        return timings
