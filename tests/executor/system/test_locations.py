"""Saving to oddly named folders, to object stores, and beside what other programs or killed runs left."""

import errno
import fcntl
import os
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import fsspec
import numpy as np
import pytest
from click.testing import CliRunner
from fsspec.implementations.memory import MemoryFileSystem

import slotgraph as sg
from slotgraph.cli import slotgraph
from slotgraph.executor.checkpoint import format, orbax_io
from slotgraph.executor.system.locations import scratch_for
from tests.support import assert_same_state, dataset_of, started, state

FEED = {"ids": [1, 2, 3, 2], "x": [0.5, 1, 2, 0]}
CSV = "click,site\n" + "".join(f"{int(row % 3 == 0)},s{row % 6}\n" for row in range(90))


@pytest.fixture
def store():
    yield (f"memory://runs/{uuid.uuid4().hex}")
    assert not Path("memory:").exists()
    MemoryFileSystem.store.clear()
    del MemoryFileSystem.pseudo_dirs[1:]


def files_at(url):
    return sorted(fsspec.filesystem("memory").find(url))


def model():
    ids, x = sg.data("ids", [-1, 1], "int64"), sg.data("x", [-1, 1])
    score = sg.nn.fc(sg.concat([sg.nn.embedding(ids, [9000, 2]), x]), 1)
    sg.optimizer.Adagrad(0.1).minimize(sg.mean(sg.square(score - 1)))
    return started(), score


def loaded(place):
    sg.load(None, place, scope=(scope := sg.Scope()))
    return state(scope)


def train(executor, place, epochs=2):
    for _ in sg.train_epoch_range(epochs, place, save_every_steps=3, keep=1):
        executor.train_from_dataset(None, dataset_of(FEED, 1))


def invoke(*arguments):
    done = CliRunner().invoke(slotgraph, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done


NAMES = ["run[1]", "back\\slash", "a*b?", "two words#%20", "ü{x}|y", "new\nline", "x.__lock", "n" * 255]


@pytest.mark.parametrize("name", [*NAMES, os.fsdecode(b"not-utf8-\xff")], ids=range(len(NAMES) + 1))
def test_any_legal_folder_name_works(name, program, tmp_path):
    executor, score = model()
    for folder in (tmp_path / name, tmp_path / "above" / name / "saved"):
        sg.save(program, folder)
        assert_same_state(loaded(folder), state())
    train(executor, tmp_path / "above" / name / "checkpoints")
    assert_same_state(loaded(tmp_path / "above" / name / "checkpoints"), state())
    sg.save_inference_model(served := tmp_path / "above" / name / "model", list(FEED), score, executor)
    (scores,) = sg.Predictor(served, batch_sizes=[4]).run(FEED).values()
    np.testing.assert_allclose(scores, executor.run(program.clone(for_test=True), FEED, score)[0], atol=1e-6)


def test_a_save_that_does_not_open_is_not_reported_and_removes_nothing(program, tmp_path, monkeypatch):
    executor, _ = model()
    train(executor, tmp_path, 1)
    before, save_tree = state(), orbax_io.save_tree
    garbled = lambda folder, tree: save_tree(folder, {key: each + 1 for key, each in tree.items()})  # noqa: E731
    monkeypatch.setattr(orbax_io, "save_tree", garbled)
    with pytest.raises(sg.StorageError, match="what was written does not open"):
        train(executor, tmp_path, 2)
    assert_same_state(loaded(tmp_path), before)


def test_loading_reads_each_block_once_however_the_tables_lie_in_parts(program, tmp_path, monkeypatch):
    vectors = [sg.nn.embedding(sg.data(f"f{at}", [-1, 1], "int64"), [50, 4]) for at in range(12)]
    sg.optimizer.Adagrad(0.1).minimize(sg.mean(sg.concat(vectors)))
    started()
    monkeypatch.setattr(format, "PART_BYTES", 4000)
    sg.save(program, tmp_path)
    opened, open_tree = [], format.opened_tree
    monkeypatch.setattr(format, "opened_tree", lambda folder: opened.append(folder) or open_tree(folder))
    assert_same_state(loaded(tmp_path), state())
    assert sorted(opened) == sorted(tmp_path.glob("part-*")) and len(opened) > 3


def test_a_job_lives_wholly_in_an_object_store(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (data := tmp_path / "clicks.csv").write_text(CSV)
    job = ("train", "--model", "fm", "--train", data, "--batch-size", 8, "--set", "tensorboard=true", "--out")
    run = f"{store}/run[1]"
    invoke(*job, run, "--epochs", 1)
    assert "resuming from memory://" in invoke(*job, run, "--epochs", 2).stderr
    invoke(*job, "local", "--epochs", 2)
    expected = invoke("predict", "local", data).stdout
    invoke("predict", run, data, "--out", f"{store}/scores.txt")
    assert fsspec.filesystem("memory").cat_file(f"{store}/scores.txt").decode() == expected
    invoke(*job, f"{store}/next", "--init-from", run)
    invoke("export", f"{store}/next", "--to", "delta", "--base", run, "--out", f"{store}/delta")
    invoke("export", run, "--to", "onnx", "--out", f"{store}/model.onnx")
    invoke("eval", run, data, "--report", f"{store}/report.html")
    rows = {"site": ["s0", "s1"]}
    chained, whole = (
        sg.Predictor(each, batch_sizes=[2]) for each in ([run, f"{store}/delta"], f"{store}/next")
    )
    np.testing.assert_equal(chained.predict(rows), whole.predict(rows))
    names = {name.rpartition("/")[2].partition(".out")[0] for name in files_at(store)}
    assert {"resolved.yaml", "metrics.jsonl", "events", "model.onnx", "report.html"} <= names
    assert sorted(path.name for path in tmp_path.iterdir()) == ["clicks.csv", "local"]


@pytest.mark.parametrize("fault", ["error", "cut short"])
def test_a_failure_at_any_upload_leaves_the_earlier_save(fault, store, program, monkeypatch):
    executor, _ = model()
    sg.save(program, store)
    before, put = state(), MemoryFileSystem.put_file
    executor.run(program, FEED)
    for failing in (0, 3, -2, -1):  # the manifest is last

        def put_file(system, source, target, calls=iter(range(99)), failing=failing):  # noqa: B008
            # Orbax does not write the same number of files each time.
            folder = next(each for each in Path(source).parents if each.name == "new")
            if next(calls) == failing % sum(each.is_file() for each in folder.rglob("*")):
                if fault == "error" or failing == -1:
                    raise OSError("the connection broke")
                content = Path(source).read_bytes()
                return system.pipe_file(target, content[:-1] if content else b"?")
            return put(system, source, target)

        with monkeypatch.context() as patch, pytest.raises(sg.StorageError, match="cannot write memory://"):
            patch.setattr(MemoryFileSystem, "put_file", put_file)
            sg.save(program, store)
        assert_same_state(loaded(store), before)
    sg.save(program, store)
    assert_same_state(loaded(store), state())
    assert len({name.split("/")[3] for name in files_at(store)}) == 2  # the manifest, and one content


def test_an_unfinished_upload_is_no_checkpoint(store, tmp_path):
    executor, _ = model()
    fsspec.filesystem("memory").pipe_file(f"{store}/000001-step-3/content-{'0' * 12}/part-00000/x", b"half")
    train(executor, store)
    assert {name.split("/")[3] for name in files_at(store)} == {"000003-step-8"}
    fsspec.filesystem("memory").get(store, str(tmp_path / "copy"), recursive=True)
    assert_same_state(loaded(tmp_path / "copy"), state())


def test_urls_that_cannot_be_used_are_refused(store, program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model()
    with pytest.raises(sg.StorageError, match="cannot open nonesuch://a/b, which needs"):
        sg.save(program, "nonesuch://a/b")
    with pytest.raises(sg.ProgramError, match="must be local"):
        sg.Executor(table_budget="1MB", table_dir=store)
    fsspec.filesystem("memory").pipe_file(f"{store}/notes.txt", b"mine")
    with pytest.raises(sg.StorageError, match="will not overwrite"):
        sg.save(program, store)
    sg.save(program, f"file://{tmp_path}/saved")
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_keep_the_lock(tmp_path):
    executor, _ = model()
    (reading, writing), (ready, announce) = os.pipe(), os.pipe()
    for _ in sg.train_epoch_range(1, tmp_path):
        if not (child := os.fork()):
            os.write(announce, b"!")
            os.read(reading, 1)
            os._exit(0)
        os.read(ready, 1)
    try:
        train(executor, tmp_path)
    finally:
        os.write(writing, b"!")
        os.waitpid(child, 0)
    assert state()["clock_0"][0] == 4


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_gets_a_warning(code, tmp_path, monkeypatch, caplog):
    def refuse(*arguments):
        raise OSError(code, os.strerror(code))

    executor, _ = model()
    monkeypatch.setattr(fcntl, "flock", refuse)
    train(executor, tmp_path)
    assert "has no locks" in caplog.text
    assert_same_state(loaded(tmp_path), state())


def test_litter_is_no_obstacle_and_abandoned_scratch_is_removed(program, tmp_path):
    executor, score = model()
    sg.save_inference_model(tmp_path / "model", list(FEED), score, executor)
    for name in (".DS_Store", "._manifest.json", "Thumbs.db"):
        (tmp_path / "model" / name).write_bytes(b"\0")
    abandoned, busy = (tmp_path / f".model.{digit * 12}.partial" for digit in "ab")
    for scratch in (abandoned, busy):
        (scratch / "new").mkdir(parents=True)
    with (busy / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        sg.save_inference_model(tmp_path / "model", list(FEED), score, executor)
    assert sorted(tmp_path.iterdir()) == [busy, tmp_path / "model"]


def test_a_failed_report_or_scoring_leaves_the_earlier_file(tmp_path, monkeypatch):
    (data := tmp_path / "clicks.csv").write_text(CSV)
    invoke("train", "--model", "lr", "--train", data, "--out", tmp_path / "run")
    (out := tmp_path / "out").mkdir()
    for name in ("report.html", "scores"):
        (out / name).write_text("earlier")
    (bad := tmp_path / "bad.csv").write_text(CSV * 900 + "1,a,b,c\n")
    with pytest.raises(sg.DataError):
        invoke("predict", tmp_path / "run", bad, "--out", out / "scores")

    def half(path, content, *arguments, **options):
        with path.open("wb") as file:
            file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises((OSError, sg.StorageError), match="No space"):
        patch.setattr(Path, "write_bytes", half)
        patch.setattr(Path, "write_text", half)
        invoke("eval", tmp_path / "run", data, "--report", out / "report.html")
    assert {path.name: path.read_text() for path in out.iterdir()} == {
        "report.html": "earlier",
        "scores": "earlier",
    }


@pytest.mark.parametrize("call", ["mkdir", "rmdir"])
def test_an_interrupt_while_scratch_is_made_or_removed_leaves_none(call, tmp_path, monkeypatch):
    original = getattr(os, call)

    def interrupting(*arguments, **options):
        original(*arguments, **options)
        signal.raise_signal(signal.SIGINT)

    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(os, call, interrupting)
            with scratch_for(tmp_path / "saved") as scratch:
                (scratch / "new").mkdir()
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert not any(tmp_path.iterdir())


SAVING = """
import gc, signal, sys
import slotgraph as sg
signal.signal(signal.SIGINT, signal.default_int_handler)
vectors = [sg.nn.embedding(sg.data(f"f{at}", [-1, 1], "int64"), [5000, 8]) for at in range(40)]
sg.Executor().run(sg.default_startup_program())
sg.save(sg.default_main_program(), sys.argv[1])
gc.disable()  # Python drops an interrupt that lands in JAX's callback for the collector
for _ in range(6):
    try:
        print(flush=True)
        for _ in range(100):
            sg.save(sg.default_main_program(), sys.argv[1])
    except KeyboardInterrupt:
        pass
"""


def test_an_interrupted_save_is_quiet_and_leaves_nothing_behind(tmp_path):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SAVING, tmp_path / "saved"], **pipes) as process:
        for delay in (0.02, 0.05, 0.08, 0.11, 0.15, 0.2):
            assert process.stdout.readline()
            time.sleep(delay)
            process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60)[1] == ""
    assert [path.name for path in tmp_path.iterdir()] == ["saved"] and loaded(tmp_path / "saved")
