"""The native scorer on raw Criteo rows, beside another install of slotgraph and ONNX Runtime.

`make bench-native` runs it. The other install trains the `deepfm` that all of them score with.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

import slotgraph as sg
from benchmarks.serving import server
from slotgraph.executor.export.artifact import Artifact
from slotgraph.executor.export.onnx_export import write_onnx
from slotgraph.graph.ir import Graph, Op
from slotgraph.graph.plans.planner import plan_step

HERE, ROUNDS = Path(__file__).parent, 5


def timed(command: list[Any], folder: Path) -> list[float]:
    """Returns the seconds to a client's first score, and the other figures that it prints."""
    start = time.time()
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    first, *others = map(float, done.stdout.split())
    return [first - start, *others]


def onnx_seconds(path: Path, requests: list[dict[str, np.ndarray]]) -> float:
    """Returns the median time of the run alone, on one thread, with its inputs and outputs already bound."""
    options, seconds = onnxruntime.SessionOptions(), []
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    for request in requests:
        binding = session.io_binding()
        for each in session.get_inputs():
            binding.bind_cpu_input(each.name, request[each.name])
        binding.bind_output(session.get_outputs()[0].name)
        start = time.perf_counter()
        session.run_with_iobinding(binding)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def dense_part(run: Path, path: Path) -> dict[str, np.ndarray]:
    """Exports what is left of a model behind our encoder and tables, and returns inputs for it."""
    artifact = Artifact.open(run)
    plan = plan_step(artifact.graph, artifact.fetches)
    names = [*(name for pull in plan.pulls for name in pull.op.outputs), *plan.transfers]
    feeds = [Op("feed", (), (name,), (plan.graph.types[name],)) for name in names]
    graph = Graph((*feeds, *plan.graph.of_kind("parameter"), *plan.dense_ops), plan.graph.results)
    write_onnx(replace(artifact, graph=graph, feeds=names, data={}), path)
    return {op.output: np.ones((1, *op.type.item_shape), op.type.dtype) for op in feeds}


def server_rate(python: str, folder: Path) -> float:
    serve = ["env", "-C", folder, python, "-m", "slotgraph", "serve", "run", "--host", "127.0.0.1", "--port"]
    with server.started(lambda port: [*serve, port]) as (url, _):
        return statistics.median(server.load(url, folder, "predict", 1, 2)[1] for _ in range(3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that docs/quality.md describes")
    parser.add_argument("--other-python", required=True, help="with another release of slotgraph[serve]")
    options = parser.parse_args()
    rows, other = server.read_rows(options.data / "criteo/valid.tsv"), os.path.abspath(options.other_python)
    train = [each.resolve() for each in sorted(options.data.glob("criteo/train-*"))]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        job = ["-m", "slotgraph", "train", "--model", "deepfm", "--epochs", "1", "--out", "run", "--train"]
        subprocess.run([other, *job, *train], cwd=folder, capture_output=True, check=True)
        for form in ("native", "onnx"):
            sg.export_inference_model(folder / "run", folder / form, to=form)
        files = {"rows": rows, "rank": server.rankings(rows), "predict": [{"rows": [row]} for row in rows]}
        for name, lines in files.items():
            (folder / name).write_text("\n".join(map(json.dumps, lines)))
        (folder / "load.lua").write_text(server.SCRIPT)
        build = ["cc", "-O2", "-Inative/include", HERE / "native_client.c", "native/lib/libslotgraph.a"]
        subprocess.run([*build, "-lstdc++", "-lm", "-o", "client"], cwd=folder, check=True)
        client = [HERE / "python_client.py", "run", "rows", "rank"]
        commands = {"C": ["./client", "native", "rows"], "Python": [sys.executable, *client]}
        commands["the other's Python"] = [other, *client]
        rounds = [[timed(each, folder) for each in commands.values()] for _ in range(ROUNDS)]
        for name, own in zip(commands, zip(*rounds, strict=True), strict=True):
            first, row, *rank = np.median(own, 0)
            ranking = "".join(f", 500 candidates {1e3 * each:.3f} ms" for each in rank)
            print(f"{name}: first score {1e3 * first:.0f} ms, one row {1e6 * row:.1f} µs{ranking}")
        encoder = sg.Encoder(folder / "onnx")
        ready = [encoder.encode([row]) for row in rows[:3000]]
        print(f"ONNX Runtime on ready ids: one row {1e6 * onnx_seconds(folder / 'onnx', ready):.1f} µs")
        dense = onnx_seconds(folder / "dense", [dense_part(folder / "run", folder / "dense")] * 3000)
        print(f"ONNX Runtime on ready embeddings: one row {1e6 * dense:.1f} µs")
        for name, python in (("server", sys.executable), ("the other's server", other)):
            print(f"{name}: {server_rate(python, folder):,.0f} single rows a second")


if __name__ == "__main__":
    main()
