"""The Predictor, ONNX Runtime and the StableHLO against the training program."""

import inspect
import subprocess
import sys

import numpy as np
import pytest

import slotgraph as sg
from slotgraph.executor.export import writing
from slotgraph.graph.builder.state import global_step
from slotgraph.graph.program import apply
from slotgraph.graph.registry import DEFINITIONS
from slotgraph.models import ctr, simnet
from slotgraph.models.inputs import Field, Inputs, Objective
from tests.executor.serving.support import (
    assert_outputs,
    flat_inputs,
    onnx_model,
    randomised,
    run_stablehlo,
    saved,
    trained_answers,
)
from tests.graph import test_ops
from tests.support import random_lists, started, state


def bundled(name):
    """A model's scores, and a feed for it."""
    rng, size = np.random.default_rng(0), 11
    lists = [sg.data(slot, [-1, 1], "int64", lod_level=1) for slot in ("query", "history")]
    feed = {slot: random_lists(rng, size, 7) for slot in ("query", "history", "history_negative")}
    feed |= {"values": [rng.random(len(ids)).tolist() for ids in feed["history"]], "x": rng.random((size, 2))}
    feed |= {slot: rng.integers(rows, size=size) for slot, rows in (("item", 7), ("click", 2), ("buy", 2))}
    tasks = [
        Objective(sg.data(label, [-1, 1]))
        for label in ("click", "buy")[: 1 + (name in ("mmoe", "ple", "esmm"))]
    ]
    if name in simnet.MODELS:
        inputs = Inputs([Field(ids, 7, "words") for ids in lists], [], tasks)
    else:
        history = Field(lists[1], 7, "items", sg.data("values", [-1, 1], lod_level=1, aligned_with=lists[1]))
        inputs = Inputs(
            [Field(sg.data("item", [-1, 1], "int64"), 7, "items"), history], [sg.data("x", [-1, 2])], tasks
        )
    build = (ctr.MODELS | simnet.MODELS)[name]
    small = {
        "dim": 3,
        "hidden": 4 if name in simnet.MODELS else (4,),
        "dropout": 0.5,
        "units": 4,
        "filters": 4,
    }
    outputs = build(
        inputs, **{key: small[key] for key in small if key in inspect.signature(build).parameters}
    )
    sg.optimizer.Adagrad(0.1).minimize(outputs.loss)
    return list(outputs.scores.values()), feed


@pytest.mark.parametrize("name", [*ctr.MODELS, *simnet.MODELS])
def test_every_model_scores_as_it_did_in_training(name, program, tmp_path):
    scores, feed = bundled(name)
    feeds = saved(program, scores, randomised(), tmp_path / "model")
    predictor = sg.Predictor(tmp_path / "model", batch_sizes=[4], items_per_example=2)
    session = onnx_model(tmp_path / "model", tmp_path / "model.onnx")
    no_items = feed | {slot: [[]] * 11 for slot in ("query", "history", "values")}
    for each in (feed, no_items):
        expected = trained_answers(program, each, scores)
        assert_outputs(predictor.run(each), expected)
        assert_outputs(predictor.run(predictor.encode(each)), expected)
        assert_outputs(session(flat_inputs(feeds, each)), expected)


def test_every_op_means_the_same_in_each_form(program, tmp_path):
    inputs = test_ops.Inputs()
    x, big = inputs.x, sg.data("big", [-1, 1], "uint64")
    fetches = [build(inputs) for build, _ in test_ops.CASES.values()]
    fetches += [x // 0.3, x % -0.7, sg.log1p(abs(x) * 1e-4) * 1e4, (inputs.classes - 2) // 3, big % 1000]
    fetches += [big // 2**40, big * 3 + 1 < 2**63 + 9, sg.maximum(big, 2**63) % 10, sg.nn.dropout(x)]
    fetches += sg.nn.lstm(x, 2, inputs.classes, reverse=True)
    fetches.append(sg.nn.embedding(big % 5, [5, 2], padding_idx=1))
    fetches.append(
        sg.nn.multi_head_attention(x, heads=2, lengths=inputs.classes, mask=x[..., 0] > 0, causal=True)
    )
    rows = sg.nn.embedding(sg.constant([4, 1, 0]), [5, 4], padding_idx=0, param_attr="shared")
    best = sg.top_k(sg.matmul(x[:, 0], rows, transpose_y=True), 2)[1]
    fetches += [rows, sg.nn.embedding(best + 1, [5, 4], param_attr="shared")]
    fetches.append(sg.nn.continuous_value_model(abs(x[:, 0]), x[:, 1, :2]))
    sg.nn.continuous_value_model(sg.nn.embedding(big % 5, [5, 3]), x[:, 1, :2])
    pair = apply("cross", inputs.classes, inputs.classes + 40, inputs.classes, bits=5)
    fetches += [
        pair,
        sg.nn.embedding(pair, [32, 2]),
        apply("in_training", apply("noise", x, global_step(program)), x),
    ]
    feed = test_ops.FEED | {"big": np.array([0, 2**32 + 1, 2**63, 2**64 - 1, 77], np.uint64)}
    feeds = saved(program, fetches, randomised(), tmp_path / "model")
    not_served = {"lookup", "layer", "moments", "watch"}  # which only the passes make
    not_served |= {"jax_function", "sample"}  # which ONNX refuses, and which is for training
    assert {kind for kind, each in DEFINITIONS.items() if each.compute} - not_served <= {
        op.kind for op in program.clone(for_test=True).graph.ops + program.graph.ops
    }
    expected, inputs = trained_answers(program, feed, fetches), flat_inputs(feeds, feed)
    for found in (
        sg.Predictor(tmp_path / "model", batch_sizes=[8]).run(feed),
        onnx_model(tmp_path / "model", tmp_path / "model.onnx")(inputs),
        run_stablehlo(tmp_path / "model", inputs),
    ):
        assert_outputs(found, expected, atol=2e-5, rtol=1e-5)
        assert [getattr(found[each.name], "values", found[each.name]).dtype for each in fetches] == [
            each.dtype for each in fetches
        ]


def test_the_stablehlo_runs_without_slotgraph(tmp_path):
    ids, words = sg.data("ids", [-1, 1], "uint64"), sg.data("words", [-1, 1], "int64", lod_level=1)
    vectors = [sg.nn.sparse_embedding(each, 2, param_attr="grown") for each in (ids, ids // 2)]
    pooled = sg.nn.sequence_pool(sg.nn.embedding(words, [5, 2], param_attr="fixed"), "mean")
    score = sg.nn.fc(sg.concat([*vectors, pooled]), 1, name="out")
    executor, scope = randomised(), sg.global_scope()
    rows = {2**64 - 1: [1, 2], 2**32: [3, 4], 0: [5, 6], 2**63 - 1: [7, 8]}
    scope.table("grown").write(list(rows), list(rows.values()))
    sg.save_inference_model(tmp_path / "model", [ids, words], score, executor)
    asked, fixed = [2**64 - 1, 2**33, 0], scope.get("fixed")
    joined = [[*rows.get(id, [0, 0]), *rows.get(id // 2, [0, 0])] for id in asked]
    joined = np.hstack([joined, [fixed[[1, 4]].mean(0), [0, 0], fixed[2]]])
    script = f"""
import json, sys
from pathlib import Path
import jax, numpy as np
{inspect.getsource(run_stablehlo)}
ids = np.array({asked}, np.uint64)[:, None]
words = np.array([[1], [4], [2], [3]])  # the last lies past the offsets
inputs = {{"ids": ids, "words": words, "words@offsets": np.array([0, 2, 2, 3])}}
print(*run_stablehlo("model", inputs)[{score.name!r}].ravel())
assert not any("slotgraph" in name for name in sys.modules if "editable" not in name)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    expected = joined @ scope.get("out.w") + scope.get("out.b")
    np.testing.assert_allclose(np.array(done.stdout.split(), float), expected.ravel(), atol=1e-5)


def test_an_id_outside_its_table_never_reads_another_row(program, tmp_path):
    vectors = sg.nn.embedding(sg.data("ids", [-1, 1], "int64"), [5, 2])
    saved(program, [vectors], randomised(), tmp_path / "model")
    session = onnx_model(tmp_path / "model", tmp_path / "model.onnx")
    for id in (-1, 5, 2**32 + 1):
        inputs = {"ids": np.array([[1], [id]])}
        found = run_stablehlo(tmp_path / "model", inputs)[vectors.name]
        assert np.isnan(found).tolist() == [[False, False], [True, True]]
        with pytest.raises(Exception, match="out of data bounds"):
            session(inputs)


def normalised():
    x = sg.data("x", [-1, 3])
    hidden = sg.nn.batch_norm(sg.nn.fc(x, 4, name="first"), name="norm")
    shared = sg.nn.fc(hidden, 4, bias_attr=False)
    again = sg.nn.batch_norm(sg.nn.batch_norm(shared, name="norm")) + shared
    return sg.nn.fc(again, 1), {"x": np.random.default_rng(0).normal(size=(5, 3))}


def test_batch_norm_is_folded_and_a_warm_start_gets_the_trained_weights(program, tmp_path):
    score, feed = normalised()
    saved(program, [score], randomised(), tmp_path / "model")
    trained = state()
    loaded, _, _ = sg.load_inference_model(tmp_path / "model")
    assert not loaded.graph.of_kind("batch_norm", "state")
    assert [op.kind for op in loaded.graph.ops if op.inputs][:3] == ["matmul", "add", "matmul"]
    found = sg.Predictor(tmp_path / "model", batch_sizes=[5]).run(feed)
    assert_outputs(found, trained_answers(program, feed, [score]))
    started()
    assert not sg.warm_start(program, tmp_path / "model").initialized
    np.testing.assert_equal(state(), trained)


def test_a_model_that_scores_differently_is_not_saved(program, tmp_path, monkeypatch):
    fold = writing.fold_batch_norm

    def wrongly(graph, read):
        return fold(graph, lambda name: read(name) * (1.02 if name == "norm.variance" else 1))

    score, _ = normalised()
    monkeypatch.setattr(writing, "fold_batch_norm", wrongly)
    with pytest.raises(sg.StorageError, match=f"not saved: it gave .* for '{score.name}'"):
        saved(program, [score], randomised(), tmp_path / "model")
    assert not list(tmp_path.iterdir())
