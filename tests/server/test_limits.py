"""Small requests that would cost much are refused before they do, and floats are never read as other ids."""

import json
import math
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import slotgraph as sg
from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.server import routes
from tests.server.support import Routes
from tests.slotgraph.jobs.test_retrieval import COLUMNS, events

INFER = "/v2/models/model/infer"
MOST = 100_000
FEATURES = [
    *({"name": name, "kind": "categorical"} for name in ("user", "item")),
    {"name": "price", "kind": "numeric", "buckets": [0.1, 123_456_791]},
    *({"name": name, "kind": "sequence"} for name in ("history", "likes", "tags")),
    *({"name": name, "kind": "text"} for name in ("query", "about")),
    {"name": "liked_tags", "kind": "cross", "features": ["likes", "tags"]},
]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A model with lists, a cross of lists and a joined text, as routes and as a predictor."""
    folder, rng = tmp_path_factory.mktemp("limits"), np.random.default_rng(0)
    about = ["word " * 1000, "NaN", "other"]
    pd.DataFrame({"item": range(3), "about": about}).to_csv(folder / "items.csv", index=False)
    rows = pd.DataFrame({name: rng.integers(3, size=200) for name in ("item", "history", "likes", "tags")})
    rows["user"] = rng.choice([7, 2048, 123_456_790, 123_456_792], 200)
    rows["price"], rows["query"] = rng.choice([0, 1, 2e8], 200), rng.choice(["NaN x", "Infinity", "0 0"], 200)
    rows["click"] = rng.integers(2, size=200)
    join = [{"file": str(folder / "items.csv"), "key": "item"}]
    run = folder / "run"
    sg.train(model="lr", train=rows, label="click", features=FEATURES, join=join, epochs=1, out=run)
    return Routes(run, "--max-items", MOST, contexts=[["user", "history"]]), sg.Predictor(
        run, batch_sizes=[8]
    )


def test_requests_that_multiply_are_refused_before_they_are_encoded(served, subtests, monkeypatch):
    server, many = served[0], [{"item": 2}] * 2000
    encoded, transform = [], FittedFeatures.transform

    def noting(features, table):
        block = transform(features, table)
        encoded.append(sum(len(getattr(column, "values", ())) for column in block.columns.values()))
        return block

    monkeypatch.setattr(FittedFeatures, "transform", noting)
    lists, nested = {"likes": [1] * 300, "tags": "1 " * 300}, [1, 2000, 1, 1, 1, 1]
    tensors = [
        {"name": f"t{at}", "shape": nested, "datatype": "INT8", "data": [1] * 2000} for at in range(11)
    ]
    for name, path, body, message in [
        (
            "overridden",
            "/rank",
            {"context": {"history": [1] * 2000}, "candidates": [*many, {"history": []}]},
            "fewer",
        ),
        (
            "cross of sides",
            "/rank",
            {"context": {"likes": [1] * 99}, "candidates": [{"tags": [1] * 99}] * 99},
            "crosses",
        ),
        ("cross", "/predict", {"rows": [lists] * 50}, "crosses"),
        ("join", "/predict", {"rows": [{"item": 0}] * 2000}, "--max-items"),
        (
            "join in rank",
            "/rank",
            {"context": {"user": 7}, "candidates": [{"item": 0}] * 2000},
            "--max-items",
        ),
        ("tensors", INFER, {"inputs": tensors}, "--max-items"),
        (
            "names",
            "/predict",
            {"rows": [{"item": 1, f"name{at}": 1} for at in range(2100)]},
            "2,000 different",
        ),
        (
            "long name",
            "/rank",
            {"context": {"a" * 700: dict.fromkeys(map(str, range(99)))}, "candidates": many},
            "65,536",
        ),
        ("objects", "/predict", {"rows": [{"tags": [{str(at): 1} for at in range(400)]}]}, "nested objects"),
    ]:
        with subtests.test(name):
            encoded.clear()
            tracemalloc.start()
            status, answer = server.ask(path, body)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert status == 413 and message in answer["error"], answer
            assert sum(encoded) < 2 * MOST and peak < 10 << 20


def test_a_long_context_counts_once_natively_and_for_each_candidate_with_xla(served, monkeypatch):
    candidates, contexts = [{"item": 2}] * 2000, [{"history": [1] * 2000}, {"query": "a b " * 1000}]
    for context in contexts:
        answer = served[0].ask("/rank", {"context": context, "candidates": candidates})[1]
        expected = served[1].predict([context | candidates[0]])["click"].item()
        assert answer["scores"] == pytest.approx([expected] * 2000, abs=1e-5)
    monkeypatch.setattr("slotgraph.executor.serving.scorer.has_accelerator", lambda: True)
    server = Routes(served[1]._paths[0], "--max-items", MOST)
    for context in contexts:
        status, answer = server.ask("/rank", {"context": context, "candidates": candidates})
        assert status == 413 and "fewer candidates" in answer["error"]


def test_requests_within_the_limit_score_as_ever(served):
    server, predictor = served
    candidates = [{"item": at % 3, "tags": [at % 3]} for at in range(90)]
    # The first is over the limit unless its history is read once.
    for context in ({"user": 7, "history": [1, 2] * 1000}, {"likes": [0, 1] * 100, "query": "x " * 100}):
        expected = predictor.predict([context | each for each in candidates])["click"].ravel()
        answer = server.ask("/rank", {"context": context, "candidates": candidates})[1]
        np.testing.assert_allclose(answer["scores"], expected[answer["indices"]], atol=1e-5)
    status, answer = server.ask("/predict", {"rows": [{"item": 1}] * 999 + [{"item": [1, 2]}]})
    assert status == 400 and "row 999" in answer["error"]


def infer(server, name, values, *, is_binary, offsets=None):
    tensor = {"name": name, "shape": values.shape, "datatype": f"FP{8 * values.itemsize}"}
    data = values.tobytes() if is_binary else b""
    tensor |= {"parameters": {"binary_data_size": len(data)}} if is_binary else {"data": values.tolist()}
    ragged = {"name": f"{name}@offsets", "shape": [2], "datatype": "INT64", "data": offsets}
    text = json.dumps({"inputs": [tensor, ragged] if offsets else [tensor]}).encode()
    status, answer = server.ask(INFER, text + data, {"inference-header-content-length": str(len(text))})
    return answer["outputs"][0]["data"] if status == 200 else (status, answer["error"])


@pytest.mark.parametrize("is_binary", [True, False])
def test_a_float_id_is_read_exactly_or_refused(served, is_binary):
    server, predictor = served
    for values, dtype in (
        ([7, 2047], np.float16),
        ([2048, 2**24 - 1], np.float32),
        ([123_456_792], np.float64),
    ):
        expected = predictor.predict([{"user": each} for each in [*values, None]])["click"].ravel()
        found = infer(server, "user", np.array([*values, np.nan], dtype), is_binary=is_binary)
        assert found == pytest.approx(expected, abs=1e-6)
    for value, dtype in (
        (2050, np.float16),
        (123_456_792, np.float32),
        (-(2**24), np.float32),
        (2**53, float),
    ):
        values = np.array([7, value], dtype)
        for status, message in (
            infer(server, "user", values, is_binary=is_binary),
            infer(server, "history", values[None], is_binary=is_binary),
            infer(server, "history", values, is_binary=is_binary, offsets=[0, 2]),
        ):
            assert status == 400 and "may have rounded" in message, message
    for prices in (np.float32([0.1, 123_456_792, np.nan, np.inf]), np.float16([0.1, 4096])):
        expected = predictor.predict([{"price": each} for each in prices])["click"].ravel()
        for count in (1, len(prices)):  # a large neighbour changes nothing
            found = infer(server, "price", prices[:count], is_binary=is_binary)
            assert found == pytest.approx(expected[:count], abs=1e-6)


def test_bare_nan_and_infinity_are_numbers_but_not_inside_text(served):
    server, predictor = served
    rows = [
        {"user": math.nan, "price": math.inf, "query": "NaN x"},
        {"price": -math.inf, "query": "Infinity"},
        {"price": math.nan, "user": 7},
    ]
    expected = predictor.predict(rows)["click"].ravel()
    assert server.ask("/predict", {"rows": rows})[1]["scores"]["click"] == pytest.approx(expected)
    answer = server.ask("/rank", {"context": {"item": math.nan}, "candidates": rows})[1]
    assert answer["scores"] == pytest.approx(expected[answer["indices"]])
    text = {"name": "user", "shape": [2], "datatype": "BYTES", "data": ["7", math.nan]}
    found = server.ask(INFER, {"inputs": [text]})[1]["outputs"][0]["data"]
    assert found == pytest.approx(predictor.predict([{"user": "7"}, {"user": None}])["click"].ravel())
    for path, body in (
        ("/predict", b'{"rows": [{"price": 1NaN}]}'),
        ("/predict", b'{"rows": [{"price": NaN, "query": "\\ud800"}]}'),
        ("/predict", b'{"rows": [{"price": NaN, "tags": ' + b"[" * 100_000),
        ("/rank", {"candidates": rows, "k": math.nan}),
        (INFER, {"inputs": [text | {"datatype": "INT64", "data": [7, math.nan]}]}),
    ):
        assert server.ask(path, body)[0] == 400


def test_a_search_is_bounded_and_histories_are_cut(tmp_path, monkeypatch):
    model = {"name": "two-tower", "dim": 4, "hidden": [4]}
    sg.train(model=model, train=events(40), **COLUMNS, epochs=1, out=tmp_path / "run")
    server = Routes(tmp_path / "run")
    monkeypatch.setattr(routes, "MOST_COMPARISONS", 100)
    status, answer = server.ask("/retrieve", {"events": [{"user": f"u{at}"} for at in range(4)]})
    assert status == 413 and "at most 3 users" in answer["error"]
    long = [{"user": "new", "item": f"i{at % 7:02}"} for at in range(9999)]
    answer = server.ask("/retrieve", {"events": [{"user": "none"}, *long], "k": 3, "exclude_seen": True})[1]
    popular, found = answer["users"]
    assert popular["scores"] is None and len(popular["items"]) == len(found["items"]) == 3
    assert [found] == server.ask("/retrieve", {"events": long[-500:], "k": 3, "exclude_seen": True})[1][
        "users"
    ]
    assert not {each["item"] for each in long}.intersection(found["items"])
