"""What this machine could do at best on a workload, from its arithmetic and its memory traffic."""

import functools
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from slotgraph.bench.timing import Bench
from slotgraph.bench.workloads import WORKLOADS
from slotgraph.graph.plans.step import plan_step


def _least_seconds(work: Callable[[], object]) -> float:
    def timed() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return min(timed() for _ in range(8))


@functools.cache
def operations_per_second() -> float:
    """In a large matrix product on all cores, by the faster of NumPy's library and XLA's."""
    matrix = np.random.default_rng(0).random((1536, 1536), np.float32)
    on_device, product = jax.device_put(matrix), jax.jit(jax.numpy.matmul)
    ways = (lambda: product(on_device, on_device).block_until_ready(), lambda: matrix @ matrix)
    return 2 * len(matrix) ** 3 / min(map(_least_seconds, ways))


@functools.cache
def bytes_per_second() -> float:
    """Read and written, when every core streams through memory in place."""
    arrays = [np.ones(1 << 26, np.float32) for _ in range(os.cpu_count() or 1)]
    with ThreadPoolExecutor(len(arrays)) as pool:
        seconds = _least_seconds(lambda: list(pool.map(lambda each: np.negative(each, out=each), arrays)))
    return 2 * sum(each.nbytes for each in arrays) / seconds


def limit_of(bench: Bench) -> float:
    """Examples per second, if the slower of two things were all: the matrix products, forward and backward;
    or reading and writing once each row that a batch touches, with its optimizer state."""
    plan, size = plan_step(bench.declared.main.graph, []), bench.dataset.batch_size
    products = (op for op in plan.dense_ops if op.kind in ("matmul", "layer"))
    operations = size * sum(6 * plan.graph.types[op.inputs[1]].item_size for op in products)
    traffic = 0
    for group in plan.groups:
        slots = (slot for pull in group.pulls for slot in pull.slots)
        rows = {
            (plan.layout[slot.tables[0]].band, id)
            for slot in slots
            for id in bench.examples[slot.ids][:size].flat
        }
        traffic += 2 * 4 * group.group.width * len(rows)
    return size / max(operations / operations_per_second(), traffic / bytes_per_second())


if __name__ == "__main__":
    print("| Workload | Examples/s | Limit | Our share |\n|---|--:|--:|--:|")
    for name, workload in WORKLOADS.items():
        bench = Bench(workload)
        bench.warm_up()
        rate, limit = (
            statistics.median(each)
            for each in zip(*((bench.round(0.5), limit_of(bench)) for _ in range(5)), strict=True)
        )
        print(
            f"| `{name}` | {round(rate, -3):,.0f} | {round(limit, -3):,.0f} | {rate / limit:.0%} |",
            flush=True,
        )
    print(f"\n{operations_per_second() / 1e9:.0f} GFLOP/s, {bytes_per_second() / 1e9:.0f} GB/s")
