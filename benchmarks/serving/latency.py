"""The Predictor's latency beside ONNX Runtime's and PyTorch's, on the same requests, round by round."""

import argparse
import contextlib
import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnxruntime

import slotgraph as sg
from benchmarks.peers.latency import Timed, requests_of
from benchmarks.support.peer_settings import at_its_fastest
from slotgraph.bench.workloads import WORKLOADS

ROWS = (1, 100, 1000)


def prepare(name: str, folder: Path) -> None:
    """Saves the workload's model with random weights, its ONNX export, and examples."""
    declared = WORKLOADS[name].declare()
    (softplus,) = declared.main.graph.of_kind("softplus")
    score = sg.nn.sigmoid(declared.main.var(softplus.inputs[0]))
    executor = sg.Executor(scope=sg.Scope())
    executor.run(declared.startup)
    feeds = [each.name for each in declared.feeds if each.name != "label"]
    sg.save_inference_model(folder / "model", feeds, score, executor)
    sg.export_inference_model(folder / "model", folder / "model.onnx", to="onnx")
    examples = WORKLOADS[name].examples(declared, 256)
    np.savez(folder / "examples.npz", **{feed: examples[feed] for feed in feeds})


def onnx_configurations(folder: Path) -> dict[str, Callable[[Any], np.ndarray]]:
    def with_threads(threads: int) -> Callable[[Any], np.ndarray]:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(folder / "model.onnx", options)
        return lambda feed: session.run(None, feed)[0]

    return {f"{threads} threads": with_threads(threads) for threads in {1, os.cpu_count() or 1}}


@contextlib.contextmanager
def torch_peer(python: str, folder: Path, compiled: bool) -> Iterator[Callable[..., Any]]:
    command = [
        *at_its_fastest(folder),
        python,
        str(Path(__file__).parents[1] / "peers/pytorch_serving.py"),
        str(folder),
        str(int(compiled)),
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def call(*request: Any) -> Any:
            assert process.stdin and process.stdout
            print(json.dumps(request), file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()):
                raise SystemExit("the PyTorch peer stopped; its error is above")
            return json.loads(answer)

        yield call


def compare(name: str, folder: Path, torch: Callable[..., Any], rounds: int, seconds: float) -> None:
    predictor, examples = sg.Predictor(folder / "model"), requests_of(folder)
    (output,) = predictor.output_names
    ours = Timed(examples, {"default": lambda feed: predictor.run(feed)[output]})
    systems = [ours.call, Timed(examples, onnx_configurations(folder)).call, torch]
    for rows in ROWS:
        chosen = [system("tune", rows, seconds) for system in systems]
        for system in systems[1:]:
            np.testing.assert_allclose(system("scores"), ours.scores(), atol=1e-5)
        timings = [[system("round", seconds) for system in systems] for _ in range(rounds)]
        figures = (np.percentile(np.concatenate(each), [50, 99]) for each in zip(*timings, strict=True))
        cells = " | ".join(f"{median:,.0f} / {tail:,.0f}" for median, tail in figures)
        print(f"| `{name}` | {rows:,} | {cells} | {'; '.join(chosen[1:])} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["fm", "deepfm"], help="fm, deepfm")
    parser.add_argument("--torch-python", required=True, help="a Python that has torch")
    parser.add_argument("--no-torch-compile", action="store_true", help="which takes minutes to try")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=0.5, help="of each round")
    arguments = parser.parse_args()
    versions = f"JAX {jax.__version__}, ONNX Runtime {onnxruntime.__version__}"
    print(f"Microseconds, median / 99th percentile. {versions}, {os.cpu_count()} cores.\n")
    print("| Model | Rows | slotgraph | ONNX Runtime | PyTorch | The peers' best configurations |")
    print("|---|--:|--:|--:|--:|---|")
    for name in arguments.workloads:
        with tempfile.TemporaryDirectory() as folder:
            prepare(name, Path(folder))
            with torch_peer(arguments.torch_python, Path(folder), not arguments.no_torch_compile) as torch:
                compare(name, Path(folder), torch, arguments.rounds, arguments.seconds)


if __name__ == "__main__":
    main()
