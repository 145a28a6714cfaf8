"""Heads start at the label's mean, and no epoch is kept whose probabilities are far off."""

import logging

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss

import slotgraph as sg
from slotgraph.jobs.scoring.baseline import far_off
from slotgraph.jobs.tasks.choice import load_model


def clicks(size, base, seed=0):
    effects, rng = np.random.default_rng(1).normal(0, 0.5, (2, 50)), np.random.default_rng(seed)
    user, item = rng.integers(50, size=(2, size))
    click = rng.logistic(size=size) < base + effects[0, user] + effects[1, item]
    return pd.DataFrame({"user": user, "item": item}).astype(str).radd("v").assign(click=click * 1)


@pytest.mark.parametrize(
    ("model", "base", "size"), [("lr", -4.9, 30_000), ("deepfm", -4.9, 30_000), ("fm", 3.5, 12_000)]
)
def test_the_mean_score_is_the_rate_of_a_rare_class(model, base, size, tmp_path):
    rows, fresh = clicks(size, base), clicks(20_000, base, 1)
    scores = sg.train(model=model, train=rows, valid_fraction=0.1, out=tmp_path).predict(fresh)["click"]
    rate = rows.click.mean()
    assert abs(scores.mean() - rate) < 0.15 * min(rate, 1 - rate)
    assert log_loss(fresh.click, scores) < 1.005 * log_loss(fresh.click, np.full(len(fresh), rate))


ROWS = pd.DataFrame({"site": ["a", "b"] * 500, "w": np.where(np.arange(1000) < 50, 4.0, 1.0)})
ROWS = ROWS.assign(
    click=(ROWS.index < 50) * 1, buy=(ROWS.index < 10) * 1, kind=np.arange(1000) ** 2 // 400_000
)


def blank(inputs):
    """Its last layer gives 0."""
    zero = sg.initializer.Constant(0.0)
    return sg.models.head(sg.models.embed(inputs, inputs.task.width, initializer=zero)[0], inputs)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, 0.05),
        ({"loss": "focal"}, 0.05),
        ({"loss": {"name": "focal", "alpha": 0.9, "gamma": 1}}, 0.05),
        ({"weight": "w"}, 200 / 1150),
        ({"negatives_kept": 0.1}, 50 / 9550),
        ({"label": "kind", "loss": "softmax"}, np.bincount(ROWS.kind) / 1000),
    ],
)
def test_an_untrained_head_predicts_the_labels_mean(settings, expected, tmp_path):
    job = {"model": blank, "features": [{"name": "site", "kind": "categorical"}], "label": "click"}
    (scores,) = sg.train(job | settings, train=ROWS, epochs=0, out=tmp_path).predict(ROWS[:1]).values()
    np.testing.assert_allclose(scores[0], expected, rtol=0.02)


@pytest.mark.parametrize("model", ["mmoe", "esmm"])
def test_each_of_several_heads_starts_at_its_own_mean(model, tmp_path):
    run = sg.train(
        model=model, train=ROWS, label=["click", "buy"], ignore=["w", "kind"], epochs=0, out=tmp_path
    )
    scores = run.predict(ROWS[:2])
    np.testing.assert_allclose([scores[name].mean() for name in ("click", "buy")], [0.05, 0.01], rtol=0.1)


def test_a_later_run_goes_on_from_the_same_scores_whatever_its_rate(tmp_path):
    first = sg.train(model="lr", train=clicks(500, -2), epochs=1, out=tmp_path / "first")
    for name, earlier in (("a", first.folder), ("b", first.folder / "model")):
        later = sg.train(
            model="lr", train=(rows := clicks(500, 1)), init_from=earlier, epochs=0, out=tmp_path / name
        )
        np.testing.assert_allclose(later.predict(rows)["click"], first.predict(rows)["click"], atol=1e-6)


@pytest.mark.parametrize("settings", [{"metrics": ["auc", "log_loss"]}, {"stop_on": "auc", "min_delta": 0}])
def test_an_epoch_with_a_perfect_auc_is_not_kept_while_it_is_unsure(settings, tmp_path):
    rows = pd.DataFrame({"site": ["a", "b"] * 200, "click": [0, 1] * 200})
    run = sg.train(
        settings, model="lr", train=rows, valid_fraction=0.2, epochs=12, calibrate=False, out=tmp_path
    )
    losses = [each["valid"]["log_loss"] for each in run.epochs]
    assert run.epochs[0]["valid"]["auc"] == 1 and losses[0] > 0.6
    assert np.log(2) - run.valid["log_loss"] > 0.9 * (np.log(2) - min(losses)) > 0.3
    assert losses[load_model(tmp_path).notes.kept_epoch - 1] == run.valid["log_loss"]


def test_which_epochs_are_far_off():
    epochs = [{"normalized_entropy": each} for each in (0.99, 0.805, 0.8, 0.83, np.nan)]
    assert far_off([*epochs, {}]) == [True, False, False, True, False, False]
    assert far_off([{"a/normalized_entropy": each, "b/rmse": 9 / each} for each in (1.5, 1.2)]) == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"train": clicks(2000, 0), "valid": clicks(2000, -3, 1)}, "times as many positives as it predicts"),
        (
            {"train": clicks(2000, 0), "valid": clicks(2000, 0, 1).eval("click = 1 - click")},
            "learned nothing",
        ),
    ],
)
def test_a_model_that_is_worse_than_the_mean_is_told_why(settings, advice, tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        sg.train(
            settings, model="lr", epochs=1, optimizer={"learning_rate": 0.2}, calibrate=False, out=tmp_path
        )
    assert advice in caplog.text and "learning_rate" not in caplog.text
