"""A server of two workers, through swaps under load, kills and drains."""

import json
import os
import shutil
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.server.support import Versions, is_refused, serving, wait_until
from tests.support import flip_a_bit, largest_file


def mapped_copies(worker, scratch):
    paths = {each.path for each in worker.memory_maps()}
    return {path for path in paths if os.path.dirname(path) == str(scratch)}


def test_swaps_lose_no_request_and_mix_no_models(tmp_path):
    versions, run, spare = Versions(), tmp_path / "run", tmp_path / "spare"
    versions.save(run / "model")
    stopping = threading.Event()
    request = {"rows": [{"ids": [3, 49_999]}] * 3}

    def load():
        answers = []
        with server.connection() as connection:
            while not stopping.wait(0.005):
                answers.append(server.ask("/predict", request, connection=connection))
        return answers

    def both_say(text):
        wait_until(lambda: server.log.count(text) >= 2)

    def swapped_to(digest):
        both_say(f"serving the model {digest[:12]}")
        assert server.ask("/predict", request)[1]["model"] == digest

    (scratch := tmp_path / "scratch").mkdir()
    arguments = (run, "--watch", "--poll", 0.01, "--workers", 2)
    with serving(*arguments, TMPDIR=str(scratch)) as server, ThreadPoolExecutor(3) as pool:
        both_say("http://")
        workers = psutil.Process(server.process.pid).children()
        assert len(copies := mapped_copies(workers[0], scratch)) == 1
        assert mapped_copies(workers[1], scratch) == copies
        loads = [pool.submit(load) for _ in range(3)]
        try:
            swapped_to(versions.save(run / "delta", base=run / "model"))
            second = versions.save(spare / "second", base=[run / "model", run / "delta"])
            (run / "deltas").mkdir()
            shutil.move(spare / "second", run / "deltas/second")
            shutil.rmtree(run / "delta")
            swapped_to(second)
            swapped_to(versions.save(run / "model"))

            last = versions.save(spare / "delta", base=run / "model")
            shutil.copytree(spare / "delta", spare / "damaged")
            flip_a_bit(largest_file(spare / "damaged"))
            shutil.move(spare / "damaged", run / "damaged")
            wait_until(lambda: f"{run / 'damaged'} is damaged" in server.log)
            shutil.copytree(spare / "delta", run / "damaged", dirs_exist_ok=True)
            swapped_to(last)

            # As `cp -r` does it: over the very files, and here with a pause halfway.
            copied = versions.save(spare / "model")
            largest_file(run / "model").write_bytes(b"half")
            shutil.copy(spare / "model/manifest.json", run / "model")
            wait_until(lambda: f"{run / 'model'} is damaged" in server.log)
            assert server.ask("/predict", request)[1]["model"] == last
            shutil.copytree(spare / "model", run / "model", dirs_exist_ok=True)
            swapped_to(copied)
        finally:
            stopping.set()
        answers = [answer for each in loads for answer in each.result()]
        for status, answer in answers:
            assert (status, *answer["scores"].values()) == (200, [versions.scores[answer["model"]]] * 3)
        assert len({answer["model"] for _, answer in answers}) > 3
        found = server.metrics()
        assert found["request_seconds_count", "predict"] == len(answers) + 6
        assert found["model_loads_total", "loaded"] == 2 * 6
        assert found["model_loads_total", "failed"] >= 4
        assert "outside the table" in server.ask("/predict", {"rows": [{"ids": [50_000]}]})[1]["error"]
        tensors = [
            {"name": "ids", "shape": [3, 1], "datatype": "INT64", "data": [[1], [2], [3]]},
            {"name": "ids@offsets", "shape": [3], "datatype": "INT64", "data": [0, 0, 3]},
        ]
        described = server.ask("/v2/models/model")[1]["inputs"]
        assert [each["name"] for each in described] == ["ids", "ids@offsets"]
        (output,) = server.ask("/v2/models/model/infer", {"inputs": tensors})[1]["outputs"]
        assert output["data"] == pytest.approx([6000, 6018])
        a_drain_closes_the_port(server, request)
    assert not psutil.wait_procs(workers, 60)[1]
    assert not list(scratch.iterdir())


def a_drain_closes_the_port(server, request):
    body = json.dumps(request)
    head = f"POST /predict HTTP/1.1\r\nContent-Length: {len(body)}\r\nExpect: 100-continue\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.port), 60) as client, client.makefile("rb") as answer:
        client.sendall(head.encode())
        assert answer.readline().startswith(b"HTTP/1.1 100")
        server.process.terminate()
        wait_until(lambda: is_refused(server))
        client.sendall(body.encode())
        assert b"HTTP/1.1 200" in answer.read()
    server.process.wait(60)


def test_a_new_worker_serves_the_chosen_model_and_a_kill_leaves_nothing(tmp_path):
    versions, run, scratch = Versions(), tmp_path / "run", tmp_path / "scratch"
    scratch.mkdir()
    chosen = versions.save(run / "model")
    versions.save(tmp_path / "other")

    def ask():
        status, answer = server.ask("/predict", {"rows": [{"ids": [3, 49_999]}]})
        assert (status, answer["model"], *answer["scores"].values()) == (200, chosen, [1002])

    with serving(run, "--workers", 2, status=-signal.SIGKILL, TMPDIR=str(scratch)) as server:
        wait_until(lambda: server.log.count("http://") == 2)
        first, second = psutil.Process(server.process.pid).children()
        shutil.copytree(tmp_path / "other", run / "model", dirs_exist_ok=True)
        ask()
        first.kill()
        wait_until(lambda: server.log.count("http://") == 3)
        largest_file(run / "model").write_bytes(b"half")
        second.kill()
        wait_until(lambda: not second.is_running())
        ask()  # only the first replacement is there to answer
        wait_until(lambda: server.log.count("http://") == 4)
        assert server.log.count("serving the model") == server.log.count(f"the model {chosen[:12]}") == 4
        workers = psutil.Process(server.process.pid).children()
        assert mapped_copies(workers[0], scratch) == mapped_copies(workers[1], scratch)
        server.process.kill()
        wait_until(lambda: is_refused(server) and not list(scratch.iterdir()))
    wait_until(lambda: all(map(has_ended, workers)))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
