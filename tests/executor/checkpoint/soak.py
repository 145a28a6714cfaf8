"""Kills real training processes at random moments, and checks that they resume exactly.

python -m tests.executor.checkpoint.soak [KILLS] [SEED] [KIND...]
"""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

from slotgraph.executor.runtime.geo import ROUNDS_TO_AGREEMENT
from tests.executor.checkpoint import soak_job
from tests.executor.checkpoint.soak_job import EPOCHS, KINDS, SAVE_EVERY, STEPS_PER_EPOCH, WORKERS

TOTAL_STEPS = EPOCHS * STEPS_PER_EPOCH
STARTING = threading.Lock()  # starting a process polls the others, which two threads must not do at once


class Forked:
    """Like Popen, from a process that has only imported the libraries, which takes most of a short run."""

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["orbax.checkpoint", "optax", "slotgraph.executor.training.saving", soak_job.__name__]
    )

    def __init__(self, environment, *arguments):
        readers, writers = zip(*(self.context.Pipe(duplex=False) for _ in range(2)), strict=True)
        self.process = self.context.Process(
            target=soak_job.forked_main, args=(writers, environment, *arguments)
        )
        with STARTING:
            self.process.start()
        self.stdout, self.stderr = (os.fdopen(os.dup(each.fileno())) for each in readers)
        for each in (*readers, *writers):
            each.close()

    def send_signal(self, number):
        with STARTING:
            if self.process.is_alive():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self.process.pid, number)

    def __enter__(self):
        return self

    def __exit__(self, *details):
        self.stdout.close()
        self.stderr.close()
        multiprocessing.connection.wait([self.process.sentinel])
        with STARTING:
            self.process.join()
        self.returncode = self.process.exitcode


def start(kind, data, out, forked):
    automatic = {
        "SLOTGRAPH_CHECKPOINT_DIR": str(out / "checkpoints"),
        "SLOTGRAPH_CHECKPOINT_STEPS": str(SAVE_EVERY),
    }
    if forked and kind not in WORKERS:
        return Forked(automatic if kind == "automatic" else {}, kind, str(data), str(out))
    environment = os.environ | (automatic if kind == "automatic" else {})
    command = [sys.executable, "-m", soak_job.__name__, kind, data, out]
    if kind in WORKERS:
        command = [sys.executable, "-m", "slotgraph", "launch", "--nproc=2", "--share-cores", "--", *command]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment
    )


def kill_a_worker(launcher, out, which):
    """Unless it has yet to start, or has ended. The launcher then stops the other."""
    with contextlib.suppress(FileNotFoundError, ValueError, psutil.NoSuchProcess):
        worker = psutil.Process(int(Path(out, f"pid-{launcher.pid}-{which}").read_text()))
        if worker.ppid() == launcher.pid:
            worker.kill()


def committed_steps(out):
    return max((int(path.name.rpartition("-")[2]) for path in out.glob("checkpoints/[0-9]*")), default=0)


def attempt(kind, data, out, stop_after=None, delay=0.0, number=signal.SIGKILL):
    """The lines of a run that gets the signal `delay` after it has printed `stop_after` of them."""
    with start(kind, data, out, forked=number == signal.SIGKILL) as process:
        lines = [process.stdout.readline() for _ in range(stop_after or 0)]
        if stop_after is not None:
            time.sleep(delay)
            kill_a_worker(process, out, stop_after % 2) if kind in WORKERS else process.send_signal(number)
        lines += process.stdout.readlines()
        errors = process.stderr.read()
    assert process.returncode in ((0,) if stop_after is None else (0, -number, 128 + number)), errors
    assert "passing over" not in errors, errors
    return [line for line in lines if line.endswith("\n")], process.returncode


def check_final(out, reference):
    with np.load(out / "final.npz") as final, np.load(reference / "final.npz") as expected:
        assert (final["visits"] == EPOCHS).all(), "an example was not trained on once in every epoch"
        assert "grown" not in final or final["grown@history"][1:].min() > 200, "few rows came and went"
        assert final.files == expected.files
        for name in final.files:
            assert final[name].tobytes() == expected[name].tobytes(), f"{name} differs"


def soak(kind, kills, seed, folder):
    """Returns where the kills fell, and the lines of an uninterrupted run."""
    rng, data, reference, tally = (
        random.Random(f"{kind} {seed}"),
        folder / "data",
        folder / "reference",
        Counter(),
    )
    data.mkdir(parents=True)
    soak_job.write_files(data)
    expected, _ = attempt(kind, data, reference)
    assert len(expected) == TOTAL_STEPS
    tally["longest_window"] = int(np.load(reference / "windows.npy").max())
    assert tally["longest_window"] >= 8 or kind not in (
        "queue",
        "memory",
        "pipe",
        "uncapped",
        "uncapped-tiered",
    )
    while tally["kills"] < kills:
        out, status = Path(tempfile.mkdtemp(dir=folder)), None
        while status != 0:
            saved = committed_steps(out)
            # Some fall while the process starts or restores; the rest anywhere among its steps and saves.
            stop_after, delay = (
                (0, rng.uniform(0, 1.0)) if rng.random() < 0.1 else (rng.randint(1, 60), rng.uniform(0, 0.04))
            )
            lines, status = attempt(kind, data, out, stop_after if tally["kills"] < kills else None, delay)
            assert lines == expected[saved : saved + len(lines)], f"{kind} did not go on from step {saved}"
            # A save waits for the one before it, so at most two intervals are ever uncommitted.
            # In geo training, a save also waits for the copies to agree.
            interval = SAVE_EVERY + ROUNDS_TO_AGREEMENT * (WORKERS.get(kind, (kind, 0))[1] or 0)
            assert saved + len(lines) - committed_steps(out) <= 2 * interval
            if status != 0:
                tally.update(
                    kills=1, during_saves=any(out.glob("checkpoints/.*.partial")), before_a_step=not lines
                )
                tally.update(["during_exchanges"] * any(out.glob("exchanging-*")))
        check_final(out, reference)
        assert not any(out.glob("checkpoints/.*.partial"))
        tally["finished_runs"] += 1
    return tally, expected


if __name__ == "__main__":
    kills, seed = map(int, sys.argv[1:3] + ["200", "0"][len(sys.argv) - 1 :])
    kinds = sys.argv[3:] or KINDS
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(2) as pool:
        tallies = pool.map(lambda kind: soak(kind, -(-kills // len(kinds)), seed, Path(scratch, kind)), kinds)
        for kind, (tally, _) in zip(kinds, tallies, strict=True):
            print(
                f"{kind}: every run ended bit-identical;",
                ", ".join(f"{key} {count}" for key, count in tally.items()),
                flush=True,
            )
