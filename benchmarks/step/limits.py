"""What this machine could do at best on a workload, from its arithmetic and its memory traffic.

A virtual machine's speed drifts, so the machine is measured again after each of our rounds.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np

from slotgraph.bench.timing import Bench
from slotgraph.bench.workloads import WORKLOADS
from slotgraph.graph.plans.planner import plan_step

SECONDS = 0.5


class Amounts(NamedTuple):
    """Arithmetic operations and bytes of memory traffic, for one example or for one second."""

    operations: float
    bytes: float


def calls_per_second(work: Callable[[], object]) -> float:
    work()
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < SECONDS:
        work()
        calls += 1
    time.sleep(0.2)  # a library's threads go on spinning
    return calls / elapsed


class Machine:
    """This machine's measured arithmetic and memory speeds."""

    def __init__(self) -> None:
        self._matrix = np.random.default_rng(0).random((1536, 1536), np.float32)
        self._arrays = [np.ones(1 << 26, np.float32) for _ in range(os.cpu_count() or 1)]
        self._product = jax.jit(jax.numpy.matmul)

    def operations_per_second(self) -> float:
        """Measures a large matrix product on all cores, with the faster of NumPy's library and XLA's."""
        matrix, on_device, result = self._matrix, jax.device_put(self._matrix), np.empty_like(self._matrix)
        ways = (
            lambda: self._product(on_device, on_device).block_until_ready(),
            lambda: np.matmul(matrix, matrix, out=result),
        )
        return 2 * len(matrix) ** 3 * max(map(calls_per_second, ways))

    def bytes_per_second(self) -> float:
        """Measures the bytes read and written while every core streams through memory in place."""
        arrays = self._arrays
        with ThreadPoolExecutor(len(arrays)) as pool:
            calls = calls_per_second(lambda: list(pool.map(lambda each: np.negative(each, out=each), arrays)))
        return 2 * sum(each.nbytes for each in arrays) * calls


def needs_of(bench: Bench) -> Amounts:
    """Returns the operations and the memory traffic that one example needs.

    Operations are those of the matrix products, forward and backward. Traffic is one read and one write of
    each row that a batch touches, with its optimizer state.
    """
    plan, size = plan_step(bench.declared.main.graph, []), bench.dataset.batch_size
    products = (op for op in plan.dense_ops if op.kind in ("matmul", "layer"))
    traffic = 0
    for group in plan.groups:
        slots = (slot for pull in group.pulls for slot in pull.slots)
        rows = {
            (plan.layout[slot.tables[0]].table_slice, id)
            for slot in slots
            for id in bench.examples[slot.ids][:size].flat
        }
        traffic += 2 * 4 * group.group.words * len(rows)
    return Amounts(sum(6 * plan.graph.types[op.inputs[1]].item_size for op in products), traffic / size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=7)
    arguments, machine = parser.parse_args(), Machine()
    print("| Workload | Examples/s | Limit | Our share | Its range | Bound by |\n|---|--:|--:|--:|--:|---|")
    for name in arguments.workloads:
        bench = Bench(WORKLOADS[name])
        bench.warm_up()
        needs, rounds = needs_of(bench), []
        for _ in range(arguments.rounds):
            rate = bench.round(SECONDS)
            has = Amounts(machine.operations_per_second(), machine.bytes_per_second())
            limit = 1 / max(needs.operations / has.operations, needs.bytes / has.bytes)
            rounds.append((rate, limit, rate / limit, *has))
        rate, limit, share, operations, traffic = map(statistics.median, zip(*rounds, strict=True))
        shares = [each[2] for each in rounds]
        by_products = needs.operations / operations > needs.bytes / traffic
        bound = (
            f"Products, at {operations / 1e9:.0f} GFLOP/s"
            if by_products
            else f"Rows, at {traffic / 1e9:.0f} GB/s"
        )
        print(
            f"| `{name}` | {round(rate, -3):,.0f} | {round(limit, -3):,.0f} | {share:.0%} "
            f"| {min(shares):.0%} to {max(shares):.0%} | {bound} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
