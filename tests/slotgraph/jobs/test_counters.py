"""Jobs with `label_delay`, and daily runs."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import slotgraph as sg
from slotgraph.executor.data.events.counters import columns_of_feed
from slotgraph.jobs.tasks.choice import load_model
from tests.executor.serving.support import onnx_model
from tests.slotgraph.jobs.support import planned
from tests.slotgraph.test_cli import invoke, weights
from tests.support import FIXTURES

START, DAY = 1_700_006_400, 86_400  # a midnight
JOB = {"model": "lr", "time": "time", "label_delay": "1m"}
STATED = JOB | {"counters": [{"key": "ad", "half_lives": ["1h"]}], "epochs": 1}


def day(number, size=3000):
    """Each ad's rate changes every three hours, and nothing else matters."""
    rng = np.random.default_rng(number)
    seconds, (ad, noise) = np.sort(rng.integers(DAY, size=size)), rng.integers(8, size=(2, size))
    clicks = rng.logistic(size=size) < rng.normal(-1, 2, (8, 8))[seconds // 10_800, ad]
    rows = pd.DataFrame({"ad": ad, "noise": noise}).astype(str).radd("v")
    return rows.assign(time=START + number * DAY + seconds, click=clicks * 1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("counters")
    for number in range(4):
        day(number).to_csv(folder / f"{number}.csv", index=False)
    pd.concat([day(0), day(1)]).sample(frac=1, random_state=0).to_csv(folder / "shuffled.csv", index=False)
    sg.train(JOB, train=folder / "shuffled.csv", out=folder / "run")
    return folder


def printed_scores(*arguments):
    return np.array(invoke("predict", *arguments).stdout.split(), float)


def counter_states(run):
    """Keys lie in the order in which they came, so the arrays are compared through what they give."""
    asked = day(5)[:200].assign(time=START + 3 * DAY + 30)
    return load_model(run).features.for_prediction().transform(asked).columns["@counters"]


def test_the_job_finds_the_key_that_trends_and_eval_and_predict_agree(folder):
    keys = [
        each.key for each in load_model(folder / "run").features.spec.counters.keys if not each.labels_only
    ]
    assert ["ad"] in keys and ["noise"] not in keys
    scores, rows = printed_scores(folder / "run", folder / "2.csv"), day(2)
    found = json.loads(invoke("eval", folder / "run", folder / "2.csv", "--json").stdout)
    assert found["auc"] == pytest.approx(roc_auc_score(rows.click, scores), abs=1e-3)
    assert found["auc"] > 0.78

    rows[::-1].to_csv(folder / "backwards.csv", index=False)
    np.testing.assert_allclose(
        printed_scores(folder / "run", folder / "backwards.csv")[::-1], scores, atol=1e-6
    )


def test_stale_counters_do_no_harm(folder):
    rows = day(3)
    rows.drop(columns="click").to_csv(folder / "unlabelled.csv", index=False)
    frozen = sg.Predictor(folder / "run", batch_sizes=[512]).predict(rows)["click"]
    for scores in (frozen, printed_scores(folder / "run", folder / "unlabelled.csv")):
        assert scores.std() < printed_scores(folder / "run", folder / "3.csv").std() / 2
        assert 0.2 < scores.mean() < 0.5


def test_every_runtime_reads_the_stored_state_alike(folder, tmp_path):
    rows = day(2)[:40].assign(time=START + 2 * DAY + 20).drop(columns="click")
    rows.to_csv(tmp_path / "rows.csv", index=False)
    expected = printed_scores(folder / "run", tmp_path / "rows.csv")
    assert np.ptp(expected) > 0.1
    predictor = sg.Predictor(folder / "run", batch_sizes=[64])
    np.testing.assert_allclose(predictor.predict(rows)["click"].ravel(), expected, atol=1e-6)
    context = {"time": int(rows.time[0])}
    places, scores = predictor.rank(context, rows[["ad", "noise"]].to_dict("records"))
    np.testing.assert_allclose(scores, expected[places], atol=1e-6)
    run = onnx_model(folder / "run/model", path := tmp_path / "model.onnx")
    np.testing.assert_allclose(run(sg.Encoder(path).encode(rows))["click"].ravel(), expected, atol=1e-5)
    with pytest.raises(sg.DataError, match="'time'"):
        predictor.predict(rows.drop(columns="time"))


@pytest.mark.parametrize(("by", "format"), [("day", "%Y-%m-%d"), ("hour", "%Y-%m-%dT%H")])
def test_eval_by_day_or_hour(folder, by, format, tmp_path):
    files, rows = [folder / "3.csv", folder / "2.csv"], pd.concat([day(3), day(2)])
    rows["score"] = printed_scores(folder / "run", *files)
    found = json.loads(invoke("eval", folder / "run", *files, "--by", by, "--json").stdout)["segments"]
    expected = rows.groupby(pd.to_datetime(rows.time, unit="s").dt.strftime(format)).score.mean()
    assert list(found) == list(expected.index)
    np.testing.assert_allclose([each["mean_prediction"] for each in found.values()], expected, atol=1e-5)

    day(2).assign(**{by: "own"}).to_csv(tmp_path / "own.csv", index=False)
    assert f"{by}=own" in invoke("eval", folder / "run", tmp_path / "own.csv", "--by", by).stdout


def test_daily_runs_count_what_one_run_does_and_deltas_carry_it(folder, tmp_path):
    first, second, whole = (tmp_path / name for name in ("first", "second", "whole"))
    sg.train(STATED, train=[folder / "0.csv", folder / "1.csv"], out=first)
    run = sg.train(JOB, train=[folder / "1.csv", folder / "2.csv"], init_from=first, out=second)
    assert [each["examples"] for each in run.epochs] == [6000]
    sg.train(STATED, train=[folder / f"{number}.csv" for number in range(3)], out=whole)
    spec = load_model(whole).features.spec.counters
    counts = [each.kind == "fraction" for each in columns_of_feed(spec)]  # label means have other priors
    np.testing.assert_allclose(counter_states(second)[:, counts], counter_states(whole)[:, counts], atol=1e-6)

    invoke(
        "export", second / "model", "--to", "delta", "--base", first / "model", "--out", tmp_path / "delta"
    )
    predictor = sg.Predictor(first, batch_sizes=[64])
    predictor.update(tmp_path / "delta")
    rows = day(3)[:50]
    expected = sg.Predictor(second, batch_sizes=[64]).predict(rows)["click"]
    np.testing.assert_array_equal(predictor.predict(rows)["click"], expected)

    with pytest.raises(sg.SlotgraphError, match="--label-delay 1m"):
        sg.train(model="lr", train=folder / "3.csv", init_from=second, out=tmp_path / "without")


@pytest.mark.parametrize(
    "validation", [{"valid_after": START + 2 * DAY + 9000}, {"early_stopping_fraction": 0.2}]
)
def test_an_interrupted_daily_job_resumes_bit_for_bit(folder, tmp_path, validation):
    job = JOB | {"train": folder / "2.csv", "init_from": folder / "run", "epochs": 2, "batch_size": 64}
    sg.train(job | validation, out=tmp_path, checkpoint_every=3, keep_checkpoints=99)
    whole, counted = weights(tmp_path), counter_states(tmp_path)
    for path in [*sorted(tmp_path.glob("checkpoints/0*"))[1:], tmp_path / "model"]:
        shutil.rmtree(path)
    sg.train(tmp_path / "resolved.yaml")
    assert weights(tmp_path) == whole
    np.testing.assert_array_equal(counter_states(tmp_path), counted)


def test_one_mistyped_year_leaves_the_stored_counters_alone(folder, tmp_path, caplog):
    rows = day(2)
    for name, log in {
        "right": rows,
        "wrong": pd.concat([rows, rows[:1].assign(time=START + 3650 * DAY)]),
    }.items():
        sg.train(JOB, train=log, init_from=folder / "run", epochs=0, out=tmp_path / name)
    np.testing.assert_array_equal(counter_states(tmp_path / "wrong"), counter_states(tmp_path / "right"))
    assert "1 rows are after 2023-11-1" in caplog.text
    assert "3,000 of 3,000 rows are older" in invoke("eval", tmp_path / "right", folder / "1.csv").stderr


@pytest.mark.parametrize(
    ("changes", "is_carried"),
    [
        ({"counter_expiry": pd.Timedelta(days=9)}, True),
        ({"counters": [{"key": "noise", "half_lives": ["1h"]}]}, False),
        ({"ignore": "ad"}, False),
    ],
)
def test_a_later_run_takes_the_layers_only_with_the_same_counters(changes, is_carried, folder, tmp_path):
    first = sg.train(STATED, train=folder / "0.csv", out=tmp_path / "first")
    later = sg.train(
        JOB | changes, train=folder / "1.csv", init_from=first.folder, epochs=0, out=tmp_path / "b"
    )
    old, new = (load_model(each.folder) for each in (first, later))
    assert (old.features.spec.counters.keys == new.features.spec.counters.keys) == is_carried
    assert np.array_equal(*(each.scope.get("linear_dense.w") for each in (old, new))) == is_carried
    later.predict(day(2).drop(columns=changes.get("ignore", [])))


def test_a_class_label_gets_counts_and_dates_get_a_hold_out(tmp_path):
    rows = pd.concat([day(0, 200), day(1, 200)]).assign(time=lambda rows: rows.time // DAY * DAY)
    job = JOB | {"label": {"name": "noise", "kind": "class"}, "ignore": "click", "epochs": 1}
    run = sg.train(job, train=rows, early_stopping_fraction=0.2, out=tmp_path)
    assert 290 < run.epochs[0]["examples"] < 350 and run.valid
    assert run.predict(rows)["noise"].shape == (400, 8)


def test_an_outcome_as_a_key_is_warned_of(tmp_path, caplog):
    day(0).assign(paid=lambda rows: rows.click * 5).to_csv(tmp_path / "log.csv", index=False)
    job = JOB | {"train": tmp_path / "log.csv", "ignore": "paid"}
    planned(job | {"counters": [{"key": "ad", "mean_of": "paid"}]})
    assert "gives the label" not in caplog.text
    planned(job | {"counters": [{"key": "ad", "same": "paid"}]})
    assert "'paid' gives the label 'click' away" in caplog.text


def test_a_weekday_is_a_feature_only_in_a_log_of_two_weeks(tmp_path):
    def features(days, **more):
        pd.concat([day(number, 50) for number in days]).to_csv(tmp_path / "log.csv", index=False)
        job = {"model": "lr", "train": tmp_path / "log.csv", "time": "time"} | more
        return [each.name for each in planned(job)[2].features.spec.features]

    assert "time_weekday" not in features(range(7))
    assert "time_weekday" in features(range(7), overrides={"time": {"parts": ["weekday"]}})
    long = features(range(0, 400, 10))
    assert {"time_weekday", "time_month"} <= set(long)
    sg.train(model="lr", train=tmp_path / "log.csv", time="time", epochs=0, out=tmp_path / "run")
    assert features([401], init_from=tmp_path / "run") == long


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"time": None}, "--time"),
        ({"label_delay": "3"}, "a number with a unit"),
        ({"label_delay": None, "counters": ["ad"]}, "--label-delay"),
        ({"counters": ["click"]}, "is a label"),
        ({"counters": ["add"]}, "no column 'add'"),
        ({"target_means": ["ad"]}, "target_means"),
        ({"train": day(0).assign(time=lambda rows: rows.time.mask(rows.index == 7))}, "row 8.*is not a time"),
    ],
)
def test_a_mistake_is_named(settings, message, tmp_path):
    with pytest.raises(sg.SlotgraphError, match=message):
        sg.train(JOB | {"train": day(0), "out": tmp_path} | settings)


def test_a_stored_model_with_counters_and_a_timed_join_scores_as_it_did():
    stored = FIXTURES / "counters-1"
    expected = json.loads((stored / "expected.json").read_text())
    found = sg.Predictor(stored / "model", batch_sizes=[8]).predict(expected["rows"])["click"]
    np.testing.assert_allclose(found.ravel(), expected["scores"], atol=1e-6)


def test_a_label_comes_alone_even_where_a_key_has_a_part_of_the_time():
    rows = pd.DataFrame(
        {"item": ["a", "b"] * 500, "time": 1_780_272_000 + 600 * np.arange(1000), "click": [0, 1] * 500}
    )
    run = sg.train(
        model="lr", train=rows, time="time", label_delay="1m", counters=[["item", "time_hour"]], epochs=1
    )
    apart, whole = sg.Predictor(run), sg.Predictor(run)
    event = {"event_id": "e", "item": "a", "time": 1_780_876_800}
    apart.observe([event])
    apart.observe([{"event_id": "e", "click": 1}])
    whole.observe([event | {"click": 1}])
    scores = [
        each.predict([{"item": "a", "time": event["time"] + 120}])["click"]
        for each in (apart, whole, sg.Predictor(run))
    ]
    assert scores[0] == scores[1] != scores[2]
    with pytest.raises(sg.DataError, match="needs its time, or the id"):
        apart.observe([{"item": "a", "click": 1}])
