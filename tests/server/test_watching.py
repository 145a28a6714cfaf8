"""Swapping models under load, in a server of two workers."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import slotgraph as sg
from slotgraph.executor.export.artifact import ARTIFACT
from slotgraph.server.watching import Stored, stored_chain
from tests.server.support import serving, wait_until
from tests.support import flip_a_bit, largest_file, started


class Versions:
    """Models without features, whose score says which version gave its table's rows, and which its bias."""

    def __init__(self):
        self.ids = sg.data("ids", [-1, 1], "int64", lod_level=1)
        vectors = sg.nn.sequence_pool(sg.nn.embedding(self.ids, [50_000, 1], param_attr="table"), "sum")
        self.score = vectors + sg.create_parameter([1], attr="bias")
        self.executor, self.scores = started(), {}

    def save(self, folder, base=None):
        number = len(self.scores) + 1
        sg.global_scope().set("table", np.full((50_000, 1), number))
        sg.global_scope().set("bias", [1000 * number])
        sg.save_inference_model(folder, [self.ids], [self.score], self.executor, base=base)
        digest = json.loads((folder / "manifest.json").read_text())["identity"]
        self.scores[digest] = 1002 * number
        return digest


def test_a_model_saved_during_a_look_does_not_take_back_its_predecessors_deltas(tmp_path, monkeypatch):
    versions, read = Versions(), type(ARTIFACT).read_manifest
    versions.save(tmp_path / "model")
    versions.save(tmp_path / "delta", base=tmp_path / "model")
    applied = stored_chain(tmp_path, [Stored.read(tmp_path / "model")], [])
    shutil.rmtree(tmp_path / "delta")

    def read_just_before_a_save(format, folder):
        manifest = read(format, folder)
        monkeypatch.undo()
        versions.save(tmp_path / "model")
        return manifest

    monkeypatch.setattr(type(ARTIFACT), "read_manifest", read_just_before_a_save)
    assert len(applied) == 2
    assert stored_chain(tmp_path, applied, []) == applied
    assert [each.manifest["identity"] for each in stored_chain(tmp_path, applied, [])] == [*versions.scores][
        2:
    ]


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

    with serving(run, "--watch", "--poll", 0.01, "--workers", 2) as server, ThreadPoolExecutor(3) as pool:
        both_say("http://")
        workers = psutil.Process(server.process.pid).children()
        tables = [
            {each.path for each in worker.memory_maps() if each.path.endswith(".npy")} for worker in workers
        ]
        assert [each for each in tables if each] == [max(tables)] * 2
        loads = [pool.submit(load) for _ in range(3)]
        try:
            swapped_to(versions.save(run / "delta", base=run / "model"))
            second = versions.save(spare / "second", base=[run / "model", run / "delta"])
            shutil.rmtree(run / "delta")
            shutil.move(spare / "second", run / "deltas/second")
            swapped_to(second)
            swapped_to(versions.save(run / "model"))

            last = versions.save(spare / "delta", base=run / "model")
            shutil.copytree(spare / "delta", spare / "damaged")
            flip_a_bit(largest_file(spare / "damaged"))
            shutil.move(spare / "damaged", run / "damaged")
            both_say(f"{run / 'damaged'} is damaged")
            shutil.copytree(spare / "delta", run / "damaged", dirs_exist_ok=True)
            swapped_to(last)

            # As `cp -r` does it: over the very files, and here with a pause halfway.
            copied = versions.save(spare / "model")
            largest_file(run / "model").write_bytes(b"half")
            shutil.copy(spare / "model/manifest.json", run / "model")
            both_say(f"{run / 'model'} is damaged")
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
    assert not psutil.wait_procs(workers, 60)[1]
