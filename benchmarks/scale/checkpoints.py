"""How long a save stalls training, and how much memory restoring takes, with about 1 GB of state."""

import argparse
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

import slotgraph as sg
from slotgraph.bench.timing import Bench
from slotgraph.bench.workloads import FIELDS, WORKLOADS

ROW_BYTES = 4 * 2 * 17  # factors and a linear weight, with Adagrad's state for each
SAVES = 5


def fm(gigabytes: float, batches: int) -> Bench:
    return Bench(replace(WORKLOADS["fm"], rows=int(gigabytes * 1e9 / FIELDS / ROW_BYTES)), batches)


def copy_seconds(gigabytes: float) -> float:
    source, target = np.ones((2, int(gigabytes * 1e9)), np.uint8)
    times = []
    for _ in range(5):
        start = time.perf_counter()
        np.copyto(target, source)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure_stalls(gigabytes: float, folder: str) -> None:
    """Prints how long each save stalls training, which is how much longer than usual its step took.

    Saves are far enough apart for each to finish.
    """
    bench, ends, save_every = fm(gigabytes, 256), [time.perf_counter()], 7680
    bench.warm_up()
    for _ in sg.train_epoch_range(SAVES * save_every // 256 + 1, folder, save_every_steps=save_every + 7):
        bench.executor.train_from_dataset(
            bench.declared.main, bench.dataset, callback=lambda step: ends.append(time.perf_counter())
        )
    steps = np.diff(ends)
    stalls = steps[save_every + 7 :: save_every + 7] - np.median(steps)
    copy = copy_seconds(gigabytes)
    print(f"one memory copy: {copy:.3f} s; a usual step: {np.median(steps) * 1000:.1f} ms")
    print(
        "stalls, in copies:",
        ", ".join(f"{stall / copy:.2f}" for stall in stalls),
        "(the first touches its buffer)",
    )


def peak_bytes() -> int:
    status = Path("/proc/self/status")
    if status.exists():  # unlike ru_maxrss, this doesn't count the parent's peak
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure_restore(gigabytes: float, folder: str) -> None:
    """Prints the time and the peak memory of a restore.

    The baseline is this process after it has saved, loaded and trained a tiny model.
    """
    tiny = fm(0.001, 1)
    with tempfile.TemporaryDirectory() as scratch:
        sg.save(tiny.declared.main, scratch, scope=tiny.scope)
        sg.load(tiny.declared.main, scratch, scope=tiny.scope)
    tiny.warm_up()
    bench = fm(gigabytes, 8)
    baseline, start = peak_bytes(), time.perf_counter()
    list(sg.train_epoch_range(0, folder))
    seconds, restored = time.perf_counter() - start, peak_bytes()
    address = bench.scope.rows("factors0").store.array.unsafe_buffer_pointer()
    bench.warm_up()
    in_place = address == bench.scope.rows("factors0").store.array.unsafe_buffer_pointer()
    ratios = [(peak - baseline) / (gigabytes * 1e9) for peak in (restored, peak_bytes())]
    print(f"restoring: {seconds:.1f} s; peak {ratios[0]:.2f}x the state, over {baseline / 1e6:.0f} MB")
    print(f"training on: peak {ratios[1]:.2f}x; the table stayed at its address: {in_place}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1)
    parser.add_argument("--restore", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.restore:
        return measure_restore(arguments.gigabytes, arguments.restore)
    with tempfile.TemporaryDirectory() as folder:
        measure_stalls(arguments.gigabytes, folder)
        sys.stdout.flush()
        subprocess.run(
            [sys.executable, __file__, f"--gigabytes={arguments.gigabytes}", f"--restore={folder}"],
            check=True,
        )


if __name__ == "__main__":
    main()
