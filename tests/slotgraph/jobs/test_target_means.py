"""Target means, against pandas."""

import numpy as np
import pandas as pd
import pytest

import slotgraph as sg
from slotgraph.executor.data.columns import Block
from slotgraph.executor.data.events.fold import Keys, before_unit, fold_sums
from slotgraph.graph.ops.lookups import crossed
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.features import target_means
from slotgraph.jobs.run.starting import begin, new_trainer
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


def expected(counted, rows, columns, basis=None):
    """The change in log odds that each row's key has among the counted rows. `basis` gave the mean."""
    basis = counted if basis is None else basis
    centre = (basis.label.sum() + 0.5) / (len(basis) + 1)
    prior = (centre * (1 - centre)) ** -0.5
    totals = rows[columns].join(counted.groupby(columns).label.agg(["sum", "count"]), on=columns).fillna(0)
    rates = (totals["sum"] + prior * centre) / (totals["count"] + prior)
    return np.log(rates / (1 - rates) * (1 - centre) / centre)


def showing(inputs):
    """A model whose further scores are its means."""
    (means,) = inputs.dense
    outputs = sg.models.head(sg.nn.fc(means, 1), inputs)
    return sg.models.Outputs(outputs.scores | {"ad": means[:, :1], "pair": means[:, 1:2]}, outputs.loss)


def assert_counted(folder, counted, fresh, basis=None):
    scores = sg.Predictor(folder, batch_sizes=[64]).predict(fresh)
    for name, columns in (("ad", ["ad"]), ("pair", ["user", "ad"])):
        np.testing.assert_allclose(scores[name].ravel(), expected(counted, fresh, columns, basis), atol=1e-3)


def test_the_rows_of_combinations_never_change():
    assert crossed([np.array([0, 1, 70_000]), np.array([5, 2, 3])], 18).tolist() == [5, 162015, 36275]


@pytest.mark.parametrize("seed", range(4))
def test_the_fold_equals_a_plain_loop(seed, kernels):
    rng = np.random.default_rng(seed)
    lists = [rng.integers(6, size=rng.integers(4) if seed % 2 else 1) for _ in range(200)]
    values, weights, is_first = rng.normal(size=200), rng.random(200), rng.random(200) < 0.5
    offsets = np.cumsum([0, *map(len, lists)]) if seed % 2 else np.empty(0, np.int64)
    sums, keys = np.zeros((6, 2)), Keys(np.concatenate(lists), offsets)
    seen = fold_sums(sums, keys, values, weights, before_unit(is_first), 3.0)

    def before(stop, key):
        own = weights[:stop] * [np.sum(each == key) for each in lists[:stop]]
        return own.sum(), own @ values[:stop]

    for at, keys in enumerate(lists):
        start = max([0, *np.flatnonzero(is_first[: at + 1])])
        items = [
            (total / (weight + 3), 1 / (weight + 3)) for weight, total in (before(start, key) for key in keys)
        ]
        np.testing.assert_allclose(seen[at], np.mean(items or [(0, 0)], 0), atol=1e-6)
    np.testing.assert_allclose(sums, [before(200, key) for key in range(6)])


def test_an_example_sees_the_earlier_ones_but_not_its_copies(tmp_path):
    rows = clicks(1500).assign(x=np.arange(1500))
    pd.concat([rows, rows]).to_csv(tmp_path / "rows.csv", index=False)
    job = {"model": showing, "train": tmp_path / "rows.csv", "target_means": ["ad"], "categorical": "x"}
    plan, task, profile = planned(job | {"epochs": 2, "out": tmp_path})
    start = begin(task, plan, profile, new_trainer(plan))
    centre, deviation, prior = start.scope.get(target_means.MOMENTS)
    for epoch in range(2):
        block = Block.concat(
            [each.block.slice(each.start, each.stop) for each in start.examples.round(epoch).batches()]
        )
        seen = pd.DataFrame({name: block.columns[name].ravel() for name in ("ad", "x", "label")})
        assert len(seen) == 3000 and (seen.x[::2].values == seen.x[1::2].values).all()
        own = seen[::2].assign(label=(seen.label - centre) / deviation)
        totals = own.groupby("ad").label
        means = 2 * (totals.cumsum() - own.label) / (2 * totals.cumcount() + prior)
        np.testing.assert_allclose(block.columns[target_means.FEED][:, 0, 0], means.repeat(2), atol=1e-5)


def test_a_long_run_cannot_read_labels_from_their_means(tmp_path):
    rows = clicks(3000)[["ad"]].assign(label=np.random.default_rng(5).integers(2, size=3000))
    run = sg.train(model="deepfm", train=rows, target_means=["ad"], epochs=30, out=tmp_path)
    assert run.epochs[-1]["train"]["loss"] > np.log(2) - 0.02


def test_a_model_holds_the_means_of_all_its_training_rows_once(tmp_path):
    """Each day has the same share of clicks, so that sums about either day's mean are those about both."""
    monday, tuesday = (
        clicks(900, day).groupby("label").head(300).sample(frac=1, random_state=0) for day in (0, 1)
    )
    fresh, job = clicks(50, 2), {"model": showing, "target_means": MEANS, "patience": 1}
    sg.train(job, train=monday, out=tmp_path / "monday")
    assert_counted(tmp_path / "monday", monday, fresh)

    del job["target_means"]
    sg.train(job, train=tuesday, init_from=tmp_path / "monday", out=tmp_path / "tuesday")
    assert_counted(tmp_path / "tuesday", pd.concat([monday, tuesday]), fresh, monday)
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
    run = sg.train(job, out=tmp_path / "run")
    pairs = [each["features"] for each in resolved(run.folder)["target_means"] if isinstance(each, dict)]
    assert pairs[0] == ["user", "ad"]
    assert (
        run.evaluate(fresh)["auc"]
        > 0.8
        > 0.7
        > sg.train(job, target_means=[], out=tmp_path / "plain").evaluate(fresh)["auc"]
    )
    assert sg.train(job, target_means="strong", out=run.folder).epochs == run.epochs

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
        chosen.append(profiled({"model": "lr", "train": tmp_path / "rows.csv"}).target_means())
    assert chosen[0] == chosen[1] != []


def test_combinations_grow_beyond_pairs(tmp_path):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.integers(6, size=(20_000, 5)), columns=list("abcde"))
    logits = rng.normal(size=(6, 6))[rows.a, rows.b] + rng.normal(size=(6, 6, 6))[rows.a, rows.b, rows.c]
    rows.astype(str).radd("v").assign(label=(rng.logistic(size=20_000) < logits) * 1).to_csv(
        tmp_path / "a.csv", index=False
    )
    found = profiled({"model": "lr", "train": tmp_path / "a.csv"}).target_means("strong")
    assert {"a", "b", "c"} in [set(each["features"]) for each in found if isinstance(each, dict)]


def test_a_list_and_its_combinations_have_means_in_every_runtime(tmp_path):
    rows = clicks(3000)
    rows = rows.assign(tags=rows.pop("ad") + " n" + rows.pop("noise"))
    features = [{"name": "user", "kind": "categorical"}, {"name": "tags", "kind": "sequence"}]
    run = sg.train(
        model="lr",
        train=rows[:2500],
        features=features,
        target_means=["tags", ["user", "tags"]],
        out=tmp_path / "run",
    )
    fresh = rows[2500:]
    assert run.evaluate(fresh)["auc"] > 0.7
    predictor, scores = sg.Predictor(run.folder, batch_sizes=[512]), run.predict(fresh)["label"]
    session = onnx_model(run.folder / "model", tmp_path / "model.onnx")
    inputs = sg.Encoder(tmp_path / "model.onnx.features").encode(fresh)
    for found in (predictor.predict(fresh)["label"], *session(inputs).values()):
        np.testing.assert_allclose(found.ravel(), scores, atol=1e-5)
    order, ranked = predictor.rank({"user": "v3"}, fresh[["tags"]])
    np.testing.assert_allclose(
        ranked[np.argsort(order)], run.predict(fresh.assign(user="v3"))["label"], atol=1e-5
    )


def test_a_log_of_events_gets_means_without_its_held_out_events(tmp_path):
    rows = clicks(4000).assign(time=np.arange(4000))
    job = {"model": "lr", "user": "user", "item": "ad", "time": "time", "epochs": 3}
    run = sg.train(job, train=rows, out=tmp_path)
    assert resolved(tmp_path)["target_means"] and run.evaluate(clicks(2000, 1).assign(time=5000))["auc"] > 0.8
    table = sg.load_inference_model(tmp_path / "model")[0].scope
    name = next(each for each in table.names() if each.startswith("target_mean.") and "*" in each)
    assert np.sum(1 / table.get(name)[:, 1] - table.get(target_means.MOMENTS)[2]) == pytest.approx(
        4000 - 40, abs=1
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target_means": ["usr"]}, "'usr' is no feature with ids.*'user'"),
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


def test_rows_that_come_again_in_another_file_are_counted_once(tmp_path):
    """Many rows are equal by chance, and a rare value joins its vocabulary when it comes again."""
    days = [clicks(1000, day).assign(once=[f"o{day}-{row}" for row in range(1000)]) for day in range(4)]
    job = {"model": showing, "target_means": MEANS, "categorical": "once", "epochs": 1}
    first = sg.train(job, train=pd.concat(days[:2]), out=tmp_path / "first")
    sg.train(job, train=pd.concat(days[1:3]), init_from=first.folder / "model", out=tmp_path / "window")
    assert_counted(tmp_path / "window", pd.concat(days[1:3]), days[3])
    sg.train(job, train=days[2], init_from=first.folder, out=tmp_path / "next")
    assert_counted(tmp_path / "next", pd.concat(days[:3]), days[3], pd.concat(days[:2]))
