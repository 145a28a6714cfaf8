import itertools

import numpy as np
import pytest
from scipy.special import expit, softmax

import slotgraph as sg
from slotgraph.executor.feed.columns import Block
from slotgraph.executor.feed.pairs import draw_pairs
from slotgraph.models import ctr, simnet
from slotgraph.models.inputs import Field, Inputs
from tests.support import dataset_of, random_lists, started


def single(name, rows):
    return Field(sg.data(name, [-1, 1], "int64"), rows, name)


@pytest.mark.parametrize(("name", "low", "high"), [("lr", 0.45, 0.55), ("fm", 0.98, 1), ("deepfm", 0.98, 1)])
def test_a_pure_interaction_needs_factors(name, low, high, program):
    """The click is the parity of two ids, so that neither says anything alone."""
    rng = np.random.default_rng(0)
    a, b, noise = rng.integers(20, size=(3, 24_000))
    columns = {"a": a, "b": b, "noise": noise, "click": (a + b) % 2}
    inputs = Inputs([single(field, 20) for field in ("a", "b", "noise")], [], sg.data("click", [-1, 1]))
    outputs = ctr.MODELS[name](inputs)
    sg.metrics.auc(outputs.score, inputs.label)
    sg.optimizer.Adagrad(0.05).minimize(outputs.loss)
    executor = started()
    executor.train_from_dataset(
        program, dataset_of({key: column[:20_000] for key, column in columns.items()}, 128)
    )
    held_out = dataset_of({key: column[20_000:] for key, column in columns.items()}, 1000)
    assert low <= executor.infer_from_dataset(program, held_out)["auc"] <= high


def scores_and_weights(program, outputs, feed):
    executor, rng = started(), np.random.default_rng(1)
    weights = {each.name: rng.normal(0, 0.3, each.shape) for each in program.all_parameters()}
    for name, value in weights.items():
        sg.global_scope().set(name, value)
    return executor.run(feed=feed, fetch_list=outputs.score)[0].ravel(), weights


def dense_layer(weights, name, x):
    return x @ weights[f"{name}.w"] + weights.get(f"{name}.b", 0)


@pytest.mark.parametrize("name", ctr.MODELS)
def test_click_models_follow_their_equations(name, program):
    rng = np.random.default_rng(0)
    tags = sg.data("tags", [-1, 1], "int64", lod_level=1)
    fields = [
        single("user", 5),
        Field(tags, 7, "tags", sg.data("values", [-1, 1], lod_level=1, aligned_with=tags)),
    ]
    options = {"lr": {}, "fm": {"dim": 3}}.get(name, {"dim": 3, "hidden": [4]})
    outputs = ctr.MODELS[name](Inputs(fields, [sg.data("x", [-1, 2])], sg.data("click", [-1, 1])), **options)
    feed = {"user": rng.integers(5, size=9), "tags": random_lists(rng, 9, 7), "x": rng.normal(size=(9, 2))}
    feed["values"] = [rng.normal(size=len(row)) for row in feed["tags"]]
    scores, w = scores_and_weights(program, outputs, feed)
    for score, user, tags, x, values in zip(scores, *feed.values(), strict=True):
        linear = (
            w["linear.user"][user, 0] + values @ w["linear.tags"][tags, 0] + x @ w["linear_dense.w"][:, 0]
        )
        if name == "wide-deep":
            pooled = np.append(w["deep.user"][user] + values @ w["deep.tags"][tags], x)
            deep = dense_layer(w, "fc_1", dense_layer(w, "fc_0", pooled).clip(0)).clip(0)
            assert score == pytest.approx(
                softmax(dense_layer(w, "fc_2", np.append(deep, linear)))[1], abs=1e-5
            )
            continue
        logit = w["bias"][0] + linear
        if name != "lr":
            vectors = [
                w["factors.user"][user],
                *(w["factors.tags"][tags] * values[:, None]),
                *(w["factors_dense"] * x[:, None]),
            ]
            logit += sum(first @ second for first, second in itertools.combinations(vectors, 2))
        if name == "deepfm":
            joined = np.concatenate([w["factors.user"][user], values @ w["factors.tags"][tags], x])
            logit += dense_layer(w, "fc_1", dense_layer(w, "fc_0", joined).clip(0))[0]
        assert score == pytest.approx(expit(logit), abs=1e-5)


@pytest.mark.parametrize("shared", [True, False])
def test_bow_follows_its_equations(shared, program):
    rng = np.random.default_rng(0)
    fields = [Field(sg.data(name, [-1, 1], "int64", lod_level=1), 9, "words") for name in ("query", "title")]
    outputs = simnet.bow(Inputs(fields, [], sg.data("label", [-1, 1])), dim=4, hidden=3, shared_tower=shared)
    feed = {name: random_lists(rng, 6, 9) for name in ("query", "title", "title_negative")}
    scores, w = scores_and_weights(program, outputs, feed)

    def encode(name, tower):
        bags = np.array([w["embedding.words"][words].sum(0) for words in feed[name]])
        vectors = dense_layer(w, "tower" if shared else tower, bags / (1 + abs(bags)))
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    better, worse = (
        (encode("query", "query_tower") * encode(name, "title_tower")).sum(1) for name in list(feed)[1:]
    )
    np.testing.assert_allclose(scores, better, atol=1e-5)
    assert sg.Executor().run(feed=feed, fetch_list=outputs.loss)[0] == pytest.approx(
        (0.1 - better + worse).clip(0).mean(), abs=1e-5
    )


@pytest.mark.parametrize("seed", range(10))
def test_pairs_come_from_one_group_and_use_every_candidate(seed):
    rng = np.random.default_rng(seed)
    group, label = rng.integers(12, size=60), rng.random(60) < 0.3
    block = Block({"row": np.arange(60), "group": group, "label": label}, 60)
    pairs = draw_pairs(block, "label", "group", {"row": "other"}, seed).columns
    better, worse = pairs["row"], pairs["other"]
    assert label[better].all() and not label[worse].any()
    assert (group[better] == group[worse]).all()
    mixed = set(group[label]) & set(group[~label])
    assert {*better, *worse} == {row for row in range(60) if group[row] in mixed}
