import itertools

import numpy as np
import pytest
from sklearn import metrics

import slotgraph as sg
from slotgraph.executor.metrics import Auc, MeanAveragePrecision
from tests.support import started


def streamed(accumulator, pieces=7, **columns):
    for parts in zip(
        *(np.array_split(np.asarray(column), pieces) for column in columns.values()), strict=True
    ):
        accumulator.add(dict(zip(columns, parts, strict=True)))
        accumulator.value()
    return accumulator.value()


@pytest.mark.parametrize(
    "scale",
    [
        lambda p: p,
        lambda p: p * 1e-6,
        lambda p: 1 - p * 1e-3,
        lambda p: p * 40 - 20,
        lambda p: (p - 0.5).round(1),
    ],
    ids=["plain", "tiny", "near one", "logits", "ties"],
)
@pytest.mark.parametrize("buckets", [Auc.MOST_BUCKETS, 2000])
def test_auc_matches_scikit_learn(scale, buckets, monkeypatch):
    monkeypatch.setattr(Auc, "MOST_BUCKETS", buckets)
    rng = np.random.default_rng(0)
    chance, weight = rng.random(30_000), rng.random(30_000)
    label, score = rng.random(30_000) < chance, scale(chance).astype(np.float32)
    expected = metrics.roc_auc_score(label, score, sample_weight=weight)
    assert streamed(Auc(), score=score, label=label, weight=weight) == pytest.approx(
        expected, abs=1e-4 if buckets == 2000 else 1e-12
    )


def test_undefined_metrics_are_nan():
    assert np.isnan(streamed(Auc(), 1, score=[0.1, 0.2], label=[1, 1]))
    assert np.isnan(streamed(Auc(), 1, score=[0.1, np.nan], label=[1, 0]))
    assert np.isnan(streamed(MeanAveragePrecision(), 1, score=[0.1], label=[0], group=[1]))


def test_map_matches_scikit_learn_with_groups_in_any_order():
    rng = np.random.default_rng(0)
    group = rng.integers(60, size=400).astype(np.uint64) + np.uint64(2**63)
    score, label = rng.random(400), rng.random(400) < 0.2
    each = [
        metrics.average_precision_score(label[group == id], score[group == id])
        for id in np.unique(group[label])
    ]
    assert streamed(MeanAveragePrecision(), score=score, label=label, group=group) == pytest.approx(
        np.mean(each)
    )


@pytest.mark.parametrize("seed", range(10))
def test_map_gives_ties_the_average_over_all_their_orders(seed):
    rng = np.random.default_rng(seed)
    score, label = rng.integers(3, size=5) * 1.0, np.append(1, rng.integers(2, size=4))
    each = [
        metrics.average_precision_score(label, score + np.array(order) / 10)
        for order in itertools.permutations(range(5))
    ]
    assert streamed(MeanAveragePrecision(), 2, score=score, label=label, group=[0] * 5) == pytest.approx(
        np.mean(each)
    )


def test_metric_variables():
    rng = np.random.default_rng(0)
    feed = {"logits": rng.normal(size=(50, 2)), "label": rng.integers(2, size=50), "weight": rng.random(50)}
    chances, label, weight = (
        sg.nn.softmax(sg.data("logits", [-1, 2])),
        sg.data("label", [-1, 1], "int64"),
        sg.data("weight", [-1, 1]),
    )
    fetches = [
        metric(chances, label, weight=weight)
        for metric in (sg.metrics.auc, sg.metrics.log_loss, sg.metrics.accuracy)
    ]
    positive = 1 / (1 + np.exp(feed["logits"][:, 0] - feed["logits"][:, 1]))
    expected = [
        metrics.roc_auc_score(feed["label"], positive, sample_weight=feed["weight"]),
        metrics.log_loss(feed["label"], positive, sample_weight=feed["weight"]),
        metrics.accuracy_score(feed["label"], positive > 0.5, sample_weight=feed["weight"]),
    ]
    np.testing.assert_allclose(started().run(feed=feed, fetch_list=fetches), expected, rtol=1e-5)
