"""slotgraph beside its peers, on the same batches, in alternating rounds. `make bench` runs it."""

import argparse
import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np

import slotgraph as sg
from benchmarks.support.chart import write_chart
from benchmarks.support.peer_settings import at_its_fastest
from slotgraph.bench.timing import Bench
from slotgraph.bench.workloads import LEARNING_RATE, WORKLOADS

CHECKED_STEPS = 8
OURS, XLA_ONLY, FROM_FILES = "slotgraph", "slotgraph, XLA only", "`fm` from files"
Rates = dict[str, float]


def write_weights(folder: Path, ours: Bench) -> None:
    np.savez(
        folder / "weights.npz",
        **{each.name: ours.scope.get(each) for each in ours.declared.main.all_parameters()},
    )


def write_inputs(folder: Path, ours: Bench) -> None:
    """Writes our initial weights, and our batches as arrays and as MultiSlot text."""
    write_weights(folder, ours)
    np.savez(folder / "examples.npz", **ours.examples)
    columns = ours.examples.values()
    line = " ".join(
        f"{each.shape[1]}" + (" %d" if each.dtype.kind == "i" else " %g") * each.shape[1] for each in columns
    )
    for number, rows in enumerate(np.split(np.hstack(list(columns)), 4)):
        np.savetxt(folder / f"part-{number}", rows, line)


@contextlib.contextmanager
def peer(command: list[str], name: str, folder: Path, batch_size: int) -> Iterator[Callable[..., Any]]:
    """Starts a peer in its own process, and yields a function that calls it. It is idle between calls."""
    python, script, *more = command
    settings = {
        "workload": name,
        "folder": str(folder),
        "batch_size": batch_size,
        "learning_rate": LEARNING_RATE,
    }
    python = os.path.abspath(shutil.which(python) or python)
    arguments = [
        python,
        str(Path(__file__).resolve().parents[1] / "peers" / script),
        json.dumps(settings),
        *more,
    ]
    with (
        tempfile.TemporaryFile("w+") as log,
        # Paddle leaves files in its working folder.
        subprocess.Popen(
            [*at_its_fastest(folder), *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            cwd=folder,
        ) as process,
    ):

        def call(call: str, **arguments: Any) -> Any:
            assert process.stdin and process.stdout
            print(json.dumps({"call": call, **arguments}), file=process.stdin, flush=True)
            if answer := process.stdout.readline():
                return json.loads(answer)
            log.seek(0)
            raise SystemExit(f"{script} stopped:\n{log.read()[-3000:]}")

        yield call


def first_losses(ours: Bench, size: int) -> list[float]:
    feeds = (
        {slot: column[step * size :][:size] for slot, column in ours.examples.items()}
        for step in range(CHECKED_STEPS)
    )
    return [ours.executor.run(ours.declared.main, feed, ours.declared.loss)[0].item() for feed in feeds]


def check_agreement(system: str, losses: list[float], expected: list[float]) -> None:
    if not np.allclose(losses, expected, rtol=2e-3):
        raise SystemExit(f"the losses of {system} are {losses}, and ours {expected}")


@mock.patch.dict(os.environ, SLOTGRAPH_NATIVE="feed")
def with_xla_kernels(work: Callable[..., Any], *arguments: Any) -> Any:
    return work(*arguments)


def medians(systems: dict[str, Callable[[float], float]], rounds: int, seconds: float) -> Rates:
    rates = [[timed(seconds) for timed in systems.values()] for _ in range(rounds)]
    return dict(zip(systems, map(statistics.median, zip(*rates, strict=True)), strict=True))


def compare(name: str, peers: dict[str, list[str]], rounds: int, seconds: float) -> dict[str, Rates]:
    workload = WORKLOADS[name]
    ours, xla_only = Bench(workload), Bench(workload)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_inputs(folder, ours)
        expected = first_losses(ours, workload.batch_size)
        check_agreement(XLA_ONLY, with_xla_kernels(first_losses, xla_only, workload.batch_size), expected)
        systems = {OURS: ours.round, XLA_ONLY: lambda seconds: with_xla_kernels(xla_only.round, seconds)}
        calls = {
            system: stack.enter_context(peer(command, name, folder, workload.batch_size))
            for system, command in peers.items()
        }
        for system, call in calls.items():
            check_agreement(system, call("losses", steps=CHECKED_STEPS), expected)
        for system, call in calls.items():
            print(f"{name}: {call('tune')}", file=sys.stderr)
            systems[system] = lambda seconds, call=call: call("round", seconds=seconds)
        with_xla_kernels(xla_only.warm_up)
        print(f"{name}: slotgraph compiled in {ours.warm_up():.1f} s", file=sys.stderr)
        results = {f"`{name}`": medians(systems, rounds, seconds)}
        if name == "fm" and "Paddle" in calls:
            ours.dataset = sg.QueueDataset()
            ours.dataset.init(workload.batch_size, ours.declared.feeds, thread_num=os.cpu_count() or 1)
            ours.dataset.set_filelist(folder / "part-*")
            systems = {
                OURS: ours.round,
                "Paddle": lambda seconds: calls["Paddle"]("files_round", seconds=seconds),
            }
            results[FROM_FILES] = medians(systems, rounds, seconds)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--torch-python", required=True, help="a Python that has torch and fbgemm-gpu-cpu")
    parser.add_argument("--paddle-python", help="a Python that has paddlepaddle 2.6.2")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1, help="the least that a round lasts")
    parser.add_argument("--chart", type=Path, help="write an SVG chart here")
    arguments = parser.parse_args()
    peers = {
        "FBGEMM": [arguments.torch_python, "pytorch.py", "fbgemm"],
        "PyTorch sparse": [arguments.torch_python, "pytorch.py", "sparse"],
        **({"Paddle": [arguments.paddle_python, "paddle_static.py"]} if arguments.paddle_python else {}),
        "Plain JAX": [sys.executable, "plain_jax.py"],
    }
    print(f"Examples per second. JAX {jax.__version__} on {jax.default_backend()}, {os.cpu_count()} cores.\n")
    systems, results = [OURS, *peers, XLA_ONLY], {}
    print(f"| Work | Over the fastest peer | {' | '.join(systems)} |\n|---|{'--:|' * (len(systems) + 1)}")
    for name in arguments.workloads:
        for work, rates in compare(name, peers, arguments.rounds, arguments.seconds).items():
            ratio = rates[OURS] / max(rates.get(each, 0) for each in peers)
            cells = [f"{round(rates[each], -2):,.0f}" if each in rates else "" for each in systems]
            print(f"| {work} | {ratio:.1f}× | {' | '.join(cells)} |", flush=True)  # noqa: RUF001
            results[work.replace("`", "")] = {each: rates[each] for each in [OURS, *peers] if each in rates}
    if arguments.chart:
        write_chart(arguments.chart, results)


if __name__ == "__main__":
    main()
