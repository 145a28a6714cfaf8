"""The commands' Python twins, and what a notebook shows."""

import json
import sys
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pandas as pd
import polars as pl
import pytest

import slotgraph as sg
from tests.slotgraph.jobs.test_explaining import CAUSES, NOISE, planted
from tests.slotgraph.jobs.test_jobs import HOSTILE, Page
from tests.slotgraph.jobs.test_recommending import COLUMNS, SMALL, walks
from tests.slotgraph.test_cli import invoke

LATER = planted(1000, 1).set_axis(range(5000, 6000))


@pytest.fixture(scope="module")
def runs():
    return [sg.train(model="lr", train=planted(3000), valid_fraction=0.2, epochs=epochs) for epochs in (1, 4)]


def test_the_twins_give_what_the_commands_print(runs, tmp_path):
    LATER.to_csv(path := tmp_path / "later.csv", index=False)
    run, folders = runs[0], [each.folder for each in runs]
    scores = sg.predict(run, LATER)
    assert scores.index.equals(LATER.index)
    np.testing.assert_allclose(
        scores.click, np.array(invoke("predict", run.folder, path).stdout.split(), float), atol=1e-6
    )
    printed = json.loads(invoke("eval", run.folder, path, "--by", "site", "--json").stdout)
    assert run.evaluate(LATER, by="site").set_index("site").to_dict("index") == printed["segments"]
    printed = json.loads(invoke("compare", *folders, "--on", path, "--by", "site", "--json").stdout)
    found = sg.compare(runs, on=LATER, by="site").query("metric == 'auc'")
    assert found.value[found.site.isna()].tolist() == printed["metrics"]["auc"]
    assert found.low[found.site == "a"].iloc[1] == printed["segments"]["a"]["gaps"]["auc"][1]["low"]
    slots = json.loads(invoke("check-data", path, "--json").stdout)["slots"]
    assert sg.check_data(LATER).to_dict("records") == slots
    assert sg.inspect(run) + "\n" == invoke("inspect", run.folder).stdout
    assert sg.promote(runs[1], to=tmp_path / "live", on=LATER, force=True).live
    assert sg.train(model="lr", train=LATER, init_from=run).folder not in folders


def test_retrieval_has_twins_too():
    run = sg.train(model=SMALL, train=walks(30, 6, 40), epochs=1, **COLUMNS)
    predictor, asked = sg.Predictor(run), pd.DataFrame({"user": ["u3"]})
    assert (
        list(sg.retrieve(run, asked, 4, exclude_seen=True).item)
        == predictor.retrieve(asked, 4, exclude_seen=True)[0].items
    )
    assert list(sg.similar(run, "i3", 4).item) == predictor.similar("i3", 4)[0].items
    with pytest.raises(sg.DataError, match="explain its ranker"):
        predictor.explain([{"user": "u3", "item": "i3"}])


def test_polars_frames_go_in_and_come_out(runs):
    def polars(rows):
        return pl.from_pandas(rows).with_columns(pl.col("site").cast(pl.Categorical))

    run = sg.train(model="lr", train=polars(planted(3000)), valid_fraction=0.2, epochs=1)
    assert run.valid == pytest.approx(runs[0].valid)
    for call in (sg.predict, sg.explain, lambda run, rows: sg.Predictor(run).explain(rows)):
        found = call(run, polars(LATER[:20]))
        assert isinstance(found, pl.DataFrame)
        np.testing.assert_allclose(found.to_numpy(), call(run, LATER[:20]))


def test_reprs_are_short_and_say_what_it_is(runs, tmp_path):
    features, dataset = sg.fit_features(spec := sg.infer_features(LATER), LATER), sg.InMemoryDataset()
    dataset.init(32, features=features)
    dataset.load_into_memory(LATER)
    shown = [
        runs[0],
        sg.Predictor(runs[0]),
        sg.load_inference_model(runs[0])[0],
        spec,
        features,
        dataset,
        sg.QueueDataset(),
    ]
    for each, part in zip(
        shown,
        ["auc 0.", "-> click", "feeds: ", "price (numeric)", "-> click", "1,000 ex", "no files"],
        strict=True,
    ):
        assert part in repr(each) and len(repr(each)) < 250
    page = Page(sg.train(model="lr", train=LATER, out=tmp_path / HOSTILE.replace("/", ""))._repr_html_())
    assert {"Validation auc", "log_loss"} <= set(page.texts) and "script" not in page.tags


def test_an_estimator_has_importances():
    rows = planted(4000)
    model = sg.Classifier({"name": "deepfm", "dim": 4}).fit(X := rows.drop(columns="click"), rows.click)
    shares = pd.Series(model.feature_importances_, X.columns)
    assert shares.sum() == pytest.approx(1) and shares[NOISE].max() < shares[CAUSES].min()


def test_a_model_gets_each_number_by_name():
    def by_price(inputs):
        price = inputs.number("price")
        assert inputs.number_names == ["price", "dust"]
        shares = (np.arange(len(price.quantiles)) + 1) / (len(price.quantiles) + 1)
        np.testing.assert_allclose(price.quantiles, LATER.price.quantile(shares), atol=0.15)
        return sg.models.head(sg.nn.fc(price.value, 1), inputs)

    run = sg.train(model=by_price, train=LATER, epochs=1)
    assert abs(np.corrcoef(run.predict(LATER)["click"], LATER.price.rank())[0, 1]) > 0.9
    assert sg.explain(run, LATER, summary=True).query("importance > 0").column.tolist() == ["price"]
    with pytest.raises(sg.ProgramError, match="no number 'cost'; it has price, dust"):
        sg.train(model=lambda inputs: inputs.number("cost"), train=LATER)


def test_a_job_finds_the_op_that_made_a_nan():
    def broken(inputs):
        root = sg.sqrt(inputs.number("price").value)
        return sg.models.head(sg.nn.fc(root, 1), inputs)

    with pytest.raises(sg.NonFiniteError, match=r"(?s)sqrt.*test_notebooks.py:\d+: root = sg.sqrt") as caught:
        sg.train(model=broken, train=LATER)
    assert "debug" not in str(caught.value)


def test_mlflow_gets_a_run_only_when_asked(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    for name in ("MLFLOW_ALLOW_FILE_STORE", "MLFLOW_DISABLE_TELEMETRY"):
        monkeypatch.setenv(name, "true")
    import mlflow

    job = {"model": "lr", "train": LATER, "valid_fraction": 0.2, "epochs": 2, "out": tmp_path / "run"}
    sg.train(job)
    assert not (tmp_path / "store").exists()
    run, tuned = sg.train(job, mlflow=True), sg.tune(job, trials=2, mlflow=True, out=None)
    for ours, theirs in zip((tuned, run), mlflow.search_runs(output_format="list"), strict=True):
        assert theirs.data.params["model.name"] == "lr" and str(tmp_path) not in str(theirs.data.params)
        assert theirs.data.metrics["auc"] == ours.valid["auc"] and "train/loss" in theirs.data.metrics
        loaded = mlflow.pyfunc.load_model(f"runs:/{theirs.info.run_id}/model")
        pd.testing.assert_frame_equal(loaded.predict(LATER), sg.predict(ours, LATER))


def test_the_example_notebook_runs_in_a_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    notebook = nbformat.read(Path(__file__).parents[2] / "examples/tour.ipynb", 4)
    client, updates = nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}), []
    process = client.process_message
    client.process_message = lambda message, *rest: (
        updates.append(str(message["content"])) or process(message, *rest)
    )
    client.execute()
    shown = json.dumps([cell.get("outputs") for cell in notebook.cells])
    assert "<progress" in "".join(updates) and "<progress" not in shown
    assert "Validation auc" in shown and "worse" in shown and " object at 0x" not in shown
    assert (tmp_path / "report.html").exists() and (tmp_path / "scorer/bin/slotgraph-score").exists()
