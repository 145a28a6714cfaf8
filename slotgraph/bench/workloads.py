"""The five workloads, declared with the public API. docs/performance.md describes them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

import slotgraph as sg

LEARNING_RATE = 0.01
FIELDS, DENSE_VALUES = 26, 13

TableSize = int | None  # None for growing tables
Ids = Callable[[str, int | None], sg.Variable]  # declares a slot of so many ids, or None for a single id


def _table(ids: sg.Variable, name: str, rows: TableSize, width: int) -> sg.Variable:
    if rows is None:
        vectors = sg.nn.sparse_embedding(ids, width, param_attr=name)
    else:
        vectors = sg.nn.embedding(ids, [rows, width], param_attr=name)
    return sg.nn.sequence_pool(vectors, "sum") if ids.lod_level else vectors


def _mlp(x: sg.Variable, sizes: Sequence[int]) -> sg.Variable:
    for number, size in enumerate(sizes):
        x = sg.nn.fc(x, size, activation="relu", name=f"layer{number}")
    return sg.nn.fc(x, 1, name=f"layer{len(sizes)}")


def _logistic(logit: sg.Variable) -> sg.Variable:
    return sg.mean(sg.nn.binary_cross_entropy_with_logits(logit, sg.data("label", [-1, 1])))


def _ctr(ids: Ids, rows: TableSize) -> sg.Variable:
    deep = _mlp(_table(ids("deep_ids", 16), "deep", rows, 128), [128, 64, 32])
    return _logistic(deep + _table(ids("wide_ids", 8), "wide", rows, 1))


def _factorization(ids: Ids, rows: TableSize, fields: int = FIELDS) -> tuple[sg.Variable, sg.Variable]:
    slots = [ids(f"field{number}", None) for number in range(fields)]
    factors = sg.stack([_table(slot, f"factors{number}", rows, 16) for number, slot in enumerate(slots)])
    linear = sg.concat([_table(slot, f"linear{number}", rows, 1) for number, slot in enumerate(slots)])
    pairs = sg.square(sg.sum(factors, 1)) - sg.sum(sg.square(factors), 1)
    return sg.sum(linear, 1, keepdim=True) + 0.5 * sg.sum(pairs, 1, keepdim=True), factors


def fm_loss(ids: Ids, rows: TableSize, fields: int = FIELDS) -> sg.Variable:
    return _logistic(_factorization(ids, rows, fields)[0])


def _deepfm(ids: Ids, rows: TableSize) -> sg.Variable:
    logit, factors = _factorization(ids, rows)
    features = sg.concat([sg.flatten(factors), sg.data("dense", [-1, DENSE_VALUES])])
    return _logistic(logit + _mlp(features, [400, 400, 400]))


def _simnet(ids: Ids, rows: TableSize) -> sg.Variable:
    def encode(slot: str, length: int, tower: str) -> sg.Variable:
        return sg.nn.fc(sg.nn.softsign(_table(ids(slot, length), "words", rows, 128)), 128, name=tower)

    query = encode("query", 8, "query_tower")
    better, worse = (
        sg.nn.cosine_similarity(query, encode(slot, 16, "title_tower")) for slot in ("better", "worse")
    )
    return sg.mean(sg.nn.pairwise_hinge(better, worse, margin=0.1))


def zipf_ids(rng: np.random.Generator, shape: tuple[int, int], rows: int) -> np.ndarray:
    """Draws raw int64 ids from a Zipf distribution, scattered over the table."""
    return (rng.zipf(1.15, shape).astype(np.uint64) * np.uint64(2654435761) % np.uint64(rows)).astype(
        np.int64
    )


@dataclass(frozen=True)
class WorkloadProgram:
    """A workload's programs and feeds. `lengths` has each slot's number of ids, or None for a single id."""

    main: sg.Program
    startup: sg.Program
    loss: sg.Variable
    feeds: list[sg.Variable]
    lengths: dict[str, int | None]


@dataclass(frozen=True)
class Workload:
    """A benchmark model, with its batch size and the size of its tables."""

    loss: Callable[[Ids, TableSize], sg.Variable]
    batch_size: int
    rows: int  # of each table
    growing: bool = False

    def declare(self) -> WorkloadProgram:
        main, startup = sg.Program(), sg.Program()
        lengths: dict[str, int | None] = {}

        def ids(name: str, length: int | None) -> sg.Variable:
            lengths[name] = length
            return sg.data(name, [-1, 1], "int64", lod_level=int(length is not None))

        with sg.program_guard(main, startup):
            loss = self.loss(ids, None if self.growing else self.rows)
            sg.optimizer.Adagrad(LEARNING_RATE).minimize(loss)
        return WorkloadProgram(
            main, startup, loss, [each for each in main.list_vars() if each.op.kind == "feed"], lengths
        )

    def examples(self, declared: WorkloadProgram, batches: int, seed: int = 0) -> dict[str, np.ndarray]:
        """Generates examples with Zipf ids, and random labels and dense values."""
        rng, size = np.random.default_rng(seed), batches * self.batch_size
        columns: dict[str, np.ndarray] = {}
        for feed in declared.feeds:
            if feed.name in declared.lengths:
                columns[feed.name] = zipf_ids(rng, (size, declared.lengths[feed.name] or 1), self.rows)
            else:
                values = rng.random((size, feed.shape[1]), np.float32)
                columns[feed.name] = values.round() if feed.name == "label" else values
        return columns


WORKLOADS = {
    "ctr-128": Workload(_ctr, 128, 100_000),
    "ctr-1024": Workload(_ctr, 1024, 100_000),
    "fm": Workload(fm_loss, 1024, 384_615),
    "deepfm": Workload(_deepfm, 1024, 384_615),
    "simnet": Workload(_simnet, 128, 100_000),
}
