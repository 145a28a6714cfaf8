"""The memory that a growing table takes for many ids."""

import argparse
import resource
import time

import numpy as np
import psutil

import slotgraph as sg


def memory(count: int) -> None:
    """Prints the memory of a growing table with `count` ids.

    It has width 8 and Adagrad, so weights and optimizer state are 64 bytes an id.
    """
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
    now = process.memory_info().rss - before
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    print(
        f"{rows:,} ids in {seconds:.0f} s: {now / 1e9:.2f} GB, "
        f"{now / rows - 64:.1f} bytes an id beyond weights and optimizer state"
    )
    print(f"peak during growth: {peak / 1e9:.2f} GB; the process had {before / 1e6:.0f} MB before")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ids", type=int, default=50_000_000)
    memory(parser.parse_args().ids)
