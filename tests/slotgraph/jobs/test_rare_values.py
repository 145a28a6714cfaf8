"""A value that was rare in training, and comes back, is not scored as a one-off."""

import numpy as np
import pandas as pd
import pytest

import slotgraph as sg
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.features import rare_values
from slotgraph.jobs.tasks.choice import load_model
from tests.slotgraph.jobs.support import planned


def visits(day, size=20_000):
    """A fifth of the visits are by strangers, who click ten times as often as the regulars."""
    rng = np.random.default_rng(day)
    is_stranger = rng.random(size) < 0.2
    user = np.where(is_stranger, (day + 1) * 10**6 + np.arange(size), rng.integers(12_000, size=size))
    chance = np.where(is_stranger, 0.5, 0.05)
    return pd.DataFrame({"user": [f"u{each}" for each in user], "click": (rng.random(size) < chance) * 1})


def spec_of(run):
    feature = load_model(run.folder).features.spec.features[0]
    return feature.min_count, feature.stand_ins


@pytest.mark.parametrize(("small", "least"), [(1 << 15, 1), (100, 2)])
def test_later_rows_get_their_rate_whatever_the_size_of_the_table(small, least, tmp_path, monkeypatch):
    monkeypatch.setattr(rare_values, "SMALL_TABLE", small)
    job, later = {"model": "lr", "train": visits(0), "categorical": ["user"]}, visits(1)
    run = sg.train(job, out=tmp_path / "run")
    assert spec_of(run) == (least, True)
    scores = run.predict(later)["click"].ravel()
    assert scores.mean() == pytest.approx(later.click.mean(), rel=0.06)
    plain = sg.train(job, overrides={"user": {"min_count": 2}})
    assert spec_of(plain) == (2, None)
    assert plain.predict(later)["click"].mean() > 1.15 * later.click.mean()

    served = sg.Predictor(run.folder).predict(later[:50].to_dict("records"))["click"].ravel()
    np.testing.assert_allclose(served, scores[:50], atol=1e-6)
    again = sg.train(tmp_path / "run/resolved.yaml", out=tmp_path / "again")
    np.testing.assert_array_equal(again.predict(later)["click"].ravel(), scores)

    daily, last = sg.train(job, train=later, init_from=run.folder), visits(2)
    features, counts = load_model(daily.folder).features, pd.concat([job["train"], later]).user.value_counts()
    is_trained = features.transform(later).columns["user"].ravel() > 1
    np.testing.assert_array_equal(is_trained, later.user.map(counts) > least)
    is_known = features.for_prediction().transform(last).columns["user"].ravel() > 1
    np.testing.assert_array_equal(is_known, last.user.map(counts) >= least)


def test_a_resumed_run_keeps_its_stand_ins(tmp_path):
    job = {"model": "fm", "train": visits(0, 2000), "categorical": ["user"]}
    whole = sg.train(job, epochs=2)
    sg.train(job, epochs=1, out=tmp_path)
    resumed = sg.train(job, epochs=2, out=tmp_path)
    np.testing.assert_array_equal(*(run.predict(job["train"])["click"] for run in (whole, resumed)))


@pytest.mark.parametrize("least", [1, 2, 3])
def test_training_needs_one_occurrence_more_than_scoring(least):
    rows = visits(0, 9000)
    feature = {"name": "user", "kind": "categorical", "min_count": least, "stand_ins": True}
    features = sg.fit_features({"features": [feature], "labels": ["click"]}, rows)
    trained, scored = (
        each.transform(rows).columns["user"].ravel() for each in (features, features.for_prediction())
    )
    counts = rows.user.map(rows.user.value_counts())
    np.testing.assert_array_equal(scored > 1, counts >= least)
    np.testing.assert_array_equal(trained, np.where(counts > least, scored, 1))


def test_pretrained_rows_have_no_stand_ins(tmp_path):
    visits(0, 200).to_csv(tmp_path / "log.csv", index=False)
    (tmp_path / "users.txt").write_text("u1 0.5 0.5\n")
    job = {
        "train": tmp_path / "log.csv",
        "out": tmp_path,
        "pretrained": {"user": {"file": tmp_path / "users.txt"}},
    }
    with pytest.raises(JobError, match="user: `stand_ins` is not for"):
        planned(job | {"model": "fm", "categorical": ["user"], "overrides": {"user": {"stand_ins": True}}})
