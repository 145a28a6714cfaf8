"""Kills a job on a Kafka topic at random moments, and checks that it trained on each record exactly once.

`python -m tests.slotgraph.jobs.kafka_soak [KILLS]`. Every record has an id of its own, and the id's table
counts how often it was trained on.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from slotgraph.executor.checkpoint.series import Series
from slotgraph.executor.tables.rows import read_all
from tests.kafka import Cluster
from tests.server.support import wait_until

BATCH, FIRST, EACH_LIFE = 64, 20_480, 1280


def records(start, count):
    return [
        {"click": int(at % 3 == 0), "key": f"k{at}", "site": f"s{at % 3}"}
        for at in range(start, start + count)
    ]


def saved_steps(run):
    return max(
        (int(path.name.rpartition("-")[2]) for path in run.glob("checkpoints/[0-9]*-step-*")), default=0
    )


@contextlib.contextmanager
def training(url, run, *more):
    job = [
        "train",
        "--model",
        "lr",
        "--train",
        url,
        "--out",
        run,
        "--batch-size",
        BATCH,
        "--categorical",
        "key",
    ]
    command = [sys.executable, "-m", "slotgraph", *map(str, [*job, "--set", "checkpoint_seconds=0.1", *more])]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stderr=log) as process:

        def wait_for(holds):
            wait_until(lambda: holds() or process.poll() is not None)
            assert process.poll() is None, log.seek(0) or log.read()

        try:
            yield process, wait_for
        finally:
            process.kill()


def counts(run):
    """How often each `key` was trained on, by the newest checkpoint."""
    checkpoint = Series(run / "checkpoints").newest(lambda found: found)
    (name,) = (name for name in checkpoint.arrays if "key" in name and name.endswith("@counts"))
    return read_all(checkpoint.arrays[name])[:, 0]


def soak(cluster, run, kills, seed=0):
    rng, sent, steps = np.random.default_rng(seed), FIRST, 0
    cluster.send(records(0, FIRST))
    for _ in range(kills):
        with training(cluster.url, run) as (_, wait_for):
            cluster.send(records(sent, EACH_LIFE // 2))
            wait_for(lambda before=steps: saved_steps(run) > before)
            for start in range(sent + EACH_LIFE // 2, sent := sent + EACH_LIFE, 40):
                cluster.send(records(start, 40))
                time.sleep(rng.uniform(0, 0.03))
            time.sleep(rng.uniform(0, 0.1))
        steps = saved_steps(run)
    with training(cluster.url, run) as (process, wait_for):
        cluster.send(records(sent, BATCH))
        wait_for(lambda: saved_steps(run) * BATCH >= sent + BATCH)
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM
    assert saved_steps(run) * BATCH == sent + BATCH
    assert counts(run).ravel().tolist() == [1] * (sent + BATCH)
    return sent + BATCH


if __name__ == "__main__":
    with contextlib.closing(Cluster()) as opened, tempfile.TemporaryDirectory() as scratch:
        kills = int(sys.argv[1]) if sys.argv[1:] else 50
        total = soak(opened, Path(scratch, "run"), kills, os.getpid())
    print(f"{kills} kills: each of {total:,} records was trained on once")
