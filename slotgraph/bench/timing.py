"""Times a workload through `train_from_dataset`, with default settings."""

import time
from typing import Any

import slotgraph as sg
from slotgraph.bench.workloads import Workload

BATCHES = 256


class Bench:
    """A workload with its data loaded and its state initialised, ready to be timed."""

    def __init__(
        self, workload: Workload, batches: int = BATCHES, table_budget: int | None = None, **settings: Any
    ) -> None:
        self.declared = workload.declare()
        self.examples = workload.examples(self.declared, batches)
        self.scope = sg.Scope()
        self.executor = sg.Executor(scope=self.scope, table_budget=table_budget, **settings)
        self.executor.run(self.declared.startup)
        self.dataset = sg.InMemoryDataset()
        self.dataset.init(workload.batch_size, self.declared.feeds)
        self.dataset.load_into_memory(self.examples)

    def warm_up(self) -> float:
        """Runs one untimed pass, and returns the seconds that it spent compiling."""
        return self.executor.train_from_dataset(self.declared.main, self.dataset).timing["compiling"]

    def round(self, seconds: float) -> float:
        """Returns examples per second, by the wall clock, over whole passes that last at least `seconds`."""
        examples, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds or not examples:
            examples += self.executor.train_from_dataset(self.declared.main, self.dataset).examples
        return examples / elapsed
