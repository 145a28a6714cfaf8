"""The request that a user would write: pandas filters, Faiss or NumPy searches, and ONNX Runtime ranks.

    python faiss_and_onnx.py FOLDER

Every user's and item's vector and encoded inputs are worked out beforehand. For each line that it reads, it
answers all the requests in each way, and prints the least median time, that way's name, and the answers.
"""

import itertools
import json
import pickle
import statistics
import sys
import time
from pathlib import Path

import faiss
import numpy as np
import onnxruntime
import pandas as pd

CANDIDATES, K = 500, 10
folder = Path(sys.argv[1])
ready = pickle.loads((folder / "ready").read_bytes())
items = pd.read_csv(folder / "items.csv", index_col="item", dtype={"category": "category"}).loc[
    ready["items"]
]
vectors, index = ready["vectors"], faiss.IndexFlatIP(ready["vectors"].shape[1])
index.add(vectors)


def by_numpy(user: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    places = np.flatnonzero(allowed)
    return places[np.argpartition(-(vectors @ user)[places], CANDIDATES)[:CANDIDATES]]


def by_faiss(user: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    bits = np.packbits(allowed, bitorder="little")
    selector = faiss.IDSelectorBitmap(len(allowed), faiss.swig_ptr(bits))
    return index.search(user[None], CANDIDATES, params=faiss.SearchParameters(sel=selector))[1][0]


def answer(search, session: onnxruntime.InferenceSession, request: dict) -> list[str]:
    allowed = (items.price < request["price"]) & (items.category != request["category"])
    places = search(request["vector"], allowed.to_numpy())
    inputs = {name: each[places] for name, each in ready["inputs"].items()}
    inputs |= {name: each.repeat(len(places), 0) for name, each in request["inputs"].items()}
    return items.index[places[np.argsort(-session.run(None, inputs)[0].ravel())[:K]]].tolist()


def timed(search, threads: int) -> tuple[float, str, list[list[str]]]:
    options, seconds, answers = onnxruntime.SessionOptions(), [], []
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(folder / "ranker.onnx", options)
    for request in ready["requests"]:
        start = time.perf_counter()
        answers.append(answer(search, session, request))
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds), f"{search.__name__}, {threads} threads to rank", answers


for _ in sys.stdin:
    print(
        json.dumps(min(itertools.starmap(timed, itertools.product([by_numpy, by_faiss], [1, 2])))), flush=True
    )
