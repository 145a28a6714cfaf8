"""Jobs on logs of events: their histories, and retrieval from the log to each user's best items."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import slotgraph as sg
from slotgraph.executor.data.columns import Block
from slotgraph.executor.data.events.replay import ORDINAL
from slotgraph.executor.data.tokens import hash_text, mix
from tests.server.support import serving
from tests.slotgraph.jobs.support import profiled
from tests.slotgraph.jobs.test_jobs import HOSTILE, texts
from tests.slotgraph.test_cli import invoke, weights
from tests.support import FIXTURES

COLUMNS = {"user": "user", "item": "item", "time": "time"}
SMALL = {"two-tower": {"dim": 8, "hidden": [8]}, "sasrec": {"dim": 8, "layers": 1, "negatives": 16}}


def events(users=150, seed=0):
    """Each user walks up the items, now and then two at one time. The rows are in no order."""
    rng, rows = np.random.default_rng(seed), []
    for user in range(users):
        item, time = rng.integers(30), 0
        for _ in range(rng.integers(1, 12)):
            item, time = (item + rng.choice([1, 1, 2])) % 30, time + (rng.random() < 0.85)
            rows.append((f"u{user}", f"i{item:02}", time, int(rng.random() < 0.7)))
    return pd.DataFrame(rows, columns=[*COLUMNS, "click"]).sample(
        frac=1, random_state=seed, ignore_index=True
    )


def training_examples(model, log, tmp_path, **settings):
    """By user, time and item: each example's history, as raw ids."""
    log.to_csv(path := tmp_path / f"log-{len(list(tmp_path.iterdir()))}.csv", index=False)
    profile = profiled(
        {
            "model": model,
            "train": path,
            "history_length": 4,
            "holdout": False,
            "epochs": 1,
            **COLUMNS,
            **settings,
        }
    )
    features, block = profile.features, Block.concat(list(profile.rows.blocks()))
    ids = features.only(["item"]).transform({"item": list(log.item)}).columns["item"].ravel()
    names, found = dict(zip(ids, log.item, strict=True)), []
    for at, history in enumerate(block.columns["item_history"].tolist()):
        row = log.iloc[block.columns[ORDINAL][at, 0]]
        targets = [(block.columns["item"][at], [len(history) - 1])]
        if model == "sasrec":
            targets = zip(
                *(block.columns[name].tolist()[at] for name in ("item_next", "item_next_after")), strict=True
            )
        found += [
            (row.user, names[item], [names[id] for (id,) in history[: place + 1]])
            for (item,), (place,) in targets
        ]
    return found


@pytest.mark.parametrize("model", ["din", "two-tower", "sasrec"])
def test_an_example_sees_only_what_came_strictly_before_it(model, tmp_path):
    log = events(40) if model == "din" else events(40).drop(columns="click")
    settings = {"overrides": {"item": {"min_count": 1}}}
    found = training_examples(model, log, tmp_path, **settings)
    expected = []
    for row in log.itertuples():
        earlier = log[(log.user == row.user) & (log.time < row.time) & (log.get("click", 1) == 1)]
        length = (len(earlier) - 1) % 4 + 1 if model == "sasrec" else 4
        times = sorted(earlier.time)[-length:]
        if times or model == "din":
            expected.append((row.user, row.item, times))
    time_of = {(row.user, row.item): row.time for row in log.itertuples()}
    assert sorted(
        (user, item, [time_of[user, each] for each in past]) for user, item, past in found
    ) == sorted(expected)

    assert training_examples(model, log[::-1], tmp_path, **settings) == found
    later = log.assign(
        item=log.item.where(log.time < 5, "other"), time=log.time.where(log.time < 5, 13 - log.time % 4)
    )
    changed = training_examples(model, pd.concat([later, later[later.time >= 5]]), tmp_path, **settings)
    assert [each for each in changed if each[1] != "other"] == [
        each for each in found if time_of[each[:2]] < 5
    ]


def trained(model, folder, **settings):
    folder.mkdir(exist_ok=True)
    events().drop(columns="click").to_csv(folder / "log.csv", index=False)
    items = {
        "item": [f"i{at:02}" for at in range(30)],
        "price": np.arange(30) / 7,
        "tags": [f"t{at % 3} t{at % 5}" for at in range(30)],
    }
    pd.DataFrame(items).to_csv(folder / "items.csv", index=False)
    pd.DataFrame({"user": [f"u{at}" for at in range(150)], "town": list("abc") * 50}).to_csv(
        folder / "users.csv", index=False
    )
    joins = [{"file": str(folder / f"{key}s.csv"), "key": key} for key in ("user", "item")]
    job = {
        "model": {"name": model, **SMALL[model]},
        "train": folder / "log.csv",
        "join": joins,
        "out": folder / "run",
    }
    return sg.train(
        job
        | COLUMNS
        | {"epochs": 6, "history_length": 6, "overrides": {"tags": {"kind": "sequence"}}}
        | settings
    )


def vectors(folder, tower, *more):
    invoke("export", folder / "run", "--to", f"{tower}-vectors", *more, "--out", folder / "vectors.parquet")
    table = pd.read_parquet(folder / "vectors.parquet")
    return list(table.id), np.stack(table.vector)


@pytest.mark.parametrize("model", SMALL)
def test_from_a_log_to_each_users_best_items(model, tmp_path):
    run, log = trained(model, tmp_path, keep_checkpoints=3), events().drop(columns="click")
    whole = weights(tmp_path / "run")
    shutil.rmtree(max(tmp_path.glob("run/checkpoints/0*")))
    shutil.rmtree(tmp_path / "run/model")
    sg.train(tmp_path / "run/resolved.yaml")
    assert weights(tmp_path / "run") == whole

    by_user = log.groupby("user").time
    is_last = (log.time == by_user.transform("max")) & (log.time > by_user.transform("min"))
    has_one_before = (~is_last).groupby(log.user).transform("sum") == 1
    is_last &= ~has_one_before | (
        mix(np.array([hash_text(each.encode()) for each in log.user], "u8")) % 5 == 0
    )
    log[~is_last].to_csv(tmp_path / "earlier.csv", index=False)
    (items, of_items), (users, of_users) = (
        vectors(tmp_path, "item"),
        vectors(tmp_path, "user", "--on", tmp_path / "earlier.csv"),
    )
    assert sorted(items) == sorted(set(log.item)) and users == list(dict.fromkeys(log[~is_last].user))
    seen, counts = (
        log[~is_last].groupby("user").item.agg(set),
        log[~is_last].item.value_counts()[items].to_numpy(),
    )

    def best(scores, user):
        return [items[at] for at in np.argsort(-scores, kind="stable") if items[at] not in seen[user]][:3]

    ours = {user: best(of_items @ vector, user) for user, vector in zip(users, of_users, strict=True)}
    lines = invoke(
        "retrieve", tmp_path / "run/model", tmp_path / "earlier.csv", "-k", 3, "--exclude-seen"
    ).stdout
    assert [line.split("\t") for line in lines.splitlines()] == [[user, *own] for user, own in ours.items()]

    metrics = [f"--metric={name}@3" for name in ("recall", "ndcg", "coverage")]
    found = json.loads(
        invoke(
            "eval",
            tmp_path / "run",
            tmp_path / "log.csv",
            *metrics,
            "--json",
            "--report",
            tmp_path / "r.html",
        ).stdout
    )
    for prefix, lists in (("", ours), ("popular/", {user: best(counts, user) for user in users})):
        hits = np.array([np.equal(lists[row.user], row.item) for row in log[is_last].itertuples()])
        assert found[f"{prefix}recall@3"] == pytest.approx(hits.sum(1).mean())
        assert found[f"{prefix}ndcg@3"] == pytest.approx((hits @ (1 / np.log2([2, 3, 4]))).mean())
        assert found[f"{prefix}coverage@3"] == pytest.approx(
            len({item for user in log[is_last].user for item in lists[user]}) / 30
        )
    assert found["recall@3"] > 2 * found["popular/recall@3"]
    assert f"{found['popular/recall@3']:.4f}" in (tmp_path / "r.html").read_text()
    assert run.evaluate(log) == pytest.approx(run.valid)

    predictor = sg.Predictor(tmp_path / "run", batch_sizes=[8])
    own = log[~is_last & (log.user == users[0])].sort_values("time").to_dict("records")
    new, known, recalled = predictor.retrieve(
        [{"user": HOSTILE, "item": "new", "time": 1}, *own, {"user": users[1], "time": 1}],
        3,
        exclude_seen=True,
    )
    assert new == (HOSTILE, [items[at] for at in np.argsort(-counts, kind="stable")[:3]], None)
    assert known.items == ours[users[0]]
    assert (
        recalled.items
        == predictor.retrieve(log[log.user == users[1]].sort_values("time")[-6:], 3, exclude_seen=True)[
            0
        ].items
    )
    np.testing.assert_allclose(
        known.scores, of_items[list(map(items.index, known.items))] @ of_users[0], atol=1e-4
    )
    in_order = [{"user": "u0", "item": item} for item in ("i03", "i01")]
    (asked,) = predictor.retrieve(in_order, 99)
    places, scores = predictor.rank(
        {"user": "u0", "item_history": ["i03", "i01"]}, [{"item": item} for item in items]
    )
    assert asked.items == [items[at] for at in places]
    np.testing.assert_allclose(asked.scores, scores, atol=1e-4)

    if model == "sasrec":
        with serving(tmp_path / "run", JAX_LOG_COMPILES="1") as server:
            compiled = server.log.count("Compiling")
            (answer,) = server.ask("/retrieve", {"events": in_order, "k": 2})[1]["users"]
            assert answer == {
                "user": "u0",
                "items": asked.items[:2],
                "scores": pytest.approx(asked.scores[:2], abs=1e-4),
            }
            assert server.ask("/retrieve", {"events": []})[1]["users"] == []
            assert server.ask("/retrieve", {"events": [{"item": "i01"}]}) == (
                400,
                {"error": "the table, row 0: the event has no 'user'"},
            )
            assert server.ask("/retrieve", {"events": in_order, "k": 10**9})[0] == 413
            assert server.log.count("Compiling") == compiled


def test_a_split_by_date_a_refit_and_a_next_day(tmp_path):
    run = trained("two-tower", tmp_path, epochs=1, valid_after="6", refit=True)
    log = events().drop(columns="click")
    assert (
        run.epochs[0]["examples"]
        == ((log.time < 6) & (log.time > log.groupby("user").time.transform("min"))).sum()
    )
    today = pd.DataFrame({"user": "u1", "item": ["i01", "fresh", "i02"], "time": [20, 21, 22]})
    today.to_csv(tmp_path / "today.csv", index=False)
    trained(
        "two-tower", tmp_path / "next", train=tmp_path / "today.csv", init_from=tmp_path / "run", epochs=1
    )
    known = vectors(tmp_path, "item")[0]
    assert vectors(tmp_path / "next", "item")[0] == known
    pd.read_csv(tmp_path / "items.csv").replace("i00", "fresh").to_csv(tmp_path / "items.csv", index=False)
    relisted = vectors(tmp_path / "next", "item", "--join", tmp_path / "items.csv", "--join-key", "item")[0]
    assert relisted == [*(each for each in known if each != "i00"), "fresh"]


def test_a_labelled_log_gives_a_click_model_its_histories(tmp_path):
    log = events()
    run = sg.train(
        model={"name": "bst", "dim": 4, "hidden": [4], "max_length": 3},
        train=log,
        label="click",
        epochs=1,
        out=tmp_path,
        **COLUMNS,
    )
    by_user = log.groupby("user").time
    is_last = (log.time == by_user.transform("max")) & (log.time > by_user.transform("min"))
    assert run.epochs[0]["examples"] == (~is_last).sum()

    clicks = log[log.click == 1].drop_duplicates(["user", "time"], keep=False).sort_values("time")
    untied = log.groupby("user").click.sum().eq(clicks.groupby("user").size()).loc[lambda each: each].index
    rows, predictor = (
        log[log.user.isin(untied)].drop(columns="click"),
        sg.Predictor(tmp_path, batch_sizes=[64]),
    )
    histories = [
        list(clicks.item[(clicks.user == row.user) & (clicks.time < row.time)]) or ["none"]
        for row in rows.itertuples()
    ]
    has_one = np.array([each != ["none"] for each in histories])
    expected = predictor.predict(rows.assign(item_history=histories))["click"].ravel()
    np.testing.assert_allclose(run.predict(rows)["click"][has_one], expected[has_one], atol=1e-6)
    for asked, logged in ((rows, rows), (rows.drop(columns="time"), rows.assign(time=99))):
        np.testing.assert_allclose(
            predictor.predict(asked)["click"].ravel(), run.predict(logged)["click"], atol=1e-6
        )
    log.to_csv(tmp_path / "log.csv", index=False)
    invoke("eval", tmp_path, tmp_path / "log.csv", "--by", "user", "--report", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "<th>user</th>" in page.partition("By user")[0] and "item_history" not in page and "@" not in page
    with pytest.raises(sg.DataError, match="train two-tower or sasrec"):
        predictor.retrieve(rows)


def test_a_text_models_vectors_have_their_raw_ids(tmp_path):
    rows = texts(60).assign(sku=lambda rows: "s" + rows.index.astype(str))
    run = sg.train(
        model={"name": "simnet-bow", "dim": 4, "hidden": 4},
        train=rows.drop(columns="sku"),
        group="group",
        epochs=1,
        out=tmp_path / "run",
    )
    rows.to_csv(tmp_path / "rows.csv", index=False)
    queries, of_queries = vectors(tmp_path, "query", "--on", tmp_path / "rows.csv")
    titles, of_titles = vectors(tmp_path, "title", "--on", tmp_path / "rows.csv", "--id", "sku")
    assert (queries, titles) == (list(rows["query"]), list(rows.sku))
    np.testing.assert_allclose((of_queries * of_titles).sum(1), run.predict(rows)["label"], atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"time": None}, "sasrec follows the order of events, so it needs --time"),
        ({"item": None}, "both --user and --item"),
        ({"label": {"name": "click", "kind": "number"}}, "one label, of 0 or 1"),
        ({"position": "click"}, "`position` has no effect on sasrec"),
        ({"valid_fraction": 0.1}, "has no order"),
        ({"holdout": False}, "give --epochs"),
        ({"metrics": "auc"}, "recall@K"),
        ({"model": "lr", "exclude_seen": False}, "retrieves no items"),
        ({"categorical": "click"}, "from the user alone or from the item alone"),
        ({"train": events().assign(time=1)}, "no 'user' has events at two times"),
        ({"train": events().assign(time=1), "holdout": False, "epochs": 1}, "nothing to learn from"),
        ({"train": events().assign(time=lambda log: log.time.mask(log.index == 7))}, "row 8.*is not a time"),
    ],
)
def test_a_mistake_is_named(settings, message, tmp_path):
    with pytest.raises(sg.SlotgraphError, match=message):
        sg.train({"model": "sasrec", "train": events(), "out": tmp_path} | COLUMNS | settings)


def test_a_stored_retrieval_model_still_finds_what_it_did():
    expected = json.loads((FIXTURES / "histories-1/expected.json").read_text())
    found = sg.Predictor(FIXTURES / "histories-1/model", batch_sizes=[8]).retrieve(expected["events"], k=3)
    assert [list(items) for _, items, _ in found] == expected["items"]
    np.testing.assert_allclose([scores for *_, scores in found[:2]], expected["scores"], atol=1e-5)


def test_events_without_a_user_are_counted(tmp_path):
    (tmp_path / "events.csv").write_text("user,item,time\n,i07,1\nu3,i08,2\n")
    done = invoke("retrieve", FIXTURES / "histories-1/model", tmp_path / "events.csv")
    assert "1 events have no user" in done.stderr and done.stdout.startswith("u3\t")
