"""A job's model: raw rows, and each day's delta, through the command line."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import slotgraph as sg
from slotgraph.jobs.api import FinishedRun
from tests.executor.serving.support import assert_outputs, onnx_model
from tests.slotgraph.jobs.test_jobs import invoke, printed

ROWS = [{"site": "a", "price": 0.5}, {"site": "z", "price": 2}, {"site": "f", "price": None}]


def day(sites, out, **settings):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"site": rng.choice(list(sites), 200), "price": rng.random(200)})
    run = sg.train(
        model="fm", train=frame.assign(click=frame.site < "c"), label="click", out=out, epochs=1, **settings
    )
    return {"click": run.predict(ROWS)["click"][:, None]}


def test_raw_rows_in_every_form_and_a_vocabulary_that_grows(tmp_path):
    monday, tuesday, delta, small = (tmp_path / name for name in ("monday", "tuesday", "delta", "small"))
    expected = day("abcdef", monday)
    predictor = sg.Predictor(monday / "model", batch_sizes=[4])
    for form in (list, pd.DataFrame, pa.Table.from_pylist):
        assert_outputs(predictor.predict(form(ROWS)), expected)
    assert predictor.predict([])["click"].shape == (0, 1)
    with pytest.raises(sg.DataError, match=r"row 1: .*'price'"):
        predictor.predict([ROWS[0], {"site": "a", "price": "dear"}])
    assert_outputs(onnx_model(monday, tmp_path / "model.onnx")(predictor.encode(ROWS)), expected)

    expected, unknown = day("abz", tuesday, init_from=monday), predictor.encode(ROWS)["site"][1]
    invoke("export", tuesday / "model", "--to", "delta", "--base", monday / "model", "--out", delta)
    predictor.update(delta)
    assert predictor.encode(ROWS)["site"][1] != unknown
    assert_outputs(predictor.predict(ROWS), expected)

    invoke("export", monday, delta, "--to", "int8", "--out", small)
    pd.DataFrame(ROWS).to_csv(tmp_path / "rows.csv", index=False)
    np.testing.assert_allclose(
        printed("predict", small, tmp_path / "rows.csv").ravel(), expected["click"].ravel(), atol=1e-3
    )


def test_int8_loses_no_auc_on_criteo(real_data, tmp_path):
    files, valid = sorted((real_data / "criteo").glob("train-*")), [real_data / "criteo/valid.tsv"]
    run = sg.train(model="fm", format="criteo", train=files, epochs=1, out=tmp_path / "run")
    sg.export_inference_model(run.folder, tmp_path / "int8", to="int8")
    auc = run.evaluate(valid)["auc"]
    assert auc > 0.7
    assert FinishedRun(tmp_path / "int8", {}).evaluate(valid)["auc"] == pytest.approx(auc, abs=0.001)
