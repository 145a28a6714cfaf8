"""Each bundled click and matching model, with its signature's options, on data of its usual shape."""

from dataclasses import dataclass

import numpy as np

import slotgraph as sg
from slotgraph.bench.workloads import DENSE_VALUES, FIELDS, LEARNING_RATE, WorkloadProgram, zipf_ids
from slotgraph.models import ctr, simnet
from slotgraph.models.inputs import Field, Inputs, Objective

MODELS = ctr.MODELS | simnet.MODELS
ROWS = 20_000
# The least and the most ids of each variable-length slot.
LENGTHS = {"history": (1, 50), "query": (2, 12), "title": (4, 32), "title_negative": (4, 32)}


@dataclass(frozen=True)
class ModelWorkload:
    """A bundled model as a benchmark, like a `Workload`. Variable-length slots are padded with -1."""

    model: str

    @property
    def batch_size(self) -> int:
        return 256 if self.model in simnet.MODELS else 1024

    def _inputs(self) -> Inputs:
        def field(name: str, table: str) -> Field:
            return Field(sg.data(name, [-1, 1], "int64", lod_level=int(name in LENGTHS)), ROWS, table)

        labels = ["label", "second_label"] if self.model in ("mmoe", "ple", "esmm") else ["label"]
        tasks = [Objective(sg.data(name, [-1, 1])) for name in labels]
        if self.model in simnet.MODELS:
            return Inputs([field("query", "words"), field("title", "words")], [], tasks)
        if self.model in ("din", "bst"):
            return Inputs([field("user", "user"), field("item", "item"), field("history", "item")], [], tasks)
        fields = [field(f"field{number}", f"field{number}") for number in range(FIELDS)]
        return Inputs(fields, [sg.data("dense", [-1, DENSE_VALUES])], tasks)

    def declare(self) -> WorkloadProgram:
        with sg.program_guard(main := sg.Program(), startup := sg.Program()):
            loss = MODELS[self.model](self._inputs()).loss
            sg.optimizer.Adagrad(LEARNING_RATE, initial_accumulator_value=1e-6).minimize(loss)
        return WorkloadProgram(
            main, startup, loss, [each for each in main.list_vars() if each.op.kind == "feed"], {}
        )

    def padded(self, declared: WorkloadProgram, batches: int) -> dict[str, np.ndarray]:
        rng, size, columns = np.random.default_rng(0), batches * self.batch_size, {}
        for feed in declared.feeds:
            if feed.type.is_float:
                values = rng.random((size, feed.shape[1]), np.float32)
                columns[feed.name] = values if feed.name == "dense" else values.round()
            else:
                least, most = LENGTHS.get(feed.name, (1, 1))
                is_present = np.arange(most) < rng.integers(least, most + 1, (size, 1))
                columns[feed.name] = np.where(is_present, zipf_ids(rng, (size, most), ROWS), -1)
        return columns

    def examples(self, declared: WorkloadProgram, batches: int) -> dict[str, np.ndarray | list[np.ndarray]]:
        return {
            name: [row[row >= 0] for row in column] if name in LENGTHS else column
            for name, column in self.padded(declared, batches).items()
        }
