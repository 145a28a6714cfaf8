"""How much of the plain rate is left with a callback, growing tables, the host tier or a loop of runs."""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

import slotgraph as sg
from slotgraph.bench.timing import Bench
from slotgraph.bench.workloads import WORKLOADS, Workload

NEW_SHARE, BUDGET_SHARE = 0.05, 0.05
Pass = Callable[[], tuple[int, float]]  # makes one pass, and gives its examples and its seconds


def timed(bench: Bench, **options: sg.Callback) -> tuple[int, float]:
    start = time.perf_counter()
    examples = bench.executor.train_from_dataset(bench.declared.main, bench.dataset, **options).examples
    return examples, time.perf_counter() - start


def with_new_ids(bench: Bench) -> Pass:
    """Returns a pass in which a share of the ids is new each time. Making them is not timed."""
    rng = np.random.default_rng(1)

    def one_pass() -> tuple[int, float]:
        columns = dict(bench.examples)
        for name in bench.declared.lengths:
            new, shape = rng.random(columns[name].shape) < NEW_SHARE, columns[name].shape
            columns[name] = np.where(new, rng.integers(2**40, 2**63, shape), columns[name])
        bench.dataset.load_into_memory(columns)
        return timed(bench)

    return one_pass


def loop_of_runs(bench: Bench, batch_size: int) -> Pass:
    size = len(next(iter(bench.examples.values())))

    def one_pass() -> tuple[int, float]:
        start = time.perf_counter()
        for first in range(0, size, batch_size):
            feed = {name: column[first : first + batch_size] for name, column in bench.examples.items()}
            bench.executor.run(bench.declared.main, feed, [bench.declared.loss])
        return size, time.perf_counter() - start

    return one_pass


def variants(workload: Workload) -> dict[str, Pass]:
    plain, seen, new = Bench(workload), *(Bench(replace(workload, growing=True)) for _ in range(2))
    # Adagrad keeps one float beside each weight.
    table_bytes = sum(8 * np.prod(op.type.shape) for op in plain.declared.main.graph.of_kind("table"))
    tiered = Bench(workload, table_budget=int(BUDGET_SHARE * table_bytes))
    return {
        "plain": lambda: timed(plain),
        "a callback every 100 steps": lambda: timed(
            plain, callback=sg.Callback(lambda step: step.metrics, 100)
        ),
        "growing tables, all ids seen before": lambda: timed(seen),
        "growing tables, 5% of each batch's ids new": with_new_ids(new),
        "the host tier, 5% on the device": lambda: timed(tiered),
        "a loop of Executor.run that fetches the loss": loop_of_runs(plain, workload.batch_size),
    }


def rate(one_pass: Pass, least_seconds: float) -> float:
    examples, seconds = 0, 0.0
    while seconds < least_seconds:
        more, taken = one_pass()
        examples, seconds = examples + more, seconds + taken
    return examples / seconds


def measure(name: str, rounds: int, seconds: float) -> None:
    """Prints each variant's median share of the plain rate.

    They take turns, since a machine's speed drifts.
    """
    passes = variants(WORKLOADS[name])
    for one_pass in passes.values():
        one_pass()
    rates = [
        {variant: rate(one_pass, seconds) for variant, one_pass in passes.items()} for _ in range(rounds)
    ]
    for variant in passes:
        share = statistics.median(each[variant] / each["plain"] for each in rates)
        median = statistics.median(each[variant] for each in rates)
        print(f"{name:<8} {variant:<46} {median:>10,.0f} examples/s {share:>5.0%}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["fm", "ctr-128"])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=0.7)
    arguments = parser.parse_args()
    for workload in arguments.workloads:
        measure(workload, arguments.rounds, arguments.seconds)
