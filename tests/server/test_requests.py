"""One server, as its clients see it."""

import gzip
import json
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import slotgraph as sg
from tests.server.support import is_refused, serving, wait_until
from tests.slotgraph.jobs.test_jobs import clicks
from tests.slotgraph.test_cli import invoke

INFER = "/v2/models/ctr/infer"
ROWS = clicks(200).assign(
    price=lambda rows: rows.price.round(1), town=lambda rows: "tö" + rows.user.astype(str)
)
ROWS = ROWS.drop(columns="buy").assign(history=[" ".join(map(str, ids)) for ids in ROWS.history])
FEATURES = [
    *({"name": name, "kind": "categorical"} for name in ("item", "town")),
    {"name": "user", "kind": "categorical", "encoding": "hash"},
    {"name": "price", "kind": "numeric", "buckets": [0.1, 0.3, 0.7]},
    {"name": "history", "kind": "sequence"},
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    ROWS.to_csv(folder / "rows.csv", index=False)
    model = {"name": "din", "dim": 4, "hidden": [4]}
    sg.train(
        model=model, train=folder / "rows.csv", label="click", features=FEATURES, epochs=2, out=folder / "run"
    )
    return folder


@pytest.fixture(scope="module")
def printed(run):
    return np.array(invoke("predict", run / "run/model", run / "rows.csv").stdout.split(), float)


def test_a_server(run, printed, subtests):
    """A server takes seconds to start, and pytest-xdist would start one for each of its processes."""
    limits = ("--max-body", 300_000, "--max-rows", 2000, "--timeout", 2)
    arguments = (run / "run", "--name", "ctr", "--context", "user,town,history", *limits)
    with serving(*arguments, SLOTGRAPH_TOKEN="sesame", JAX_LOG_COMPILES="1") as server:
        compiled = server.log.count("Compiling")
        for check in (
            metrics,
            plain_json,
            ranking,
            tritons_client,
            bad_bodies,
            bad_tensors,
            stalls,
            token,
            crowds,
        ):
            with subtests.test(check.__name__):
                check(server, printed)
        assert server.log.count("Compiling") == compiled
        drain(server, printed)


def metrics(server, printed):
    rows = [
        {"item": 1, "user": 2, "town": "Oz", "price": None, "history": [1, 99]},
        {"item": 77, "user": 999, "price": 1},
    ]
    answer = server.ask("/predict", {"rows": rows})[1]
    server.ask("/predict", "{")
    found = server.metrics()
    names = ("item", "user", "town", "price", "history")
    assert [found["missing_share", name] for name in names] == pytest.approx([0, 0, 0.5, 0.5, 1 / 3])
    assert [found["unseen_share", name] for name in names] == pytest.approx([0.5, 0.5, 0.5, 0, 1 / 3])
    assert found["mean_score", "click"] == pytest.approx(np.mean(answer["scores"]["click"]))
    assert found["request_seconds_count", "predict"] == found["errors_total", "predict", "400"] == 1
    assert found["batch_rows_sum",] == 2
    assert 0 < found["model_age_seconds", answer["model"]] < 3600


def plain_json(server, printed):
    for count in (0, 1, 200, 1800):
        status, answer = server.ask("/predict", {"rows": (ROWS.to_dict("records") * 9)[:count]})
        assert status == 200
        np.testing.assert_allclose(answer["scores"]["click"], np.tile(printed, 9)[:count], atol=1e-6)
    body = json.dumps({"rows": ROWS[:2].to_dict("records")}).encode()
    assert server.ask("/predict", b"\xef\xbb\xbf" + body) == server.ask(
        "/predict", gzip.compress(body), {"Content-Encoding": "gzip"}
    )


def ranking(server, printed):
    rows = ROWS.to_dict("records")
    for shared in (("user", "town", "history"), ("user", "town", "history", "price"), ("item",)):
        context = {name: rows[5][name] for name in shared}
        candidates = [{name: row[name] for name in row.keys() - context} for row in rows]
        joined = server.ask("/predict", {"rows": [context | row for row in candidates]})[1]
        answer = server.ask("/rank", {"context": context, "candidates": candidates, "k": 9})[1]
        scores = np.array(joined["scores"]["click"])
        assert answer["model"] == joined["model"]
        np.testing.assert_allclose(answer["scores"], scores[answer["indices"]], atol=1e-6)
        np.testing.assert_allclose(answer["scores"], np.sort(scores)[::-1][:9], atol=1e-6)


def tritons_client(server, printed):
    import tritonclient.http as triton
    from tritonclient.utils import InferenceServerException, np_to_triton_dtype

    def tensor(name, values, is_binary):
        given = triton.InferInput(name, list(values.shape), np_to_triton_dtype(values.dtype))
        return given.set_data_from_numpy(values, binary_data=is_binary)

    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("ctr")
        assert not client.is_model_ready("other") and not client.is_model_ready("ctr", "7")
        assert client.get_server_metadata(server.headers)["extensions"] == ["binary_tensor_data"]
        described = client.get_model_metadata("ctr", headers=server.headers)
        assert described["outputs"] == [{"name": "click", "datatype": "FP32", "shape": [-1, 1]}]
        types = {each["name"]: each["datatype"] for each in described["inputs"]}
        assert types == dict.fromkeys(["item", "town", "user", "history"], "BYTES") | {"price": "FP64"}
        declared = {
            name: ROWS[[name]].to_numpy(str).astype(object if kind == "BYTES" else float)
            for name, kind in types.items()
        }
        lists = [np.array(ids.split(), np.int32) for ids in ROWS.history]
        typed = declared | {"item": ROWS.item.to_numpy(np.uint8), "history": np.concatenate(lists)}
        typed |= {
            "history@offsets": np.cumsum([0, *map(len, lists)]),
            "price": ROWS.price.to_numpy(np.float32),
        }
        for columns in (declared, typed):
            for is_binary in (True, False):
                result = client.infer(
                    "ctr",
                    [tensor(name, values, is_binary) for name, values in columns.items()],
                    described["versions"][0] if is_binary else "",
                    None if columns is declared else [triton.InferRequestedOutput("click", is_binary)],
                    "first",
                    headers=dict(server.headers),  # it adds to them
                    request_compression_algorithm="deflate" if is_binary else None,
                )
                np.testing.assert_allclose(result.as_numpy("click"), printed[:, None], atol=1e-6)
                assert [result.get_response()[key] for key in ("id", "model_version")] == [
                    "first",
                    *described["versions"],
                ]
        with pytest.raises(InferenceServerException, match="did you mean 'itme'"):
            client.infer("ctr", [tensor("itme", np.array([1]), True)], headers=dict(server.headers))


def bad_bodies(server, printed):
    for path, body, headers, status, message in [
        ("/predict", "", {}, 400, "truncated"),
        ("/predict", b'{"rows": [{"item": "\xff"}]}', {}, 400, "UTF-8"),
        ("/predict", '{"rows": [{"town": "\\ud800"}]}', {}, 400, "not what this route takes"),
        ("/predict", {"row": []}, {}, 400, "unknown field `row`"),
        ("/predict", {"rows": [3]}, {}, 400, "$.rows[0]"),
        ("/predict", {"rows": [{"item": 1}, {"item": 1, "price": "dear"}]}, {}, 400, "row 1"),
        ("/predict", {"rows": [{"price": 10**400}]}, {}, 400, "price"),
        ("/predict", {"rows": [{"item": {"a": [1, {}]}}]}, {}, 400, "item"),
        ("/predict", '{"rows": [{"item": ' + "[" * 100_000, {}, 400, "nested 5 deep"),
        ("/predict", {"rows": [{"item": 1}] * 2001}, {}, 413, "2,001 rows"),
        ("/predict", " " * 300_001, {}, 413, "300,000 bytes"),
        ("/predict", iter([b" " * 100_001] * 3), {}, 413, "300,000 bytes"),
        ("/predict", gzip.compress(b" " * 10**7), {"Content-Encoding": "gzip"}, 413, "300,000 bytes"),
        ("/predict", "{}", {"Content-Encoding": "gzip"}, 400, "not gzip"),
        ("/predict", "{}", {"Content-Encoding": "br"}, 415, "'br'"),
        ("/predict", None, {}, 405, "no GET /predict"),
        ("/rank", {"candidates": [{"item": 1}], "k": 0}, {}, 400, "k must be"),
        ("/rank", {"candidates": [{"item": 1}] * 2001}, {}, 413, "2,001 rows"),
        (
            "/rank",
            {"context": {"history": [1] * 9000}, "candidates": [{"item": 1}] * 900},
            {},
            413,
            "8,100,000",
        ),
        ("/v2/models/other/infer", "{}", {}, 404, "has the model 'ctr'"),
        ("/v2/repository/models/ctr/load", "{}", {}, 404, "there is no POST"),
        (INFER, '{"inputs": [], "more": ' + "[" * 100_000, {}, 400, "nested 5 deep"),
        (INFER, {"inputs": []}, {}, 400, "there are none"),
        (INFER, "{}", {"Inference-Header-Content-Length": "3"}, 400, "at most"),
    ]:
        found, answer = server.ask(path, body, headers)
        assert (found, message in answer.get("error", "")) == (status, True), (message, answer)


def bad_tensors(server, printed):
    good = {"name": "item", "shape": [2], "datatype": "INT8", "data": [1, 2]}
    binary = {"name": "item", "shape": [1], "datatype": "BYTES"}
    for tensors, data, message in [
        ([good | {"shape": [3]}], b"", "do not fill the shape"),
        ([good | {"shape": [2**31, 0], "data": []}], b"", "do not fill the shape"),
        ([good | {"shape": [0, *[2**31] * 4], "data": []}], b"", "do not fill the shape"),
        ([good | {"data": [1, 300]}], b"", "does not fit INT8"),
        ([good | {"data": [1, 2.5]}], b"", "2.5, which is not INT8"),
        ([good | {"datatype": "FP8"}], b"", "the datatype 'FP8'"),
        ([good, good], b"", "twice"),
        ([good, good | {"name": "user", "shape": [1], "data": [1]}], b"", "one number of rows"),
        ([good, good | {"name": "item@offsets"}], b"", "rise from 0"),
        ([good | {"parameters": {"shared_memory_region": "a"}}], b"", "only binary tensor data"),
        ([good], b"more", "the body has"),
        ([binary], b"", "needs either"),
        ([binary | {"parameters": {"binary_data_size": 5}}], struct.pack("<I", 9) + b"a", "ends within"),
        ([binary | {"parameters": {"binary_data_size": 5}}], struct.pack("<I", 1) + b"\xff", "no UTF-8"),
    ]:
        text = json.dumps({"inputs": tensors}).encode()
        status, answer = server.ask(INFER, text + data, {"Inference-Header-Content-Length": str(len(text))})
        assert (status, message in answer["error"]) == (400, True), answer


def sent(server, text):
    connection = socket.create_connection(("127.0.0.1", server.port), 60)
    connection.sendall(text.encode())
    return connection


POST = "POST /predict HTTP/1.1\r\nAuthorization: Bearer sesame\r\n"


def stalls(server, printed):
    endings = {
        "": b"",
        POST: b"",
        POST + "Content-Length: 9\r\n\r\n{": b"HTTP/1.1 408",
        POST + "Content-Length: 999999999\r\n\r\n{": b"HTTP/1.1 413",
        POST + "Long: " + "a" * 70_000: b"HTTP/1.1 400",
        "no request\r\n\r\n": b"HTTP/1.1 400",
    }
    connections = [sent(server, text) for text in endings]
    sent(server, POST + "Content-Length: 9\r\n\r\n{").close()
    assert server.ask("/predict", {"rows": [{"item": 1}]})[0] == 200
    for connection, ending in zip(connections, endings.values(), strict=True):
        with connection, connection.makefile("rb") as answer:
            assert answer.read()[:12] == ending  # which returns once the server has closed it


def token(server, printed):
    for path, body in (("/predict", "{}"), ("/rank", "{}"), (INFER, "{}"), ("/metrics", None), ("/v2", None)):
        for wrong in ("", "Bearer sesam", "Basic sesame", "Bearer \xe9"):
            assert server.ask(path, body, {"Authorization": wrong})[0] == 401
    assert server.ask("/v2/health/ready", None, {"Authorization": ""})[0] == 200


def crowds(server, printed):
    rows = ROWS.to_dict("records")

    def ask(number):
        return server.ask("/predict", {"rows": [rows[number] | ({} if number % 5 else {"price": "dear"})]})

    with ThreadPoolExecutor(16) as pool:
        for number, (status, answer) in enumerate(pool.map(ask, range(200))):
            if number % 5:
                assert answer["scores"]["click"] == pytest.approx([printed[number]], abs=1e-6)
            else:
                assert (status, "row 0" in answer["error"]) == (400, True)


def drain(server, printed):
    body = json.dumps({"rows": ROWS[:1].to_dict("records")})
    with (
        sent(server, f"{POST}Content-Length: {len(body)}\r\nExpect: 100-continue\r\n\r\n") as connection,
        connection.makefile("rb") as answer,
    ):
        assert answer.readline().startswith(b"HTTP/1.1 100")
        server.process.terminate()
        wait_until(lambda: is_refused(server))
        connection.sendall(body.encode())
        scores = json.loads(answer.read().rpartition(b"\r\n")[2])["scores"]["click"]
    assert scores == pytest.approx([printed[0]], abs=1e-6)
    server.process.wait(60)


def test_a_server_that_cannot_start_says_why(run, tmp_path, cli):
    address = ("--host", "127.0.0.1", "--port")
    assert (
        "is not an inference model" in cli("serve", tmp_path, *address, 0, "--workers", 2, fails=True).stderr
    )
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert (
            "cannot listen on 127.0.0.1"
            in cli("serve", run / "run", *address, taken.getsockname()[1], fails=True).stderr
        )
    assert "without --watch" in cli("serve", run / "run", *address, 0, "--poll", 2, fails=True).stderr
