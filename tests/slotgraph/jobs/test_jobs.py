"""Whole jobs: every model's life cycle, and what a run leaves behind."""

import json
import re
import shutil
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
import yaml
from sklearn import metrics

import slotgraph as sg
from slotgraph.executor.system.compilation_cache import enable_compilation_cache
from slotgraph.jobs.run.program import make_optimizer
from slotgraph.jobs.scoring.report.analysis import calibration_curve, roc_curve
from slotgraph.jobs.settings.model_sources import MODELS
from slotgraph.jobs.settings.optimizers import Pace
from slotgraph.jobs.settings.sections import plain_defaults
from slotgraph.jobs.tasks.choice import load_model
from slotgraph.models import ctr, simnet
from tests.slotgraph.jobs.support import planned
from tests.slotgraph.test_cli import invoke, weights
from tests.support import reference, state

HOSTILE = "<script>alert('&')</script>"


@pytest.fixture(autouse=True)
def compile_each_step_once():
    enable_compilation_cache()


def clicks(size=600):
    rng = np.random.default_rng(0)
    item, price = rng.integers(8, size=size), rng.random(size)
    click = (rng.logistic(size=size) < item % 2 * 4 - 2 - price) * 1
    history = [rng.integers(8, size=row % 3 + 1).tolist() for row in range(size)]
    columns = {"item": item, "history": history, "price": price, "user": rng.integers(9, size=size)}
    return pd.DataFrame(columns | {"click": click, "buy": click * (price < 0.5)})


def texts(size=300):
    """A right title repeats its query's first word."""
    words = np.char.add("w", np.random.default_rng(0).integers(20, size=(size, 5)).astype(str))
    words[:, :2] = words[::3, :2].repeat(3, 0)
    words[::3, 2] = words[::3, 0]
    query, title = ([" ".join(row) for row in part] for part in (words[:, :2], words[:, 2:]))
    return pd.DataFrame(
        {"group": np.arange(size) // 3, "query": query, "title": title, "label": np.arange(size) % 3 == 0}
    )


FEATURES = [
    {"name": "item", "kind": "categorical", "table": "items"},
    {"name": "history", "kind": "sequence", "table": "items"},
    {"name": "price", "kind": "numeric"},
]
OPTIONS = {
    "simnet-bow": {"loss": "softmax"},
    "simnet-cnn": {"loss": "pointwise", "filters": 4},
    "simnet-gru": {"units": 4, "max_length": 3},
    "simnet-lstm": {"units": 4, "max_length": 3, "shared_tower": False},
    "autoint": {"layers": 1},
    "mmoe": {"experts": 2},
    "finalmlp": {"first": [4], "second": [4], "batch_norm": True},
    "bst": {"max_length": 2},
    "knrm": {"query_length": 2, "title_length": 3},
}


@pytest.mark.parametrize("name", ctr.MODELS | simnet.MODELS)
def test_every_model_trains_resumes_exports_predicts_and_ranks(name, tmp_path):
    matches = name.startswith(("simnet", "knrm"))
    sizes = {"dim": 4, "hidden": 4 if matches else [4]}
    sizes = {key: size for key, size in sizes.items() if key in plain_defaults(MODELS[name], given=1)}
    labels = ["click", "buy"] if name in ("mmoe", "ple", "esmm") else ["click"]
    frame = texts() if matches else clicks()
    job = {"group": "group"} if matches else {"features": FEATURES, "label": labels}
    job |= {"model": {"name": name, **sizes, **OPTIONS.get(name, {})}, "train": frame, "out": tmp_path}
    job |= {"batch_size": 100, "epochs": 2, "checkpoint_every": 5, "optimizer": {"learning_rate": 0.1}}
    first, second = (record["train"]["loss"] for record in sg.train(job).epochs)
    assert second < first
    whole = weights(tmp_path)

    *earlier, last = sorted(tmp_path.glob("checkpoints/0*"))
    assert earlier
    shutil.rmtree(last)
    shutil.rmtree(tmp_path / "model")
    scores = sg.train(job).predict(frame[:7])
    assert weights(tmp_path) == whole

    model = load_model(tmp_path)
    block = model.features.transform(frame[:7])
    expected = reference(model.program.graph, block, state(model.scope))
    assert list(scores)[: len(labels)] == (["label"] if matches else labels)
    for output in model.outputs:
        np.testing.assert_allclose(scores[output.name], expected[output.variable].ravel(), atol=1e-5)

    predictor, rows = sg.Predictor(tmp_path, batch_sizes=[8]), frame[:7].to_dict("records")
    context = {column: rows[2][column] for column in (["query"] if matches else ["history", "price"])}
    candidates = [{column: row[column] for column in row.keys() - context} for row in rows]
    joined = predictor.predict([context | row for row in candidates])[predictor.output_names[0]].ravel()
    places, ranked = predictor.rank(context, candidates)
    np.testing.assert_allclose(ranked, joined[places], atol=1e-5)
    np.testing.assert_allclose(ranked, np.sort(joined)[::-1], atol=1e-5)


def printed(*arguments):
    return np.array([line.split("\t") for line in invoke(*arguments).stdout.splitlines()], float)


def test_each_tower_alone_makes_vectors_whose_product_is_the_score(tmp_path):
    frame, model = texts(), {"name": "simnet-bow", "dim": 16, "hidden": 8, "shared_tower": False}
    run = sg.train(model=model, train=frame, group="group", batch_size=32, out=tmp_path / "run")
    vectors = []
    for side in ("query", "title"):
        invoke("export", run.folder, "--to", f"{side}-tower", "--out", tmp_path / side)
        frame[[side]].to_csv(tmp_path / "texts.csv", index=False)
        vectors.append(printed("predict", tmp_path / side, tmp_path / "texts.csv"))
    np.testing.assert_allclose((vectors[0] * vectors[1]).sum(1), run.predict(frame)["label"], atol=1e-5)
    assert "title_tower" not in (tmp_path / "query/program.json").read_text()
    with pytest.raises(sg.SlotgraphError, match="makes vectors"):
        invoke("eval", tmp_path / "title", tmp_path / "texts.csv")


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(dict(attributes))

    def handle_data(self, data):
        self.texts.append(data)


def test_a_job_of_two_tasks_from_its_records_to_its_report(tmp_path, monkeypatch):
    frame = clicks(2000).rename(columns={"item": HOSTILE})
    frame["spend"] = 5000 + 900 * frame.pop("price").round(1)
    frame = frame.assign(band=(frame["spend"] // 300).astype(str)).drop(columns="buy")
    run = sg.train(
        model={"name": "mmoe", "experts": 2, "hidden": [16], "tower": []},
        train=frame[:1500],
        valid=frame[1500:],
        label=["click", {"name": "spend", "kind": "number"}],
        group="user",
        tables={"items": [HOSTILE, "history"]},
        metrics=["auc", "rmse", "ndcg@3"],
        epochs=3,
        batch_size=50,
        tensorboard=True,
        out=tmp_path / "run",
    )
    valid, scores = frame[1500:], run.predict(frame[1500:].drop(columns=["click", "spend", "user"]))
    assert (
        0.8 < run.valid["click/auc"] == pytest.approx(metrics.roc_auc_score(valid["click"], scores["click"]))
    )
    error = metrics.root_mean_squared_error(valid["spend"], scores["spend"])
    assert valid["spend"].std() / 2 > run.valid["spend/rmse"] == pytest.approx(error, rel=1e-4)
    assert list(run.valid) == ["click/auc", "click/rmse", "click/ndcg@3", "spend/rmse", "spend/ndcg@3"]
    assert run.evaluate(valid) == pytest.approx(run.valid)

    lines = [json.loads(line) for line in (run.folder / "metrics.jsonl").read_text().splitlines()]
    assert [(line["epoch"], line["steps"]) for line in lines] == [(1, 30), (2, 60), (3, 90)]
    assert run.valid["spend/rmse"] in [
        line["valid"]["spend/rmse"] for line in lines
    ]  # which is not calibrated
    events = b"".join(path.read_bytes() for path in run.folder.glob("tensorboard/*"))
    assert events.count(b"valid/click/auc") == 3

    resolved = run.folder / "resolved.yaml"
    settings = yaml.safe_load(resolved.read_text())
    assert (
        settings["model"]["dim"] and [each.get("table") for each in settings["features"]].count("items") == 2
    )
    monkeypatch.chdir(tmp_path)
    assert "epoch 1" not in invoke("train", resolved).stderr
    invoke("train", resolved, "--out", "again")
    assert weights(tmp_path / "again") == weights(run.folder)

    valid.to_parquet("<b>.parquet")
    np.testing.assert_allclose(printed("predict", "run", "<b>.parquet").T, list(scores.values()), rtol=1e-6)
    shown = json.loads(invoke("eval", "run", "<b>.parquet", "--report", "report.html", "--json").stdout)
    assert shown == pytest.approx({"examples": 500, **run.valid})
    page = Page((tmp_path / "report.html").read_text())
    assert page.tags.isdisjoint({"script", "b", "link", "img"}) and page.attributes.isdisjoint(
        {"src", "href"}
    )
    assert {"ROC curve", "Calibration", "Validation auc", "copc", f"{shown['click/auc']:.4f}"} <= set(
        page.texts
    )
    assert [page.texts[at + 2] for at, text in enumerate(page.texts) if text == "Importance"] == [
        HOSTILE,
        "band",
    ]


def test_the_rate_doubles_each_epoch_of_this_run_unless_it_is_given(tmp_path):
    (tmp_path / "rows.csv").write_text("site,click\na,0\nb,1\n")

    def rates(**settings):
        job, main = planned({"model": "lr", "train": tmp_path / "rows.csv", **settings})[0], sg.Program()
        with sg.program_guard(main, sg.Program()):
            make_optimizer(job, Pace(10, first_step=95)).minimize(sg.sum(sg.create_parameter([1])))
        return main.graph.of_kind("optimize")[0].attrs["learning_rate"]

    assert rates() == sg.optimizer.PiecewiseDecay([105, 115, 125, 135], [0.01, 0.02, 0.04, 0.08, 0.16])
    assert rates(rate_growth=3) == sg.optimizer.PiecewiseDecay([105, 115], [0.01, 0.02, 0.03])
    assert (rates(optimizer={"learning_rate": 0.5}), rates(optimizer="adam")) == (0.5, 0.001)


def test_the_reports_curves():
    rng = np.random.default_rng(0)
    score, weight = rng.random(20_000).astype(np.float32).clip(0.3), rng.random(20_000)
    label = rng.random(20_000) < score**2
    expected = metrics.roc_auc_score(label, score, sample_weight=weight)
    assert metrics.auc(*roc_curve(score, label, weight).T) == pytest.approx(expected, abs=1e-4)
    predicted, actual = calibration_curve(score, label, weight).T
    assert len(predicted) > 10 and actual == pytest.approx(predicted**2, abs=0.05)
    assert roc_curve(score, label * 0, weight) is None


def test_the_correction_for_sampled_negatives_is_in_the_artifact(tmp_path):
    rng = np.random.default_rng(0)
    site = rng.integers(2, size=100_000)
    traffic = pd.DataFrame({"site": site, "click": rng.random(len(site)) < np.array([0.02, 0.1])[site]})
    sampled = traffic[traffic["click"] | (rng.random(len(site)) < 0.1)]
    job = {
        "model": "lr",
        "train": sampled,
        "negatives_kept": 0.1,
        "metrics": ["log_loss", "copc"],
        "epochs": 3,
    }
    run = sg.train(job, valid_fraction=0.2, optimizer={"learning_rate": 0.2}, out=tmp_path)
    assert run.valid["copc"] == pytest.approx(1, abs=0.1)
    assert run.evaluate(traffic)["copc"] == pytest.approx(1, abs=0.1)
    program, _, fetches = sg.load_inference_model(tmp_path / "model")
    feed = load_model(tmp_path).features.for_prediction().transform({"site": [0, 1]})
    assert sg.Executor().run(program, feed, fetches)[0].ravel() == pytest.approx([0.02, 0.1], rel=0.15)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"metrics": "acu"}, "did you mean 'auc'"),
        ({"metrics": "auc@3"}, "only ndcg takes a cutoff"),
        ({"metrics": "copc"}, "chooses the best epoch"),
        ({"metrics": "mrr"}, "'mrr' needs groups"),
        ({"metrics": "auc", "label": {"name": "price", "kind": "number"}}, "'auc' does not apply"),
        ({"label": ["click", "buy"]}, "use mmoe, ple or esmm"),
        ({"model": "esmm"}, "esmm takes two labels"),
        ({"model": "mmoe", "label": ["click", "buy"], "negatives_kept": 0.5}, "cannot be undone"),
        ({"model": "din", "ignore": "history"}, "din needs a sequence"),
        (
            {"model": {"name": "din", "pooling": "mean"}},
            "model.pooling: Input should be 'attention' or 'sum'",
        ),
        ({"model": {"name": "deepfm", "hidden": [0]}}, "model.hidden: Input should be greater than 0"),
        ({"model": {"name": "simnet-gru", "window": 3}}, "has no option 'window'"),
        ({"tables": {"items": ["item", "histroy"]}}, "did you mean 'history'"),
        ({"format": "csv"}, "`train` is a table"),
    ],
)
def test_mistakes(settings, message, tmp_path):
    with pytest.raises(sg.SlotgraphError, match=re.escape(message)):
        sg.train({"model": "lr", "train": clicks(50), "out": tmp_path}, **settings)
