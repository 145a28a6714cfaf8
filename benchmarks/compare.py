"""slotgraph beside PyTorch with FBGEMM, on the same batches, in alternating rounds. `make bench` runs it."""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from slotgraph.bench.timing import Bench
from slotgraph.bench.workloads import LEARNING_RATE, WORKLOADS

CHECKED_STEPS = 8


@contextlib.contextmanager
def peer(python: str, script: str, name: str, ours: Bench) -> Iterator[Callable[..., Any]]:
    """A peer in a process of its own, with our initial weights and our batches. It is idle between calls."""
    with tempfile.TemporaryDirectory() as folder:
        weights = {each.name: ours.scope.get(each) for each in ours.declared.main.all_parameters()}
        np.savez(Path(folder, "weights.npz"), **weights)
        np.savez(Path(folder, "examples.npz"), **ours.examples)
        del weights
        settings = {
            "workload": name,
            "folder": folder,
            "batch_size": WORKLOADS[name].batch_size,
            "learning_rate": LEARNING_RATE,
        }
        command = [python, str(Path(__file__).parent / "peers" / script), json.dumps(settings)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

            def call(call: str, **arguments: Any) -> Any:
                assert process.stdin and process.stdout
                print(json.dumps({"call": call, **arguments}), file=process.stdin, flush=True)
                answer = process.stdout.readline()
                if not answer:
                    raise SystemExit(f"{script} stopped; its error is above")
                return json.loads(answer)

            yield call


def check_agreement(name: str, ours: Bench, their_losses: list[float]) -> None:
    size = WORKLOADS[name].batch_size
    for step, theirs in enumerate(their_losses):
        feed = {slot: column[step * size : (step + 1) * size] for slot, column in ours.examples.items()}
        (loss,) = ours.executor.run(ours.declared.main, feed, ours.declared.loss)
        if not np.isclose(loss, theirs, rtol=2e-3):
            raise SystemExit(f"{name}: the losses differ at step {step + 1}: ours is {loss}, theirs {theirs}")


def compare(name: str, python: str, rounds: int, seconds: float) -> str:
    ours = Bench(WORKLOADS[name])
    with peer(python, "pytorch.py", name, ours) as theirs:
        their_losses, configuration = theirs("losses", steps=CHECKED_STEPS), theirs("tune")
        compiling = ours.warm_up()
        ours.executor.run(ours.declared.startup)
        check_agreement(name, ours, their_losses)
        rates = [(ours.round(seconds), theirs("round", seconds=seconds)) for _ in range(rounds)]
    our_rate, their_rate = map(statistics.median, zip(*rates, strict=True))
    figures = [
        f"{our_rate:,.0f}",
        f"{their_rate:,.0f}",
        f"{our_rate / their_rate:.2f}x",
        f"{compiling:.1f} s",
    ]
    return f"| `{name}` | {' | '.join(figures)} | {configuration} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--torch-python", required=True, help="a Python that has torch and fbgemm-gpu-cpu")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=2, help="the least that a round lasts")
    arguments = parser.parse_args()
    print(f"Examples per second. JAX {jax.__version__} on {jax.default_backend()}, {os.cpu_count()} cores.\n")
    print("| Workload | slotgraph | Peer | Ratio | Our compilation | Peer's best configuration |")
    print("|---|--:|--:|--:|--:|---|")
    for name in arguments.workloads:
        print(compare(name, arguments.torch_python, arguments.rounds, arguments.seconds), flush=True)


if __name__ == "__main__":
    main()
