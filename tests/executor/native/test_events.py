"""Live counters against sums over all the earlier rows, and live histories against a list of them."""

import time

import numpy as np
import pandas as pd
import pytest

import slotgraph as sg
from slotgraph.executor.data.features.log_spec import COUNTERS
from tests.executor.data.test_counters import START, counting, events, naive, replayed
from tests.executor.native.library import Model, Refused
from tests.support import started


def records(frame):
    return [
        {name: value for name, value in row.items() if value == value} for row in frame.to_dict("records")
    ]


@pytest.fixture
def serving(tmp_path):
    """Opens a model whose outputs are its counters, in Python and in C."""

    def opened(log, delay, **options):
        features = replayed(counting(log, delay, **options), log)[1]
        (type,) = (each.type for each in features.outputs if each.name == COUNTERS)
        sg.save_inference_model(
            tmp_path / "model", *[[sg.data(COUNTERS, type.shape)]] * 2, started(), features=features
        )
        sg.export_inference_model(tmp_path / "model", tmp_path / "native", to="native")
        return features, sg.Predictor(tmp_path / "model"), Model(tmp_path / "native")

    return opened


def assert_sees(predictor, model, asked, expected):
    for found in (
        *(predictor.predict(each)[COUNTERS] for each in (asked, records(asked))),
        model.score(records(asked)),
    ):
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(("seed", "delay"), [(0, "0"), (1, "7s"), (2, "1m")])
def test_events_in_any_order_any_number_of_times_with_their_clicks_apart(seed, delay, serving):
    rng, log = np.random.default_rng(seed), events(seed, 600).rename_axis("event_id").reset_index()
    log["time"] += (log.time > START + 30) * 1
    features, predictor, model = serving(log[log.time <= START + 30], delay)
    arrival = log.time + rng.integers(20, size=len(log))
    for today, stop in enumerate(range(START + 30, START + 151, 40)):
        new = log[(arrival <= stop) & (arrival > stop - 60)]
        impressions, clicks = new.drop(columns=["click", "price"]), new[["event_id", "click", "price"]]
        messages = (
            records(impressions) * 2
            + records(clicks[clicks.click > 0])
            + records(clicks.drop(columns="click"))
        )
        messages = [messages[at] for at in rng.permutation(len(messages))]
        counts = predictor.observe(messages)._asdict()
        assert counts == model.observe(messages) and sum(counts.values()) == len(messages)
        known = log[(arrival <= stop) | (log.time <= START + 30)]
        asked = events(today, 20).assign(time=known.time.max() + rng.integers(80, size=20))
        assert_sees(predictor, model, asked, naive(features.spec.counters, known, asked))


def test_a_click_after_the_delay_still_counts_and_no_label_is_assumed_until_one_comes(serving):
    log = events(0, 300).rename_axis("event_id").reset_index()
    old, new = log[log.time < START + 30], log[log.time >= START + 30]
    features, predictor, model = serving(old, "7s")
    asked = events(1, 20).assign(time=START + 125)
    for messages, known in [
        (new.drop(columns="click"), pd.concat([old, new.assign(click=np.nan)])),
        (new[new.click > 0], log),
        (new.assign(click=0), log),
    ]:
        predictor.observe(messages), model.observe(records(messages))
        assert_sees(predictor, model, asked, naive(features.spec.counters, known, asked))


def test_keys_expire_as_they_do_offline(serving):
    log = events(0, 600).assign(time=START + np.arange(600), user=[f"u{at // 3}" for at in range(600)])
    features, predictor, model = serving(log[:100], "9s", expiry="30s")
    predictor.observe(log[100:]), model.observe(records(log[100:]))
    asked = pd.concat([log[-70:].assign(time=START + 600 + later) for later in (0, 5, 50)])
    assert_sees(
        predictor,
        model,
        asked,
        replayed(features, log)[1].for_prediction().transform(asked).columns[COUNTERS],
    )


def test_no_row_sees_its_own_label_and_bad_events_change_nothing(serving):
    log = events(0, 300, 3000)
    features, predictor, model = serving(old := log[log.time < START + 100], "7s")
    assert predictor.observe(log) == (len(log) - len(old), 0, len(old))
    model.observe(records(log))
    asked = log[log.time < log.time.max() - 300]
    assert_sees(predictor, model, asked, naive(features.spec.counters, log[:0], asked))
    good, asked = {"user": "a", "time": START + 3001, "click": 1}, log[:9].assign(time=START + 4000)
    for bad, message in [
        (good | {"time": time.time() + 86_400}, "row 1: the event's time is in the future"),
        (good | {"time": None}, "row 1: an event needs its time"),
        (good | {"click": "perhaps"}, "row 1: column 'click'"),
        ({"user": "a", "time": START + 3001, "clik": 1}, "did you mean 'clik'"),
    ]:
        for scorer in (predictor, model):
            with pytest.raises((sg.DataError, Refused), match=message):
                scorer.observe([good, bad])
    assert_sees(predictor, model, asked, naive(features.spec.counters, log, asked))


def test_histories_follow_the_events_as_they_do_offline(tmp_path, cli):
    log = events(0, 500, 400).assign(item=lambda own: own.index % 9).drop(columns="price").sort_values("time")
    old, new = log[log.time < START + 200], log[log.time >= START + 200]
    job = {
        "model": {"name": "din", "dim": 4},
        "user": "user",
        "item": "item",
        "time": "time",
        "label": "click",
    }
    sg.train(**job, train=old, history_length=5, label_delay="9s", epochs=1, out=tmp_path / "run")
    sg.export_inference_model(tmp_path / "run", tmp_path / "native", to="native")
    new.to_csv(tmp_path / "new.csv", index=False)
    expected = np.array(cli("predict", tmp_path / "run", tmp_path / "new.csv").stdout.split(), float)
    predictor, model, found = sg.Predictor(tmp_path / "run"), Model(tmp_path / "native"), []
    for row in records(new):
        ranked = model.rank({"user": row["user"], "time": row["time"]}, [{"item": 1}, {"item": row["item"]}])
        found.append([predictor.predict([row])["click"].item(), model.score(row).item(), ranked[1, 0]])
        predictor.observe([row]), model.observe(row)
    np.testing.assert_allclose(found, expected[:, None].repeat(3, 1), atol=1e-5)
    frozen = sg.Predictor(tmp_path / "run").predict(new)["click"].ravel()
    assert abs(frozen - expected).max() > 1e-3
