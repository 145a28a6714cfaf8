"""`rank` against `predict` on the joined rows, and a Predictor in other processes."""

import enum
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import slotgraph as sg
from slotgraph.executor.serving import scorer
from slotgraph.executor.serving.xla_program import DenseFunction
from slotgraph.models import ctr, simnet
from tests.executor.serving.support import randomised, saved
from tests.executor.serving.test_scores import bundled
from tests.slotgraph.jobs.test_jobs import clicks

FEATURES = [
    *({"name": name, "kind": "categorical"} for name in ("user", "item", "town", "colour")),
    {"name": "price", "kind": "numeric", "buckets": 4},
    {"name": "history", "kind": "sequence"},
    {"name": "pair", "kind": "cross", "columns": ["town", "colour"]},
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranking")
    pd.DataFrame({"user": range(9), "town": list("abcabcabc")}).to_csv(folder / "users.csv", index=False)
    pd.DataFrame({"item": range(8), "colour": list("rgbyrgrg")}).to_csv(folder / "items.csv", index=False)
    joins = [{"file": str(folder / f"{key}s.csv"), "key": key} for key in ("user", "item")]
    model = {"name": "deepfm", "dim": 4, "hidden": [4]}
    sg.train(
        model=model,
        train=clicks(),
        label="click",
        features=FEATURES,
        join=joins,
        epochs=2,
        out=folder / "run",
    )
    return folder / "run"


@pytest.fixture(scope="module")
def predictor(run):
    return sg.Predictor(run, batch_sizes=[8])


def assert_ranks(predictor, context, rows, given=None, k=None):
    expected = predictor.predict([{**context, **row} for row in rows])[predictor.output_names[0]].ravel()
    places, scores = predictor.rank(context, rows if given is None else given, k)
    np.testing.assert_allclose(scores, expected[places], atol=1e-5)
    np.testing.assert_allclose(scores, np.sort(expected)[::-1][:k], atol=1e-5)
    return places


def test_keys_fill_in_both_sides_and_crosses_span_them(predictor):
    rows = [{"item": item % 10, "price": item / 20} for item in range(20)]
    for context in ({"user": 4, "history": [1, 2]}, {"user": "new"}, {"User": 1, "other": 3}, {}):
        assert_ranks(predictor, context, rows)
    for given in (pd.DataFrame(rows), pd.DataFrame(rows).to_dict("list")):
        assert len(assert_ranks(predictor, {"user": 4, "history": [3]}, rows, given, k=3)) == 3


def test_a_candidate_may_leave_values_out_or_have_its_own(predictor):
    assert_ranks(
        predictor, {"user": 4, "price": 0.9}, [{"item": 1}, {"item": 2, "price": 0.1}, {"price": None}]
    )
    assert_ranks(predictor, {"user": 4, "item": 1}, [{}, {}])


def test_only_a_columns_own_key_gives_its_value_however_it_is_spelled(predictor):
    def score(*rows):
        return predictor.predict(list(rows))["click"].ravel().tolist()

    price = enum.Enum("Key", {"PRICE": "price"}, type=str).PRICE
    rows = [{"item": 1, key: 0.1} for key in ("price", "Price", price, None)]
    assert score(*rows) == score(*[rows[0]] * 3, {"item": 1}) != score(*[rows[0]] * 4)
    for some in (rows, rows[2:3], [rows[1], {"item": 1, "PRICE": 0.9}]):
        assert_ranks(predictor, {"user": 4}, some)


def test_among_equals_the_first_wins(predictor):
    places, _ = predictor.rank({"user": 4, "history": [1]}, [{"item": 2}, {"item": 1}] * 3, k=99)
    assert places.tolist() == [1, 3, 5, 0, 2, 4]
    assert [len(each) for each in predictor.rank({"user": 4}, [])] == [0, 0]


@pytest.mark.parametrize("name", [*ctr.MODELS, *simnet.MODELS])
def test_every_model_ranks_with_any_of_its_feeds_shared(name, program, tmp_path):
    scores, feed = bundled(name)
    feeds = [each.name for each in saved(program, scores, randomised(), tmp_path / "model")]
    predictor, rng = sg.Predictor(tmp_path / "model"), np.random.default_rng(0)
    rows = [{slot: feed[slot][at] for slot in feeds} for at in rng.integers(11, size=200)]
    for _ in range(8):
        shared = {slot for slot in feeds if rng.random() < 0.5}
        shared = shared | {"values"} if "history" in shared and "values" in feeds else shared - {"values"}
        context = {slot: rows[rng.integers(200)][slot] for slot in shared - {"values"}}
        context |= {"values": rng.random(len(context["history"])).tolist()} if "values" in shared else {}
        assert_ranks(predictor, context, [{key: row[key] for key in row.keys() - shared} for row in rows])


@pytest.mark.parametrize(
    ("context", "candidates", "options", "message"),
    [
        ({"usr": 4}, [{"item": 1}], {}, "no column 'user'.*did you mean 'usr'"),
        ({"user": 4, "price": "dear"}, [{"item": 1}], {}, "the context.*'dear'"),
        ({"user": 4}, [{"item": 1}, {"item": 2, "price": "dear"}], {}, "row 1.*'dear'"),
        ({"user": "\ud800"}, [{"item": 1}], {}, "the context: column 'user'.*not Unicode"),
        ({"user": 4}, [{"item": 1}, {"item": ["\ud800", 2]}], {}, "row 1.*'item'.*not Unicode"),
        ([4], [{"item": 1}], {}, "the context is a dict"),
        ({"user": 4}, [1, 2], {}, "rows are a list of dicts"),
        ({"user": 4}, {"item": 1}, {}, "'item' is not a list"),
        ({"user": 4}, [{"item": 1}], {"k": 0}, "k must be a whole number"),
        ({"user": 4}, [{"item": 1}], {"output": "clik"}, "did you mean 'click'"),
    ],
)
def test_a_bad_request_is_named(predictor, context, candidates, options, message):
    with pytest.raises(sg.DataError, match=message):
        predictor.rank(context, candidates, **options)


def test_a_model_without_features_ranks_its_feeds_and_follows_a_delta(engine, program, tmp_path, monkeypatch):
    scores, feed = bundled("din")
    executor = randomised()
    feeds = saved(program, scores, executor, tmp_path / "model")
    predictor = sg.Predictor(tmp_path / "model", batch_sizes=[4])
    context = {"history": [1, 2, 6], "values": [0.5, 1, 2], "x": [0.1, 0.2]}
    rows = [{"item": item} for item in feed["item"].tolist()]
    assert_ranks(predictor, context, rows)
    with pytest.raises(sg.DataError, match="neither the context nor the candidates have 'x'"):
        predictor.rank({"history": [1], "values": [1]}, rows)
    sg.save_inference_model(tmp_path / "delta", feeds, scores, randomised(1), base=tmp_path / "model")
    monkeypatch.delattr(DenseFunction, "_compile")
    predictor.update(tmp_path / "delta")
    assert_ranks(predictor, context, rows)
    monkeypatch.undo()
    copied = pickle.loads(pickle.dumps(predictor))
    np.testing.assert_allclose(*(each.run(feed)[scores[0].name] for each in (copied, predictor)), atol=1e-6)


@pytest.mark.filterwarnings("ignore:os.fork")
def test_a_pickle_scores_in_worker_processes(predictor):
    rows = clicks(20).to_dict("records")
    for method in ("spawn", "fork"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            found = pool.apply_async(predictor.predict, [rows]).get(120)
        np.testing.assert_allclose(found["click"], predictor.predict(rows)["click"], atol=1e-6)


@pytest.mark.filterwarnings("ignore:os.fork")
def test_a_fork_that_would_hang_in_xla_is_refused(run, monkeypatch):
    monkeypatch.setattr(scorer, "has_accelerator", lambda: True)
    predictor = sg.Predictor(run, batch_sizes=[1])

    def score():
        with pytest.raises(sg.ProgramError, match="spawn"):
            predictor.predict([{"item": 1}])

    (child := multiprocessing.get_context("fork").Process(target=score, daemon=True)).start()
    child.join(60)
    assert child.exitcode == 0


def test_scoring_imports_no_jax(run):
    script = """
import sys, slotgraph as sg
predictor = sg.Predictor(sys.argv[1])
predictor.predict([{"item": 1}]), predictor.rank({"user": 1}, [{"item": 1}])
import slotgraph.server.worker
assert "jax" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, run], check=True, env=os.environ | {"JAX_PLATFORMS": "cpu"})


def test_a_pickle_refuses_another_model(run, program, tmp_path):
    shutil.copytree(run / "model", tmp_path / "model")
    pickled = pickle.dumps(sg.Predictor(tmp_path / "model", batch_sizes=[8]))
    saved(program, bundled("lr")[0], randomised(), tmp_path / "model")
    with pytest.raises(sg.StorageError, match="is now the model"):
        pickle.loads(pickled)
