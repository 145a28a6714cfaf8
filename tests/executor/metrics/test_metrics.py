import itertools

import numpy as np
import pytest
from sklearn import metrics

import slotgraph as sg
from slotgraph.executor.metrics.histograms import Auc
from slotgraph.executor.metrics.ranking import MeanAveragePrecision
from slotgraph.executor.metrics.registry import ACCUMULATORS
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
    for name in ("normalized_entropy", "user_auc", "pair_ratio"):
        assert np.isnan(streamed(ACCUMULATORS[name](), 1, score=[0.1], value=[2.3], label=[1], group=[1]))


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


def reciprocal_rank(label, score):
    return 1 / (1 + np.argmax(label[np.argsort(-score)] > 0))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    ("name", "untied"),
    [
        ("map", lambda label, score: metrics.average_precision_score(label > 0, score)),
        ("mrr", reciprocal_rank),
    ],
)
def test_ties_get_the_average_over_all_their_orders(name, untied, seed):
    rng = np.random.default_rng(seed)
    score, label = rng.integers(2, size=(2, 4)) * 1.0, np.hstack([[[1], [2]], rng.integers(2, size=(2, 3))])
    each = [
        untied(labels, scores + np.array(order) / 10)
        for labels, scores in zip(label, score, strict=True)
        for order in itertools.permutations(range(4))
    ]
    found = streamed(
        ACCUMULATORS[name](), 2, score=score.ravel(), label=label.ravel(), group=[0] * 4 + [1] * 4
    )
    assert found == pytest.approx(np.mean(each))


def bucket_error(score, label, weight):
    """One step for each of the million buckets."""
    shown, clicked = (
        np.bincount((score * 1e6).astype(int), each).tolist() for each in (weight, weight * label)
    )
    first, errors, window = -1, [], None
    for bucket, (shows, clicks) in enumerate(zip(shown, clicked, strict=True)):
        if window is None or bucket - first > 10_000:
            first, window = bucket, (0, 0, 0)
        n, predicted, actual = window = (
            window[0] + shows,
            window[1] + shows * bucket / 1e6,
            window[2] + clicks,
        )
        if predicted and ((1 - predicted / n) / predicted) ** 0.5 < 0.05:
            errors.append((abs(actual / predicted - 1), n))
            window = None
    return np.average([error for error, _ in errors], weights=[n for _, n in errors])


def test_bucket_error_follows_its_definition():
    rng = np.random.default_rng(0)
    score, weight = np.append(rng.beta(2, 40, 5000), rng.uniform(0.3, 0.31, 500)), rng.integers(1, 60, 5500)
    label = rng.random(5500) < score * 1.2
    found = streamed(ACCUMULATORS["bucket_error"](), score=score, label=label, weight=weight)
    assert found == pytest.approx(bucket_error(score, label, weight))
    assert np.isnan(streamed(ACCUMULATORS["bucket_error"](), 1, score=score[:9], label=label[:9]))


def test_every_metric_with_weights_and_a_mask():
    rng, size = np.random.default_rng(0), 400
    p, w = rng.integers(1, 20, size) / 20 - 0.01, rng.random(size)
    y, grade, g = (rng.random(size) < p) * 1, rng.integers(6, size=size), rng.integers(12, size=size)
    y[g == 0] = grade[g == 0] = 0
    known = rng.random(size) < 0.8
    feed = {"p": np.where(known, p, np.nan), "y": np.where(known, y, -1), "grade": np.where(known, grade, -1)}
    feed |= {"w": w, "known": known, "g": g}
    v = {name: sg.data(name, [-1, 1], "float32" if name in "pw" else "int64") for name in feed}
    p, w, y, grade, g = (column[known] for column in (p, w, y, grade, g))

    def over_groups(metric, weight=np.mean):
        rows = [g == group for group in range(1, 12)]
        return np.average([metric(own) for own in rows], weights=[weight(w[own]) for own in rows])

    def own_auc(own):
        return metrics.roc_auc_score(y[own], p[own], sample_weight=w[own])

    pairs = np.outer(w, w) * (g[:, None] == g) * (grade[:, None] > grade)
    order = (np.sign(p[:, None] - p) + 1) / 2
    loss, binary, graded = metrics.log_loss(y, p, sample_weight=w), (v["p"], v["y"]), (v["p"], v["grade"])
    m, both = sg.metrics, {"weight": v["w"], "mask": v["known"]}
    expected = {
        m.auc(sg.concat([1.0 - v["p"], v["p"]]), v["y"], **both): metrics.roc_auc_score(
            y, p, sample_weight=w
        ),
        m.log_loss(*binary, **both): loss,
        m.normalized_entropy(*binary, **both): loss
        / metrics.log_loss(y, p * 0 + w @ y / w.sum(), sample_weight=w),
        m.accuracy(*binary, **both): metrics.accuracy_score(y, p > 0.5, sample_weight=w),
        m.copc(*binary, **both): w @ y / (w @ p),
        m.mae(*graded, **both): metrics.mean_absolute_error(grade, p, sample_weight=w),
        m.rmse(*graded, **both): metrics.root_mean_squared_error(grade, p, sample_weight=w),
        m.mean(v["p"], **both): np.average(p, weights=w),
        m.count(v["p"], mask=v["known"]): known.sum(),
        m.user_auc(*binary, v["g"], **both): over_groups(own_auc, np.sum),
        m.user_auc(*binary, v["g"], by_impressions=False, **both): over_groups(own_auc, lambda weights: 1),
        m.ndcg(*graded, v["g"], **both): over_groups(lambda own: metrics.ndcg_score([grade[own]], [p[own]])),
        m.ndcg(*graded, v["g"], k=3, **both): over_groups(
            lambda own: metrics.ndcg_score([grade[own]], [p[own]], k=3)
        ),
        m.pair_ratio(*graded, v["g"], **both): (pairs * order).sum() / (pairs * (1 - order)).sum(),
    }
    executor = started()
    for half in (slice(200), slice(200, None)):
        found = executor.run(
            feed={name: column[half] for name, column in feed.items()}, fetch_list=list(expected)
        )
    for (metric, value), ours in zip(expected.items(), found, strict=True):
        assert ours == pytest.approx(value, rel=1e-5), metric.name
    with pytest.raises(sg.ProgramError, match="no option 'weights'; did you mean 'weight'"):
        m.auc(*binary, weights=v["w"])


def examples(size):
    rng = np.random.default_rng(0)
    score = (0.5 + rng.random(size) / 50).astype(np.float32)
    columns = {
        "score": score,
        "value": score,
        "label": rng.random(size) < score,
        "weight": rng.random(size) * 9,
    }
    return columns | {"group": rng.integers(30, size=size)}


@pytest.mark.parametrize("name", ACCUMULATORS)
def test_merging_parts_gives_the_whole(name, monkeypatch):
    monkeypatch.setattr(Auc, "MOST_BUCKETS", 500)
    columns, merged = examples(2000), ACCUMULATORS[name]()
    for rows in (slice(0), slice(100), slice(100, 1500), slice(1500, None)):
        part = ACCUMULATORS[name]()
        part.add({role: column[rows] for role, column in columns.items()})
        merged.merge(ACCUMULATORS[name](part.totals()))
    assert merged.value() == pytest.approx(streamed(ACCUMULATORS[name](), 1, **columns), rel=1e-12)


@pytest.mark.parametrize("name", ["mean", "root_mean", "copc", "normalized_entropy", "auc", "count"])
def test_one_more_example_still_counts_after_a_billion(name):
    columns = examples(1000) | {"weight": np.ones(1000)}
    doubled, extra = ACCUMULATORS[name](), {role: column[:1] for role, column in columns.items()}
    doubled.add(columns)
    for _ in range(20):
        doubled.merge(doubled)
    before = doubled.value()
    doubled.add(extra)
    weighted = columns | {"weight": 2.0**20 + (np.arange(1000) == 0)}
    expected = streamed(ACCUMULATORS[name](), 1, **weighted)
    assert doubled.value() == pytest.approx(expected, rel=1e-14, abs=0) != before
