"""The memory of each worker of `fm`, for 1, 2 and 4 workers; and the plan for a model of a terabyte."""

import os
import resource
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import psutil

import slotgraph as sg
from slotgraph import fleet
from slotgraph.bench.timing import Bench
from slotgraph.bench.workloads import FIELDS, WORKLOADS
from slotgraph.graph.layout.shards import Cluster
from slotgraph.graph.plans.planner import plan_step
from slotgraph.graph.plans.report import format_shards


def worker(folder: str) -> None:
    def peak() -> float:
        return fleet.util.all_reduce(
            resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024e-6, "max"
        ).item()

    fleet.init()
    bench = Bench(WORKLOADS["fm"], batches=32)
    bench.warm_up()
    result = bench.executor.train_from_dataset(bench.declared.main, bench.dataset)
    held, trained = fleet.util.all_reduce(psutil.Process().memory_info().rss / 1e6, "max").item(), peak()
    sg.save(bench.declared.main, Path(folder, "saved"), scope=bench.scope)
    sizes = (bench.scope.table("factors0").stats().device_bytes / 1e6, held, trained, peak())
    cells = " | ".join(f"{size:,.0f} MB" for size in sizes)
    fleet.util.print_on_rank(f"| {fleet.worker_num()} | {cells} | {result.examples_per_second:,.0f} |", 0)


def main() -> None:
    print("| Workers | Planned tables | Held | Peak, until trained | Peak, with a save | Examples/s |")
    print("|--:|--:|--:|--:|--:|--:|", flush=True)
    for count in (1, 2, 4):
        with tempfile.TemporaryDirectory() as folder:
            launch = [sys.executable, "-m", "slotgraph", "launch", f"--nproc={count}", "--"]
            subprocess.run([*launch, sys.executable, __file__, folder], check=True)
    program = replace(WORKLOADS["deepfm"], rows=10**12 // (FIELDS * 17 * 2 * 4)).declare().main
    print(
        "\nAn estimate: deepfm with 1 TB of tables and optimizer state, on 64 devices of 32 GB, batch 65,536"
    )
    print(format_shards(plan_step(program.graph, [], None, Cluster(64, 32 * 10**9)), 65_536))


if __name__ == "__main__":
    worker(sys.argv[1]) if "SLOTGRAPH_WORKER" in os.environ else main()
