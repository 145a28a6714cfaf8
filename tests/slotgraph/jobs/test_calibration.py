"""A saved model's probabilities are right, however its log is ordered, copied, weighted or sampled."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import slotgraph as sg
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.scoring.calibration import Prior, Scores, volatility
from tests.executor.serving.support import onnx_model
from tests.slotgraph.jobs.test_defaults import resolved
from tests.slotgraph.test_cli import invoke

EFFECTS = np.random.default_rng(1).normal(size=(2, 100))


def clicks(size, seed, base=-1.0):
    rng = np.random.default_rng(seed)
    user, item = rng.integers(100, size=size), rng.integers(30, size=size)
    click = rng.logistic(size=size) < base + EFFECTS[0, user] + EFFECTS[1, item]
    return pd.DataFrame({"user": user, "item": item}).astype(str).radd("v").assign(click=click * 1)


FRESH = clicks(20_000, 9)


def test_with_many_rows_the_fit_is_logistic_regression():
    rng = np.random.default_rng(0)
    logits, weights = rng.normal(-1, 2, 200_000), rng.random(200_000) * 2
    labels = (rng.logistic(size=200_000) < 0.6 * logits + 0.4) * 1.0
    fit = LogisticRegression(C=1e9).fit(logits[:, None], labels, weights)
    found = Scores(logits, labels, weights).fitted(Prior())
    np.testing.assert_allclose(found, [fit.coef_.item(), fit.intercept_.item()], atol=2e-3)


def test_with_few_positives_the_scores_stay_at_the_training_rate():
    logits = np.random.default_rng(0).normal(-9, 2, 300)
    scores = Scores(logits, np.zeros(300), np.ones(300))
    slope, shift = scores.fitted(Prior.after_training(0.001, 3000, 0))
    assert 0 < slope < 0.1 and scores.mean(slope, shift) == pytest.approx(0.001, rel=0.02)


def test_swings_between_periods_are_told_from_chance_and_from_a_trend():
    rng = np.random.default_rng(0)
    rates = {
        "steady": np.full(16, 0.2),
        "trend": np.linspace(0.1, 0.3, 16),
        "swings": rng.uniform(0.1, 0.3, 16),
    }
    found = {
        key: volatility((rng.random(80_000) < each.repeat(5000)) * 1.0, 16) for key, each in rates.items()
    }
    assert max(found["steady"], found["trend"]) < 0.003 and found["swings"] > 0.05


@pytest.mark.parametrize("fraction", [None, 0.1])
def test_sorted_and_copied_rows_give_the_model_of_mixed_ones(fraction, tmp_path):
    rows, losses = clicks(6000, 0), {}
    for name, own in {
        "mixed": rows,
        "sorted": rows.sort_values("click"),
        "twice": pd.concat([rows, rows]),
    }.items():
        run = sg.train(train=own, valid_fraction=fraction, patience=1, out=tmp_path / name)
        found = run.evaluate(FRESH, metrics=["log_loss", "copc"])
        losses[name] = found["log_loss"]
        assert found["copc"] == pytest.approx(1, abs=0.1), name
        assert run.valid["log_loss"] == pytest.approx(losses[name], abs=0.06)
    assert max(losses.values()) < losses["mixed"] + 0.006


@pytest.mark.parametrize("order", ["rising", "falling", "time"])
def test_the_latest_rows_are_held_out_and_count_most(order, tmp_path):
    rows = pd.concat([clicks(4000, 0, -3), clicks(2000, 1, 1)], ignore_index=True)
    rows["shown"] = pd.date_range("2024-01-01", periods=6000, freq="30min").astype(str)
    arranged = {"rising": rows, "falling": rows[::-1], "time": rows.sample(frac=1, random_state=0)}[order]
    run = sg.train(
        model="lr",
        train=arranged,
        time="shown" if order == "time" else None,
        metrics=["log_loss", "mean_label"],
        out=tmp_path,
    )
    plan = resolved(tmp_path)
    held = round(6000 * plan["early_stopping_fraction"])
    assert plan["row_order"] == order
    assert run.valid["mean_label"] == pytest.approx(rows.click[-held:].mean(), abs=2e-3)
    assert run.predict(rows[-held:])["click"].mean() > rows.click.mean() + 0.1


def test_only_relative_weights_matter(tmp_path):
    rows = clicks(2000, 0).assign(w=np.arange(2000) % 3 + 1.0)
    runs = [
        sg.train(train=rows.assign(w=rows.w * scale), weight="w", epochs=2, out=tmp_path / str(scale))
        for scale in (1, 1e-5)
    ]
    np.testing.assert_allclose(*(run.predict(FRESH[:200])["click"] for run in runs), atol=2e-3)


def test_the_correction_for_sampled_negatives_carries_over(tmp_path):
    rows = clicks(30_000, 0)
    sampled = rows[(rows.click == 1) | (np.arange(30_000) % 10 == 0)]
    first = sg.train(train=sampled, negatives_kept=0.1, patience=1, out=tmp_path / "first")
    later = sg.train(train=clicks(300, 1), init_from=first.folder, out=tmp_path / "later")
    for run in (first, later):
        assert run.evaluate(FRESH, metrics=["copc"])["copc"] == pytest.approx(1, abs=0.1)


def test_train_warns_of_a_column_that_gives_the_label_away(tmp_path, caplog):
    rows = clicks(500, 0)
    sg.train(model="lr", train=rows.assign(dwell=rows.click * (rows.index % 90 + 1)), epochs=0, out=tmp_path)
    assert "'dwell' gives the label 'click' away" in caplog.text


def test_export_fits_the_calibration_again_for_every_runtime(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run, later = sg.train(model="lr", train=clicks(4000, 0), out="run"), clicks(5000, 1, -3)
    later.to_csv("later.csv", index=False)
    invoke("export", "run/model", "--to", "fp32", "--calibrate-on", "later.csv", "--out", "new")
    invoke(
        "export",
        "run/model",
        "--to",
        "delta",
        "--base",
        "run/model",
        "--calibrate-on",
        "later.csv",
        "--out",
        "delta",
    )
    predictor = sg.Predictor("new", batch_sizes=[1024])
    scores = predictor.predict(later)["click"]
    assert (
        scores.mean() == pytest.approx(later.click.mean(), rel=0.02)
        and scores.mean() < 0.5 * run.predict(later)["click"].mean()
    )
    (exported,) = onnx_model(tmp_path / "new", tmp_path / "new.onnx")(predictor.encode(later)).values()
    for found in (exported, sg.Predictor(["run/model", "delta"], batch_sizes=[1024]).predict(later)["click"]):
        np.testing.assert_allclose(found, scores, atol=1e-6)
    sg.train(model="lr", train=later, loss="pairwise", epochs=1, out="ranks")
    with pytest.raises(JobError, match="no calibration to fit"):
        invoke("export", "ranks/model", "--to", "fp32", "--calibrate-on", "later.csv", "--out", "none")


def test_an_ensemble_scores_the_average_of_the_best_trials(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    clicks(1500, 0).to_csv("rows.csv", index=False)
    flags = "--model deepfm --set model.batch_norm=true --train rows.csv --epochs 2 --out tuned"
    invoke("tune", *flags.split(), "--trials", 3, "--ensemble", 2)
    members = [
        sg.Predictor(each, batch_sizes=[64]).predict(FRESH[:64])["click"]
        for each in tmp_path.glob("tuned/trials/*/model")
    ]
    assert len(members) == 2 and abs(members[0] - members[1]).max() > 1e-3
    found = sg.Predictor("tuned", batch_sizes=[64]).predict(FRESH[:64])["click"]
    np.testing.assert_allclose(found, np.mean(members, 0), atol=1e-6)
    invoke("export", "tuned/model", "--to", "fp32", "--calibrate-on", "rows.csv", "--out", "calibrated")


def test_each_days_model_has_the_mean_score_of_the_days_so_far(tmp_path):
    first = sg.train(train=clicks(8000, 0, -3), patience=1, out=tmp_path / "0")
    for day in (1, 2, 3):
        run = sg.train(train=clicks(8000, day, -3), init_from=first.folder, out=tmp_path / str(day))
        assert run.evaluate(clicks(40_000, 9, -3), metrics=["copc"])["copc"] == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize("change", [{"batch": "b"}, {"shown": lambda rows: rows.shown + pd.Timedelta("30h")}])
def test_copies_that_differ_in_their_bookkeeping_do_not_flatter_the_hold_out(change, tmp_path):
    def logged(size, seed):
        shown = pd.date_range("2024-01-01", periods=size, freq="7min")
        return clicks(size, seed).assign(
            price=np.random.default_rng(seed + 5).random(size), batch="a", shown=shown
        )

    rows = logged(4000, 0)
    run = sg.train(train=pd.concat([rows, rows.assign(**change)]), patience=1, out=tmp_path)
    assert run.valid["auc"] == pytest.approx(run.evaluate(logged(5000, 1))["auc"], abs=0.04)
