"""One request that filters, retrieves and ranks, beside a peer's; and the index beside the exact search.

`make bench-two-stages` runs it, on made-up shops of 100,000 and a million items.
"""

import argparse
import json
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import slotgraph as sg
from slotgraph.executor.metrics.search import best_items
from slotgraph.executor.serving.retrieval.exact import ExactSearch
from slotgraph.executor.serving.retrieval.index import ItemIndex

PEER, ROUNDS, REQUESTS = Path(__file__).parents[1] / "peers/faiss_and_onnx.py", 5, 300
USERS, CATEGORIES, BRANDS = 50_000, 200, 5000


def shop(folder: Path, size: int) -> dict[str, Any]:
    """Trains a retrieval model on users who each like three categories, and returns the job's data."""
    rng, rows = np.random.default_rng(0), 2_000_000
    items = pd.DataFrame({"item": np.arange(size), "category": np.arange(size) % CATEGORIES})
    items = items.assign(brand=rng.integers(BRANDS, size=size), price=rng.lognormal(3, 0.7, size).round(2))
    user, is_liked = rng.integers(USERS, size=rows), rng.random(rows) < 0.5
    liked = rng.integers(CATEGORIES, size=(USERS, 3))[user, rng.integers(3, size=rows)]
    item = (size // CATEGORIES * rng.random(rows) ** 2).astype(int) * CATEGORIES
    item += np.where(is_liked, liked, rng.integers(CATEGORIES, size=rows))
    click = (rng.random(rows) < np.where(is_liked, 0.8, 0.05)) * 1
    log = pd.DataFrame({"user": user, "item": item, "time": np.arange(rows), "click": click})
    for name, table in (("items", items), ("log", log)):
        texts = {
            key: key[0] + table[key].astype(str)
            for key in ("user", "item", "category", "brand")
            if key in table
        }
        table.assign(**texts).to_csv(folder / f"{name}.csv", index=False)
    job = {"train": folder / "log.csv", "join": [{"file": folder / "items.csv", "key": "item"}], "epochs": 1}
    sg.train(
        job, model="two-tower", user="user", item="item", time="time", holdout=False, out=folder / "retrieval"
    )
    return job


def timed(call: Callable[[Any], Any], requests: Sequence[Any]) -> tuple[float, list[Any]]:
    """Returns the median milliseconds, and the answers."""
    seconds, answers = [], []
    for request in requests:
        start = time.perf_counter()
        answers.append(call(request))
        seconds.append(time.perf_counter() - start)
    return 1e3 * statistics.median(seconds), answers


def overlap(ours: Sequence[Any], theirs: Sequence[Any]) -> float:
    return statistics.mean(len({*a} & {*b}) / len(b) for a, b in zip(ours, theirs, strict=True))


def vectors(folder: Path, side: str, *flags: Any) -> pd.Series:
    command = [sys.executable, "-m", "slotgraph", "export", folder / "retrieval", "--to", f"{side}-vectors"]
    subprocess.run([*command, *flags, "--out", folder / "vectors.parquet"], check=True, capture_output=True)
    return pd.read_parquet(folder / "vectors.parquet").set_index("id").vector


def write_for_peer(folder: Path, requests: list[dict[str, Any]]) -> None:
    sg.export_inference_model(folder / "ranker", folder / "ranker.onnx", to="onnx")
    pd.DataFrame(requests)[["user"]].to_csv(folder / "who.csv", index=False)
    items, users = vectors(folder, "item"), vectors(folder, "user", "--on", folder / "who.csv")
    encoder = sg.Encoder(folder / "ranker.onnx")
    inputs = encoder.encode({"user": ["u0"] * len(items), "item": list(items.index)})
    of_users = encoder.encode({"user": list(users.index), "item": ["i0"] * len(users)})["user"]
    del inputs["user"]
    own = [
        each | {"vector": users[each["user"]], "inputs": {"user": of_users[[at]]}}
        for at, each in enumerate(requests)
    ]
    ready = {"items": list(items.index), "vectors": np.stack(items), "inputs": inputs, "requests": own}
    (folder / "ready").write_bytes(pickle.dumps(ready))


def one_request(folder: Path, options: argparse.Namespace) -> None:
    job, rng = shop(folder, 100_000), np.random.default_rng(1)
    # With no crosses of a user and an item, the peer can encode each side beforehand.
    sg.train(job, model="deepfm", ignore=["time"], target_means=[], out=folder / "ranker")
    requests = [
        {"user": f"u{at}", "price": int(rng.integers(10, 60)), "category": f"c{rng.integers(CATEGORIES)}"}
        for at in range(REQUESTS)
    ]
    write_for_peer(folder, requests)
    predictor = sg.Predictor(folder / "retrieval", ranker=folder / "ranker")

    def ask(request: dict[str, Any]) -> list[str]:
        where = {"price": {"<": request["price"]}, "category": {"!=": request["category"]}}
        return predictor.retrieve([{"user": request["user"]}], 10, where=where, candidates=500)[0].items

    command, rounds = [options.peer_python, PEER, folder], []
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:
        assert peer.stdin and peer.stdout
        for _ in range(ROUNDS):
            ours, answers = timed(ask, requests)
            print(file=peer.stdin, flush=True)
            theirs, way, their_answers = json.loads(peer.stdout.readline())
            rounds.append((ours, 1e3 * theirs))
    ours, theirs = np.median(rounds, 0)
    print(f"one request: {ours:.2f} ms, and the peer's {theirs:.2f} ({way}): {theirs / ours:.1f}x")
    print(f"they share {overlap(answers, their_answers):.1%} of their items")


def index(folder: Path, options: argparse.Namespace) -> None:
    shop(folder, 1_000_000)
    exact, start = sg.Predictor(folder / "retrieval", index=False), time.perf_counter()
    indexed = sg.Predictor(folder / "retrieval", index=True)
    print(f"opening the model with an index takes {time.perf_counter() - start:.0f} s")
    users = [[{"user": f"u{at}"}] for at in range(REQUESTS)]
    for k, where in ((10, None), (100, None), (500, None), (100, {"price": {"<": 20}})):
        (slow, wanted), (fast, found) = (
            timed(lambda row: each.retrieve(row, k, where=where)[0].items, users)  # noqa: B023
            for each in (exact, indexed)
        )
        print(
            f"k = {k}, filter {where}: exactly {slow:.2f} ms, and by the index {fast:.2f}: "
            f"{slow / fast:.1f}x, with {overlap(found, wanted):.1%} of the items"
        )
    pd.DataFrame([row for (row,) in users]).to_csv(folder / "who.csv", index=False)
    items, asking = (
        np.stack(vectors(folder, "item")),
        np.stack(vectors(folder, "user", "--on", folder / "who.csv")),
    )
    searches = ExactSearch(items), ItemIndex(ExactSearch(items), lambda: asking[::2])
    (slow, wanted), (fast, found) = (
        timed(lambda user: each.best_items(user[None], 100, None, None).items[0], list(asking[1::2]))  # noqa: B023
        for each in searches
    )
    print(f"the search alone: {slow:.2f} ms, and {fast:.2f} with {overlap(found, wanted):.1%} of the items")
    for k in (10, 300, 1000):
        batch, _ = timed(lambda users: best_items(users, items, k), [items[:256]] * 3)  # noqa: B023
        print(f"k = {k}: the exact search takes {batch / 256:.2f} ms a user, for 256 at once")


PARTS = {"request": one_request, "index": index}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default, all")
    parser.add_argument("--peer-python", required=True, help="with faiss-cpu, pandas and onnxruntime")
    options = parser.parse_args()
    for part in options.parts or PARTS:
        with tempfile.TemporaryDirectory() as scratch:
            PARTS[part](Path(scratch), options)


if __name__ == "__main__":
    main()
