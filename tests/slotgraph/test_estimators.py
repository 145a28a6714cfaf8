"""sg.Classifier and sg.Regressor among scikit-learn's tools."""

import os
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.base import clone
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator, estimator_checks_generator

import slotgraph as sg

RNG = np.random.default_rng(0)
X = RNG.normal(size=(600, 3))
QUICK = {"epochs": 3, "settings": {"optimizer": {"learning_rate": 0.3}}}


def test_a_classifier_takes_a_frame_of_raw_columns_and_pickles(tmp_path):
    kind = np.sort(RNG.integers(3, size=600))
    frame = pd.DataFrame(
        {"label": np.array(["a", "b", None])[kind], "weight": X[:, 0]}, index=np.arange(600)[::-1]
    )
    y, fitted = np.array(["x", "y", "z"])[kind], sg.Classifier("lr", **QUICK)
    chances = fitted.fit(frame, y, sample_weight=np.ones(600)).predict_proba(frame)
    assert fitted.classes_.tolist() == ["x", "y", "z"] and fitted.score(frame, y) == 1
    np.testing.assert_allclose(chances.sum(1), 1)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fitted)).predict_proba(frame), chances)
    fitted.save(tmp_path / "model")
    (served,) = sg.Predictor(tmp_path / "model", batch_sizes=[1024]).predict(frame).values()
    np.testing.assert_allclose(served, chances, atol=1e-6)
    assert not hasattr(clone(fitted), "classes_")
    with pytest.raises(ValueError, match="feature names should match"):
        fitted.predict(frame[["weight", "label"]])


def test_a_regressor_in_a_pipeline_is_cross_validated_by_other_processes():
    pipeline = make_pipeline(StandardScaler(), sg.Regressor("lr", **QUICK))
    assert cross_val_score(pipeline, X, 100 + 30 * X[:, 0] - 20 * X[:, 1], cv=2, n_jobs=2).min() > 0.9


def test_fitting_again_forgets_the_earlier_model():
    classifier, y = sg.Classifier("lr", **QUICK), X[:, 0] > 0
    assert classifier.fit(X, y).score(X, y) > 0.9 and classifier.fit(X, ~y).score(X, y) < 0.1
    with pytest.raises(ValueError, match="cannot hold 'out'"):
        classifier.set_params(settings={"out": "run"}).fit(X, y)


@pytest.mark.parametrize("kind", [sg.Classifier, sg.Regressor])
def test_scikit_learns_checks_of_the_interface(kind):
    quick = (
        "cloneable",
        "repr",
        "unfitted",
        "params",
        "tags",
        "init",
        "order_mixin",
        "empty",
        "y_none",
        "complex",
        "fit1d",
    )
    checks = [
        each
        for each in estimator_checks_generator(kind("lr"))
        if any(word in each[1].func.__name__ for word in quick)
    ]
    checks = [each for each in checks if "overwrite" not in each[1].func.__name__]
    assert len(checks) > 8
    for estimator, check in checks:
        check(estimator)


def test_columns_of_dicts_and_maps_are_features():
    city, liked = RNG.integers(2, size=(2, 600))
    users = [{"home": {"city": "ab"[each]}, "age": 3} for each in city]
    tags = pa.array([[("x", 2.0 * each - 1)] for each in liked], pa.map_(pa.string(), pa.float64()))
    frame = pd.DataFrame({"user": users, "tags": pd.arrays.ArrowExtensionArray(tags), "noise": X[:, 0]})
    fitted = sg.Classifier("lr", **QUICK).fit(frame, city & liked)
    assert fitted.score(frame, city & liked) == 1
    manifest = fitted.model_files_["manifest.json"].decode()
    assert '"weights": "tags_value"' in manifest
    # Rows that are scored alone may lack some of the keys, or all of them.
    few = frame[:4].assign(user=[{"age": 3}, {}, None, users[0]])
    alone = [fitted.predict_proba(few[at : at + 1])[0] for at in range(4)]
    np.testing.assert_allclose(alone, fitted.predict_proba(few), atol=1e-6)


def test_a_frame_without_names_keeps_each_columns_type():
    kind = RNG.integers(2, size=600)
    frame = pd.DataFrame({0: 2**60 + kind, 1: X[:, 0]})
    assert sg.Classifier("lr", **QUICK).fit(frame, kind).score(frame, kind) == 1


@pytest.mark.skipif(not os.environ.get("SLOTGRAPH_TEST_ALL_CHECKS"), reason="see make estimator-checks")
@pytest.mark.parametrize("kind", [sg.Classifier, sg.Regressor])
def test_all_of_scikit_learns_checks(kind):
    cannot_apply = {"check_sample_weight_equivalence_on_dense_data": "a repeated row takes another step"}
    results = check_estimator(kind("lr"), expected_failed_checks=cannot_apply, on_fail=None)
    assert results and [each for each in results if each["status"] == "failed"] == []
