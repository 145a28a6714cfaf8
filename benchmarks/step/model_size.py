"""How `fm` scales with its rows and its slots, its peak memory, and the time from process start to a step."""

import argparse
import functools
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace

from slotgraph.bench.timing import Bench
from slotgraph.bench.workloads import FIELDS, WORKLOADS, fm_loss

FIRST_STEP = """
import os, sys
from slotgraph.cli import main
from slotgraph.executor.runtime.runner import Runner

finish = Runner.finish
Runner.finish = lambda *arguments: (finish(*arguments), os._exit(0))
main()
sys.exit(1)
"""


def rates(*benches: Bench) -> list[float]:
    rounds = [[bench.round(1) for bench in benches] for _ in range(5)]
    return list(map(statistics.median, zip(*rounds, strict=True)))


def first_step(files: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        arguments = ["train", "--model", "deepfm", "--format", "criteo", "--train", *files, "--out", folder]
        arguments += ["--epochs", "1"]
        subprocess.run([sys.executable, "-c", FIRST_STEP, *arguments], check=True, capture_output=True)
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("criteo", nargs="*", help="training files in Criteo's format")
    files, workload = parser.parse_args().criteo, WORKLOADS["fm"]
    usual = Bench(workload)
    usual.warm_up()
    state = FIELDS * workload.rows * 17 * 2 * 4
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"peak memory: {peak / 1e6:,.0f} MB, for {state / 1e6:,.0f} MB of weights and optimizer state")

    small = Bench(replace(workload, rows=workload.rows // 10))
    wide = Bench(
        replace(workload, loss=functools.partial(fm_loss, fields=300), rows=FIELDS * workload.rows // 300)
    )
    small.warm_up()
    start = time.perf_counter()
    wide.executor.compiled(wide.declared.main, (), wide.scope)
    planning, compiling = time.perf_counter() - start, wide.warm_up()
    usual_rate, small_rate, wide_rate = rates(usual, small, wide)
    print(f"a step with 10M rows takes {small_rate / usual_rate:.2f} times one with 1M")
    print(f"an id of 300 slots takes {FIELDS * usual_rate / (300 * wide_rate):.2f} times one of 26")
    print(
        f"300 slots: {compiling:.1f} s to compile, after {planning:.1f} s to plan and initialise the tables"
    )
    if files:
        first_step(files)  # fills the compilation cache
        print(
            f"from process start to deepfm's first step: "
            f"{statistics.median(first_step(files) for _ in range(3)):.1f} s"
        )


if __name__ == "__main__":
    main()
