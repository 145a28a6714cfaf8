"""How fast MultiSlot text is parsed, beside PaddlePaddle on the same files and cores.

    python -m benchmarks.jobs.feed_parse --paddle-python PADDLE_ENV/bin/python

That environment needs `pip install paddlepaddle==2.6.2 "numpy<2" setuptools`. Each measurement runs in a
process of its own, and the best of the repeats counts.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

# The number of id slots, the most ids in one, and the bits of an id.
SHAPES = {"one 20-bit id a slot": (26, 1, 20), "up to 15 64-bit ids a slot": (100, 15, 64)}
FILES = 4


def write_file(path: Path, shape: str, megabytes: float) -> int:
    """Returns the number of examples. No slot is empty and no id is 0, as Paddle reads neither."""
    slots, longest, bits = SHAPES[shape]
    rng = random.Random(0)
    lines = []
    for _ in range(1000):
        lists = [[rng.randrange(1, 2**bits) for _ in range(rng.randint(1, longest))] for _ in range(slots)]
        lines.append(" ".join(" ".join(map(str, [len(ids), *ids])) for ids in [[1], *lists]) + "\n")
    text = "".join(lines).encode()
    repeats = max(round(megabytes * 1e6 / len(text)), 1)
    with path.open("wb") as file:
        file.writelines([text] * repeats)
    return len(lines) * repeats


def declare(data: Callable[..., Any], shape: str) -> list[Any]:
    slots = [data(f"slot_{number}", [-1, 1], "int64", lod_level=1) for number in range(SHAPES[shape][0])]
    return [data("click", [-1, 1], "int64"), *slots]


def measure(system: str, shape: str, threads: int, files: list[str]) -> tuple[float, int]:
    if system == "paddle":
        import paddle

        paddle.enable_static()
        dataset, data = paddle.distributed.InMemoryDataset(), paddle.static.data
    else:
        import slotgraph as sg

        dataset, data = sg.QueueDataset() if system == "stream" else sg.InMemoryDataset(), sg.data
    dataset.init(batch_size=1024, use_var=declare(data, shape), pipe_command="cat", thread_num=threads)
    dataset.set_filelist(files)
    start = time.perf_counter()
    if system == "stream":
        examples = sum(batch.size for batch in dataset)
    else:
        dataset.load_into_memory()
        examples = int(dataset.get_memory_data_size())
    return time.perf_counter() - start, examples


def best_seconds(python: str, job: list[Any], examples: int, repeats: int) -> float:
    times = []
    for _ in range(repeats):
        done = subprocess.run(
            [python, __file__, "--measure", json.dumps(job)], capture_output=True, text=True
        )
        if done.returncode:
            sys.exit(done.stderr)
        seconds, found = json.loads(done.stdout.splitlines()[-1])
        if found != examples:
            sys.exit(f"{job[0]} read {found} examples of {examples}")
        times.append(seconds)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--paddle-python", default=os.environ.get("PADDLE_PYTHON"))
    parser.add_argument("--megabytes", type=float, default=1000)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure(*json.loads(arguments.measure))))
        return
    pythons = {"stream": sys.executable, "load": sys.executable, "paddle": arguments.paddle_python}
    print("| Lines | Threads | Streaming, MB/s | Loading, MB/s | Paddle loading, MB/s | Loading / Paddle |")
    print("|---|---|---|---|---|---|")
    for shape in SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(folder, f"part-{number}") for number in range(FILES)]
            examples = sum(write_file(path, shape, arguments.megabytes / FILES) for path in paths)
            megabytes = sum(path.stat().st_size for path in paths) / 1e6
            for threads in arguments.threads:
                job = [shape, threads, list(map(str, paths))]
                rates = [
                    megabytes / best_seconds(python, [system, *job], examples, arguments.repeats)
                    for system, python in pythons.items()
                    if python
                ]
                ratio = [f"{rates[1] / rates[2]:.1f}"] if arguments.paddle_python else ["-", "-"]
                print("|", " | ".join([shape, str(threads), *(f"{rate:.0f}" for rate in rates), *ratio]), "|")


if __name__ == "__main__":
    main()
