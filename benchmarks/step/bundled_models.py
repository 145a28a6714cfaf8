"""Every bundled click and matching model beside the same one in PyTorch. `make bench-models` runs it."""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.step.compare import CHECKED_STEPS, check_agreement, first_losses, medians, peer, write_weights
from benchmarks.support.model_workloads import MODELS, ModelWorkload
from slotgraph.bench.timing import Bench

BATCHES = 64
TARGET, MEAN_TARGET = 1.5, 2.5


def compare(name: str, arguments: argparse.Namespace) -> float:
    workload = ModelWorkload(name)
    ours, command = Bench(workload, BATCHES), [arguments.torch_python, "pytorch_bundled.py"]
    with tempfile.TemporaryDirectory() as scratch:
        write_weights(folder := Path(scratch), ours)
        np.savez(folder / "examples.npz", **workload.padded(ours.declared, BATCHES))
        with peer(command, name, folder, workload.batch_size) as call:
            expected = first_losses(ours, workload.batch_size)
            check_agreement(f"PyTorch's {name}", call("losses", steps=CHECKED_STEPS), expected)
            configuration = call("tune")
            ours.warm_up()
            systems = {"ours": ours.round, "theirs": lambda seconds: call("round", seconds=seconds)}
            rates = medians(systems, arguments.rounds, arguments.seconds)
    cells = " | ".join(f"{round(rate, -2):,.0f}" for rate in rates.values())
    print(f"| `{name}` | {rates['ours'] / rates['theirs']:.1f}× | {cells} | {configuration} |", flush=True)  # noqa: RUF001
    return rates["ours"] / rates["theirs"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--torch-python", required=True, help="a Python that has torch and fbgemm-gpu-cpu")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.5, help="the least that a round lasts")
    arguments = parser.parse_args()
    print("| Model | Over PyTorch | slotgraph | PyTorch | Its fastest form |\n|---|--:|--:|--:|---|")
    ratios = [compare(name, arguments) for name in arguments.models]
    print(
        f"\nThe geometric mean is {statistics.geometric_mean(ratios):.2f}, and the least {min(ratios):.2f}."
    )
    sys.exit(min(ratios) < TARGET or statistics.geometric_mean(ratios) < MEAN_TARGET)


if __name__ == "__main__":
    main()
