"""Growing tables and the host tier: `fm` beside its fixed tables, and the memory of many ids."""

import argparse
import resource
import statistics
import time
from dataclasses import replace

import numpy as np
import psutil

import slotgraph as sg
from slotgraph.bench.timing import BATCHES, Bench
from slotgraph.bench.workloads import FIELDS, WORKLOADS

NEW_SHARE, BUDGET_SHARE = 0.05, 0.05


def speed(rounds: int) -> None:
    workload = WORKLOADS["fm"]
    fixed, growing = Bench(workload), Bench(replace(workload, growing=True))
    table_bytes = FIELDS * workload.rows * 17 * 2 * 4
    tiered = Bench(workload, table_budget=int(BUDGET_SHARE * table_bytes))
    rng, size = np.random.default_rng(1), BATCHES * workload.batch_size

    def with_new_ids() -> float:
        """One pass, in which a twentieth of the ids have never been seen."""
        fresh = {
            name: np.where(rng.random((size, 1)) < NEW_SHARE, rng.integers(2**40, 2**63, (size, 1)), column)
            for name, column in growing.examples.items()
            if name != "label"
        }
        growing.dataset.load_into_memory(growing.examples | fresh)
        return growing.executor.train_from_dataset(growing.declared.main, growing.dataset).examples_per_second

    for each in (fixed, growing, tiered):
        each.warm_up()
    rates = [
        (fixed.round(1), statistics.harmonic_mean([with_new_ids() for _ in range(2)]), tiered.round(1))
        for _ in range(rounds)
    ]
    base, *others = map(statistics.median, zip(*rates, strict=True))
    print(f"fixed tables: {base:,.0f} examples/s")
    for name, bench, rate in zip(("growing tables", "host tier"), (growing, tiered), others, strict=True):
        stats = bench.scope.table("factors0").stats()
        print(
            f"{name}: {rate:,.0f} examples/s, {rate / base:.0%}; hit rate {stats.hit_rate:.1%}; {stats.rows:,} rows a table"
        )


def memory(count: int) -> None:
    """Width 8 with Adagrad, so weights and optimizer state are 64 bytes an id."""
    main, scope, batch = sg.Program(), sg.Scope(), 1 << 16
    with sg.program_guard(main, sg.Program()):
        vectors = sg.nn.sparse_embedding(sg.data("ids", [-1, 1], "uint64"), 8, param_attr="table")
        sg.optimizer.Adagrad(0.1).minimize(sg.mean(sg.nn.softplus(sg.nn.fc(vectors, 1))))
    executor, process = sg.Executor(scope=scope), psutil.Process()
    executor.run(main.startup)
    executor.run(main, {"ids": np.zeros(batch, np.uint64)})
    before, start = process.memory_info().rss, time.perf_counter()
    for first in range(0, count, batch):
        executor.run(
            main,
            {
                "ids": np.arange(first, min(first + batch, count), dtype=np.uint64)
                * np.uint64(0x9E3779B97F4A7C15)
            },
        )
    seconds, rows = time.perf_counter() - start, scope.table("table").stats().rows
    now, peak = (
        process.memory_info().rss - before,
        1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before,
    )
    print(
        f"{rows:,} ids in {seconds:.0f} s: {now / 1e9:.2f} GB, {now / rows - 64:.1f} bytes an id beyond weights and optimizer state"
    )
    print(f"peak during growth: {peak / 1e9:.2f} GB; the process had {before / 1e6:.0f} MB before")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "memory"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--ids", type=int, default=50_000_000)
    arguments = parser.parse_args()
    speed(arguments.rounds) if arguments.what == "speed" else memory(arguments.ids)
