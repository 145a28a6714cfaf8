"""What `make gpu` runs: tests and benchmarks, in pieces of under ten minutes, each with a report."""

import argparse
import importlib.util
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

SECONDS = 540
BATCH_SIZE, BATCHES, TARGETS = 16_384, 16, {"fm": 2.0, "deepfm": 1.3}
_PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-n", "auto", "--maxschedchunk", "1"]
PIECES = {
    "steps": [*_PYTEST, *(f"tests/executor/test_{each}.py" for each in ("accelerators", "random_programs"))],
    "updates": [*_PYTEST, *(f"tests/executor/test_{each}.py" for each in ("optimizers", "smoothing"))],
    "ops": [*_PYTEST, "tests/graph/test_ops.py"],
    "checkpoints": [
        *_PYTEST,
        *(f"tests/executor/checkpoint/test_{each}.py" for each in ("resume", "stored_fixtures")),
    ],
    "jobs": [*_PYTEST, "tests/slotgraph/jobs/test_jobs.py", "-k", "every_model"],
    **{name: [sys.executable, "-m", __spec__.name, "--time", name] for name in TARGETS},
}


def time_beside_pytorch(name: str) -> bool:
    from benchmarks.step.compare import (
        CHECKED_STEPS,
        check_agreement,
        first_losses,
        medians,
        peer,
        write_weights,
    )
    from slotgraph.bench.timing import Bench
    from slotgraph.bench.workloads import WORKLOADS

    ours = Bench(replace(WORKLOADS[name], batch_size=BATCH_SIZE), BATCHES)
    with tempfile.TemporaryDirectory() as scratch:
        write_weights(folder := Path(scratch), ours)
        np.savez(folder / "examples.npz", **ours.examples)
        expected, ratios = first_losses(ours, BATCH_SIZE), []
        ours.warm_up()
        for tables in ["sparse", "fbgemm"] if importlib.util.find_spec("fbgemm_gpu") else ["sparse"]:
            with peer([sys.executable, "pytorch.py", tables], name, folder, BATCH_SIZE) as call:
                check_agreement(tables, call("losses", steps=CHECKED_STEPS), expected)
                configuration = call("tune")
                systems = {
                    "ours": ours.round,
                    "theirs": lambda seconds, call=call: call("round", seconds=seconds),
                }
                own, theirs = medians(systems, 5, 1).values()
            ratios.append(own / theirs)
            print(f"{name}: {own:,.0f} examples/s; {configuration}: {theirs:,.0f}; {own / theirs:.2f}x")
    return min(ratios) >= TARGETS[name]


def run_piece(name: str, folder: Path, device: str) -> bool:
    with (report := folder / f"{name}.txt").open("w") as file:
        print(device, file=file, flush=True)
        try:
            status = subprocess.run(PIECES[name], stdout=file, stderr=file, timeout=SECONDS).returncode
            outcome = "FAILED" if status else "passed"
        except subprocess.TimeoutExpired:
            outcome = f"STOPPED after {SECONDS} s"
        print(outcome, file=file)
    print(f"{name}: {outcome}; see {report}", flush=True)
    return outcome == "passed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pieces", nargs="*", default=list(PIECES), help=", ".join(PIECES))
    parser.add_argument("--out", type=Path, default=Path("gpu-report"), help="the folder for the reports")
    parser.add_argument("--time", choices=TARGETS, help="only time this workload, in this process")
    arguments = parser.parse_args()
    # PyTorch shares the device's memory, and the tests would otherwise compile without optimising.
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", XLA_FLAGS=os.environ.get("XLA_FLAGS", ""))
    if arguments.time:
        sys.exit(not time_beside_pytorch(arguments.time))
    import jax

    device = f"JAX {jax.__version__}, Python {sys.version.split()[0]}, {jax.devices()[0].device_kind}"
    arguments.out.mkdir(parents=True, exist_ok=True)
    passed = [run_piece(name, arguments.out, device) for name in arguments.pieces]
    sys.exit(
        "JAX found no GPU, so this ran on the CPU" if jax.default_backend() == "cpu" else not all(passed)
    )


if __name__ == "__main__":
    main()
