"""Two workers on a core each, against one worker on one core; and what geo training costs in AUC.

`make bench-scaling SLOTGRAPH_DATA=FOLDER` runs it. It fails if a target is missed.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil

from benchmarks.support.checks import Checks, all_met
from benchmarks.support.whole_job_data import written
from slotgraph import fleet
from slotgraph.bench.timing import BATCHES, Bench
from slotgraph.bench.workloads import WORKLOADS
from slotgraph.demo import write_clicks

SLOTGRAPH = [sys.executable, "-m", "slotgraph"]
# By workload, batch size and steps between exchanges, which is 0 in synchronous training.
TARGETS = {("deepfm", 1024, 0): 1.2, ("deepfm", 1024, 256): 1.7, ("fm", 4096, 0): 0.8}
JOB_ROWS, JOB_SYNC_EVERY, JOB_TARGET = 4_000_000, 256, 1.3
QUALITY_SYNC_EVERY, AUC_TOLERANCE = 64, 0.002
PASSES, ROUNDS = 3, 3


def worker(model: str, batch_size: int, sync_every: int) -> None:
    """Prints the examples a second, and the bytes that a worker sends in a step."""
    fleet.init()
    steps = BATCHES * WORKLOADS[model].batch_size // batch_size
    bench = Bench(replace(WORKLOADS[model], batch_size=batch_size), steps, sync_every=sync_every or None)
    bench.warm_up()
    before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
    rate = statistics.median(bench.round(0) for _ in range(PASSES))
    sent = psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before
    fleet.util.print_on_rank(json.dumps([rate, sent / (PASSES * steps * fleet.worker_num())]), 0)


def launched(workers: int, *command: object) -> str:
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:workers]))
    launch = ["taskset", "-c", cores, *SLOTGRAPH, "launch", f"--nproc={workers}", "--"]
    done = subprocess.run([*launch, *map(str, command)], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return done.stdout


def train(folder: Path, workers: int, sync_every: int, *flags: object) -> str:
    """Trains a job with an empty data cache, and returns its JSON output."""
    for stale in ("run", "cache/slotgraph/data"):
        shutil.rmtree(folder / stale, ignore_errors=True)
    geo = ["--sync-every", sync_every] if workers > 1 else []
    return launched(workers, *SLOTGRAPH, "train", *flags, *geo, "--out", folder / "run", "--json")


def in_turn(measure: Callable[[int], list[float]]) -> list[list[float]]:
    """Measures one worker and two in alternating rounds, and returns the medians for each."""
    rounds = [[measure(workers) for workers in (1, 2)] for _ in range(ROUNDS)]
    return [list(map(statistics.median, zip(*own, strict=True))) for own in zip(*rounds, strict=True)]


def from_memory(data: Path, folder: Path) -> Checks:
    def measure(work: tuple[str, int, int], workers: int) -> list[float]:
        return json.loads(launched(workers, sys.executable, "-m", __spec__.name, *work))

    for work, target in TARGETS.items():
        (model, batch_size, sync_every), ((one, _), (two, sent)) = work, in_turn(partial(measure, work))
        mode = f"geo every {sync_every}" if sync_every else "synchronous"
        figures = f"{one:,.0f} and {two:,.0f} examples a second: {two / one:.2f}x; {sent:,.0f} bytes a step"
        yield f"{model}, {mode}, batch {batch_size:,}: {figures}", two >= target * one


def whole_job(data: Path, folder: Path) -> Checks:
    file = written(data / "criteo", folder, JOB_ROWS, "tsv")

    def measure(workers: int) -> list[float]:
        os.sync()
        start = time.perf_counter()
        train(
            folder,
            workers,
            JOB_SYNC_EVERY,
            "--model",
            "fm",
            "--format",
            "criteo",
            "--train",
            file,
            "--epochs",
            1,
        )
        trained = time.perf_counter()
        launched(workers, *SLOTGRAPH, "predict", folder / "run/model", file, "--out", folder / "scores")
        return [trained - start, time.perf_counter() - trained]

    measure(1), measure(2)  # to fill the compilation cache
    (one, scored_by_one), (two, scored_by_two) = in_turn(measure)
    yield f"the whole fm job: {one:.1f} s and {two:.1f} s: {one / two:.2f}x", one >= JOB_TARGET * two
    yield f"its predict: {scored_by_one:.1f} s and {scored_by_two:.1f} s", scored_by_one > scored_by_two


def quality(data: Path, folder: Path) -> Checks:
    write_clicks(demo := folder / "demo.csv", demo_valid := folder / "demo-valid.csv")
    criteo = ["--format", "criteo", "--train", *sorted(data.glob("criteo/train-*"))]
    jobs = {
        "Criteo": [*criteo, "--valid", data / "criteo/valid.tsv"],
        "the demo": ["--train", demo, "--valid", demo_valid],
    }
    for name, flags in jobs.items():
        one, *several = (
            json.loads(train(folder, workers, QUALITY_SYNC_EVERY, "--model", "deepfm", *flags))["valid"][
                "auc"
            ]
            for workers in (1, 2, 4)
        )
        figures = ", ".join(f"{auc:.4f}" for auc in (one, *several))
        is_close = min(several) >= one - AUC_TOLERANCE
        yield f"deepfm's AUC on {name}, with 1, 2 and 4 workers: {figures}", is_close


def main() -> None:
    parts = {each.__name__: each for each in (from_memory, whole_job, quality)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=parts, help=", ".join(parts))
    parser.add_argument("--data", type=Path, required=True, help="a folder with criteo/train-* and valid.tsv")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = f"{scratch}/cache"
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        checks = (check for name in arguments.parts for check in parts[name](arguments.data, Path(scratch)))
        sys.exit(not all_met(checks))


if __name__ == "__main__":
    worker(sys.argv[1], *map(int, sys.argv[2:])) if "SLOTGRAPH_WORKER" in os.environ else main()
