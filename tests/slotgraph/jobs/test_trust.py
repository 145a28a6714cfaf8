"""A job keeps no stale work, gives no wrong score or useless model in silence, and refuses the absurd."""

import gzip
import os
import random
import re
import resource
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import yaml

import slotgraph as sg
from slotgraph.executor.runtime.runner import Runner


def write_clicks(path, flipped=False):
    path.write_text(
        "click,site\n" + "".join(f"{int((row % 3 == 0) != flipped)},s{row % 6}\n" for row in range(120))
    )
    return path


def job(tmp_path, data, **settings):
    return sg.train(
        {"model": "lr", "train": data, "out": tmp_path / "run", "batch_size": 4, "epochs": 2} | settings
    )


def test_a_finished_job_says_that_its_data_changed_but_takes_a_copy(tmp_path, caplog):
    expected = job(tmp_path, data := write_clicks(tmp_path / "a.csv")).epochs
    os.utime(data, (5, 5))
    for same in (data, shutil.copy(data, tmp_path / "copy.csv")):
        assert job(tmp_path, same).epochs == expected
    write_clicks(data, flipped=True)
    os.utime(data, (5, 5))
    with pytest.raises(
        sg.SlotgraphError, match=r"the data changed, as .*a.csv has changed, at the same size"
    ):
        job(tmp_path, data)
    job(tmp_path, data, epochs=3)
    assert "training data has changed since the last epoch" in caplog.text


def test_an_interrupted_pass_goes_on_with_a_copy_of_its_data_and_no_other(tmp_path, monkeypatch):
    data, launch = write_clicks(tmp_path / "a.csv"), Runner.launch
    expected = job(tmp_path, data, out=tmp_path / "whole").epochs
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Runner, "launch", lambda *given: launch(*given) if given[2] < 12 else 1 / 0)
        job(tmp_path, data, checkpoint_every=4)
    copy = shutil.copy(data, tmp_path / "copy.csv")
    with pytest.raises(sg.ProgramError, match="has changed, at the same size"):
        job(tmp_path, write_clicks(data, flipped=True))
    assert job(tmp_path, copy).epochs == expected


def test_changed_validation_data_is_scored_again(tmp_path):
    data, valid = (write_clicks(tmp_path / name) for name in ("a.csv", "v.csv"))
    assert job(tmp_path, data, valid=valid).valid["auc"] == 1
    assert job(tmp_path, data, valid=write_clicks(valid, flipped=True)).valid["auc"] == 0


def test_resolved_yaml_goes_on_describing_the_model_beside_it(tmp_path, caplog):
    job(tmp_path, data := write_clicks(tmp_path / "a.csv"), epochs=3)
    resolved = (tmp_path / "run/resolved.yaml").read_text()
    for settings in ({"epochs": 1}, {"epochs": 0, "patience": 9}, {"epochs": 3, "valid": data}):
        assert len(job(tmp_path, data, **settings).epochs) == 3
        assert (tmp_path / "run/resolved.yaml").read_text() == resolved
    assert "already trained for 3 epochs" in caplog.text
    job(tmp_path, data, epochs=4)
    assert yaml.safe_load((tmp_path / "run/resolved.yaml").read_text())["epochs"] == 4


CELLS = {
    "tags": [
        "x|y",
        "x",
        ["x", "y"],
        ("y",),
        np.array(["x"]),
        ["x|y"],
        [],
        None,
        "['x', 'y']",
        7,
        [7, "x"],
        [7.0],
        "",
    ],
    "site": [
        1,
        1.0,
        "1",
        True,
        2.5,
        2**53 + 1,
        2**63 + 5,
        "a",
        b"a",
        None,
        float("nan"),
        np.int32(1),
        np.float32(0.1),
        [1],
    ],
    "price": [1, 2.5, "3", None, True, np.float32(0.1), [4]],
}


def test_a_rows_score_depends_on_that_row_alone(tmp_path):
    rng = random.Random(0)
    sites = ["1", "true", "2.5", str(2**53 + 1), str(2**63 + 5), "a", "0.1", ""]
    lines = [
        f"{rng.randrange(2)},{rng.choice(['x|y', 'x', '7|y'])},{rng.choice(sites)},{row % 5}\n"
        for row in range(300)
    ]
    (data := tmp_path / "a.csv").write_text("click,tags,site,price\n" + "".join(lines))
    features = [
        {"name": "tags", "kind": "sequence", "separator": "|"},
        {"name": "site", "kind": "categorical"},
    ]
    run = job(
        tmp_path, data, model="fm", label="click", features=[*features, {"name": "price", "kind": "numeric"}]
    )
    predictor = sg.Predictor(run.folder, batch_sizes=[8])

    def scores(rows):
        return predictor.predict(rows)["click"].ravel().tolist()

    for _ in range(120):
        full = [
            {name: rng.choice(values) for name, values in CELLS.items()} for _ in range(rng.randint(2, 5))
        ]
        alone = [score for row in full for score in scores([row])]
        columns = {name: [row[name] for row in full] for name in CELLS}
        sparse = [
            {
                rng.choice([key, key.upper()]): value
                for key, value in row.items()
                if value is not None or key == "tags"
            }
            for row in full
        ]
        for rows in (full, columns, pd.DataFrame(columns, dtype=object), sparse):
            assert scores(rows) == alone, rows
    good = {"tags": "x", "site": 1, "price": 2}
    for bad, message in (
        ({"tags": "x", "sites": 1}, "did you mean 'sites'"),
        ({}, "only nothing"),
        (good | {"price": "z"}, "z"),
    ):
        for rows in ([bad], [good, good | {"site": "a"}, bad]):
            with pytest.raises(sg.DataError, match=f"row {len(rows) - 1}.*{message}"):
                scores(rows)


def test_huge_values_get_a_finite_score_or_a_located_error(tmp_path):
    (data := tmp_path / "a.svm").write_text(
        "".join(f"{row % 2} 1:0.5 {2 + row % 2}:1.5\n" for row in range(40))
    )
    run = job(tmp_path, data, model="fm")
    (huge := tmp_path / "huge.svm").write_text("1 1:1 2:1\n1 1:3e38 2:3e38\n")
    with pytest.raises(sg.DataError, match=r"huge.svm:2: .*3e\+?38.* beyond 1e\+15"):
        run.predict(huge)
    sg.export_inference_model(run.folder, tmp_path / "model.onnx", to="onnx")
    predictor, session = (
        sg.Predictor(run.folder, batch_sizes=[2]),
        onnxruntime.InferenceSession(tmp_path / "model.onnx"),
    )
    (feature,) = yaml.safe_load((run.folder / "resolved.yaml").read_text())["features"]
    rows = [{feature["name"]: [1, 2], feature["weights"]: [size, size]} for size in (1e3, 1e15, 2e15, -3e38)]
    for row in rows[2:]:
        for refusing in (predictor.predict, predictor.encode):
            with pytest.raises(sg.DataError, match=r"row 1: .*beyond 1e\+15"):
                refusing([rows[0], row])
    feed = {}
    for name, column in predictor.encode(rows[:2]).items():
        feed |= {
            name: column.values,
            f"{name}@offsets": column.offsets,
        }
    (exported,) = session.run(None, {each.name: feed[each.name] for each in session.get_inputs()})
    np.testing.assert_allclose(exported, predictor.predict(rows[:2])["label"], atol=1e-6, equal_nan=False)


def test_a_score_that_overflows_deep_in_a_model_is_a_located_error(tmp_path):
    rows = {"click": [0, 1] * 20, "a": np.linspace(0, 1, 40), "b": np.linspace(1, 0, 40) ** 2}
    features = [{"name": name, "kind": "numeric"} for name in "ab"]
    run = job(tmp_path, rows, model={"name": "dcn-v2", "layers": 6}, label="click", features=features)
    for predict in (run.predict, sg.Predictor(run.folder, batch_sizes=[2]).predict):
        for value, problem in ((1e13, "not finite"), (1e30, r"beyond 1e\+15")):
            with pytest.raises(sg.DataError, match=f"row 1: .*{problem}"):
                predict({"a": [0.5, value], "b": [0.5, -value]})


def test_a_wide_model_learns_by_default_and_a_bad_one_is_named(tmp_path, caplog):
    rng = np.random.default_rng(0)
    columns = rng.integers(4, size=(400, 3000))
    rows = {f"c{at}": np.char.add("v", column.astype(str)) for at, column in enumerate(columns)}
    rows["click"] = rng.random(3000) < np.where(columns[0] == 0, 0.8, 0.2)
    settings = {"model": {"name": "deepfm", "hidden": [16]}, "batch_size": 256, "epochs": 1}
    assert job(tmp_path, rows, **settings).epochs[0]["train"]["loss"] < 0.7
    assert "worse than predicting the mean" not in caplog.text
    few = {"click": rows["click"], "c": rows["c1"], "d": rows["c2"], "amount": rng.normal(size=3000)}
    for label, ignored in (("click", "amount"), ({"name": "amount", "kind": "number"}, "click")):
        caplog.clear()
        job(
            tmp_path,
            few,
            **settings,
            label=label,
            ignore=ignored,
            out=tmp_path / ignored,
            optimizer={"learning_rate": 3},
        )
        assert "worse than predicting the mean" in caplog.text


LAUGHS = "a0: &a0 [x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 8)}]\n" for n in range(1, 12)
)
CHAIN = "a0: &a0 []\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 3000))
ABSURD = {
    "aliases": (LAUGHS + "ignore: *a11", r"job.yaml:7: .*limit of 500,000 values"),
    "a loop": ("ignore: &a [*a]", "limit of 500,000 values"),
    "levels": ("ignore: " + "[" * 20_000, "limit of 32 levels"),
    "levels by aliases": (CHAIN, "limit of 32 levels"),
    "size": ("#" * 5_000_000, "larger than the limit"),
    "a number": ("seed: " + "9" * 5000, "not valid YAML"),
    "hidden": ("model: {name: deepfm, hidden: [1000000000]}", "model.hidden: .* 65536"),
    "weights": ("model: {name: deepfm, hidden: [" + "65536, " * 60 + "]}", "dense weights .* would take"),
    "activations": (
        "model: {name: deepfm, hidden: [65536]}\nbatch_size: 1000000",
        "would take .* lower the batch",
    ),
    "layers": ("model: {name: dcn-v2, layers: 100000}", "model.layers: .* 64"),
    "threads": ("threads: 1000000", "threads: .* 1024"),
    "batch_size": ("batch_size: 10000000000", "batch_size: .* 1048576"),
    "devices": ("devices: 1000000", "devices: .* 1024"),
    "blank lines": ("train: blank.gz", r"blank.gz:1: the blank lines .* limit"),
    "blank lines after data": ("train: late.gz", r"late.gz:\d+: the blank lines .* limit"),
}


@pytest.mark.parametrize("name", ABSURD)
def test_absurd_input_is_refused_under_a_cap_on_memory_and_time(name, tmp_path):
    text, message = ABSURD[name]
    write_clicks(data := tmp_path / "a.csv")
    if "blank" in name:
        blank = gzip.compress(b"\n" * 10**7) * 50
        (tmp_path / "blank.gz").write_bytes(blank)
        (tmp_path / "late.gz").write_bytes(gzip.compress(data.read_bytes()) + blank)
    defaults = [line for line in ("model: lr", "train: a.csv", "out: run") if line[:6] not in text]
    (tmp_path / "job.yaml").write_text("\n".join([text, *defaults]))

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (6 << 30, 6 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (90, 90))

    command = [sys.executable, "-m", "slotgraph", "train", "job.yaml"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, preexec_fn=cap)
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr[-2000:]
    assert re.search(message, done.stderr), done.stderr[-2000:]


def test_the_library_has_limits_too():
    for settings in ({"batch_size": 10**10}, {"thread_num": 10**6}):
        with pytest.raises(sg.DataError, match="over the limit"):
            sg.QueueDataset().init(
                **{"batch_size": 1, "use_var": [sg.data(f"x{len(str(settings))}", [-1, 1])]} | settings
            )
