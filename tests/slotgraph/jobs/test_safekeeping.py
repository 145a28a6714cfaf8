"""A job loses no work, and keeps nothing of the data that it does not need."""

import io
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest

import slotgraph as sg
from slotgraph.jobs.errors import JobError
from tests.slotgraph.test_cli import invoke, weights

ROW = np.arange(600)
ROWS = pd.DataFrame({"user": ROW % 7, "item": ROW % 5, "time": ROW, "click": ROW % 5 % 2})
EMAILS = [f"secret{n}@example.org" for n in ROW]


def holds(folder, text):
    for path in (path for path in folder.rglob("*") if path.is_file()):
        content = (
            str(pd.read_parquet(path).to_dict()).encode() if path.suffix == ".parquet" else path.read_bytes()
        )
        if text.encode() in content:
            return True
    return False


@pytest.mark.parametrize(
    ("email", "settings"),
    [
        (EMAILS, {"ignore": ["Email"]}),
        ([{"address": each} for each in EMAILS], {"ignore": ["email.address"]}),
        (EMAILS, {"label": "click", "features": [{"name": "item", "kind": "categorical"}]}),
        (EMAILS, {"model": "two-tower", "user": "user", "item": "item", "time": "time"}),
    ],
)
def test_a_run_stores_no_column_of_a_frame_that_it_does_not_read(email, settings, tmp_path):
    rows = ROWS.assign(email=email)
    run = sg.train({"model": "lr"} | settings, train=rows, valid=rows, epochs=1, out=tmp_path / "run")
    assert not holds(run.folder, "secret")
    sg.train(run.folder / "resolved.yaml", out=tmp_path / "again")
    assert weights(tmp_path / "again") == weights(run.folder)


def test_a_column_that_is_no_longer_ignored_is_read(tmp_path):
    job = {"model": "lr", "train": ROWS[["item", "user", "click"]], "epochs": 1, "out": tmp_path}
    with pytest.raises(sg.SlotgraphError):
        sg.train(job, ignore=["item"], metrics=["map"])
    assert sg.train(job).evaluate(ROWS)["auc"] == 1


def test_an_ignored_column_of_a_joined_table_is_not_stored(tmp_path):
    pd.DataFrame({"user": range(7), "age": list("abababa"), "email": EMAILS[:7]}).to_csv(
        users := tmp_path / "users.csv", index=False
    )
    sg.train(
        model="lr",
        train=ROWS,
        join={"file": str(users), "key": "user"},
        ignore="email",
        epochs=1,
        out=tmp_path / "run",
    )
    assert not holds(tmp_path / "run", "secret")


def test_frames_leave_nothing_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    rows = pd.DataFrame(np.random.default_rng(0).random((5000, 3)), columns=list("abc"))
    sg.Classifier("lr", epochs=2, settings={"valid_fraction": 0.2}).fit(rows, rows.a > 0.5)
    sg.train(model="lr", train=(rows := rows.assign(click=rows.a > 0.5)), epochs=2, out=tmp_path / "run")
    assert not list(tmp_path.glob("cache/**/*.examples"))
    rows.to_csv(tmp_path / "rows.csv", index=False)
    sg.train(model="lr", train=tmp_path / "rows.csv", epochs=1, out=tmp_path / "of-a-file")
    assert list(tmp_path.glob("cache/**/*.examples"))


def test_a_pipe_command_is_in_no_model_and_no_message(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ROWS.to_csv("rows.csv", index=False)
    job = {"model": "lr", "train": "rows.csv", "format": "csv", "valid_fraction": 0.2, "epochs": 1}
    sg.train(job, pipe_command="KEY=secret cat", out="run")
    sg.train(job, out="plain")
    assert not holds(tmp_path / "run/model", "secret")
    scoring = ("predict run/model rows.csv", "compare run plain --on rows.csv")
    for command in ("inspect run/model", *(f"{each} --pipe-command cat" for each in scoring)):
        assert "secret" not in invoke(*command.split()).output
    for refused in (lambda: invoke("compare", "run"), lambda: sg.train(job, out="run")):
        with pytest.raises(JobError, match="a command") as refusal:
            refused()
        assert "secret" not in str(refusal.value)


def test_a_model_is_not_replaced_once_its_checkpoints_are_gone(tmp_path):
    ROWS.to_csv(rows := tmp_path / "rows.csv", index=False)
    job = {"model": "lr", "train": rows, "out": tmp_path / "run"}
    sg.train(job, epochs=0)
    sg.train(job, epochs=1)  # an untrained model is no loss
    before = weights(tmp_path / "run")
    shutil.rmtree(tmp_path / "run/checkpoints")
    with pytest.raises(JobError, match=r"holds a model, but no checkpoints.*move"):
        sg.train(job, epochs=2)
    with pytest.raises(JobError, match=r"holds a model, but no study\.log"):
        invoke("tune", "--model", "lr", "--train", rows, "--trials", 1, "--out", tmp_path / "run")
    assert weights(tmp_path / "run") == before
    (tmp_path / "run/model").rename(tmp_path / "kept")
    assert len(sg.train(job, epochs=2, init_from=tmp_path / "kept").epochs) == 2


@pytest.mark.parametrize("key", ["join", "pretrained"])
def test_a_side_file_that_was_edited_is_noticed(key, tmp_path):
    (side := tmp_path / "items.csv").write_text("item,a,b\n" + "".join(f"{n},0.{n},0.5\n" for n in range(5)))
    given = {"join": {"file": str(side), "key": "item"}, "pretrained": {"item": side}}[key]
    job = {"model": "fm", "train": ROWS, "categorical": "item", key: given, "out": tmp_path / "run"}
    sg.train(job, epochs=1)
    side.write_text(side.read_text())
    sg.train(job, epochs=1)
    side.write_text(side.read_text().replace("0.3", "0.9"))
    with pytest.raises(JobError, match=r"side file changed: .*items.csv has changed, at the same size"):
        sg.train(job, epochs=1)
    side.unlink()
    assert len(sg.train(job, epochs=2).epochs) == 2


LINES = {
    "csv": ("site,ad,click\n", "s{0},a{0},{1}\n"),
    "jsonl": ("", '{{"site": "s{0}", "click": {1}}}\n'),
    "multislot": ("", "2 {0} 9 1 {1}\n"),
}


def stream(format, count):
    header, line = LINES[format]
    return (header + "".join(line.format(n % 9 + 2, n % 9 % 2) for n in range(count))).encode()


@pytest.mark.parametrize(
    ("format", "count", "end"),
    [
        ("csv", 21_000, b"s3,a"),
        ("csv", 300, b"s3,a"),
        ("csv", 21_000, b's3,"a'),
        ("csv", 21_000, "s3,é".encode()[:-1]),
        ("csv", 200_000, b"s3,a3,maybe\n"),
        ("jsonl", 21_000, b'{"site": "s'),
        ("multislot", 21_000, b"2 5"),
    ],
)
def test_a_stream_that_ends_in_bad_data_keeps_every_row_before_it(format, count, end, tmp_path, monkeypatch):
    job = {"model": "lr", "train": "-", "format": format, "batch_size": 1000}
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stream(format, count) + end)))
    with pytest.raises(sg.DataError, match=rf"{count + 1 + (format == 'csv')}\b.*are in the saved model"):
        sg.train(job, out=tmp_path / "cut")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stream(format, count))))
    assert sg.train(job, out=tmp_path / "whole").epochs[0]["examples"] == count
    assert weights(tmp_path / "cut") == weights(tmp_path / "whole")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stream(format, 10))))
    assert [each["examples"] for each in sg.train(job, out=tmp_path / "cut").epochs] == [count, count + 10]


def test_a_stream_that_stalls_or_is_stopped_has_its_model(tmp_path):
    def identity(manifest):
        return json.loads(manifest.read_text())["identity"] if manifest.exists() else None

    def wait_for(condition):
        deadline = time.monotonic() + 200
        while not condition():
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.05)

    flags = "-m slotgraph train --model lr --train - --format csv --batch-size 1000 --checkpoint-every 21"
    with subprocess.Popen(
        [sys.executable, *flags.split(), "--out", tmp_path], stdin=subprocess.PIPE
    ) as process:
        try:
            process.stdin.write(stream("csv", 25_000))
            process.stdin.flush()
            wait_for(lambda: identity(tmp_path / "model/manifest.json"))
            os.kill(process.pid, signal.SIGTERM)
            assert process.wait(200) == 128 + signal.SIGTERM
        finally:
            process.kill()
    newest = sg.load(None, tmp_path / "checkpoints", scope=(scope := sg.Scope()))
    model, _, _ = sg.load_inference_model(tmp_path / "model")
    assert "bias" in newest and scope.get("bias") == model.scope.get("bias") != 0
