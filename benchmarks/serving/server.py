"""`slotgraph serve` beside FastAPI with pandas and ONNX Runtime, and under swaps and a long load.

`make bench-server` runs it. The load comes from wrk, on loopback. It fails if a target is missed.
"""

import argparse
import contextlib
import csv
import json
import re
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import slotgraph as sg
from benchmarks.support.checks import Checks, all_met
from benchmarks.support.peer_settings import at_its_fastest
from slotgraph.jobs.tasks.choice import load_model

NUMBERS, CATEGORIES = [f"I{at}" for at in range(1, 14)], [f"C{at}" for at in range(1, 27)]
CONTEXT = [*NUMBERS, *CATEGORIES][::2]
CANDIDATES, ROUNDS, SECONDS, CONNECTIONS = 500, 3, 4, 16
# wrk sends the file's lines in turn, and prints its counts as JSON.
SCRIPT = """
local requests, at = {}, 0
function init(arguments)
  for line in io.lines(arguments[1]) do
    requests[#requests + 1] = wrk.format("POST", nil, {["Content-Type"] = "application/json"}, line)
  end
end
function request() at = at % #requests + 1; return requests[at] end
function done(all, latency)
  local e = all.errors
  print(string.format("result [%d, %f, %f, %d]", all.requests, all.duration / 1e6,
    latency:percentile(99) / 1e3, e.connect + e.read + e.write + e.status + e.timeout))
end
"""


def read_rows(path: Path) -> list[dict[str, Any]]:
    with path.open() as stream:
        lines = [
            dict(zip(NUMBERS + CATEGORIES, cells[1:], strict=True))
            for cells in csv.reader(stream, delimiter="\t")
        ]
    return [
        {name: (float(cell) if name in NUMBERS else cell) if cell else None for name, cell in row.items()}
        for row in lines
    ]


def rankings(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [
        {
            "context": {name: rows[start][name] for name in CONTEXT},
            "candidates": [
                {name: value for name, value in row.items() if name not in CONTEXT}
                for row in rows[start : start + CANDIDATES]
            ],
            "k": 50,
        }
        for start in range(0, len(rows) - CANDIDATES, CANDIDATES)
    ]


def write_encoding(folder: Path, rows: list[dict[str, Any]]) -> None:
    """Writes our fitted features in the form that the peer reads, so that both serve the same model."""
    features = load_model(folder / "run").features
    encoded = sg.Predictor(folder / "run", batch_sizes=[1]).encode(rows)
    ids = {
        name: {
            row[name]: id for row, id in zip(rows, np.ravel(encoded[name]).tolist(), strict=True) if id > 1
        }
        for name in CATEGORIES
    }
    boundaries = {name: features.boundaries(name).tolist() for name in NUMBERS}
    (folder / "encoding.json").write_text(json.dumps({"ids": ids, "boundaries": boundaries}))


def post(url: str, body: dict[str, Any]) -> dict[str, Any]:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(url, json.dumps(body).encode(), 60) as response:
        return json.load(response)


@contextlib.contextmanager
def started(command: Callable[[int], list[Any]]) -> Iterator[tuple[str, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen(list(map(str, command(port))), stderr=subprocess.DEVNULL) as process:
        try:
            while True:
                assert process.poll() is None, "the server did not start"
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}", psutil.Process(process.pid)
        finally:
            process.terminate()


def resident_bytes(server: psutil.Process) -> int:
    return sum(each.memory_info().rss for each in [server, *server.children()])


def ours(folder: Path, *more: Any) -> Any:
    serve = [sys.executable, "-m", "slotgraph", "serve", folder, *more]
    return started(lambda port: [*serve, "--host", "127.0.0.1", "--port", port])


def load(
    url: str, folder: Path, route: str, connections: int, seconds: int = SECONDS
) -> tuple[int, float, float]:
    """Runs wrk, and returns the request count, the requests a second, and the 99th percentile in ms."""
    command = [
        "wrk",
        "-t1",
        "--timeout=60",
        f"-c{connections}",
        f"-d{seconds}",
        "-s",
        folder / "load.lua",
        f"{url}/{route}",
        "--",
        folder / route,
    ]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    requests, elapsed, p99, errors = json.loads(re.findall(r"result (.*)", printed)[0])
    assert not errors, printed
    return requests, requests / elapsed, p99


def against_fastapi(folder: Path, rows: list[dict[str, Any]], peer_python: str) -> Checks:
    peer = [
        *at_its_fastest(folder),
        peer_python,
        Path(__file__).parents[1] / "peers/fastapi_server.py",
        folder,
    ]
    with contextlib.ExitStack() as stack:
        urls = {"slotgraph": stack.enter_context(ours(folder / "run"))[0]}
        for threads in (1, 2):
            urls[f"FastAPI, {threads} threads"] = stack.enter_context(
                started(lambda port, own=threads: [*peer, port, own])
            )[0]
        for route, body in (("predict", {"rows": rows[:500]}), ("rank", rankings(rows)[0])):
            scores = [post(f"{url}/{route}", body)["scores"] for url in urls.values()]
            np.testing.assert_allclose(
                *(each["label"] if route == "predict" else each for each in scores[:2]), atol=1e-5
            )
        for route, target in (("predict", 5), ("rank", 2)):
            for connections in (1, CONNECTIONS):
                rounds = [
                    [load(url, folder, route, connections)[1:] for url in urls.values()]
                    for _ in range(ROUNDS)
                ]
                (rate, p99), *peers = np.median(rounds, 0)
                peer_rate, peer_p99 = max(each[0] for each in peers), min(each[1] for each in peers)
                figures = (
                    f"{rate:,.0f} a second, p99 {p99:.2f} ms, against {peer_rate:,.0f} and {peer_p99:.2f} ms"
                )
                yield (
                    f"/{route}, {connections} connections: {figures}: {rate / peer_rate:.1f}x",
                    rate >= target * peer_rate and p99 < peer_p99,
                )


def rank_against_predict(folder: Path, rows: list[dict[str, Any]], _: str) -> Checks:
    predictor = sg.Predictor(folder / "run", batch_sizes=[512])
    requests = json.loads(json.dumps(rankings(rows)))

    def joined(request: dict[str, Any]) -> list[dict[str, Any]]:
        return [request["context"] | row for row in request["candidates"]]

    ready = json.loads(json.dumps(list(map(joined, requests))))
    ways: list[Callable[[int], Any]] = [
        lambda at: predictor.rank(**requests[at]),
        lambda at: predictor.predict(ready[at]),
        lambda at: predictor.predict(joined(requests[at])),
    ]
    seconds: list[list[float]] = [[] for _ in ways]
    for _ in range(10):
        for way, own in zip(ways, seconds, strict=True):
            for at in range(len(requests)):
                start = time.perf_counter()
                way(at)
                own.append(time.perf_counter() - start)
    rank, predict, joining = (1000 * statistics.median(own) for own in seconds)
    yield (
        f"rank takes {rank:.2f} ms, and predict {predict:.2f} ({joining:.2f} with the joining): "
        f"{predict / rank:.2f}x",
        predict >= 2 * rank,
    )


def swaps(folder: Path, rows: list[dict[str, Any]], _: str) -> Checks:
    """Checks every answer under load, while the server swaps among full models and deltas.

    The models have different vocabularies and buckets.
    """
    request, expected, served = rankings(rows)[0] | {"k": 5}, {}, folder / "watched"
    digests = []
    for name in ("run", "other"):
        digests.append(json.loads((folder / name / "model/manifest.json").read_text())["identity"])
        predictor = sg.Predictor(folder / name)
        expected[digests[-1]] = {
            "rank": predictor.rank(**request)[1],
            "predict": predictor.predict(rows[:5])["label"].ravel(),
        }
    sg.export_inference_model(folder / "run", folder / "back", to="delta", base=folder / "other")
    shutil.copytree(folder / "run/model", served / "model")
    steps = [("other/model", "model"), ("back", "delta"), ("other/model", "model"), ("run/model", "model")]
    stopping = threading.Event()

    def client(route: str) -> list[bool]:
        are_right = []
        while not stopping.is_set():
            answer = post(f"{url}/{route}", request if route == "rank" else {"rows": rows[:5]})
            scores = answer["scores"] if route == "rank" else answer["scores"]["label"]
            are_right.append(np.allclose(scores, expected[answer["model"]][route], atol=1e-6))
        return are_right

    with ours(served, "--watch", "--poll", 0.02) as (url, process), ThreadPoolExecutor() as pool:
        clients, sizes = [pool.submit(client, route) for route in ("predict", "predict", "rank")], []
        try:
            for swap in range(1, 101):
                source, place = steps[(swap - 1) % len(steps)]
                if place == "model":
                    shutil.rmtree(served / "delta", ignore_errors=True)
                shutil.copytree(
                    folder / source, served / place, copy_function=shutil.copy, dirs_exist_ok=True
                )
                deadline = time.monotonic() + 120
                while post(f"{url}/predict", {"rows": rows[:1]})["model"] != digests[swap % 2]:
                    assert time.monotonic() < deadline
                    time.sleep(0.02)
                sizes.append(resident_bytes(process) >> 20)
        finally:
            stopping.set()
        are_right = [each for own in clients for each in own.result()]
    yield (
        f"100 swaps: {sum(are_right):,} of {len(are_right):,} answers are right; "
        f"{sizes[19]} MB after 20, {sizes[-1]} after all",
        all(are_right),
    )


def memory(folder: Path, rows: list[dict[str, Any]], _: str) -> Checks:
    with ours(folder / "run") as (url, process):
        total, sizes = 0, []
        while total < 1_000_000 or len(sizes) < 2:
            requests = load(url, folder, "predict", 64, 9)[0] + load(url, folder, "rank", 4, 1)[0]
            total += requests if sizes else 0
            sizes.append(resident_bytes(process) / 2**20)
    yield (
        f"over {total:,} requests, memory goes from {sizes[0]:.0f} MB to {sizes[-1]:.0f}",
        sizes[-1] <= 1.02 * sizes[0],
    )


PARTS = {"fastapi": against_fastapi, "rank": rank_against_predict, "swaps": swaps, "memory": memory}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default, all")
    parser.add_argument("--data", type=Path, required=True, help="the folder that docs/quality.md describes")
    parser.add_argument("--peer-python", default=sys.executable, help="with FastAPI, pandas and ONNX Runtime")
    options = parser.parse_args()
    train, rows = sorted(options.data.glob("criteo/train-*")), read_rows(options.data / "criteo/valid.tsv")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name, files in (("run", train), ("other", train[:1])):
            sg.train(model="deepfm", train=files, epochs=1, out=folder / name)
        sg.export_inference_model(folder / "run", folder / "model.onnx", to="onnx")
        write_encoding(folder, [row for file in train for row in read_rows(file)])
        (folder / "load.lua").write_text(SCRIPT)
        (folder / "predict").write_text("\n".join(json.dumps({"rows": [row]}) for row in rows))
        (folder / "rank").write_text("\n".join(map(json.dumps, rankings(rows))))
        is_met = [all_met(PARTS[part](folder, rows, options.peer_python)) for part in options.parts or PARTS]
    sys.exit(not all(is_met))


if __name__ == "__main__":
    main()
