"""Smaller artifacts, deltas, and what is refused."""

import json
import threading

import numpy as np
import pytest

import slotgraph as sg
from slotgraph.executor.export import onnx_export
from slotgraph.executor.export.artifact import ARTIFACT
from slotgraph.executor.tables import rows as logical
from tests.executor.serving.support import assert_outputs, onnx_model, randomised, run_stablehlo
from tests.support import started

EXTREMES = [0, 2**32, 2**63, 2**64 - 1]


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def table_bytes(folder, table):
    files = (file for name, file in manifest_of(folder)["arrays"].items() if name.startswith(table))
    return sum((folder / file).stat().st_size for file in files)


@pytest.mark.parametrize(("form", "smaller", "error"), [("fp16", 1.95, 2**-11), ("int8", 3, 1 / 254)])
def test_smaller_artifacts_load_like_any_other(form, smaller, error, program, tmp_path, monkeypatch):
    monkeypatch.setattr(logical, "BLOCK_BYTES", 5000)
    monkeypatch.setattr(onnx_export, "INLINE_BYTES", 1000)
    ids = sg.data("ids", [-1, 1], "int64")
    vectors = sg.concat([sg.nn.embedding(ids, [500, width], param_attr=f"t{width}.w") for width in (16, 1)])
    executor, scope, small = randomised(), sg.global_scope(), tmp_path / form
    wide = scope.get("t16.w") * np.logspace(-4, 3, 500)[:, None] * (np.arange(500) != 3)[:, None]
    scope.set("t16.w", wide)
    sg.save_inference_model(tmp_path / "model", ids, vectors, executor)
    sg.export_inference_model(tmp_path / "model", small, to=form)
    assert table_bytes(tmp_path / "model", "t16") >= smaller * table_bytes(small, "t16")

    feed = {"ids": np.arange(500)[:, None]}
    loaded, _, fetches = sg.load_inference_model(small)
    (rounded,) = executor.run(loaded, feed, fetches)
    assert (abs(rounded[:, :16] - wide) <= 1.001 * error * abs(wide).max(1, keepdims=True) + 2**-25).all()
    np.testing.assert_array_equal(rounded[:, 16:], scope.get("t1.w").astype(np.float16))
    answers = [run_stablehlo(small, feed), onnx_model(small, tmp_path / "model.onnx")(feed)]
    assert (tmp_path / "model.onnx").stat().st_size < 3000 < (tmp_path / "model.onnx.data").stat().st_size
    for native in "01":
        monkeypatch.setenv("SLOTGRAPH_NATIVE", native)
        answers.append(sg.Predictor(small, batch_sizes=[64]).run(feed))
    for found in answers:
        assert_outputs(found, {vectors.name: rounded}, atol=0)
    sg.warm_start(program, small)
    np.testing.assert_array_equal(scope.get("t16.w"), rounded[:, :16])


def test_a_value_beyond_float16_is_refused(tmp_path):
    vectors = sg.nn.embedding(sg.data("ids", [-1, 1], "int64"), [2, 1], param_attr="table")
    executor = started()
    sg.global_scope().set("table", [[1], [7e4]])
    sg.save_inference_model(tmp_path / "model", "ids", vectors, executor)
    with pytest.raises(sg.StorageError, match=r"'table' holds 70000.0, which float16 cannot store"):
        sg.export_inference_model(tmp_path / "model", tmp_path / "half", to="fp16")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_base_and_its_deltas_equal_a_full_export(program, tmp_path, monkeypatch):
    monkeypatch.setattr(logical, "BLOCK_BYTES", 200)
    rng = np.random.default_rng(0)
    known = np.append(np.array(EXTREMES, np.uint64), rng.integers(2**64, size=36, dtype=np.uint64))
    user, item = sg.data("user", [-1, 1], "uint64"), sg.data("item", [-1, 1], "int64")
    vectors = sg.nn.sparse_embedding(user, 6, retention=sg.nn.Retention(min_score=0), param_attr="users")
    score = sg.nn.fc(sg.concat([vectors, sg.nn.embedding(item, [40, 6], param_attr="items")]), 1)
    sg.optimizer.SGD(0.1).minimize(sg.mean(sg.square(score - 1)))
    executor, test, scope = started(), program.clone(for_test=True), sg.global_scope()
    feed, fetches = {"user": known[:, None], "item": np.arange(40)[:, None]}, [score, vectors]
    chains, live = {"fp32": [], "int8": []}, []
    # Ids come, go and come back.
    for day, seen in enumerate([range(20), range(10, 30), range(2, 22)]):
        before = set(scope.table("users").ids().tolist())
        executor.run(feed={name: column[seen] for name, column in feed.items()})
        scope.shrink(max_unseen_days=1)
        assert set(scope.table("users").ids().tolist()) == set(known[seen].tolist())
        full = tmp_path / f"full-{day}"
        sg.save_inference_model(full, [user, item], fetches, executor)
        for precision, chain in chains.items():
            path, whole, merged = (tmp_path / f"{precision}-{day}{end}" for end in ("", "-whole", "-merged"))
            sg.export_inference_model(full, whole, to=precision)
            if day and precision == "fp32":
                sg.save_inference_model(path, [user, item], fetches, executor, base=chain)
                stored = {name: np.load(path / file) for name, file in manifest_of(path)["arrays"].items()}
                assert stored["items@ids"].tolist() == list(seen)
                assert set(stored["users@evicted"].tolist()) == before - set(known[seen].tolist())
            elif day:
                sg.export_inference_model(full, path, to="delta", base=chain)
            chain.append(path if day else whole)
            sg.export_inference_model(chain, merged, to=precision)
            for file in whole.glob("*.npy"):
                assert file.read_bytes() == (merged / file.name).read_bytes()
            assert manifest_of(chain[-1])["identity"] == manifest_of(whole)["identity"]
        for native in "" if day else "01":
            monkeypatch.setenv("SLOTGRAPH_NATIVE", native)
            live.append(sg.Predictor(full, batch_sizes=[64]))
        expected = dict(zip([score.name, vectors.name], executor.run(test, feed, fetches), strict=True))
        for predictor in live:
            if day:
                predictor.update(chains["fp32"][-1])
            assert_outputs(predictor.run(feed), expected, atol=1e-6)
    assert_outputs(onnx_model(chains["fp32"], tmp_path / "model.onnx")(feed), expected, atol=1e-6)
    loaded, _, targets = sg.load_inference_model(chains["fp32"])
    np.testing.assert_array_equal(executor.run(loaded, feed, targets)[1], expected[vectors.name])
    assert_outputs(sg.Predictor(chains["int8"], batch_sizes=[64]).run(feed), expected, atol=0.01)

    base, first, second = chains["fp32"]
    for delta, message in (
        (first, "another base"),
        (second, "applied already"),
        (base, "not in the slotgraph-d"),
    ):
        with pytest.raises(sg.StorageError, match=message):
            live[0].update(delta)
    assert_outputs(live[0].run(feed), expected, atol=1e-6)
    for chain, message in (([base, second], "another base"), (first, "is a delta")):
        with pytest.raises(sg.StorageError, match=message):
            sg.Predictor(chain)


def versions(folder, sizes):
    """In version n, every row and the dense weight are n. A table may have gained rows."""
    paths = []
    for number, size in enumerate(sizes, 1):
        with sg.program_guard(sg.Program(), sg.Program()), sg.scope_guard(sg.Scope()):
            value, ids = sg.initializer.Constant(number), sg.data("ids", [-1, 1], "int64")
            out = sg.nn.embedding(ids, [size, 1], param_attr=value) + 100 * sg.create_parameter(
                [1], attr=value
            )
            sg.save_inference_model(folder / str(number), ids, out, started(), base=paths or None)
            paths.append(folder / str(number))
    return paths, out.name


def test_threads_see_the_old_model_or_the_new_one_and_never_a_mix(tmp_path, monkeypatch):
    (base, *deltas), output = versions(tmp_path, [50, 50, 60, 70, 70, 55])
    predictor, stop = sg.Predictor(base, batch_sizes=[4]), threading.Event()
    monkeypatch.setattr("jax.jit", None)
    seen, answered = [[] for _ in range(3)], threading.Condition()

    def ask(answers):
        while not stop.is_set():
            values = set(predictor.run({"ids": np.arange(50)})[output].ravel().tolist())
            with answered:
                answers.append(values)
                answered.notify_all()

    def wait_for(value):
        with answered:
            assert answered.wait_for(lambda: all({value} in each[-1:] for each in seen), 60)

    threads = [threading.Thread(target=ask, args=[each]) for each in seen]
    for thread in threads:
        thread.start()
    try:
        wait_for(101)
        for number, delta in enumerate(deltas, 2):
            predictor.update(delta)
            wait_for(101 * number)
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    for answers in seen:
        assert all(len(values) == 1 for values in answers)
        assert list(dict.fromkeys(map(min, answers))) == [101 * number for number in range(1, 7)]
    assert predictor.run({"ids": [54]})[output].item() == 606
    with pytest.raises(sg.DataError, match="whose ids are 0 to 54"):
        predictor.run({"ids": [55]})


def test_a_manifest_with_a_good_checksum_is_still_checked(tmp_path):
    (model, delta), _ = versions(tmp_path, [5, 5])
    good = manifest_of(model)
    table, weight = good["arrays"]["embedding_0.w"], good["arrays"]["parameter_0.w"]
    for change, message in [
        ({"arrays": good["arrays"] | {"embedding_0.w": f"../1/{table}"}}, "points outside it"),
        ({"arrays": good["arrays"] | {"embedding_0.w": str(model / table)}}, "points outside it"),
        ({"arrays": good["arrays"] | {"embedding_0.w": weight}}, r"'embedding_0.w' has float32\[1\]"),
        ({"arrays": good["arrays"] | {"parameter_0.w": table}}, r"'parameter_0.w' is float32\[5, 1\]"),
        ({"arrays": good["arrays"] | {"parameter_0.w": "program.json"}}, "damaged"),
        ({"arrays": {}}, "'embedding_0.w' is missing"),
        ({"precision": "int8"}, "damaged: 'embedding_0.w' has float32"),
        ({"fetches": [{"name": "other"}]}, "has no 'other'"),
        ({"feeds": []}, "lacks the feed 'ids'"),
        ({"checksums": None}, "damaged"),
    ]:
        ARTIFACT.write_manifest(model, good | change)
        with pytest.raises(sg.StorageError, match=message):
            sg.Predictor(model)
    ARTIFACT.write_manifest(model, good)
    (delta / table).write_bytes((delta / table).read_bytes()[:-1])
    with pytest.raises(sg.StorageError, match="does not match its checksum"):
        sg.Predictor([model, delta])


def test_an_export_overwrites_only_an_earlier_one(tmp_path, monkeypatch):
    (model, delta), _ = versions(tmp_path, [5, 5])
    monkeypatch.setattr(onnx_export, "INLINE_BYTES", 8)
    for _ in range(2):
        sg.export_inference_model(model, tmp_path / "ours.onnx", to="onnx")
    for name in ("notes.onnx", "other.onnx.data"):
        (tmp_path / name).write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for path, options in [
        (tmp_path / "notes.onnx", {"to": "onnx"}),
        (tmp_path / "other.onnx", {"to": "onnx"}),
        (delta, {"to": "onnx"}),
        (delta, {"to": "int8"}),
        (model, {"to": "int8"}),
        (delta, {"to": "delta", "base": [model, delta]}),
    ]:
        with pytest.raises(sg.StorageError, match="will not overwrite"):
            sg.export_inference_model(model, path, **options)
    for options in ({"to": "int4"}, {"to": "delta"}, {"to": "int8", "base": model}):
        with pytest.raises(sg.ProgramError, match=r"the forms are|needs a base"):
            sg.export_inference_model(model, tmp_path / "new", **options)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
