"""The defaults that a job takes from its data."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import yaml
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import slotgraph as sg
from slotgraph.jobs import resolve
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.profile import profile_of
from slotgraph.jobs.tasks.choice import load_model
from slotgraph.models import ctr
from tests.slotgraph.jobs.support import checked
from tests.slotgraph.test_cli import weights


def plain(size, seed=0):
    rng = np.random.default_rng(seed)
    site, ad, noise = (rng.integers(count, size=size) for count in (4, 10, 30))
    rows = (
        pd.DataFrame({"site": site, "ad": ad, "noise": noise})
        .astype(str)
        .radd("v")
        .assign(x=rng.normal(size=size))
    )
    return rows.assign(label=(rng.logistic(size=size) < site - 1.5 + 1.5 * rows.x + ad % 3 - 1) * 1)


def resolved(folder):
    return yaml.safe_load((folder / "resolved.yaml").read_text())


@pytest.mark.parametrize(
    ("model", "size", "validates"),
    [("lr", 400, False), ("fm", 400, True), ("deepfm", 400, False), ("deepfm", 4000, True)],
)
def test_a_small_file_gives_what_logistic_regression_does(model, size, validates, tmp_path):
    """benchmarks/quality/small_files.py has every model."""
    rows, fresh = plain(size), plain(4000, 1)
    x, fresh_x = (pd.get_dummies(each.drop(columns="label")) for each in (rows, fresh))
    expected = log_loss(fresh.label, LogisticRegression().fit(x, rows.label).predict_proba(fresh_x))
    run = sg.train(model=model, train=rows, valid_fraction=0.2 if validates else None, out=tmp_path)
    assert run.evaluate(fresh)["log_loss"] < expected + (0.04 if size == 400 else 0.01)
    assert run.epochs[0]["examples"] == pytest.approx(size * 0.8, rel=0 if validates else 0.05) and run.valid


def test_a_run_keeps_what_was_chosen_for_it(tmp_path, monkeypatch):
    job = {
        "model": {"name": "deepfm", "dim": 2, "batch_norm": True},
        "train": plain(400),
        "checkpoint_every": 20,
    }
    run = sg.train(job, out=tmp_path / "run")
    whole, settings = weights(tmp_path / "run"), resolved(tmp_path / "run")
    assert settings["epochs"] > len(run.epochs) > 1 and settings["average"] > 0 < settings["table_decay"]
    assert (settings["model"]["dim"], settings["model"]["hidden"], settings["batch_size"]) == (
        2,
        [128, 64],
        16,
    )

    monkeypatch.setattr(ctr.deepfm, "defaults", lambda shape: {"model.hidden": [3], "average": 0.5})
    shutil.rmtree(max(tmp_path.glob("run/checkpoints/0*")))
    shutil.rmtree(tmp_path / "run/model")
    sg.train(job, out=tmp_path / "run")
    sg.train(tmp_path / "run/resolved.yaml", out=tmp_path / "again")
    assert weights(tmp_path / "run") == weights(tmp_path / "again") == whole
    with pytest.raises(JobError, match=r"average was 0\.9.*, and is 0\.0"):
        sg.train(job, average=0, out=tmp_path / "run")

    rows = plain(50, 1)
    for earlier in ("run", "run/model"):
        later = sg.train(job, init_from=tmp_path / earlier, epochs=0, out=tmp_path / f"from-{len(earlier)}")
        np.testing.assert_allclose(later.predict(rows)["label"], run.predict(rows)["label"], atol=1e-5)


def chosen(rows, tmp_path, examples=None, **settings):
    rows.to_parquet(tmp_path / "rows.parquet")
    job, task = checked({"model": "deepfm", "train": tmp_path / "rows.parquet", **settings})
    return resolve.resolve(job, task, replace(profile_of(job, task), examples=examples or len(rows)))


def test_what_is_chosen_yields_to_the_user(tmp_path, monkeypatch):
    rows = plain(2000)
    own = chosen(rows, tmp_path, optimizer="sgd", batch_size=7, model={"name": "deepfm", "dim": 3})
    assert (own.optimizer["name"], own.batch_size, own.model["dim"]) == ("sgd", 7, 3)
    assert not (own.table_optimizer or own.average or own.table_decay or own.schedule)
    assert chosen(rows, tmp_path, loss="pairwise").stop_on is None
    assert chosen(rows, tmp_path, epochs=2).early_stopping_fraction is None
    monkeypatch.setattr(ctr.deepfm, "defaults", lambda shape: {"avrage": 0.9})
    with pytest.raises(JobError, match="did you mean 'average'"):
        chosen(rows, tmp_path)


@pytest.mark.parametrize("model", ["fm", "deepfm", "dlrm"])
def test_the_recipe_changes_little_from_one_size_to_the_next(model, tmp_path):
    plain(2000).to_parquet(tmp_path / "rows.parquet")
    job, task = checked({"model": model, "train": tmp_path / "rows.parquet", "batch_size": 256})
    profile, sizes = profile_of(job, task), np.geomspace(3000, 1e7, 60).astype(int).tolist()
    plans = [resolve.resolve(job, task, replace(profile, examples=size)) for size in sizes]
    values = [
        (each.table_optimizer["learning_rate"], each.early_stopping_fraction, each.table_decay * size / 256)
        for each, size in zip(plans, sizes, strict=True)
    ]
    assert (abs(np.diff(values, axis=0)) < 0.15 * np.max(values, 0)).all()
    assert (plans[0].epochs, plans[-1].epochs) == (100, 1)


def test_a_long_log_is_judged_within_its_epochs(tmp_path, monkeypatch):
    monkeypatch.setattr(resolve, "_ROWS_BETWEEN_CHECKS", 500)
    job = {"model": "deepfm", "train": plain(2000), "checkpoint_every": 30, "keep_checkpoints": 20}
    run = sg.train(job, min_delta=10, out=tmp_path)
    assert [each["epoch"] for each in run.epochs] == [0.25, 0.5, 0.75, 1, 1.25, 1.5, 1.75]
    assert load_model(tmp_path).notes.kept_epoch == 1
    whole = weights(tmp_path)
    for folder in [*sorted(tmp_path.glob("checkpoints/0*"))[-3:], tmp_path / "model"]:
        shutil.rmtree(folder)
    sg.train(job, min_delta=10, out=tmp_path)
    assert weights(tmp_path) == whole


def test_a_job_needs_no_model(tmp_path):
    rows = plain(300).assign(buy=lambda rows: rows.label * (rows.x > 0))
    for name, label in (("deepfm", "label"), ("mmoe", ["label", "buy"])):
        run = sg.train(train=rows, label=label, epochs=1, out=tmp_path / name)
        assert resolved(run.folder)["model"]["name"] == name


def test_a_refit_is_a_run_on_all_the_rows_for_the_best_number_of_epochs(tmp_path):
    first, second = plain(300), plain(100, 1).assign(site="new")
    job = {"model": "lr", "batch_size": 16, "optimizer": {"learning_rate": 0.3}, "calibrate": False}
    job |= {"target_means": [], "shuffle_buffer": 1000}
    run = sg.train(job, train=first, valid=second, refit=True, epochs=6, out=tmp_path / "run")
    kept = load_model(tmp_path / "run").notes.kept_epoch
    assert run.valid == run.epochs[kept - 1]["valid"]
    sg.train(job, train=pd.concat([first, second]), epochs=kept, out=tmp_path / "whole")
    assert weights(tmp_path / "run") == weights(tmp_path / "whole")
    later = sg.train(job, train=second, init_from=tmp_path / "run", epochs=0, out=tmp_path / "later")
    np.testing.assert_allclose(
        later.predict(second[:9].assign(ad="v1", noise="v1"))["label"],
        run.predict(second[:9].assign(ad="v1", noise="v1"))["label"],
        atol=1e-6,
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"refit": True, "epochs": 2}, "the job has none"),
        ({"stop_on": "copc"}, "more or less of it"),
        ({"optimizer": "ftrl", "table_decay": 0.1}, "set its `l2`"),
    ],
)
def test_settings_that_could_have_no_effect_are_refused(settings, message):
    with pytest.raises(JobError, match=message):
        checked({"model": "lr", "train": "rows", **settings})


def test_a_number_reaches_the_model_as_the_logarithm_of_its_bucket(tmp_path):
    def number(inputs):
        output = sg.models.head(sg.nn.fc(inputs.dense[0], 1), inputs)
        return sg.models.Outputs(output.scores | {"x": inputs.dense[0]}, output.loss)

    features = [{"name": "x", "kind": "numeric", "buckets": np.expm1([1, 2, 4]).tolist()}]
    run = sg.train(model=number, train=plain(20), features=features, numbers="log", epochs=0, out=tmp_path)
    found, middles = run.predict({"x": [None, 0, 3, 20, np.inf]})["x"], np.array([0.25, 1.5, 3, 5.5])
    np.testing.assert_allclose(found, [0, *0.4 * (middles - middles.mean()) / middles.std()], atol=1e-6)
