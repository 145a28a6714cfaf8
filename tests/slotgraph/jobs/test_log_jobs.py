"""Jobs on logs as they really are: with times, side tables, streams and one run a day."""

import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from click.testing import CliRunner

import slotgraph as sg
from slotgraph.cli import slotgraph
from slotgraph.jobs.tasks.choice import load_model
from tests.slotgraph.jobs.support import checked
from tests.support import FIXTURES


def command(*arguments, **options):
    result = CliRunner().invoke(slotgraph, list(map(str, arguments)), catch_exceptions=False, **options)
    assert result.exit_code == 0, result.stderr
    return result


def spec_of(**settings):
    job, task = checked({"model": "fm", **settings})
    return {each.name: each for each in task.feature_spec(job).features}


def write_shop(folder, size=4000):
    """Only a user's job and an item's genres say what is liked. The rows are in no order of time."""
    rng = np.random.default_rng(0)
    users = pd.DataFrame(
        {"user": [f"u{n}" for n in range(3000)], "job": rng.choice(["cook", "nurse"], 3000), "time": 1}
    )
    items = pd.DataFrame({"item": range(50), "genres": [["a", "b"][: n % 3] for n in range(50)]})
    log = pd.DataFrame({"user": rng.choice(users["user"], size), "item": rng.integers(52, size=size)})
    log["time"] = 1_709_251_200 + rng.integers(10 * 86400, size=size)
    log["stars"] = np.where(log.merge(users[["user", "job"]], how="left")["job"] == "cook", 5, 2)
    users.to_csv(folder / "users.csv", index=False)
    items.to_parquet(folder / "items.parquet")
    log.to_csv(folder / "log.csv", index=False)
    return log, users


def test_a_joined_log_is_split_by_date_and_scored_from_its_keys(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log, users = write_shop(tmp_path)
    flags = "--model lr --train log.csv --label stars --positive >=4 --time time --valid-after 2024-03-09"
    flags += " --epochs 1 --batch-size 16"
    joins = "--join users.csv --join-key user --join items.parquet --join-key item"
    trained = command("train", *flags.split(), *joins.split(), "--out", "run", "--json")
    result, later = json.loads(trained.stdout), log["time"] >= pd.Timestamp("2024-03-09").timestamp()
    assert result["examples"] == (~later).sum() and result["valid"]["auc"] > 0.99
    unmatched = np.flatnonzero(~later & (log["item"] >= 50))
    assert (
        f"{len(unmatched)} of {result['examples']:,} examples have a 'item' that the joined" in trained.stderr
    )
    assert "joined by user: job, user.time" in trained.stderr
    again = command("train", "run/resolved.yaml", "--out", "again", "--json")
    assert json.loads(again.stdout)["valid"] == result["valid"]
    users.assign(job=users["job"].map({"cook": "nurse", "nurse": "cook"})).to_csv("swapped.csv", index=False)
    Path("users.csv").unlink()
    command("train", *flags.split(), *joins.split(), "--out", "run", "--epochs", 2)  # the model has the table
    rows = log[["user", "item", "time"]].head(20)
    rows.to_csv("keys.csv", index=False)
    scores = np.array(command("predict", "run", "keys.csv").stdout.split(), float)
    assert ((scores > 0.5) == (log["stars"][:20] == 5)).all()
    np.testing.assert_allclose(
        sg.Predictor("run", batch_sizes=[32]).predict(rows.to_dict("records"))["stars"].ravel(),
        scores,
        atol=1e-6,
    )
    swap = ["--join", "swapped.csv", "--join-key", "user"]
    swapped = command("predict", "run", "keys.csv", *swap).stdout
    assert ((np.array(swapped.split(), float) > 0.5) != (scores > 0.5)).all()
    command("export", "run", *swap, "--to", "delta", "--base", "run", "--out", "delta")
    served = sg.Predictor(["run", "delta"], batch_sizes=[32]).predict(rows)["stars"].ravel()
    np.testing.assert_allclose(served, np.array(swapped.split(), float), atol=1e-6)


def test_joined_columns_are_those_of_a_merge(kernels, tmp_path):
    log, users = write_shop(tmp_path, 300)
    (tmp_path / "jobs.csv").write_text("title;pay\ncook;1,5\n")
    joins = [
        {"file": str(tmp_path / "users.csv"), "key": "user"},
        {"file": str(tmp_path / "items.parquet"), "key": "item"},
    ]
    joins.append({"file": str(tmp_path / "jobs.csv"), "key": "job", "file_key": "title"})
    features = [
        {"name": "job", "kind": "categorical"},
        {"name": "genres", "kind": "sequence"},
        {"name": "pay", "kind": "numeric"},
    ]
    merged = log.merge(users[["user", "job"]], how="left").merge(
        pd.read_parquet(tmp_path / "items.parquet"), how="left"
    )
    merged["pay"] = np.where(merged["job"] == "cook", 1.5, np.nan)
    found = (
        sg.fit_features({"features": features, "joins": joins}, tmp_path / "log.csv").transform(log).columns
    )
    for name, expected in sg.fit_features({"features": features}, merged).transform(merged).columns.items():
        assert found[name].tolist() == expected.tolist()
    pd.concat([users, users[5:6]]).to_csv(tmp_path / "users.csv", index=False)
    with pytest.raises(sg.DataError, match=r"users.csv:3002: the key 'u5' is also at .*users.csv:7"):
        sg.fit_features({"features": features, "joins": joins}, log)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"time": "time", "valid_after": "2030-01-01"},
            "no examples in .* whose 'time' is at or after 2030-01-01",
        ),
        ({"time": "time", "valid_after": "2020-01-01"}, "whose 'time' is before"),
        ({"time": "time", "valid_after": "March"}, "'March' is not a time"),
        ({"valid_after": "2024-03-09"}, "name it with --time"),
        ({"positive": 4}, r"is 0 in every training example.*'5' \(.*\)"),
        ({"positive": ">0"}, "is 1 in every training example"),
        ({"join": {"file": "items.parquet", "key": "user", "file_key": "item"}}, "has none of the first"),
        ({"overrides": {"itme": {"min_count": 5}}}, "did you mean 'item'"),
        ({"overrides": {"user": {"dim": 4}}}, "`dim`, which has no effect: lr"),
        ({"categorical": "stars"}, "'stars' cannot be a feature"),
        ({"train": "-", "epochs": 2}, "`epochs` cannot apply"),
    ],
)
def test_mistakes_are_named(settings, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_shop(tmp_path, 50)
    with pytest.raises(sg.SlotgraphError, match=message):
        sg.train(
            {"model": "lr", "train": "log.csv", "label": "stars", "positive": 5, "out": "run"} | settings
        )


def test_one_feature_is_changed_or_added(tmp_path):
    write_shop(tmp_path, 600)
    overrides = yaml.safe_load("""
        item: {kind: categorical, dim: 3}
        time: {parts: [hour, weekend]}
        item_hour: {kind: cross, features: [item, time_hour]}
    """)
    job = {
        "train": tmp_path / "log.csv",
        "label": "stars",
        "positive": 5,
        "group": "user",
        "categorical": "user",
    }
    assert list(spec_of(**job)) == ["item", "time_hour", "time_weekday", "user"]
    assert spec_of(**job, overrides={"time": {"min_count": 9}})["time_hour"].min_count == 9
    run = sg.train(model="deepfm", overrides=overrides, out=tmp_path / "run", **job)
    model = load_model(run.folder)
    assert {each.name for each in model.features.spec.features} == {
        "item",
        "user",
        "time_hour",
        "time_weekend",
        "item_hour",
    }
    assert [model.program.var(f"factors.{name}").shape[1] for name in ("item", "user")] == [3, 16]
    assert "user_auc" in run.evaluate(tmp_path / "log.csv")


def test_scattered_codes_are_learned_with_no_flags(tmp_path):
    rng = np.random.default_rng(1)
    shop = rng.integers(3000, size=30_000)
    frame = pd.DataFrame({"shop": rng.choice(50_000, 3000, replace=False)[shop]})
    frame["click"] = rng.random(len(shop)) < rng.choice([0.1, 0.9], 3000)[shop]
    assert sg.train(model="lr", train=frame[:25_000], out=tmp_path).evaluate(frame[25_000:])["auc"] > 0.87


def test_two_texts_and_a_label_train_a_matching_model(tmp_path):
    lines = [
        f"how to cook {n}\t{title}\t{label}\n"
        for n in range(20)
        for title, label in ((f"cook a {n}", 1), ("new boots", 0))
    ]
    (path := tmp_path / "pairs.tsv").write_text("".join(lines))
    run = sg.train(model={"name": "simnet-bow", "dim": 8, "hidden": 8}, train=path, out=tmp_path / "run")
    assert run.evaluate(path)["map"] == 1
    path.write_text("".join(line.rpartition("\t")[0] + "\n" for line in lines))
    assert len(run.predict(path)["label"]) == 40


def test_a_value_seen_twice_a_day_is_admitted_in_the_end(kernels, tmp_path):
    day = {"site": ["common"] * 8 + ["rare"] * 2, "click": [0, 1] * 5}
    job, rows = {"model": "lr", "train": day, "overrides": {"site": {"min_count": 5}}, "epochs": 0}, []
    for number in range(4):
        earlier = {"init_from": tmp_path / f"{number - 1}" / ("model" * (number % 2))} if number else {}
        rows.append(
            load_model(sg.train(job | earlier, out=tmp_path / f"{number}").folder).features.outputs[0].rows
        )
    assert rows == [3, 3, 4, 4]


def test_what_this_release_stored_of_logs_still_opens(tmp_path, caplog):
    shutil.copytree(FIXTURES / "features-2", tmp_path / "run")
    expected = json.loads((tmp_path / "run/expected.json").read_text())
    scores = sg.Predictor(tmp_path / "run", batch_sizes=[8]).predict(expected["rows"])["stars"].ravel()
    np.testing.assert_allclose(scores, expected["scores"], atol=1e-6)
    day = [{"user": expected["seen_once"], "stars": 1}, {"user": "new", "stars": 0}]
    job = {"model": "lr", "train": day, "label": "stars", "init_from": tmp_path / "run", "epochs": 0}
    job["overrides"] = {"user": {"min_count": 2}}
    before = load_model(tmp_path / "run").features.outputs[0].rows
    assert load_model(sg.train(job, out=tmp_path / "a").folder).features.outputs[0].rows == before + 1
    (tmp_path / "run/counts.npz").write_bytes(b"PK")
    assert load_model(sg.train(job, out=tmp_path / "b").folder).features.outputs[0].rows == before
    assert "passing over the counts" in caplog.text


def test_check_data_warns_of_leaks(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "site": rng.choice(list("abc"), 2000),
            "price": rng.random(2000),
            "click": rng.integers(2, size=2000),
        }
    )
    frame[:1500].to_csv(train := tmp_path / "train.csv", index=False)
    frame[1400:].to_csv(valid := tmp_path / "valid.csv", index=False)

    def warnings(*arguments):
        return json.loads(command("check-data", *arguments, "--json").stdout)["warnings"]

    assert not warnings(train, "--valid-fraction", 0.2) and not warnings(
        train, "--valid", valid, "--ignore", "price"
    )
    assert [each[:39] for each in warnings(train, "--valid", valid)] == [
        "100 of the 600 validation rows also sta"
    ]
    frame["order"], frame["seconds"] = (
        np.where(frame["click"], "o" + frame.index.astype(str), ""),
        frame["click"] + frame["price"],
    )
    frame.to_csv(train, index=False)
    assert [each.split()[0] for each in warnings(train)] == ["'order'", "'seconds'"]


def clicks(count, start=0):
    return "".join(f"{n % 2},s{n % 2}-{n // 30_000},{n % 7}.5\n" for n in range(start, start + count))


def started(*arguments):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-m", "slotgraph", *map(str, arguments)], text=True, **pipes)


def test_training_and_scoring_on_standard_input(tmp_path):
    header, train = "click,site,price\n", ["train", "--model", "lr", "--train", "-", "--out", tmp_path]
    with started(*train, "--set", "checkpoint_seconds=0.2") as process:
        try:
            process.stdin.write(header + clicks(25_600))
            process.stdin.flush()
            deadline = time.monotonic() + 120
            # The stream stays open, and falls silent.
            while not list(tmp_path.glob("checkpoints/*-step-100")):
                assert process.poll() is None and time.monotonic() < deadline, process.stderr.read()
                time.sleep(0.05)
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 128 + signal.SIGTERM
        finally:
            process.kill()
    for examples in (25_600 + 5120, 25_600 + 2 * 5120):  # a resumed run, and then a finished one
        result = command(*train, "--json", input=header + clicks(5120, 30_000))
        assert json.loads(result.stdout)["examples"] == examples
    with started("predict", tmp_path, "-") as process:
        try:
            process.stdin.write("site,price\n")
            for site in ("s1-0", "s0-1", "s1-1"):  # the last two came after the features were fitted
                process.stdin.write(f"{site},1.5\n")
                process.stdin.flush()
                assert (float(process.stdout.readline()) > 0.5) == (site[1] == "1")
            assert process.communicate(timeout=60)[0] == ""
        finally:
            process.kill()
