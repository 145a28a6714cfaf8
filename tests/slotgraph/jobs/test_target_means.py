"""Target means, against pandas."""

import numpy as np
import pandas as pd
import pytest

import slotgraph as sg
from slotgraph.graph.ops.lookups import crossed
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.features import target_means
from slotgraph.jobs.run.program import training_program
from slotgraph.jobs.settings.optimizers import Pace
from tests.executor.serving.support import onnx_model
from tests.slotgraph.jobs.support import planned, profiled
from tests.slotgraph.jobs.test_defaults import resolved

MEANS = ["ad", ["user", "ad"]]
LIKES = np.random.default_rng(9).normal(0, 2, (40, 12))


def clicks(size, seed=0):
    """Only the pair of user and ad matters."""
    rng = np.random.default_rng(seed)
    user, ad, noise = (rng.integers(count, size=size) for count in (40, 12, 30))
    rows = pd.DataFrame({"user": user, "ad": ad, "noise": noise}).astype(str).radd("v")
    return rows.assign(label=(rng.logistic(size=size) < LIKES[user, ad]) * 1)


def expected(counted, rows, columns, *, left_out=False):
    weights = counted.get("w", counted.label * 0 + 1)
    centre = np.average(counted.label, weights=weights)
    deviation = np.average((counted.label - centre) ** 2, weights=weights) ** 0.5
    own = counted[columns].assign(sum=weights * (counted.label - centre) / deviation, count=weights)
    totals = rows[columns].join(own.groupby(columns).sum(), on=columns)[["sum", "count"]].fillna(0)
    totals -= own[["sum", "count"]] if left_out else 0
    prior = 2 / deviation**2 if counted.label.nunique() == 2 else 10
    means, errors = (2 * each / (totals["count"] + prior) for each in (totals["sum"], totals["count"] ** 0.5))
    return (means, errors) if left_out else means


def showing(inputs):
    """A model whose further scores are its means."""
    (means,) = inputs.dense
    outputs = sg.models.head(sg.nn.fc(means, 1), inputs)
    return sg.models.Outputs(outputs.scores | {"ad": means[:, :1], "pair": means[:, 1:]}, outputs.loss)


def assert_counted(folder, counted, fresh):
    scores = sg.Predictor(folder, batch_sizes=[64]).predict(fresh)
    for name, columns in (("ad", ["ad"]), ("pair", ["user", "ad"])):
        np.testing.assert_allclose(scores[name].ravel(), expected(counted, fresh, columns), atol=1e-5)


def test_the_rows_of_combinations_never_change():
    assert crossed([np.array([0, 1, 70_000]), np.array([5, 2, 3])], 18).tolist() == [5, 162015, 36275]


@pytest.mark.parametrize("kind", ["binary", "number"])
def test_training_leaves_each_example_out_of_its_own_means(kind, tmp_path):
    rows = clicks(500).assign(w=np.arange(500) % 4 / 2)
    rows["label"] = rows.label * (1 if kind == "binary" else np.arange(500) % 7)
    rows.to_csv(tmp_path / "rows.csv", index=False)
    job = {"model": showing, "train": tmp_path / "rows.csv", "target_means": MEANS, "weight": "w"}
    plan, task, profile = planned(job | {"label": {"name": "label", "kind": kind}})
    program = training_program(plan, task, features := profile.features, {}, Pace(1))
    executor = sg.Executor(scope=(scope := sg.Scope()))
    executor.run(program.startup)
    whole = profile.rows.head(len(rows))
    target_means.count(plan, features, scope, (whole.slice(at, at + 64) for at in range(0, len(rows), 64)))
    feed, fetches = features.transform(rows), [each.variable for each in program.signature.scores[1:]]
    training, after = (
        executor.run(each, feed, fetches) for each in (program.main, program.main.clone(for_test=True))
    )
    for noisy, found, columns in zip(training, after, (["ad"], ["user", "ad"]), strict=True):
        np.testing.assert_allclose(found.ravel(), expected(rows, rows, columns), atol=1e-5)
        means, errors = expected(rows, rows, columns, left_out=True)
        noise = noisy.ravel() - means
        assert (abs(noise) <= 3**0.5 * errors + 1e-3).all()
        assert 0.9 < (noise / errors)[errors > 0].std() < 1.1


def test_a_long_run_cannot_read_labels_from_their_means(tmp_path):
    rows = clicks(3000)[["ad"]].assign(label=np.random.default_rng(5).integers(2, size=3000))
    run = sg.train(model="deepfm", train=rows, target_means=["ad"], epochs=30, out=tmp_path)
    assert run.epochs[-1]["train"]["loss"] > np.log(2) - 0.02


def test_a_model_holds_the_means_of_all_its_training_rows_once(tmp_path):
    """Each day has the same share of clicks, so that sums about either day's mean are those about both."""
    monday, tuesday = (clicks(900, day).groupby("label").head(300).reset_index(drop=True) for day in (0, 1))
    fresh, job = clicks(50, 2), {"model": showing, "target_means": MEANS}
    sg.train(job, train=monday, out=tmp_path / "monday")
    assert_counted(tmp_path / "monday", monday, fresh)

    del job["target_means"]
    sg.train(job, train=tuesday, init_from=tmp_path / "monday", out=tmp_path / "tuesday")
    assert_counted(tmp_path / "tuesday", pd.concat([monday, tuesday]), fresh)
    for number, earlier in enumerate(("monday", "monday/model", "tuesday/model")):
        sg.train(job, train=monday, init_from=tmp_path / earlier, out=(out := tmp_path / f"again{number}"))
        assert_counted(out, monday, fresh)

    sg.train(
        job, target_means=MEANS, train=monday, valid=tuesday, refit=True, epochs=1, out=tmp_path / "both"
    )
    sg.train(job, train=tuesday, init_from=tmp_path / "both/model", out=tmp_path / "after")
    assert_counted(tmp_path / "after", tuesday, fresh)

    bought = tuesday.rename(columns={"label": "bought"})
    sg.train(job, train=bought, label="bought", init_from=tmp_path / "monday", out=tmp_path / "bought")
    assert_counted(tmp_path / "bought", tuesday, fresh)

    for epochs, day in enumerate((monday, tuesday), 1):
        sg.train(job, target_means=MEANS, train=day, epochs=epochs, out=tmp_path / "changed")
    assert_counted(tmp_path / "changed", tuesday, fresh)

    sg.train(job, target_means=MEANS, train=monday, valid_fraction=0.5, epochs=1, out=tmp_path / "split")
    assert_counted(tmp_path / "split", monday[:300], fresh)


def test_the_pair_that_matters_is_found_and_served(tmp_path, monkeypatch):
    rows, fresh = clicks(6000), clicks(2000, 1)
    job = {"model": "lr", "train": rows, "epochs": 4}
    run = sg.train(job, target_means="auto", out=tmp_path / "run")
    pairs = [each["features"] for each in resolved(run.folder)["target_means"] if isinstance(each, dict)]
    assert pairs[0] == ["user", "ad"]
    assert (
        run.evaluate(fresh)["auc"] > 0.8 > 0.7 > sg.train(job, out=tmp_path / "plain").evaluate(fresh)["auc"]
    )
    assert sg.train(job, target_means="auto", out=run.folder).epochs == run.epochs

    fresh = fresh[:9].drop(columns="label").assign(user="v3")
    scores = run.predict(fresh)["label"]
    session = onnx_model(run.folder / "model", tmp_path / "model.onnx")
    for native in ("1", "0"):
        monkeypatch.setenv("SLOTGRAPH_NATIVE", native)
        predictor = sg.Predictor(run.folder, batch_sizes=[4])
        order, ranked = predictor.rank({"user": "v3"}, fresh.drop(columns="user"))
        for found in (predictor.predict(fresh)["label"], ranked[np.argsort(order)]):
            np.testing.assert_allclose(found.ravel(), scores, atol=1e-6)
    np.testing.assert_allclose(
        *(each.ravel() for each in (*session(predictor.encode(fresh)).values(), scores)), atol=1e-6
    )


def test_the_native_core_and_the_reference_choose_alike(tmp_path, monkeypatch):
    rows, chosen = clicks(3000).assign(other=lambda rows: rows.user.str[:2]), []
    rows.to_csv(tmp_path / "rows.csv", index=False)
    for native in ("1", "0"):
        monkeypatch.setenv("SLOTGRAPH_NATIVE", native)
        chosen.append(profiled({"model": "lr", "train": tmp_path / "rows.csv"}).target_means)
    assert chosen[0] == chosen[1] != []


def test_a_log_whose_users_come_and_go_gets_no_means(tmp_path):
    rows = clicks(3000)
    for name, ordered in (("mixed", rows), ("sessions", rows.sort_values("user"))):
        ordered.to_csv(tmp_path / name, index=False)
        job = {"model": "lr", "train": tmp_path / name, "format": "csv"}
        assert bool(profiled(job).target_means) == (name == "mixed")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target_means": ["usr"]}, "'usr' is no feature of one id.*'user'"),
        ({"target_means": ["ad", "ad"]}, "listed once"),
        ({"target_means": [{"features": "ad", "bits": 4}]}, "no effect on one feature"),
        ({"target_means": [{"features": ["ad", "user"], "bits": 40}]}, "24"),
        ({"target_means": ["ad"], "label": {"name": "noise", "kind": "class"}}, "needs a first label"),
        ({"target_means": "auto", "model": "knrm"}, "for a click model"),
        ({"target_means": "auto", "train": "-"}, "read once"),
    ],
)
def test_what_cannot_be_counted_is_refused(settings, message, tmp_path):
    with pytest.raises(JobError, match=message):
        sg.train({"model": "lr", "train": clicks(50), "out": tmp_path} | settings)
