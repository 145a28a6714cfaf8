"""From a shop's log to one request: a catalogue that changes, filters, similar items and a ranker."""

import collections
import json
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest

import slotgraph as sg
from tests.server.support import serving, wait_until
from tests.slotgraph.jobs.test_jobs import HOSTILE
from tests.slotgraph.test_cli import invoke
from tests.support import FIXTURES

COLUMNS = {"user": "user", "item": "item", "time": "time"}
SMALL = {"name": "two-tower", "dim": 16, "hidden": [8]}
START = 1_780_272_000


def catalogue(numbers):
    """Many items are alike in all that the model reads, so new ones tie."""
    table = pd.DataFrame({"item": [f"i{at}" for at in numbers], "genre": [f"g{at % 4}" for at in numbers]})
    return table.assign(
        price=[f"{10 + at % 3}.50" for at in numbers],
        tags=[f"t{at % 2}|t{2 + at % 3}" for at in numbers],
        version=[["2.1", "2.10", HOSTILE, None][at % 7 % 4] for at in numbers],
        since=[f"2026-03-{1 + at % 28:02}" for at in numbers],
    )


def impressions(seed, start, items=60):
    """A user clicks on the items of one genre, and the cheap ones most."""
    rng, size = np.random.default_rng(seed), 6000
    user, item = rng.integers(200, size=size), rng.integers(items, size=size)
    chance = np.where(user % 4 == item % 4, 0.95 - 0.3 * (item % 3), 0.01)
    rows = {
        "user": [f"u{at}" for at in user],
        "item": [f"i{at}" for at in item],
        "time": start + 10 * np.arange(size),
    }
    return pd.DataFrame(rows | {"click": (rng.random(size) < chance) * 1})


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """`next.csv` delists the first 20 of the 60 items, and lists 40 new ones."""
    folder = tmp_path_factory.mktemp("shop")
    users = pd.DataFrame(
        {"user": [f"u{at}" for at in range(204)], "taste": [f"t{at % 4}" for at in range(204)]}
    )
    tables = {"items": catalogue(range(60)), "next": catalogue(range(20, 100)), "users": users}
    tables |= {"log": impressions(0, START), "later": impressions(1, START + 60_000, 100)[:1500]}
    for name, table in tables.items():
        table.to_csv(folder / f"{name}.csv", index=False)
    joins = [{"file": str(folder / f"{key}s.csv"), "key": key} for key in ("user", "item")]
    job = {"train": folder / "log.csv", "join": joins, "ignore": ["version", "since"], **COLUMNS}
    job["overrides"] = {
        "tags": {"kind": "sequence", "separator": "|"},
        "price": {"kind": "numeric", "buckets": 3},
    }
    sg.train(job, model=SMALL, out=folder / "run", epochs=8, holdout=False, exclude_seen=True)
    counted = {"label_delay": "1m", "counters": ["item", ["user", "genre"]]}
    sg.train(job | counted, model={"name": "din", "dim": 4, "hidden": [8]}, out=folder / "ranker", epochs=3)
    return folder


@pytest.fixture(scope="module")
def relisted(shop):
    return sg.Predictor(shop / "run", joins={"item": shop / "next.csv"})


def item_vectors(run, *flags):
    invoke("export", run, "--to", "item-vectors", *flags, "--out", path := run.parent / "vectors.parquet")
    return pd.read_parquet(path).set_index("id").vector


def genres(items):
    return {int(item[1:]) % 4 for item in items}


def test_new_items_and_new_users_are_placed_by_their_attributes(shop, relisted):
    new = [f"i{at}" for at in range(60, 100)]
    for user, items, scores in relisted.retrieve(
        [{"user": f"u{at}"} for at in (0, 1, 200, 201, 202)], 6, among=new
    ):
        assert genres(items) == {int(user[1:]) % 4} and scores is not None
    (nobody,) = relisted.retrieve([{"user": "nobody"}], 200)
    assert nobody.scores is None and sorted(nobody.items) == sorted(catalogue(range(20, 100)).item)
    (by_a_new_item,) = relisted.retrieve([{"user": "nobody", "item": "i62"}], 6, exclude_seen=True)
    assert genres(by_a_new_item.items) == {2} and "i62" not in by_a_new_item.items


def test_a_delisted_item_is_never_returned_but_counts_in_histories(shop, relisted):
    asked = [{"user": "nobody", "item": "i3"}]
    (before,), (after,) = (each.retrieve(asked, 200) for each in (sg.Predictor(shop / "run"), relisted))
    assert sorted(after.items) == sorted(catalogue(range(20, 100)).item)
    old, new = (dict(zip(each.items, each.scores, strict=True)) for each in (before, after))
    assert [new[f"i{at}"] for at in range(20, 60)] == pytest.approx(
        [old[f"i{at}"] for at in range(20, 60)], abs=1e-5
    )


def test_every_way_of_replacing_the_catalogue_agrees(shop, relisted, tmp_path):
    asked, join = [{"user": "u5"}], ["--join", shop / "next.csv", "--join-key", "item"]
    expected = relisted.retrieve(asked, 30)[0].items
    invoke("export", shop / "run", "--to", "fp32", *join, "--out", tmp_path / "model")
    invoke(
        "export", shop / "run", "--to", "delta", "--base", shop / "run", *join, "--out", tmp_path / "delta"
    )
    by_delta, by_table = sg.Predictor(shop / "run"), sg.Predictor(shop / "run")
    by_delta.update(tmp_path / "delta")
    by_table.update(joins={"item": catalogue(range(20, 100))})
    for predictor in (
        sg.Predictor(tmp_path / "model"),
        by_delta,
        by_table,
        pickle.loads(pickle.dumps(by_table)),
    ):
        assert predictor.retrieve(asked, 30)[0].items == expected
    pd.DataFrame(asked).to_csv(tmp_path / "who.csv", index=False)
    assert invoke("retrieve", shop / "run", tmp_path / "who.csv", "-k", 30, *join).stdout.split() == [
        "u5",
        *expected,
    ]
    assert by_table.rank(asked[0], {"item": expected})[1] == pytest.approx(
        relisted.retrieve(asked, 30)[0].scores, abs=1e-4
    )
    with pytest.raises(sg.DataError, match="no column 'price'"):
        by_table.update(joins={"item": catalogue(range(9)).drop(columns="price")})
    assert by_table.retrieve(asked, 30)[0].items == expected
    with pytest.raises(sg.DataError, match="the items have no column 'since'"):
        sg.Predictor(shop / "run").retrieve(asked, where=["since>2026-03-04"])


FILTERS = [
    ("genre=g1", {"genre": "g1"}, lambda items: items.genre == "g1"),
    ("genre != g1", {"genre": {"!=": "g1"}}, lambda items: items.genre != "g1"),
    ('genre in g0, "g2"', {"genre": ["g0", "g2"]}, lambda items: items.genre.isin(["g0", "g2"])),
    ("price=11.5", {"price": 11.5}, lambda items: items.price == "11.50"),
    ("price<11.5", {"price": {"<": 11.5}}, lambda items: items.price.astype(float) < 11.5),
    ("price>=11.5", {"price": {">=": "11.5"}}, lambda items: items.price.astype(float) >= 11.5),
    ("tags=t3", {"tags": "t3"}, lambda items: items.tags.str.contains("t3")),
    ("tags!=t0", {"tags": {"!=": ["t0"]}}, lambda items: ~items.tags.str.contains("t0")),
    ("version=2.1", {"version": "2.1"}, lambda items: items.version == "2.1"),
    ("version!=2.10", {"version": {"!=": "2.10"}}, lambda items: items.version != "2.10"),
    (f"version={HOSTILE}", {"version": HOSTILE}, lambda items: items.version == HOSTILE),
    ("since>2026-03-09", {"since": {">": "2026-03-09"}}, lambda items: items.since > "2026-03-09"),
]


def within_limits(items, values, most):
    counts = collections.Counter()
    return [item for item in items if counts.update([values[item]]) or counts[values[item]] <= most]


@pytest.mark.parametrize("seed", range(3))
def test_filtered_results_equal_a_reference_ties_included(shop, relisted, seed):
    rng, items, log = np.random.default_rng(seed), catalogue(range(20, 100)), pd.read_csv(shop / "log.csv")
    vectors = item_vectors(shop / "run", "--join", shop / "next.csv", "--join-key", "item")
    for _ in range(40):
        user, k = f"u{rng.integers(200)}", int(rng.choice([1, 5, 200]))
        (whole,) = relisted.retrieve([{"user": user}], 200)
        scores = pd.Series(whole.scores, whole.items)[vectors.index]
        assert scores.nunique() == vectors.map(bytes).nunique() < len(vectors)
        chosen = [FILTERS[at] for at in rng.choice(len(FILTERS), rng.integers(3), replace=False)]
        exclude = list(rng.choice(items.item, 9))
        among = [*rng.choice(items.item, 50), "none"] if rng.random() < 0.3 else None
        passes = np.all([items.item.isin(among or items.item), *(test(items) for *_, test in chosen)], 0)
        seen = set(log.item[(log.user == user) & (log.click == 1)])
        allowed = set(items.item[passes]) - set(exclude) - seen
        expected = [
            each for each in scores.index[np.argsort(-scores.to_numpy(), kind="stable")] if each in allowed
        ]
        options = {"exclude": exclude, "among": among, "exclude_seen": True}
        written, mapped = (
            [each[0] for each in chosen],
            {key: test for each in chosen for key, test in each[1].items()},
        )
        for where in [written, mapped][: 1 + (len(mapped) == len(written))]:
            assert relisted.retrieve([{"user": user}], k, where=where, **options)[0].items == expected[:k]
        limited = relisted.retrieve([{"user": user}], k, where=written, at_most={"genre": 2}, **options)[
            0
        ].items
        assert limited == within_limits(expected, items.set_index("item").genre, 2)[:k]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": ["genre"]}, "a filter is written as"),
        ({"where": ["genre==g1"]}, "a single =, as in genre=g1"),
        ({"where": ["price=<20"]}, "as in price<=20"),
        ({"where": {"price": "<20"}}, "holds numbers, unlike '<20'"),
        ({"where": ["gnere=g1"]}, "no column 'gnere'.*genre"),
        ({"where": ["genre<3"]}, "only numbers and times have an order.*'g"),
        ({"where": ["price<__import__('os')"]}, "needs a number after <"),
        ({"where": {"price": {"~": 1}}}, "not one of"),
        ({"where": {"genre": None}}, "takes text or numbers"),
        ({"where": {"item": "i1"}}, "under `among` or `exclude`"),
        ({"at_most": {"genre": 0}}, "at_most for 'genre'"),
        ({"candidates": 50}, "there is none"),
    ],
)
def test_a_bad_request_is_named(relisted, options, message):
    with pytest.raises(sg.SlotgraphError, match=message):
        relisted.retrieve([{"user": "u1"}], **options)


def test_the_command_line_warns_of_values_that_no_item_has(shop):
    flags = ["--where", "genre in g1,(g2", "--exclude", "i1,i2", "--exclude", "i5"]
    warnings = invoke("similar", shop / "run", "i3", *flags).stderr.splitlines()
    assert warnings == ["warning: no listed item's 'genre' is '(g2'", "warning: no item is called 'i1,i2'"]


def test_similar_items_are_the_nearest_by_cosine(shop, relisted):
    vectors = item_vectors(shop / "run")
    cosines = (
        pd.Series(np.stack(vectors) @ vectors["i3"], vectors.index).drop("i3").sort_values(ascending=False)
    )
    assert invoke("similar", shop / "run", "i3", "-k", 5).stdout.split() == ["i3", *cosines.index[:5]]
    delisted, new = relisted.similar(["i3", "i98"], 4, where={"price": {"<": 12}})
    assert genres(delisted.items) == {3} and genres(new.items) == {2} and "i98" not in new.items
    assert all(int(each[1:]) >= 20 and int(each[1:]) % 3 < 2 for each in delisted.items)
    with pytest.raises(sg.DataError, match="'i999' is neither"):
        relisted.similar("i999")


def by_hand(retrieval, ranker, row, candidates):
    """Returns the candidates in the ranker's order, as a user would find them with two calls."""
    (found,) = retrieval.retrieve([row], candidates, exclude_seen=True)
    rows = catalogue(range(100)).set_index("item").loc[found.items].reset_index()
    order, scores = ranker.rank(row, rows[["item", "genre", "price", "tags"]])
    return [found.items[at] for at in order], scores


def test_one_call_retrieves_ranks_and_limits(shop, relisted, tmp_path):
    both = sg.Predictor(shop / "run", joins={"item": shop / "next.csv"}, ranker=shop / "ranker")
    row = {"user": "u7", "time": START + 70_000}
    items, scores = by_hand(relisted, sg.Predictor(shop / "ranker"), row, 30)
    (found,) = both.retrieve(pd.DataFrame([row]), 5, candidates=30, exclude_seen=True)
    assert found.items == items[:5] and found.scores == pytest.approx(scores[:5], abs=1e-6)
    (limited,) = both.retrieve([row], 4, candidates=4, at_most={"genre": 1})
    assert genres(limited.items) == {0, 1, 2, 3} and list(limited.scores) == sorted(
        limited.scores, reverse=True
    )
    pd.DataFrame([row]).to_csv(tmp_path / "who.csv", index=False)
    flags = [
        "--ranker",
        shop / "ranker",
        "--join",
        shop / "next.csv",
        "--join-key",
        "item",
        "--candidates",
        30,
    ]
    assert (
        invoke(
            "retrieve", shop / "run", tmp_path / "who.csv", "-k", 5, "--exclude-seen", *flags
        ).stdout.split()[1:]
        == items[:5]
    )
    with pytest.raises(sg.DataError, match=r"for the ranker, .*time"):
        both.retrieve([{"user": "u7"}])


def test_eval_replays_the_two_stages_as_they_would_serve(shop):
    join, log = {"item": shop / "next.csv"}, pd.read_csv(shop / "later.csv")
    flags = [
        "--ranker",
        shop / "ranker",
        "--join",
        shop / "next.csv",
        "--join-key",
        "item",
        "--candidates",
        30,
    ]
    found = json.loads(
        invoke("eval", shop / "run", shop / "later.csv", *flags, "--by", "genre", "--json").stdout
    )
    retrieval, ranker, gains = (
        sg.Predictor(shop / "run", joins=join),
        sg.Predictor(shop / "ranker", joins=join),
        [],
    )
    last, start = log[log.click == 1].groupby("user").tail(1), 0
    for row in last.itertuples():
        for predictor in (retrieval, ranker):
            predictor.observe(log[start : row.Index])
        start, items = row.Index, by_hand(retrieval, ranker, {"user": row.user, "time": row.time}, 30)[0][:10]
        gains.append(1 / np.log2(items.index(row.item) + 2) if row.item in items else 0)
    assert found["examples"] == len(gains) and found["ndcg@10"] == pytest.approx(np.mean(gains), abs=2e-3)
    assert found["ndcg@10"] != found["retrieval/ndcg@10"] > 2 * found["popular/ndcg@10"]
    segments = found["segments"].values()
    assert sum(each["examples"] * each["ndcg@10"] for each in segments) / len(gains) == pytest.approx(
        found["ndcg@10"]
    )


def test_compare_and_promote_take_retrieval_models(shop, tmp_path):
    log = pd.read_csv(shop / "log.csv")
    shuffled = log.assign(click=np.random.default_rng(0).permutation(log.click))
    join = {"file": str(shop / "items.csv"), "key": "item"}
    sg.train(
        model=SMALL,
        train=shuffled,
        join=[join],
        ignore=["version", "since"],
        epochs=1,
        out=tmp_path / "bad",
        **COLUMNS,
    )
    on = ["--on", shop / "later.csv"]
    found = json.loads(
        invoke("compare", shop / "run", tmp_path / "bad", *on, "--by", "genre", "--json").stdout
    )
    alone = json.loads(invoke("eval", shop / "run", shop / "later.csv", "--json").stdout)
    assert found["gaps"]["ndcg@10"][1]["verdict"] == "worse" and len(found["segments"]) >= 4
    assert found["metrics"]["recall@10"][0] == pytest.approx(alone["recall@10"])
    with pytest.raises((AssertionError, sg.SlotgraphError), match="does not beat the most popular items"):
        invoke("promote", tmp_path / "bad", "--to", tmp_path / "live", *on)
    invoke("promote", shop / "run", "--to", tmp_path / "live", *on)
    with pytest.raises((AssertionError, sg.SlotgraphError), match="worse than that of the live model"):
        invoke("promote", tmp_path / "bad", "--to", tmp_path / "live", *on)


def test_a_running_server_takes_another_catalogue_and_live_events(shop, tmp_path):
    shutil.copy(shop / "items.csv", table := tmp_path / "items.csv")
    flags = [
        "--ranker",
        shop / "ranker",
        "--join",
        table,
        "--join-key",
        "item",
        "--events",
        tmp_path / "events",
    ]
    asked = {"events": [{"user": "u1", "time": START + 70_000}], "k": 6, "where": {"price": {"<": 12}}}
    asked |= {"at_most": {"tags": 4}, "exclude_seen": True, "candidates": 20}

    def expected(predictor):
        return predictor.retrieve(**asked)[0].items

    with serving(shop / "run", *flags, "--watch", "--poll", 0.05) as server:

        def served():
            return server.ask("/retrieve", asked)[1]["users"][0]["items"]

        predictor = sg.Predictor(shop / "run", ranker=shop / "ranker")
        assert served() == expected(predictor)
        catalogue(range(9)).drop(columns="genre").to_csv(table, index=False)
        wait_until(lambda: f"{table} has no column 'genre'" in server.log)
        assert served() == expected(predictor)
        shutil.copy(shop / "next.csv", table)
        predictor.update(joins={"item": table})
        wait_until(lambda: served() == expected(predictor))
        clicked = next(each for each in served() if int(each[1:]) >= 60)
        event = {"user": "u1", "item": clicked, "time": START + 65_000, "click": 1}
        assert (
            server.ask("/events", {"rows": [event]})[1]["counted"] == predictor.observe([event]).counted == 1
        )
        assert clicked not in served() == expected(predictor)
        (similar,) = server.ask("/similar", {"items": ["i3"], "k": 3, "where": ["genre!=g3"]})[1]["items"]
        assert similar["items"] == predictor.similar("i3", 3, where=["genre!=g3"])[0].items
        assert server.ask("/retrieve", asked | {"where": {"colour": "red"}})[0] == 400
        assert server.ask("/retrieve", asked | {"candidates": 10**6, "exclude": ["a"] * 10_001})[0] == 413


def walks(users, steps, items):
    rows = [(f"u{user}", f"i{(7 * user + at) % items}", at) for user in range(users) for at in range(steps)]
    return pd.DataFrame(rows, columns=list(COLUMNS))


def test_no_seen_item_is_forgotten_however_long_ago(tmp_path):
    sg.train(model=SMALL, train=walks(30, 20, 40), history_length=3, epochs=1, out=tmp_path, **COLUMNS)
    predictor = sg.Predictor(tmp_path)
    predictor.observe([{"user": "u0", "item": f"i{at}", "time": 1000 * at} for at in range(20, 35)])
    (found,) = predictor.retrieve([{"user": "u0"}], 40, exclude_seen=True)
    assert sorted(found.items) == [f"i{at}" for at in range(35, 40)]


def test_validation_allows_repeats_where_the_log_has_them(tmp_path):
    log = walks(100, 9, 1000).assign(item=lambda log: log.user + "-" + (log.time % 3).astype(str))
    assert sg.train(model=SMALL, train=log, epochs=3, out=tmp_path, **COLUMNS).valid["recall@10"] > 0.8


def test_items_that_were_shown_and_never_clicked_are_not_recommended(tmp_path):
    log = walks(200, 8, 10).assign(click=lambda log: (log.time % 4 == 0) * 1)
    log["item"] = np.where(log.click, "liked-", "ignored-") + log.item
    sg.train(model=SMALL, train=log, epochs=3, out=tmp_path, **COLUMNS)
    for found in sg.Predictor(tmp_path).retrieve(
        [{"user": "u3"}, {"user": "new", "item": "ignored-i1", "click": 0}], 5
    ):
        assert all(each.startswith("liked") for each in found.items)


def test_an_item_that_came_late_is_judged_by_its_rate_and_not_by_its_count(tmp_path):
    rng, time = np.random.default_rng(0), np.arange(8000)
    is_late = (time >= 7200) & (rng.random(8000) < 0.3)
    item = np.where(is_late, "late", rng.integers(10, size=8000).astype(str))
    log = pd.DataFrame({"user": rng.integers(500, size=8000), "item": item, "time": START + time})
    assert log.item.value_counts().idxmin() == "late"
    sg.train(model=SMALL, train=log, epochs=5, holdout=False, out=tmp_path, **COLUMNS)
    found = sg.Predictor(tmp_path).retrieve({"user": list(range(100))}, 1)
    assert np.mean([each.items == ["late"] for each in found]) > 0.8


def test_a_log_with_no_times_trains_on_sets(tmp_path):
    rng = np.random.default_rng(0)
    log = pd.DataFrame(
        [(f"u{at}", f"i{at % 4 + 4 * own}") for at in range(200) for own in rng.choice(12, 5, False)],
        columns=["user", "item"],
    )
    job, asked = (
        {"model": SMALL, "user": "user", "item": "item", "epochs": 4},
        [{"user": "new", "item": f"i{at}"} for at in (2, 6, 10)],
    )
    run = sg.train(job, train=log, out=tmp_path / "a")
    assert run.epochs[0]["examples"] == 4 * 200 and run.valid["recall@10"] > 0.95
    assert run.evaluate(pd.concat([log, log[:300]])[::-1]) == pytest.approx(run.valid)
    predictor = sg.Predictor(tmp_path / "a")
    (found,), (again,) = (
        predictor.retrieve(each, 5, exclude_seen=True) for each in (asked, asked[::-1] + asked[:1])
    )
    assert genres(found.items) == {2} and found.items == again.items
    assert set(predictor.retrieve([{"user": "u1"}], 48, exclude_seen=True)[0].items).isdisjoint(
        log.item[log.user == "u1"]
    )
    with pytest.raises(sg.DataError, match="no times, so it takes no events"):
        predictor.observe(asked)


def test_an_index_finds_what_the_exact_search_does(shop, relisted):
    indexed = sg.Predictor(shop / "run", joins={"item": shop / "next.csv"}, index=True)
    assert indexed.index_recall > 0.95 and relisted.index_recall is None
    for table in (catalogue(range(20, 100)), catalogue([*range(25, 100), 103])):
        exact = sg.Predictor(shop / "run", joins={"item": table})
        indexed.update(joins={"item": table})
        for options in (
            {},
            {"where": {"genre": "g3"}},
            {"among": ["i103", "i21", "i30"]},
            {"exclude_seen": True},
        ):
            ours, theirs = (each.retrieve([{"user": "u3"}], 8, **options)[0] for each in (indexed, exact))
            assert ours.scores == pytest.approx(theirs.scores, abs=1e-5) and set(ours.items) <= set(
                table.item
            )


def test_a_stored_catalogue_still_gives_what_it_did():
    expected = json.loads((FIXTURES / "catalogue-1/expected.json").read_text())
    predictor = sg.Predictor(FIXTURES / "catalogue-1/model")
    predictor.update(joins={"item": catalogue(range(4, 16))})
    for model, name in ((sg.Predictor(FIXTURES / "catalogue-1/model"), "stored"), (predictor, "relisted")):
        assert [each.items for each in model.retrieve(**expected["request"])] == expected[name]
