"""tune, compare and eval --by."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from sklearn.metrics import log_loss, roc_auc_score

import slotgraph as sg
from slotgraph.executor.data.features.plan.extraction import ExtractionPlan
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.scoring import gaps, segments
from slotgraph.jobs.scoring.model import Itemised
from tests.slotgraph.test_cli import invoke, weights

SITES = ["=1+1", "<b>news</b>", "a\tb", ""]


def clicks(size, seed):
    rng = np.random.default_rng(seed)
    site, ad = rng.integers(4, size=size), rng.integers(12, size=size)
    rows = {"row": np.arange(size), "site": np.array(SITES)[site], "ad": np.char.add("ad", ad.astype(str))}
    return pd.DataFrame(rows | {"click": (rng.logistic(size=size) < ad % 3 - site / 2) * 1})


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loop")
    clicks(3000, 0).to_csv(folder / "train.csv", index=False)
    clicks(2500, 1).to_csv(folder / "valid.csv", index=False)
    job = {
        "model": "lr",
        "train": folder / "train.csv",
        "valid": folder / "valid.csv",
        "id": "row",
        "epochs": 2,
    }
    for name, own in {"good": {}, "again": {"seed": 1}, "blind": {"ignore": "ad"}}.items():
        sg.train(job, **own, optimizer={"learning_rate": 0.2}, out=folder / name)
    return folder


def scored(runs, name):
    lines = invoke("predict", runs / name, runs / "valid.csv").stdout.splitlines()
    return clicks(2500, 1).assign(score=[float(line.split("\t")[1]) for line in lines])


def test_each_segment_gets_the_metrics_of_its_own_rows(runs, tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "_GATHERED_EXAMPLES", 1000)
    command = ("eval", runs / "good", runs / "valid.csv", "--by", "site")
    found = json.loads(invoke(*command, "--json", "--report", tmp_path / "page.html").stdout)
    assert found["examples"] == 2500 and found["segments"].keys() == set(SITES)
    for site, rows in scored(runs, "good").groupby("site"):
        expected = {
            "examples": len(rows),
            "auc": roc_auc_score(rows.click, rows.score),
            "log_loss": log_loss(rows.click, rows.score),
        }
        expected |= {"mean_label": rows.click.mean(), "mean_prediction": rows.score.mean()}
        assert found["segments"][site] == pytest.approx(
            expected | {"copc": rows.click.sum() / rows.score.sum()}, abs=1e-5
        )
    assert "&lt;b&gt;news" in (page := (tmp_path / "page.html").read_text()) and "<b>" not in page
    table = [line.split("\t") for line in invoke(*command).stdout.partition("\n\n")[2].splitlines()]
    assert {row[0] for row in table[1:]} == {"site==1+1", "site=<b>news</b>", "site=a\\tb", "site="}
    assert {len(row) for row in table} == {7}


def test_a_column_that_cannot_make_segments_is_named(runs, monkeypatch):
    with pytest.raises(sg.DataError, match=r"valid\.csv.*'sight'"):
        invoke("eval", runs / "good", runs / "valid.csv", "--by", "sight")
    monkeypatch.setattr(segments, "MOST_SEGMENTS", 100)
    with pytest.raises(JobError, match="'row' has over 100 values"):
        invoke("eval", runs / "good", runs / "valid.csv", "--by", "row")


def test_compare_tells_a_gap_from_noise(runs):
    names = ("good", "again", "blind")
    found = json.loads(invoke("compare", *(runs / name for name in names), "--json").stdout)
    each = [scored(runs, name) for name in names]
    assert found["metrics"]["auc"] == pytest.approx([roc_auc_score(rows.click, rows.score) for rows in each])
    assert [gap and gap["verdict"] for gap in found["gaps"]["auc"]] == [None, "noise", "worse"]
    assert found["settings"].keys() == {"seed", "features.ad"} and found["settings"]["seed"] == [0, 1, 0]
    good, _, blind = (-np.log(np.where(rows.click, rows.score, 1 - rows.score)) for rows in each)
    gap = found["gaps"]["log_loss"][2]
    assert gap["gap"] == pytest.approx(np.mean(blind - good), abs=1e-5)
    assert gap["high"] - gap["gap"] == pytest.approx(1.96 * np.std(blind - good) / 50, rel=0.3)
    text = invoke(
        "compare", runs / "good", runs / "blind/model", "--on", runs / "train.csv", "--metric", "auc"
    ).stdout
    assert [line.split("\t")[0] for line in text.splitlines()] == ["run", "auc", "auc gap", "features.ad"]


def test_the_interval_covers_a_true_gap_of_nothing_19_times_in_20():
    from slotgraph.executor.metrics.histograms import Auc

    rng, verdicts = np.random.default_rng(0), []
    jackknife = gaps.Jackknife({"one": gaps.Scored({}, {"click": np.zeros(400)}, None, None)})
    for _ in range(150):
        label, shared = rng.integers(2, size=400), rng.normal(size=400)
        one, other = (
            Itemised(Auc, {"score": label + shared + rng.normal(0, 0.5, 400), "label": label}) for _ in "ab"
        )
        verdicts.append(jackknife.gap("auc", one, other).verdict)
    assert 0.9 <= verdicts.count("noise") / 150 < 1


def test_compare_needs_rows_that_no_run_trained_on_and_runs_no_stored_code(runs, tmp_path):
    sg.train(model="lr", train=runs / "train.csv", id="row", valid_fraction=0.1, epochs=1, out=tmp_path)
    job = yaml.safe_load((tmp_path / "resolved.yaml").read_text())
    (tmp_path / "trap.py").write_text("raise SystemExit")
    for changes, message in (
        ({"model": f"{tmp_path}/trap.py:model"}, "validate on different rows"),
        ({"refit": True}, "held no rows out"),
        ({"pipe_command": "false"}, "give --pipe-command"),
    ):
        (tmp_path / "resolved.yaml").write_text(yaml.safe_dump(job | changes))
        with pytest.raises(JobError, match=message):
            invoke("compare", runs / "good", tmp_path)


def tried(folder):
    """The settings of each trial, in order."""
    entries = map(json.loads, Path(folder, "study.log").read_text().splitlines())
    return [each["user_attr"]["settings"] for each in entries if "settings" in each.get("user_attr", ())]


def test_tune_resumes_after_a_kill_and_leaves_a_model_that_its_job_reproduces(runs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    clicks(5000, 0).to_csv("train.csv", index=False)
    command = [
        "tune",
        "--model",
        "lr",
        "--train",
        "train.csv",
        "--id",
        "row",
        "--epochs",
        "2",
        "--batch-size",
        "500",
        "--out",
        "run",
    ]
    with subprocess.Popen(
        [sys.executable, "-m", "slotgraph", *command, "--trials", "3"], stderr=subprocess.DEVNULL
    ) as first:
        while first.poll() is None and len(list(Path().glob("run/trials/*/"))) < 2:
            time.sleep(0.01)
        os.kill(first.pid, signal.SIGKILL)
    before, parsed, parse = tried("run"), [], ExtractionPlan.__call__
    monkeypatch.setattr(
        ExtractionPlan, "__call__", lambda self, chunk: parsed.append(1) or parse(self, chunk)
    )
    found = json.loads(invoke(*command, "--trials", 3, "--json").stdout)
    after = tried("run")
    assert found["trials"] == 3 and not parsed
    assert after[:3] == [*before, before[-1]] and len(after) == 4 and after[0] != after[1] != after[3]
    assert not any("batch_size" in settings for settings in after)
    records = [
        json.loads(path.read_text().splitlines()[-1])["valid"]
        for path in Path().glob("run/trials/*/metrics.jsonl")
    ]
    assert found["valid"]["log_loss"] <= min(each["log_loss"] for each in records)
    assert len(list(Path().glob("run/trials/*/checkpoints"))) == 1
    invoke("train", "run/resolved.yaml", "--out", "again")
    assert weights(Path("again")) == weights(Path("run"))
    assert json.loads(Path("again/refit/metrics.jsonl").read_text().splitlines()[0])["examples"] == 5000
    with pytest.raises(JobError, match="seed was 0, and is 1"):
        invoke(*command, "--seed", 1)


def test_tune_chooses_among_the_models_that_suit_the_data_within_its_minutes(runs, tmp_path):
    clicks(400, 0).assign(buy=lambda rows: rows.click * (rows.row % 2)).to_csv(
        tmp_path / "two.csv", index=False
    )
    files = (
        "--train",
        tmp_path / "two.csv",
        "--valid",
        tmp_path / "two.csv",
        "--label",
        "click",
        "--label",
        "buy",
    )
    found = json.loads(
        invoke("tune", *files, "--epochs", 1, "--minutes", 0.001, "--out", tmp_path, "--json").stdout
    )
    assert found["trials"] == 1 and found["settings"]["model"] == "mmoe"
    assert json.loads(invoke("eval", tmp_path, tmp_path / "two.csv", "--json").stdout) == pytest.approx(
        {"examples": 400} | found["valid"]
    )
