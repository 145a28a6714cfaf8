import json
import shutil

import numpy as np
import pytest

import slotgraph as sg
from slotgraph.executor.checkpoint import format
from slotgraph.executor.system import folders
from slotgraph.executor.tables import rows as logical
from tests.random_programs import random_program
from tests.support import assert_same_state, flip_a_bit, largest_file, started, state


def trained(seed=3):
    case, executor = random_program(seed), started()
    executor.run(feed=case.feed)
    return case, executor


@pytest.mark.parametrize("seed", range(4))
def test_a_loaded_program_trains_on_exactly_as_the_original(seed, program, tmp_path):
    case, executor = trained(seed)
    sg.save(program, tmp_path / "saved")
    executor.run(feed=case.feed)
    for given in (program, None):
        scope = sg.Scope()
        sg.Executor(scope=scope).run(sg.load(given, tmp_path / "saved", scope=scope), case.feed)
        assert_same_state(state(scope), state())


def large_tables():
    slots = [sg.data(name, [-1, 1], "int64") for name in "ab"]
    vectors = [
        sg.nn.embedding(slot, [700 + rows, width]) for rows, slot in enumerate(slots) for width in (8, 1)
    ]
    loss = sg.mean(sg.concat(vectors))
    sg.optimizer.RowWiseAdagrad(0.1).minimize(loss)
    executor = started()
    executor.run(feed={"a": [0, 699], "b": [5, 700]})
    return slots, vectors, executor


def test_stored_state_is_logical_whatever_the_blocks_and_the_layout(program, tmp_path, monkeypatch):
    monkeypatch.setattr(format, "PART_BYTES", 9000)
    monkeypatch.setattr(logical, "BLOCK_BYTES", 5000)
    large_tables()
    sg.save(program, tmp_path / "saved")
    assert len(list((tmp_path / "saved").glob("part-*"))) > 5
    saved, scope = state(), sg.Scope()
    sg.load(program, tmp_path / "saved", scope=scope)
    assert_same_state(state(scope), saved)
    other, scope = sg.Program(), sg.Scope()
    with sg.program_guard(other, sg.Program()):
        rows = sg.nn.embedding(sg.data("c", [-1, 1], "int64"), [701, 8], param_attr="embedding_2.w")
    sg.load(other, tmp_path / "saved", scope=scope)
    np.testing.assert_array_equal(
        sg.Executor(scope=scope).run(other, {"c": [700]}, rows)[0], saved["embedding_2.w"][700:]
    )


def set_version(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps(manifest | {"version": 99}))


DAMAGE = {
    "flipped bit": ("damaged", lambda folder: flip_a_bit(largest_file(folder))),
    "truncated": ("damaged", lambda folder: largest_file(folder).write_bytes(b"x" * 100)),
    "missing file": ("damaged|incomplete", lambda folder: largest_file(folder).unlink()),
    "flipped manifest": ("damaged", lambda folder: flip_a_bit(folder / "manifest.json")),
    "no manifest": ("has no manifest.json", lambda folder: (folder / "manifest.json").unlink()),
    "no folder": ("no such folder", shutil.rmtree),
    "newer": ("version 99.*upgrade", set_version),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_refused_and_changes_nothing(kind, program, tmp_path):
    slots, vectors, executor = large_tables()
    sg.save(program, tmp_path / "saved")
    sg.save_inference_model(tmp_path / "model", slots, vectors, executor)
    executor.run(feed={"a": [1], "b": [1]})
    before, (message, damage) = state(), DAMAGE[kind]
    damage(tmp_path / "saved")
    damage(tmp_path / "model")
    with pytest.raises(sg.StorageError, match=message):
        sg.load(program, tmp_path / "saved")
    with pytest.raises(sg.StorageError, match=message):
        sg.load_inference_model(tmp_path / "model")
    assert_same_state(before, state())


def test_a_checkpoint_that_lacks_rows_is_never_committed(program, tmp_path, monkeypatch):
    sg.nn.fc(sg.data("x", [-1, 3]), 2, name="layer")
    started()
    monkeypatch.setattr("slotgraph.executor.checkpoint.writing._own_blocks", lambda rows, workers: ())
    with pytest.raises(sg.StorageError, match=r"does not hold all the rows of 'layer\."):
        sg.save(program, tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


def test_loading_into_another_program_lists_the_differences(program, tmp_path):
    sg.nn.fc(sg.data("x", [-1, 2]), 3, bias_attr=False)
    started()
    sg.save(program, tmp_path / "saved")
    other = sg.Program()
    with sg.program_guard(other, sg.Program()):
        sg.nn.fc(sg.data("x", [-1, 2]), 4)
    with pytest.raises(
        sg.ProgramError, match=r"'fc_0.w' is float32\[2, 3\], not float32\[2, 4\]\n  'fc_0.b' is missing"
    ):
        sg.load(other, tmp_path / "saved")


def test_only_our_own_folders_are_overwritten(program, tmp_path):
    slots, vectors, executor = large_tables()
    for name, save in {
        "saved": lambda path: sg.save(program, path),
        "model": lambda path: sg.save_inference_model(path, slots, vectors, executor),
    }.items():
        save(tmp_path / name)
        save(tmp_path / name)
        (tmp_path / name / "notes.txt").write_text("mine")
        for path in (tmp_path / name, tmp_path, tmp_path / name / "notes.txt"):
            with pytest.raises(sg.StorageError, match="will not overwrite"):
                save(path)
        assert (tmp_path / name / "notes.txt").read_text() == "mine"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "saved"]


def test_a_failed_save_keeps_the_earlier_one(program, tmp_path, monkeypatch):
    case, executor = trained()
    sg.save(program, tmp_path / "saved")
    saved = state()
    executor.run(feed=case.feed)

    def full(path):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(folders, "sync", full)
    with pytest.raises(sg.StorageError, match="No space left"):
        sg.save(program, tmp_path / "saved")
    sg.load(program, tmp_path / "saved")
    assert_same_state(saved, state())
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]


@pytest.mark.parametrize("in_one_step", [True, False])
def test_a_folder_is_replaced_whole(in_one_step, tmp_path, monkeypatch):
    notes = folders.FolderFormat("notes", 1, "some notes")
    if not in_one_step:
        monkeypatch.setattr(folders, "_exchanged", lambda first, second: False)
    for name in ("old", "new"):
        with notes.replacing(tmp_path / "notes") as new:
            new.mkdir()
            (new / name).touch()
            notes.write_manifest(new, {})
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["manifest.json", "new", "notes"]


@pytest.mark.parametrize("seed", range(4))
def test_an_inference_model_scores_as_the_test_clone_did(seed, program, tmp_path):
    case, executor = trained(seed)
    feeds, logit = [name for name in case.feed if name != "label"], case.fetches[1]
    (expected,) = executor.run(program.clone(for_test=True), case.feed, logit)
    sg.save_inference_model(tmp_path / "model", feeds, [logit], executor)
    executor.run(feed=case.feed)
    before = state()
    loaded, names, targets = sg.load_inference_model(tmp_path / "model")
    assert names == feeds
    assert not loaded.graph.of_kind("optimize", "dropout", "assign", "clock")
    np.testing.assert_allclose(
        executor.run(loaded, {name: case.feed[name] for name in names}, targets)[0], expected, atol=1e-6
    )
    assert_same_state(before, state())


def test_a_feed_list_must_cover_the_target(tmp_path):
    case, executor = trained()
    with pytest.raises(sg.ProgramError, match="also needs 'label' among the feeds"):
        sg.save_inference_model(
            tmp_path / "model", [name for name in case.feed if name != "label"], case.loss, executor
        )
    with pytest.raises(sg.ProgramError, match="is a table, which cannot be an inference model's output"):
        sg.save_inference_model(
            tmp_path / "model", [], sg.default_main_program().graph.of_kind("table")[0].output, executor
        )
    assert not list(tmp_path.iterdir())
