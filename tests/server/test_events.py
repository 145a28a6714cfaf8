"""Live events in a real server, and a week of daily operation."""

import json
import os
import shutil
import signal
import sqlite3

import numpy as np
import pandas as pd
import psutil
import pytest
from sklearn.metrics import log_loss

import slotgraph as sg
from slotgraph.executor import native
from slotgraph.server.events.journal import Journal
from tests.executor.native.test_events import records
from tests.server.support import Routes, is_refused, serving, wait_until
from tests.slotgraph.test_cli import invoke
from tests.support import FIXTURES
from tests.week import week

JOB = {"model": {"name": "deepfm", "dim": 4, "hidden": [16]}, "time": "time", "label_delay": "15m"}
JOB |= {"ignore": ["request", "position"], "counters": ["item", "user", {"key": ["user", "category"]}]}


def trained(shop, files, out, **more):
    joins = [{"file": str(shop / f"{name}s.csv"), "key": name} for name in ("item", "user")]
    return sg.train(JOB, train=files, join=joins, out=out, **more).folder


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    if not native.core():
        pytest.skip("the native core is missing")
    folder = week(tmp_path_factory.mktemp("shop"))
    trained(folder, folder / "day1.csv", folder / "first", epochs=1)
    return folder


def offline(model, log, tmp_path):
    log.to_csv(tmp_path / "log.csv", index=False)
    return np.array(invoke("predict", model, tmp_path / "log.csv").stdout.split(), float)


def scores(server, rows):
    status, answer = server.ask("/predict", {"rows": records(rows.drop(columns="click"))})
    assert status == 200, answer
    return answer["scores"]["click"]


def send(server, rows):
    """Impressions and their clicks apart, and some of both twice."""
    rows = rows.assign(event_id=rows.request * 10 + rows.position)
    impressions, clicks = rows.drop(columns="click"), rows[rows.click > 0][["event_id", "click"]]
    for part in (clicks[:3], impressions, clicks, impressions[::7], clicks[::2]):
        status, answer = server.ask("/events", {"rows": records(part)})
        assert (status, answer.get("accepted")) == (200, len(part)), answer


def live_through(server, rows, expected):
    """Scores a few requests as their time comes, with all the events before each."""
    requests, sent = rows.request.unique(), 0
    for request in requests[len(requests) // 4 :: len(requests) // 4]:
        start = np.argmax(rows.time >= rows.time[rows.request == request].min())
        send(server, rows[sent:start])
        for _ in range(3):  # any worker may answer
            asked = (rows.request == request).to_numpy()
            np.testing.assert_allclose(scores(server, rows[asked]), expected[asked], atol=1e-5)
        sent = start
    send(server, rows[sent:])


def served_model(server):
    return server.ask("/v2/models/model")[1]["versions"][0]


def test_a_week_of_serving_training_and_promoting(shop, tmp_path):
    """Each night a model trains on all but the evening. It is tested on that, and then catches up on it."""
    days = [pd.read_csv(shop / f"day{number}.csv") for number in range(1, 9)]
    live, options = (
        tmp_path / "live",
        ("--watch", "--poll", 0.1, "--workers", 2, "--events", tmp_path / "events"),
    )
    assert sg.promote(shop / "first", to=live, on=days[1]).action == "promoted"
    run, unlearned, actions = shop / "first", days[0][:0], []

    def one_day(server, number):
        nonlocal run, unlearned
        log = pd.concat([unlearned, today := days[number - 1]], ignore_index=True)
        live_through(server, today, offline(live, log, tmp_path)[len(unlearned) :])
        is_evening = log.time > today.time.quantile(0.75)
        new = trained(shop, log[~is_evening], tmp_path / f"run{number}", init_from=run)
        actions.append((done := sg.promote(new, to=live, on=log[is_evening])).action)
        run, unlearned = (new, log[is_evening]) if done.action == "promoted" else (run, log)
        wait_until(lambda: server.log.count(f"serving the model {done.live[:12]}") >= 2)

    with serving(live, *options, status=-signal.SIGKILL) as server:
        for number in (2, 3, 4):
            one_day(server, number)
            if number == 2:
                os.kill(psutil.Process(server.process.pid).children()[0].pid, signal.SIGKILL)
                wait_until(lambda: server.log.count("http://") == 3)
        for process in [*psutil.Process(server.process.pid).children(), server.process]:
            process.kill()
        wait_until(lambda: is_refused(server))
        server.process.wait()
    with serving(live, *options) as server:
        for number in (5, 6, 7):
            one_day(server, number)
        assert actions.count("promoted") >= 4, actions

        shuffled = days[6].assign(click=np.random.default_rng(0).permutation(days[6].click))
        before = (live / "promotions.json").read_text()
        refused = sg.promote(trained(shop, shuffled, tmp_path / "shuffled"), to=live, on=days[7])
        assert refused.action == "refused" and "auc is worse" in str(refused.reasons)
        assert (live / "promotions.json").read_text() == before

        seen = server.log.count("serving the model")
        earlier = sg.promote(to=live, undo=True).live
        wait_until(lambda: server.log.count("serving the model") == seen + 2)
        assert served_model(server) == earlier
        kept = json.loads((live / "promotions.json").read_text())["kept"]
        log = pd.concat(days, ignore_index=True).query(f"time > {kept[-1]['watermark']}")
        live_through(server, days[7], offline(live, log, tmp_path)[-len(days[7]) :])
    assert days[2].time.max() < Journal(tmp_path / "events").dropped_until < kept[0]["watermark"]


def test_replicas_follow_a_topic(shop, tmp_path, cluster):
    log = pd.read_csv(shop / "day2.csv")
    expected, (early, late) = (
        offline(shop / "first", log, tmp_path),
        np.searchsorted(log.time, log.time[[500, 2000]]),
    )
    cluster.send([*records(log[:early]), "not JSON", None, {"time": "noon", "user": "u1", "item": "i1"}])
    with (
        serving(shop / "first", "--events", cluster.url) as one,
        serving(shop / "first", "--events", cluster.url) as other,
    ):
        np.testing.assert_allclose(
            scores(one, log[early : early + 5]), expected[early : early + 5], atol=1e-5
        )
        assert one.ask("/events", {"rows": records(log[early:late])})[1]["accepted"] == late - early
        for server in (one, other):
            wait_until(lambda server=server: server.metrics()["events", "counted"] == late)
            np.testing.assert_allclose(
                scores(server, log[late : late + 5]), expected[late : late + 5], atol=1e-5
            )
            assert server.metrics()["events", "refused"] == 2 and ", offset " in server.log
        cluster.set_brokers("down")
        wait_until(lambda: "waiting for the brokers" in one.log)
        np.testing.assert_allclose(scores(one, log[late : late + 5]), expected[late : late + 5], atol=1e-5)
        cluster.set_brokers("up")
        cluster.send(records(log[late:]))
        wait_until(lambda: one.metrics()["events", "counted"] == len(log))


@pytest.mark.parametrize("apart", [False, True])
def test_live_loss_is_that_of_the_scores_before_each_event(shop, tmp_path, apart, monkeypatch):
    monkeypatch.setattr("slotgraph.server.events.quality.LiveQuality._share", lambda *_: 1)
    server, log, served = Routes(shop / "first", "--events", tmp_path), pd.read_csv(shop / "day2.csv"), []
    follower = server.service.loader.current.followers[0]
    for start in range(0, len(log), 500):
        served += scores(server, rows := log[start : start + 500])
        send(server, rows) if apart else server.ask("/events", {"rows": records(rows)})
    is_known = (log.time <= log.time.max() - 900 * apart).to_numpy()
    labels, served = log.click[is_known], np.array(served)[is_known]
    assert follower.quality.recent() == pytest.approx(
        (len(labels), log_loss(labels, served), labels.sum() / served.sum()), rel=1e-4
    )
    assert (
        b"slotgraph_live_log_loss" in (text := server.service._monitor.text())
        and b"state_age_seconds" in text
    )
    follower.close()


def test_bad_events_and_models_that_take_none_are_refused(shop, tmp_path):
    good = records(pd.read_csv(shop / "day2.csv")[:2])
    assert Routes(shop / "first").ask("/events", {"rows": good}) == (
        404,
        {"error": "this server takes no events; start it with --events"},
    )
    server = Routes(shop / "first", "--events", tmp_path, "--max-rows", 5)
    for rows, status, message in [
        ([*good, good[0] | {"time": "noon"}], 400, "row 2"),
        (good * 3, 413, "--max-rows"),
    ]:
        answer = server.ask("/events", {"rows": rows})
        assert answer[0] == status and message in answer[1]["error"]
    assert Journal(tmp_path).last() == 0 and (tmp_path / "events.sqlite").stat().st_mode & 0o077 == 0
    server.service.loader.current.followers[0]._journal._rows("PRAGMA query_only = 1")
    assert server.ask("/events", {"rows": good})[0] == 503
    assert server.service.loader.current.followers[0].counts["counted"] == 0
    server.service.loader.current.followers[0].close()
    with pytest.raises(sg.DataError, match="takes no events"):
        Routes(FIXTURES / "6ae48d3-jobs/run", "--events", tmp_path)


def test_a_stored_journal_opens_and_a_later_one_is_refused(tmp_path):
    shutil.copytree(FIXTURES / "events-1", tmp_path, dirs_exist_ok=True)
    journal = Journal(tmp_path)
    assert journal.following(0, journal.last(), 0) == (2, b'{"rows": [{"time": 20}]}')
    assert journal.dropped_until == 10
    sqlite3.connect(tmp_path / "events.sqlite").execute("PRAGMA user_version = 2")
    with pytest.raises(sg.StorageError, match="has version 2"):
        Journal(tmp_path)
    (tmp_path / "other").mkdir(), (tmp_path / "other/events.sqlite").write_text("x" * 999)
    with pytest.raises(sg.StorageError, match="not a database"):
        Journal(tmp_path / "other")
