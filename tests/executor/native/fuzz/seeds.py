"""Writes the first inputs of the scorer's fuzzers: TARGET FOLDER."""

import json
import shutil
import sys
from pathlib import Path

import slotgraph as sg
from tests.executor.serving.support import randomised, saved
from tests.executor.serving.test_scores import bundled
from tests.support import FIXTURES

target, folder = sys.argv[1], Path(sys.argv[2])
(corpus := folder / "corpus").mkdir()
shutil.copytree(FIXTURES / "native-1", folder, dirs_exist_ok=True)
rows = json.loads((folder / "expected.json").read_text())["rows"]
feeds = {"query": [1, 2], "history": [3], "values": [0.5], "x": [1, 2], "item": 1}
(folder / "rows.json").write_text(json.dumps([feeds | row for row in rows] if target == "model" else rows))
if target == "rows":
    for at, row in enumerate(rows):
        (corpus / f"{at}").write_text(
            json.dumps(row) + "\n" + json.dumps(rows[at : at + 2], ensure_ascii=False)
        )
if target == "model":
    for name in ("model", "delta"):
        shutil.copy(folder / f"{name}.slotgraph", corpus)
    for name in ("autoint", "bst", "xdeepfm", "simnet-gru", "knrm"):
        with sg.program_guard(program := sg.Program(), sg.Program()), sg.scope_guard(sg.Scope()):
            saved(program, bundled(name)[0], randomised(), folder / "saved")
        sg.export_inference_model(folder / "saved", folder / "native", to="native")
        shutil.copy(folder / "native/model.slotgraph", corpus / name)
