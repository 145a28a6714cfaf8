"""An opened model keeps its scores, whatever then happens to its folder."""

import errno
import pickle
import shutil
import tempfile

import numpy as np
import psutil
import pytest

import slotgraph as sg
from slotgraph.executor.export.artifact import Artifact
from tests.support import largest_file, started

ROWS = [{"ids": 3}, {"ids": 49_999}]


@pytest.fixture
def models(tmp_path):
    """Two models and a delta, which score every id as 1, 2 and 3."""
    ids = sg.data("ids", [-1, 1], "int64")
    score, executor = sg.nn.embedding(ids, [50_000, 1], param_attr="table"), started()
    for value, name in enumerate(("first", "second", "delta"), 1):
        sg.global_scope().set("table", np.full((50_000, 1), value))
        base = tmp_path / "first" if name == "delta" else None
        sg.save_inference_model(tmp_path / name, [ids], [score], executor, base=base)
    return tmp_path


def scores(predictor):
    (found,) = predictor.predict(ROWS).values()
    return found.ravel().tolist()


def test_scores_outlast_a_folder_that_is_overwritten_cut_short_or_deleted(models):
    predictor = sg.Predictor(models / "first", batch_sizes=[2])
    unpickled, artifact = pickle.loads(pickle.dumps(predictor)), Artifact.open(models / "first")
    for change in (
        lambda: shutil.copytree(models / "second", models / "first", dirs_exist_ok=True),
        lambda: largest_file(models / "first").write_bytes(b""),
        lambda: shutil.rmtree(models / "first"),
    ):
        change()
        assert scores(predictor) == scores(unpickled) == [1, 1]
        assert (artifact.arrays["table"].read(0, 50_000) == 1).all()
    predictor.update(models / "delta")
    largest_file(models / "delta").write_bytes(b"")
    assert scores(predictor) == [3, 3]


def test_the_copy_has_no_name_and_a_lack_of_room_is_explained(models, monkeypatch):
    (scratch := models / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    artifact = Artifact.open(models / "first")
    assert any(each.path.startswith(str(scratch)) for each in psutil.Process().memory_maps())
    assert not list(scratch.iterdir())
    del artifact
    assert not any(each.path.startswith(str(scratch)) for each in psutil.Process().memory_maps())

    def no_room():
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", no_room)
    with pytest.raises(sg.StorageError, match="No space left on device; set TMPDIR"):
        sg.Predictor(models / "first")
    in_place = pickle.loads(pickle.dumps(sg.Predictor(models / "first", batch_sizes=[2], copy=False)))
    assert str(largest_file(models / "first")) in {each.path for each in psutil.Process().memory_maps()}
    in_place.update(models / "delta")
    assert scores(in_place) == [3, 3]
