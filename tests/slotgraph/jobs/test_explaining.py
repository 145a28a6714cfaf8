"""Explanations against exact Shapley values and planted causes, and pruning of the columns without any."""

import io
import itertools
import json
import math

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit

import slotgraph as sg
from slotgraph.executor.checkpoint.extras import Extras
from slotgraph.executor.export.artifact import Artifact
from tests.server.support import serving
from tests.slotgraph.jobs.test_jobs import Page
from tests.slotgraph.test_cli import invoke
from tests.support import FIXTURES

CAUSES, NOISE = ["site", "price", "left", "right"], ["junk", "dust"]


def planted(size=12_000, seed=0):
    """`left` and `right` matter only together."""
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame({name: rng.choice(list("abcd"), size) for name in ("site", "left", "right", "junk")})
    rows = rows.assign(price=rng.uniform(0, 4, size).round(2), dust=rng.normal(size=size).round(2))
    logits = 2.0 * (rows.site == "a") - 0.7 * rows.price + 2.5 * ((rows.left < "c") == (rows.right < "c")) - 1
    return rows.assign(click=(rng.random(size) < expit(logits)) * 1)


@pytest.fixture(scope="module")
def run():
    return sg.train(train=planted(), model={"name": "deepfm", "dim": 4})


def logits(predictor, rows):
    return logit(next(iter(predictor.predict(rows).values())).ravel().astype(float))


def exact_shapley(value, row, background):
    names, found = list(background), dict.fromkeys(background, 0.0)
    subsets = [own for size in range(len(names) + 1) for own in itertools.combinations(names, size)]
    values = {frozenset(own): value(background.assign(**row[list(own)])).mean() for own in subsets}
    for own, name in itertools.product(values, names):
        if name not in own:
            found[name] += (
                (values[own | {name}] - values[own]) / len(names) / math.comb(len(names) - 1, len(own))
            )
    return found


def test_the_parts_add_up_and_agree_with_exact_shapley_values(run):
    predictor, rows = sg.Predictor(run), planted(10, 1).drop(columns="click")
    found = predictor.explain(rows)
    assert list(found) == ["score", "base", *rows]
    np.testing.assert_allclose(found.iloc[:, 1:].sum(axis=1), logits(predictor, rows), atol=1e-9)
    training = planted()[:2000].drop(columns="click")
    exact = pd.DataFrame(
        exact_shapley(lambda each: logits(predictor, each), row, training) for _, row in rows.iterrows()
    )
    assert (found[list(rows)] - exact).abs().max(axis=None) < 0.15
    assert (found[list(rows)] - exact).abs().mean(axis=None) < 0.05
    assert found.base[0] == pytest.approx(logits(predictor, training).mean(), abs=0.1)
    pd.testing.assert_frame_equal(predictor.explain(rows[3:5]), found[3:5], atol=1e-6)


def test_a_program_of_pairs_is_explained_exactly(tmp_path):
    main, startup, rng = sg.Program(), sg.Program(), np.random.default_rng(0)
    with sg.program_guard(main, startup):
        a, b, c = (sg.data(name, [-1, 1], "float32") for name in "abc")
        score = sg.nn.sigmoid(a * b + sg.square(c) - a)
    sg.save_inference_model(tmp_path / "model", [a, b, c], [score], sg.Executor())
    predictor = sg.Predictor(tmp_path / "model")
    rows = pd.DataFrame(rng.uniform(-1, 1, (4, 3)).astype("f4"), columns=list("abc"))
    with pytest.raises(sg.DataError, match="as `background`"):
        predictor.explain(rows)
    exact = pd.DataFrame(
        exact_shapley(lambda each: logits(predictor, each), row, rows[:1]) for _, row in rows.iterrows()
    )
    np.testing.assert_allclose(predictor.explain(rows, background=rows[:1])[list("abc")], exact, atol=1e-5)


def test_the_summary_and_the_report_find_the_planted_causes(run, tmp_path):
    planted(2000, 2).to_csv(path := tmp_path / "later.csv", index=False)
    printed = invoke("explain", run.folder, path, "--summary").stdout
    sizes = pd.read_csv(io.StringIO(printed), sep="\t").set_index("column").importance
    assert sizes[NOISE].max() < 0.1 * sizes[CAUSES].min()
    assert sg.explain(run, path, summary=True).importance.tolist() == pytest.approx(sizes.tolist(), abs=1e-6)
    run.evaluate(planted(2000, 2), report=tmp_path / "report.html")
    texts = Page((tmp_path / "report.html").read_text()).texts
    assert sorted(texts[texts.index("Strongest pairs") + 2].split(" and ")) == ["left", "right"]
    assert texts[texts.index("site", texts.index("Effects by value")) + 1] == "a"


def test_every_way_gives_the_same_parts(run, tmp_path):
    (rows := planted(5, 3).drop(columns="click")).to_csv(path := tmp_path / "rows.csv", index=False)
    expected = sg.Predictor(run).explain(rows)
    sg.export(run, to="fp32", out=tmp_path / "copy")
    printed = pd.read_csv(io.StringIO(invoke("explain", tmp_path / "copy", path).stdout), sep="\t")
    with serving(run.folder) as server:
        answer = server.ask("/explain", {"rows": rows.to_dict("records")})[1]
        assert server.ask("/explain", {"rows": rows.to_dict("records") * 1000})[0] == 413
        assert server.ask("/explain", {"rows": rows.to_dict("records"), "output": "buy"})[0] == 400
    served = pd.DataFrame({"score": answer["scores"], "base": answer["base"], **answer["parts"]})
    for found in (printed, served, run.explain(rows), sg.explain(run, path)):
        pd.testing.assert_frame_equal(found, expected, check_dtype=False, atol=1e-5)


def test_derived_inputs_are_credited_to_their_columns(tmp_path):
    rng, rows = np.random.default_rng(0), planted(6000)
    rows = rows.assign(user=rng.integers(50, size=6000), when=1_780_272_000 + 300 * np.arange(6000))
    rows = rows.assign(tags=rows.junk + " " + rows.left, row=rows.index, position=rng.integers(3, size=6000))
    cross = {"both": {"kind": "cross", "columns": ["left", "right"]}, "tags": {"kind": "sequence"}}
    counted = {"time": "when", "label_delay": "1m", "counters": [[], "site", ["user", "left"]]}
    job = {
        "user": "user",
        "item": "site",
        "id": "row",
        "position": "position",
        "overrides": cross,
        "epochs": 1,
    }
    run = sg.train(job | counted, model={"name": "din", "dim": 4, "hidden": [8]}, train=rows)
    later = rows[:40].assign(when=rows.when[:40] + 300 * 6000)
    later.to_csv(tmp_path / "later.csv", index=False)
    found = pd.read_csv(io.StringIO(invoke("explain", run.folder, tmp_path / "later.csv").stdout), sep="\t")
    assert set(found) == {"score", "base", *rows} - {"click", "position"} and list(found.row) == list(
        range(40)
    )
    np.testing.assert_allclose(expit(found.iloc[:, 2:].sum(axis=1)), run.predict(later)["click"], atol=1e-5)


def test_the_likeliest_class_is_explained_and_named(tmp_path):
    rows = planted(2000).drop(columns="click")
    run = sg.train(model="lr", train=rows.assign(kind=rows.site), label="kind", loss="softmax", epochs=3)
    found, chances = run.explain(rows[:9]), run.predict(rows[:9])["kind"].max(1)
    np.testing.assert_allclose(expit(found.loc[:, "base":].sum(axis=1)), chances, atol=1e-6)
    assert (found[list(rows)].idxmax(axis=1) == "site").all()
    assert list(found["class"]) == list(sg.Predictor(run).explain(rows[:9])["class"]) == list(rows.site[:9])
    rows[:9].to_csv(tmp_path / "rows.csv", index=False)
    printed = invoke("explain", run.folder / "model", tmp_path / "rows.csv", "--format", "csv").stdout
    assert [line.split("\t")[0] for line in printed.splitlines()] == ["class", *rows.site[:9]]


def test_the_background_holds_no_row_and_no_list():
    ids = [f"v{at % 100}" for at in range(1000)]
    rows = pd.DataFrame({"a": ids, "b": ids, "words": [[each] * 4 for each in ids], "click": [0, 1] * 500})
    artifact = Artifact.open(sg.train(model="lr", train=rows, epochs=1))
    stored = Extras(artifact.data, artifact.arrays).background().rows.columns
    assert (stored["a"] == stored["b"]).mean() < 0.1
    assert all(len({*map(tuple, each)}) > 1 for each in stored["words"].tolist())


def test_a_stored_background_still_gives_what_it_did():
    expected = json.loads((FIXTURES / "background-1/expected.json").read_text())
    found = sg.Predictor(FIXTURES / "background-1/model").explain(expected["rows"])
    np.testing.assert_allclose(found, expected["explained"], atol=1e-5)


def test_pruning_drops_the_noise_and_keeps_the_causes(tmp_path):
    job = {"model": {"name": "deepfm", "dim": 4}, "train": planted(), "valid": planted(4000, 1), "epochs": 3}
    pd.DataFrame({"junk": list("abcd"), "hue": list("xxyy")}).to_csv(tmp_path / "junk.csv", index=False)
    job["join"] = [{"file": tmp_path / "junk.csv", "key": "junk"}]
    run = sg.tune(job, trials=1, prune=True, out=tmp_path)
    pruned = run.tuned.columns
    assert sorted(pruned.dropped) == sorted([*NOISE, "hue"]) and pruned.megabytes[1] < pruned.megabytes[0]
    assert run.valid == pytest.approx(run.evaluate(job["valid"].drop(columns=NOISE)))
    assert sg.tune(job, trials=1, prune=True, out=tmp_path).valid == run.valid
