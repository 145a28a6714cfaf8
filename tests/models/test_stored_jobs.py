"""The bundled models still build the programs that the first release stored, so its runs resume."""

import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import slotgraph as sg
from slotgraph.executor.checkpoint.compatibility import check_same_program
from slotgraph.jobs.run.programs import training_program
from slotgraph.jobs.settings.schema import Job, Pace

FOLDER = Path(__file__).parents[1] / "fixtures/778725c-jobs"
ROW = np.arange(48)
ROWS = pd.DataFrame(
    {"item": ROW % 5, "tags": [f"{n % 3} {n % 4}" for n in ROW], "price": ROW / 7, "x": ROW % 7}
)
ROWS = ROWS.assign(click=ROW % 5 % 2, buy=ROW % 10 == 1, user=ROW // 4)
CLICK_FEATURES = [
    {"name": "item", "kind": "categorical", "table": "items"},
    {"name": "tags", "kind": "sequence", "table": "items"},
    {"name": "price", "kind": "numeric", "buckets": 3},
    {"name": "x", "kind": "numeric"},
]
TEXTS = [{"name": name, "column": "tags", "kind": "text", "table": "words"} for name in ("query", "title")]
NAMES = ["lr", "fm", "wide-deep", "deepfm", "dcn-v2", "xdeepfm", "autoint", "dlrm", "din", "mmoe", "esmm"]
MODELS = [{"name": name} for name in NAMES] + [{"name": "deepfm", "dropout": 0.1}]
MODELS += [{"name": f"simnet-{name}", "dim": 4, "hidden": 4} for name in ("bow", "cnn", "gru", "lstm")]
MODELS += [{"name": "simnet-bow", "dim": 4, "hidden": 4, "loss": loss} for loss in ("pointwise", "softmax")]
JOB = {"model": {"name": "deepfm", "dim": 2, "hidden": [3]}, "features": CLICK_FEATURES, "label": "click"}
JOB |= {"train": "rows.csv", "batch_size": 8, "out": "run", "keep_checkpoints": 1}


def programs():
    for model in MODELS:
        labels = ["click", "buy"] if model["name"] in ("mmoe", "esmm") else ["click"]
        spec = {"features": TEXTS if "simnet" in model["name"] else CLICK_FEATURES, "labels": labels}
        fitted = sg.fit_features(spec | {"group": "user", "weight": None}, ROWS)
        yield training_program(Job.of({"model": model, "train": "rows"}), fitted, Pace(6)).main
    with sg.program_guard(main := sg.Program(), sg.Program()):
        x = sg.data("x", [-1, 2])
        chance = sg.nn.sigmoid(sg.nn.cosine_similarity(sg.nn.fc(x, 2), sg.nn.normalize(x)))
        sg.optimizer.SGD(0.1).minimize(sg.mean(sg.nn.log_loss(chance, sg.data("click", [-1, 1]))))
    yield main


def test_the_programs_are_those_that_were_stored():
    stored = json.loads(gzip.decompress((FOLDER / "programs.json.gz").read_bytes()))
    for text, program in zip(stored, programs(), strict=True):
        check_same_program(sg.Program.from_json(text).graph, program.graph, FOLDER)
    with pytest.raises(sg.ProgramError, match="another program"):
        check_same_program(sg.Program.from_json(stored[0]).graph, program.graph, FOLDER)


def test_a_stored_job_scores_and_goes_on_as_it_did(tmp_path, monkeypatch):
    """It was stored after one epoch. The scores are that release's, then and after a second epoch."""
    monkeypatch.chdir(shutil.copytree(FOLDER, tmp_path / "copy"))
    ROWS.to_csv("rows.csv", index=False)
    first, second = json.loads(Path("scores.json").read_text())
    np.testing.assert_allclose(
        sg.Predictor("run", batch_sizes=[64]).predict(ROWS)["click"].ravel(), first, atol=1e-6
    )
    np.testing.assert_allclose(sg.train(JOB, epochs=2).predict(ROWS)["click"], second, atol=1e-5)
    assert len(sg.train(JOB, init_from="run", out="next").epochs) == 1
