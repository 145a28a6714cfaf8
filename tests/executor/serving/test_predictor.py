import json
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pyarrow as pa
import pytest

import slotgraph as sg
from slotgraph.executor.serving import scorer
from tests.executor.serving.support import (
    assert_outputs,
    flat_inputs,
    onnx_model,
    randomised,
    run_stablehlo,
    trained_answers,
)
from tests.random_programs import random_program
from tests.support import random_lists, started


@pytest.mark.parametrize("seed", range(6))
def test_random_programs(seed, program, tmp_path, monkeypatch):
    monkeypatch.setenv("SLOTGRAPH_NATIVE", str(min(seed % 3, 1)))
    monkeypatch.setattr(scorer, "has_accelerator", lambda: seed % 3 == 1)
    case, executor = random_program(seed), randomised()
    fetches = [*case.fetches[1:], case.inner]
    sg.save_inference_model(tmp_path / "model", list(case.feed), fetches, executor)
    found = sg.Predictor(tmp_path / "model", batch_sizes=[2], items_per_example=3).run(case.feed)
    assert_outputs(found, trained_answers(program, case.feed, fetches))


def small_model(folder):
    item, words = sg.data("item", [-1, 1], "uint64"), sg.data("words", [-1, 1], "int64", lod_level=1)
    weights = sg.data("weights", [-1, 1], lod_level=1, aligned_with=words)
    vectors = sg.nn.embedding(words, [9, 5], padding_idx=0, param_attr="words.w")
    pooled = [sg.nn.sequence_pool(vectors * weights, "sqrt"), sg.nn.sequence_pool(vectors, "max")]
    joined = sg.concat([sg.nn.embedding(item, [9, 21]), *pooled, sg.data("x", [-1, 2])])
    score = sg.nn.sigmoid(sg.nn.fc(sg.nn.fc(joined, 16, activation="relu"), 1))
    sg.save_inference_model(folder, ["item", "words", "weights", "x"], score, randomised())
    return score


def request(size, longest=4):
    rng = np.random.default_rng(size)
    words = random_lists(rng, size, 9, longest)
    weights = [rng.random(len(each)).tolist() for each in words]
    return {
        "item": rng.integers(9, size=size),
        "words": words,
        "weights": weights,
        "x": rng.random((size, 2)),
    }


def test_any_size_from_many_threads_without_compiling(engine, program, tmp_path, monkeypatch):
    score = small_model(tmp_path / "model")
    predictor = sg.Predictor(tmp_path / "model", batch_sizes=[1, 40], items_per_example=3)
    feeds = [request(size) for size in (0, 1, 2, 39, 40, 41, 130)] + [request(9, longest=100)]
    ready = [predictor.encode(feed) for feed in feeds]
    expected = [trained_answers(program, feed, [score]) for feed in feeds]
    with monkeypatch.context() as patch:
        patch.setattr(jax, "jit", None)
        patch.setattr(scorer, "block_from_feed", None)  # ready columns need no conversion
        with ThreadPoolExecutor(6) as pool:
            for found, answers in zip(pool.map(predictor.run, ready * 5), expected * 5, strict=True):
                assert_outputs(found, answers)
    longer_than_any_size = request(1) | {"words": [[3] * 500], "weights": [[0.01] * 500]}
    assert_outputs(
        predictor.run(longer_than_any_size), trained_answers(program, longer_than_any_size, [score])
    )


def test_the_default_sizes_are_compiled_behind_the_first_requests(program, tmp_path, monkeypatch):
    monkeypatch.setattr(scorer, "has_accelerator", lambda: True)
    score = small_model(tmp_path / "model")
    predictor, feeds = sg.Predictor(tmp_path / "model"), [request(size) for size in (1000, 1, 100, 1000)]
    expected = [trained_answers(program, feed, [score]) for feed in feeds]
    with ThreadPoolExecutor(4) as pool:
        for found, answers in zip(pool.map(predictor.run, feeds), expected, strict=True):
            assert_outputs(found, answers)
    for thread in (thread for thread in threading.enumerate() if thread.name == "slotgraph-ahead"):
        thread.join()
    monkeypatch.setattr(jax, "jit", None)
    assert [len(predictor.run(request(size))[score.name]) for size in (5, 20, 50, 200, 400)] == [
        5,
        20,
        50,
        200,
        400,
    ]


def test_bad_requests_are_named_and_do_no_harm(engine, program, tmp_path):
    score = small_model(tmp_path / "model")
    predictor = sg.Predictor(tmp_path / "model", batch_sizes=[2])
    rows = [{"item": item, "words": [1, 2], "weights": [1, 2], "x": [0, 1]} for item in range(3)]
    good = predictor.encode(rows)
    words, offsets = good["words"].values, good["words"].offsets
    for change, message in [
        ({"item": np.array([0, 1, 9])}, "example 2: id 9 in 'item' is outside the table"),
        ({"item": np.array([0, -1, 1])}, "'item'.* holds -1, which is negative"),
        ({"item": np.array([0, 1])}, "differ in their number of examples"),
        ({"words": sg.Ragged(np.array([1, 1, 1, 1, 1, -4]), offsets)}, "example 2: id -4 in 'words'"),
        ({"words": sg.Ragged(words, np.array([0, 2, 4, 7]))}, "offsets that don't rise"),
        ({"words": sg.Ragged(words, np.array([0, 4, 2, 6]))}, "offsets that don't rise"),
        ({"words": sg.Ragged(words, np.array([0, 1, 4, 6]))}, "example 0: .* aligned with"),
        ({"x": np.zeros((3, 3), np.float32)}, r"'x'.* has shape \[3, 3\]"),
        ({"x": None}, "'x'"),
    ]:
        with pytest.raises(sg.DataError, match=message):
            predictor.run(good | change)
    with pytest.raises(sg.DataError, match="the feed has no 'x'"):
        predictor.run({name: column for name, column in good.items() if name != "x"})
    with pytest.raises(sg.DataError, match="row 1 has no 'words'"):
        predictor.predict([rows[0], {"item": 1}])
    strided = good | {"x": np.asfortranarray(good["x"]), "item": good["item"].astype(">u8")}
    for found in (
        predictor.predict(rows),
        predictor.predict(pa.Table.from_pylist(rows)),
        predictor.run(strided),
    ):
        assert_outputs(found, trained_answers(program, good, [score]))
    with pytest.raises(sg.ProgramError, match="batch_sizes is a list of positive integers"):
        sg.Predictor(tmp_path / "model", batch_sizes=[0])


def test_without_a_copy_large_tables_are_read_where_they_lie(kernels, tmp_path):
    vectors = sg.nn.embedding(sg.data("ids", [-1, 1], "int64"), [10_000, 4], param_attr="table")
    sg.save_inference_model(tmp_path / "model", "ids", vectors, randomised())
    predictor = sg.Predictor(tmp_path / "model", batch_sizes=[1], copy=False)
    sg.save_inference_model(tmp_path / "other", "ids", vectors, started())
    file = json.loads((tmp_path / "model/manifest.json").read_text())["arrays"]["table"]
    np.load(tmp_path / "model" / file, "r+")[7] = [1, 2, 3, 4]
    assert predictor.run({"ids": [7]})[vectors.name].tolist() == [[1, 2, 3, 4]]
    sg.export_inference_model(tmp_path / "other", tmp_path / "model", to="fp32")
    assert predictor.run({"ids": [7]})[vectors.name].tolist() == [[1, 2, 3, 4]]


def test_outputs_that_need_little_or_nothing_of_the_device(engine, tmp_path):
    ids, flag = sg.data("ids", [-1, 2], "uint64"), sg.data("flag", [-1, 1], "bool")
    words, unused = sg.data("words", [-1, 1], "int64", lod_level=1), sg.data("unused", [-1, 1])
    never_trained, weight = (
        sg.nn.sparse_embedding(ids, 2),
        sg.create_parameter([1], attr=sg.initializer.Constant(3)),
    )
    repeated = sg.nn.sequence_expand(sg.where(flag, weight, -weight), words)
    feed = {"ids": [[2**64 - 1, 5]] * 3, "flag": [1, 0, 0], "words": [[1], [], [2, 3]], "unused": [0] * 3}
    executor = started()
    for cases in (
        {ids: feed["ids"], ids % 10: [[5, 5]] * 3},
        {repeated: [[3], [-3], [-3]]},
        {never_trained: np.zeros((3, 2, 2)), weight: [3]},
    ):
        feeds, expected = [ids, flag, words, unused], {each.name: value for each, value in cases.items()}
        sg.save_inference_model(tmp_path / "model", feeds, list(cases), executor)
        predictor, inputs = sg.Predictor(tmp_path / "model", batch_sizes=[2]), flat_inputs(feeds, feed)
        assert_outputs(predictor.run(feed), expected)
        assert_outputs(run_stablehlo(tmp_path / "model", inputs), expected)
        found = onnx_model(tmp_path / "model", tmp_path / "model.onnx")(inputs)
        assert_outputs({name.removesuffix("@output"): value for name, value in found.items()}, expected)
