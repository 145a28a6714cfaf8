"""Whole jobs keep values apart, and what they store scores as it did."""

import json

import numpy as np
import pandas as pd
import pytest

import slotgraph as sg
from slotgraph.jobs.tasks.choice import load_model
from tests.support import FIXTURES

STORED = FIXTURES / "features-3"


def store(folder, scratch):
    """Write a model that uses each rule of version 3. A later version gets a folder of its own."""
    rng, size = np.random.default_rng(0), 400
    version = rng.choice(["2.1", "2.10", "007", "7", "NA"], size)
    log = {
        "version": version,
        "member": rng.choice(["True", "False"], size),
        "seen": ["{" + ",".join(rng.choice(list("012345"), 2)) + "}" for _ in range(size)],
        "shown": [f"2024-03-23 {hour}:03" for hour in rng.integers(5, 9, size=size)],
        "ad": rng.integers(4, size=size),
        "user": rng.choice(["1", "01"], size),
        "click": np.isin(version, ["2.10", "7"]) * 1,
    }
    pd.DataFrame(log).to_parquet(scratch / "log.parquet")
    pd.DataFrame({"ad": range(4), "campaign": ["a", "b"] * 2}).to_csv(scratch / "ads.csv", index=False)
    pd.DataFrame({"user": ["1", "01"], "plan": ["free", "paid"]}).to_csv(scratch / "users.csv", index=False)
    joins = [{"file": str(scratch / f"{key}s.csv"), "key": key} for key in ("ad", "user")]
    job = {"model": "lr", "train": str(scratch / "log.parquet"), "categorical": ["version"], "join": joins}
    sg.train(job, out=scratch / "run", epochs=3, batch_size=16)
    (scratch / "run/model").rename(folder / "model")
    rows = [
        {"version": each, "member": True, "seen": "{1,2}", "shown": "2024-03-23 6:03", "ad": 1, "user": "01"}
        for each in ("2.1", "2.10", "007", 7, "NA", None)
    ]
    rows.append(rows[0] | {"campaign": "a"})
    scores = sg.Predictor(folder / "model").predict(rows)["click"].ravel().tolist()
    (folder / "expected.json").write_text(json.dumps({"rows": rows, "scores": scores}))


@pytest.fixture(scope="module")
def stored():
    return sg.Predictor(STORED / "model", batch_sizes=[8]), json.loads((STORED / "expected.json").read_text())


def test_a_stored_model_of_version_3_scores_as_it_did(stored):
    predictor, expected = stored
    scores = predictor.predict(expected["rows"])["click"].ravel()
    np.testing.assert_allclose(scores, expected["scores"], atol=1e-6)
    assert len(set(scores)) == len(scores) and min(scores[[1, 3]]) > max(scores[[0, 2]])


def test_ranking_takes_own_values_for_joined_columns(stored):
    predictor, expected = stored
    context = {name: value for name, value in expected["rows"][0].items() if name != "ad"}
    for shared, candidates in [
        ({}, [{"ad": 1}, {"ad": 1, "campaign": "a"}]),
        ({}, [{"ad": 1, "plan": "free"}, {"ad": 1}]),
        ({"plan": "free", "campaign": "a"}, [{"ad": 1}, {"ad": 2}]),
    ]:
        scores = predictor.predict([context | shared | each for each in candidates])["click"].ravel()
        assert scores[0] != scores[1]
        places, ranked = predictor.rank(context | shared, candidates)
        np.testing.assert_allclose(ranked, scores[places], atol=1e-6)


def test_an_unknown_user_is_not_answered_from_a_lookalikes_history(tmp_path):
    users = ["007", "08", "9"]
    log = [(user, f"{at}.1{'0' * step}", step) for at, user in enumerate(users) for step in range(4)]
    pd.DataFrame(log, columns=["user", "item", "time"]).to_csv(tmp_path / "log.csv", index=False)
    job = {"model": "two-tower", "user": "user", "item": "item", "time": "time", "epochs": 0}
    sg.train(job, train=str(tmp_path / "log.csv"), out=tmp_path / "run")
    asked = [{"user": user, "item": None, "time": 9} for user in (7, "007", "8", 9)]
    found = sg.Predictor(tmp_path / "run/model", batch_sizes=[16]).retrieve(asked, k=12)
    assert [each.scores is not None for each in found] == [False, True, False, True]
    assert set(found[0].items) == {item for _, item, _ in log}


def test_a_run_that_starts_from_another_keeps_its_rules(stored, tmp_path, caplog):
    day = [{"user": "u1", "stars": 1}, {"user": "u2", "stars": 0}]
    job = {"model": "lr", "train": day, "label": "stars", "init_from": FIXTURES / "features-2", "epochs": 0}
    assert load_model(sg.train(job, out=tmp_path / "a").folder).features.spec.version == 2
    assert "train once without --init-from" in caplog.text

    # Today's CSV has no members, and writes NA as the Parquet file did.
    rows = [row | {"click": at % 2} for at, row in enumerate(stored[1]["rows"][:6])]
    pd.DataFrame(rows).assign(member=None).to_csv(tmp_path / "day.csv", index=False)
    job = {"model": "lr", "train": str(tmp_path / "day.csv"), "init_from": STORED / "model", "epochs": 0}
    later = load_model(sg.train(job, ignore=["ad", "user"], out=tmp_path / "b").folder).features
    before, after = (each.transform(rows).columns for each in (load_model(STORED / "model").features, later))
    for name in ("version", "member"):
        assert after[name].tolist() == before[name].tolist()
