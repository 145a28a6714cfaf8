"""The gate before a new model, and the folder that promoted models go to."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import slotgraph as sg
from slotgraph.executor.export.promotions import Promotions
from slotgraph.executor.system.locations import as_path
from slotgraph.server.choosing import Chooser
from tests.server.support import serving, wait_until
from tests.slotgraph.test_cli import invoke
from tests.support import FIXTURES


def log(seed, size=6000):
    """An item's appeal is the opposite in the small shop, and its kind is known only through a join."""
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(
        {"item": rng.integers(40, size=size), "shop": rng.choice(["big", "small"], size, p=[0.9, 0.1])}
    )
    rows["price"], rows["offer"] = rng.normal(size=size), rows["shop"] + (rows["item"] % 2).astype(str)
    logits = np.where(rows["shop"] == "big", 1, -1) * (rows["item"] % 2 - 0.5) + 1.5 * rows.price - 1
    return rows.assign(click=(rng.logistic(size=size) < logits) * 1)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("runs"), log(0)
    for name, seed in (("train", 0), ("test", 1)):
        log(seed).to_csv(folder / f"{name}.csv", index=False)
    job = {
        "model": "lr",
        "epochs": 3,
        "optimizer": {"learning_rate": 0.3},
        "target_means": [],
        "ignore": ["item"],
    }
    for name, changes in {
        "good": {"train": folder / "train.csv"},
        "next": {"train": log(2, 500), "init_from": folder / "good", "epochs": 1},
        "shuffled": {"train": rows.assign(click=rows.click.sample(frac=1, random_state=0).to_numpy())},
        "narrow": {"train": rows, "ignore": ["item", "price"]},
        "big": {
            "train": rows.assign(
                offer=rows.offer.str.replace("small", "big").where(
                    rows["shop"] == "big", rows.offer.map({"small0": "small1", "small1": "small0"})
                )
            )
        },
        "biased": {"train": rows, "negatives_kept": 0.5},
    }.items():
        sg.train(job | changes, out=folder / name)
    return folder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_each_kind_of_bad_model_is_refused_and_nothing_changes(runs, tmp_path, cli):
    live, test = tmp_path / "live", runs / "test.csv"
    assert (
        "does not beat predicting the mean"
        in sg.promote(runs / "good", to=live, on=log(1).assign(click=log(2).click)).reasons[0]
    )
    assert (
        "it trained on"
        in sg.promote(runs / "good", to=live, on=shutil.copy(runs / "train.csv", tmp_path)).reasons[0]
    )
    assert not live.exists()
    assert sg.promote(runs / "narrow", to=live, on=test).action == "promoted"
    assert sg.promote(runs / "good", to=live, on=test).reasons == [
        "it needs the columns price, which the live model doesn't"
    ]
    assert "although" in invoke("promote", runs / "good", "--to", live, "--on", test, "--force").stderr
    assert "price" in Promotions.read(live).history[-1]["forced_despite"][0]
    before = contents(live)
    for name, reason in [
        ("shuffled", "its auc is worse"),
        ("biased", "badly calibrated: 'click' has 1."),
        ("big", "where shop=small, its auc is worse"),
    ]:
        found = sg.promote(runs / name, to=live, on=log(1), by="shop")
        assert found.action == "refused" and reason in str(found.reasons)
        assert "shop=big" not in str(found.reasons) or name != "big"
    assert "no metric can tell" in str(sg.promote(runs / "next", to=live, on=log(1)[:1]).reasons)
    assert sg.promote(runs / "good", to=live, on=test).action == "unchanged"
    done = cli("promote", runs / "shuffled", "--to", live, "--on", test, "--json", fails=True)
    expected = roc_auc_score(log(1).click, sg.Predictor(live).predict(log(1))["click"])
    assert json.loads(done.stdout)["metrics"]["auc"]["live"] == pytest.approx(expected, abs=1e-3)
    assert "--force" in done.stderr and contents(live) == before


@pytest.mark.parametrize("is_remote", [False, True])
def test_it_publishes_deltas_keeps_a_few_and_goes_back(runs, tmp_path, is_remote, request):
    live = as_path(f"{request.getfixturevalue('s3').url}/live") if is_remote else tmp_path / "live"
    rows, digests, chooser = log(1), [], Chooser(live, lambda chain: None)

    def assert_live(name, digest):
        expected = sg.Predictor(runs / name).predict(rows)["click"]
        for path in (live, live / "model"):
            np.testing.assert_array_equal(sg.Predictor(path).predict(rows)["click"], expected)
        assert not (chooser.refresh() if chooser.chain else chooser.start(with_deltas=False))
        assert chooser.chain[-1].stored.manifest["identity"] == digest

    for name in ("good", "next", "shuffled", "biased", "good"):
        done = sg.promote(runs / name, to=live, on=rows, force=name != "next")
        assert done.is_delta or name != "next"
        digests.append(done.live)
        assert_live(name, done.live)
    record = Promotions.read(live)
    assert [each.model for each in record.kept] == digests[-3:] and len(record.history) == 5
    assert {f"models/{path.name}" for path in (live / "models").iterdir()} == {
        path for each in record.kept for path in each.chain
    }
    for name in ("biased", "shuffled"):
        assert_live(name, sg.promote(to=live, undo=True).live)
    with pytest.raises(sg.SlotgraphError, match="no earlier model"):
        sg.promote(to=live, undo=True)


def test_side_tables_are_the_same_for_both_and_a_spoilt_one_is_caught(tmp_path):
    kinds = pd.DataFrame({"item": range(40), "kind": list("ab") * 20})
    kinds.to_csv(tmp_path / "kinds.csv", index=False)
    kinds.assign(kind=list("ba") * 20).to_csv(tmp_path / "spoilt.csv", index=False)
    log(1).to_csv(test := tmp_path / "test.csv", index=False)
    features = [{"name": "kind", "kind": "categorical"}, {"name": "price", "kind": "numeric"}]
    join = [{"file": str(tmp_path / "kinds.csv"), "key": "item"}]
    run = sg.train(
        model="lr", train=log(0), label="click", features=features, join=join, epochs=2, out=tmp_path / "run"
    )
    sg.promote(run, to=tmp_path / "live", on=test)
    found = sg.promote(run, to=tmp_path / "live", on=test, joins={"item": tmp_path / "spoilt.csv"})
    assert found.metrics["auc"]["gap"] == 0 and "with its own side tables" in str(found.reasons)
    arguments = ["compare", run.folder, tmp_path / "live", "--on", test, "--by", "shop", "--json"]
    plain, spoilt = (
        json.loads(invoke(*arguments, *more).stdout)
        for more in ([], ["--join", tmp_path / "spoilt.csv", "--join-key", "item"])
    )
    assert spoilt["metrics"]["auc"] == pytest.approx([found.metrics["auc"]["new"]] * 2)
    for shop, own in log(1).groupby("shop"):
        expected = roc_auc_score(own.click, run.predict(own)["click"])
        assert plain["segments"][shop]["metrics"]["auc"] == pytest.approx([expected] * 2, abs=1e-3)


def test_a_watching_server_keeps_out_a_model_that_its_requests_dont_fit(runs, tmp_path):
    shutil.copytree(runs / "narrow/model", tmp_path / "model")
    row = {"shop": "big", "offer": "big1"}
    with serving(tmp_path, "--watch", "--poll", 0.05) as server:
        old = server.ask("/predict", {"rows": [row]})[1]["model"]
        new = sg.promote(runs / "good", to=tmp_path, on=log(1), force=True).live
        wait_until(lambda: "reads 'price', which recent requests to /predict don't have" in server.log)
        assert server.ask("/predict", {"rows": [row | {"price": "dear"}]})[1]["model"] == old
        wait_until(lambda: "would refuse recent requests" in server.log)
        wait_until(lambda: server.ask("/predict", {"rows": [row | {"price": 1}]})[1]["model"] == new)
        assert sg.promote(to=tmp_path, undo=True).live == old
        wait_until(lambda: server.ask("/predict", {"rows": [row]})[1]["model"] == old)


def test_a_stored_record_opens_and_a_bad_one_is_refused(tmp_path):
    shutil.copytree(FIXTURES / "promotions-1", tmp_path, dirs_exist_ok=True)
    expected, record = json.loads((tmp_path / "expected.json").read_text()), tmp_path / "promotions.json"
    assert sg.Predictor(tmp_path).predict(expected["rows"])["click"].ravel() == pytest.approx(
        expected["scores"], abs=1e-6
    )
    text = record.read_text()
    for old, new, message in [
        ('"version": 1', '"version": 2', "version"),
        ('"models/', '"../', "points outside"),
        ("{", "", "damaged"),
    ]:
        record.write_text(text.replace(old, new))
        with pytest.raises(sg.StorageError, match=message):
            sg.Predictor(tmp_path)
