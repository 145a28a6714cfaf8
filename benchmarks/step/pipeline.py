"""Two balanced stages on two cores, on one core, and unpipelined; and their live activations."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import slotgraph as sg

WIDTH, LAYERS, MICROBATCH, MICROBATCHES, ROUNDS = 512, 4, 256, 16, 5


def trainer(
    microbatches: int | None, schedule: str = "1F1B"
) -> tuple[sg.Executor, sg.Program, dict[str, np.ndarray]]:
    main = sg.Program()
    with sg.program_guard(main, sg.Program()):
        x = sg.data("x", [-1, WIDTH])
        for stage in range(2):
            with sg.device_guard(stage) if microbatches else contextlib.nullcontext():
                for _ in range(LAYERS):
                    x = sg.nn.fc(x, WIDTH, activation="relu")
        adagrad = sg.optimizer.Adagrad(0.001)
        optimizer = (
            sg.optimizer.PipelineOptimizer(adagrad, microbatches, schedule=schedule)
            if microbatches
            else adagrad
        )
        optimizer.minimize(sg.mean(sg.square(x - 1)))
    executor = sg.Executor(scope=sg.Scope())
    executor.run(main.startup)
    return (
        executor,
        main,
        {
            "x": np.random.default_rng(0).random(
                (MICROBATCH * (microbatches or MICROBATCHES), WIDTH), np.float32
            )
        },
    )


def serve(pipelined: bool, cores: int) -> None:
    """Trains one pass for each line of standard input, and prints its examples per second."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    executor, main, batch = trainer(MICROBATCHES if pipelined else None)
    dataset = sg.InMemoryDataset()
    dataset.init(len(batch["x"]), [main.var("x")])
    dataset.load_into_memory({"x": np.tile(batch["x"], (4, 1))})
    for _ in sys.stdin:
        print(executor.train_from_dataset(main, dataset).examples_per_second, flush=True)


def speeds() -> None:
    ways = {"pipelined, two cores": "1 2", "pipelined, one core": "1 1", "unpipelined, two cores": "0 2"}
    with contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        servers = [
            stack.enter_context(subprocess.Popen([sys.executable, __file__, *each.split()], **pipes))
            for each in ways.values()
        ]

        def rate(server: subprocess.Popen[str]) -> float:
            print(file=server.stdin, flush=True)
            return float(server.stdout.readline())

        rounds = [list(map(rate, servers)) for _ in range(1 + ROUNDS)][1:]
    rates = list(map(statistics.median, zip(*rounds, strict=True)))
    for way, each in zip(ways, rates, strict=True):
        print(f"{way}: {each:,.0f} examples/s; the first is {rates[0] / each:.2f} times this")


def activations() -> None:
    print(
        f"\n| Micro-batches of {MICROBATCH} | 1F1B | F-then-B | Time with both stages at work, 1F1B |\n"
        "|--:|--:|--:|--:|"
    )
    for microbatches in (2, 8, 32):
        cells = []
        for schedule in ("F-then-B", "1F1B"):
            executor, main, batch = trainer(microbatches, schedule)
            with tempfile.TemporaryDirectory() as folder:
                for _ in range(2):
                    executor.run(main, batch, trace=Path(folder, "trace.json"))
                events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
            cells.insert(
                0, f"{max(each['args']['bytes'] for each in events if each['ph'] == 'C') / 1e6:.1f} MB"
            )
        spans = [(each["tid"], each["ts"], each["ts"] + each["dur"]) for each in events if each["ph"] == "X"]
        shared = sum(max(min(a[2], b[2]) - max(a[1], b[1]), 0) for a in spans for b in spans if a[0] < b[0])
        print(
            f"| {microbatches} | {' | '.join(cells)} | "
            f"{shared / (max(each[2] for each in spans) - spans[0][1]):.0%} |"
        )


if __name__ == "__main__":
    if len(sys.argv) > 1:
        serve(bool(int(sys.argv[1])), int(sys.argv[2]))
    else:
        speeds()
        activations()
