"""The runs that earlier releases stored resume from their own programs, whatever the models now build."""

import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import slotgraph as sg
from slotgraph.executor.data.features.spec import Label
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.run import migration
from slotgraph.jobs.settings.model_sources import MODELS
from tests.slotgraph.test_cli import invoke
from tests.support import FIXTURES

ROW = np.arange(48)
ROWS = pd.DataFrame(
    {"item": ROW % 5, "tags": [f"{n % 3} {n % 4}" for n in ROW], "price": ROW / 7, "x": ROW % 7}
)
ROWS = ROWS.assign(click=ROW % 5 % 2, buy=ROW % 10 == 1, user=ROW // 4)
FEATURES = [
    {"name": "item", "kind": "categorical", "table": "items"},
    {"name": "tags", "kind": "sequence", "table": "items"},
    {"name": "price", "kind": "numeric", "buckets": 3},
    {"name": "x", "kind": "numeric"},
]
COMMON = {"model": {"name": "deepfm", "dim": 2, "hidden": [3]}, "train": "rows.csv", "label": "click"}
COMMON |= {"out": "run", "keep_checkpoints": 1}
FIRST_JOB = COMMON | {"features": FEATURES, "batch_size": 8}
SECOND_JOB = COMMON | {"ignore": "buy", "target_means": ["user"], "categorical": "user"}
SECOND_JOB |= {"valid_fraction": 0.25, "pipe_command": "cat - # secret", "format": "csv"}

SPOOLED_JOB = COMMON | {"ignore": "buy", "categorical": ["user", "item"]}
SPOOLED_JOB |= {"early_stopping_fraction": 0.25, "batch_size": 8, "epochs": 2}
SPOOLED_JOB |= {"target_means": [{"features": ["user", "item"], "bits": 5}]}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Enters a copy of a release's folder."""

    def enter(name):
        monkeypatch.chdir(shutil.copytree(FIXTURES / name, tmp_path / "copy"))
        ROWS.to_csv("rows.csv", index=False)

    return enter


@pytest.fixture
def another_deepfm(monkeypatch):
    """Today's model of that name builds nothing like the stored one."""

    def deepfm(inputs, *, dim=1, hidden=(), dropout=0.0, batch_norm=False):
        return sg.models.head(sg.nn.fc(sg.concat(sg.models.embed(inputs, 3)), 1), inputs)

    monkeypatch.setitem(MODELS, "deepfm", deepfm)


def test_the_outputs_of_every_model_are_found_in_its_stored_program():
    """The signatures are those that the release's own model functions gave."""
    jobs = json.loads(gzip.decompress((FIXTURES / "6ae48d3-jobs/programs.json.gz").read_bytes()))
    assert {job["model"] for job in jobs} >= {"lr", "esmm", "knrm", "simnet-lstm", "sasrec"}
    for job in jobs:
        labels = [Label(name=name, kind=kind) for name, kind in job["labels"]]
        found = migration._signature(job["model"], labels, sg.Program.from_json(job["program"]).graph)
        assert json.loads(json.dumps(found)) == list(job["signature"].values()), job["model"]


def test_the_first_releases_programs_open_and_show_their_outputs():
    texts = json.loads(gzip.decompress((FIXTURES / "778725c-jobs/programs.json.gz").read_bytes()))
    names = ["lr", "fm", "wide-deep", "deepfm", "dcn-v2", "xdeepfm", "autoint", "dlrm", "din", "mmoe", "esmm"]
    *graphs, _ = (sg.Program.from_json(text).graph for text in texts)
    for name, graph in zip([*names, "deepfm", *["simnet"] * 6], graphs, strict=True):
        labels = [Label(name=each) for each in ("click", "buy")[: 1 + (name in ("mmoe", "esmm"))]]
        scores, towers, _ = migration._signature(name, labels, graph)
        assert graph.producers[scores[0][2]].kind == ("sum" if name == "simnet" else "sigmoid")
        assert [graph.types[each].shape for each in towers.values()] == [(-1, 5)] * 2 * (name == "simnet")


def test_a_run_of_the_first_release_scores_and_goes_on_as_it_did(stored, another_deepfm):
    """It was stored after one epoch. The scores are that release's, then and after a second epoch."""
    stored("778725c-jobs")
    first, second = json.loads(Path("scores.json").read_text())
    scores = sg.Predictor("run", batch_sizes=[64]).predict(ROWS)["click"]
    np.testing.assert_allclose(scores.ravel(), first, atol=1e-6)
    np.testing.assert_allclose(sg.train(FIRST_JOB, epochs=2).predict(ROWS)["click"], second, atol=1e-5)


def test_a_run_of_the_second_release_goes_on_as_it_did(stored, another_deepfm):
    stored("6ae48d3-jobs")
    expected = json.loads(Path("expected.json").read_text())
    for change in ({"seed": 1}, {"ignore": []}, {"pipe_command": None}, {"model": "fm"}):
        with pytest.raises(JobError, match="cannot resume") as refusal:
            sg.train(SECOND_JOB | change, epochs=2)
        assert "secret" not in str(refusal.value)
    for job in (SECOND_JOB, "run/resolved.yaml"):
        found = sg.train(job, epochs=2, train="rows.csv", out="run").epochs
        assert [each["valid"] for each in found] == [
            pytest.approx(each["valid"], abs=1e-5) for each in expected["epochs"]
        ]


@pytest.mark.parametrize("earlier", ["run", "run/model"])
def test_a_new_run_starts_from_a_stored_ones_scores(stored, earlier):
    """Those weights learned the label's mean by themselves, so the head must not add it again."""
    stored("6ae48d3-jobs")
    later = sg.train(SECOND_JOB, init_from=earlier, epochs=0, out="later")
    expected = json.loads(Path("expected.json").read_text())["scores"]
    np.testing.assert_allclose(later.predict(ROWS[:36])["click"], expected[:36], atol=1e-5)


def test_a_stored_models_command_is_neither_printed_nor_exported(stored):
    stored("6ae48d3-jobs")
    with pytest.raises(JobError, match="give --pipe-command") as refusal:
        invoke("predict", "run/model", "rows.csv")
    assert "secret" not in str(refusal.value)
    invoke("export", "run/model", "--to", "fp16", "--out", "small")
    assert "secret" in Path("run/model/manifest.json").read_text()
    assert "secret" not in Path("small/manifest.json").read_text()


def test_a_stored_search_goes_on(stored):
    stored("6ae48d3-jobs")
    flags = "--model lr --train rows.csv --ignore buy --label click --epochs 1 --out tuned --refit --json"
    assert json.loads(invoke("tune", *flags.split(), "--trials", 2).stdout)["trials"] == 2
    with pytest.raises(JobError, match="seed was 0, and is 3"):
        invoke("tune", *flags.split(), "--seed", 3)


def test_a_run_that_stored_its_plan_goes_on_in_the_middle_of_an_epoch(stored, another_deepfm):
    """Version 1 of the run's format. The scores are those of the run that was never interrupted."""
    stored("run-1")
    scores = sg.train(SPOOLED_JOB).predict(ROWS)["click"]
    np.testing.assert_allclose(scores, json.loads(Path("scores.json").read_text()), atol=1e-4)


def test_a_run_on_events_that_the_second_release_left_in_mid_epoch_finishes(stored):
    stored("6ae48d3-events")
    job = {"model": "lr", "train": "rows.csv", "user": "user", "item": "item", "time": "x", "label": "click"}
    run = sg.train(job, ignore=["buy", "tags", "price"], batch_size=8, epochs=2, out="run")
    assert [each["examples"] for each in run.epochs] == [36, 72]
    assert run.evaluate(ROWS)["auc"] > 0.9
