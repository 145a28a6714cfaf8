"""Which model and deltas are chosen as a folder changes, with a stand-in for the workers."""

import shutil
from types import SimpleNamespace

import pytest

from slotgraph.executor.export.reading import ARTIFACT, DELTA
from slotgraph.executor.system.locations import as_path
from slotgraph.graph.errors import StorageError
from slotgraph.server import choosing
from tests.server.support import Versions
from tests.support import flip_a_bit, largest_file


@pytest.fixture
def folder(tmp_path):
    """A run with a model and two deltas, and a chooser that serves all three."""
    versions, run, refusals = Versions(), tmp_path / "run", {}
    digests = [versions.save(run / "model")]
    shutil.copytree(run, tmp_path / "backup")
    digests.append(versions.save(run / "first", base=run / "model"))
    digests.append(versions.save(run / "second", base=[run / "model", run / "first"]))

    def swap(chain):
        if error := refusals.get(chain[-1].stored.manifest["identity"]):
            raise error

    chooser = choosing.Chooser(run, swap)
    assert chooser.start(with_deltas=True) == []
    return SimpleNamespace(**locals())


def served(chooser):
    return [link.stored.manifest["identity"] for link in chooser.chain]


def test_deleting_the_newest_deltas_goes_back(folder):
    assert served(folder.chooser) == folder.digests
    shutil.rmtree(folder.run / "second")
    assert (folder.chooser.refresh(), served(folder.chooser)) == ([], folder.digests[:2])
    shutil.rmtree(folder.run)
    assert "no such folder" in folder.chooser.refresh()[0]
    assert served(folder.chooser) == folder.digests[:2]
    shutil.copytree(folder.tmp_path / "backup", folder.run)  # which keeps the times, as cp -a does
    assert (folder.chooser.refresh(), served(folder.chooser)) == ([], folder.digests[:1])


def test_the_newest_delta_is_served_through_a_gap_or_a_rewrite(folder):
    shutil.rmtree(folder.run / "first")
    assert "first is gone" in folder.chooser.refresh()[0]
    assert served(folder.chooser) == folder.digests
    (folder.run / "second/manifest.json").write_text("{")
    folder.chooser.refresh()
    assert served(folder.chooser) == folder.digests
    shutil.rmtree(folder.run / "second")
    assert (folder.chooser.refresh(), served(folder.chooser)) == ([], folder.digests[:1])


def test_a_model_saved_during_a_look_does_not_take_back_its_predecessors_deltas(folder, monkeypatch):
    read, saved = type(ARTIFACT).read_manifest, []

    def read_just_before_a_save(format, path):
        manifest = read(format, path)
        monkeypatch.undo()
        saved.append(folder.versions.save(folder.run / "model"))
        return manifest

    monkeypatch.setattr(type(ARTIFACT), "read_manifest", read_just_before_a_save)
    folder.chooser.refresh()
    assert served(folder.chooser) == folder.digests
    folder.chooser.refresh()
    assert served(folder.chooser) == saved


def test_a_start_serves_what_is_sound(folder):
    def start(with_deltas=True):
        chooser = choosing.Chooser(folder.run, folder.swap)
        return " ".join(chooser.start(with_deltas=with_deltas)), served(chooser)

    assert start(with_deltas=False) == ("", folder.digests[:1])
    folder.refusals[folder.digests[2]] = StorageError("it does not compile")
    assert start() == ("it does not compile", folder.digests[:2])
    flip_a_bit(largest_file(folder.run / "first"))
    problem, digests = start()
    assert "first is damaged" in problem and digests == folder.digests[:1]
    flip_a_bit(largest_file(folder.run / "model"))
    with pytest.raises(StorageError, match="model is damaged"):
        start()


@pytest.mark.parametrize("error", [StorageError("no memory"), ChildProcessError("a worker ended")])
def test_a_failure_that_passes_is_tried_again_at_growing_intervals(folder, monkeypatch, error):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(choosing, "time", clock)
    new = folder.versions.save(folder.run / "model")
    folder.refusals[new] = error
    assert folder.chooser.refresh() == [str(error)]
    clock.monotonic = lambda: 3
    assert folder.chooser.refresh() == [str(error)]
    folder.refusals.clear()
    clock.monotonic = lambda: 6
    assert (folder.chooser.refresh(), served(folder.chooser)) == ([str(error)], folder.digests)
    clock.monotonic = lambda: 8
    assert (folder.chooser.refresh(), served(folder.chooser)) == ([], [new])


def test_an_object_store_is_followed_too(s3):
    versions, run = Versions(), as_path(f"{s3.url}/run")
    digests = [versions.save(run / "model")]
    chooser = choosing.Chooser(run, lambda chain: None)
    assert (chooser.start(with_deltas=True), served(chooser)) == ([], digests)
    digests.append(versions.save(run / "deltas/first", base=run / "model"))
    assert (chooser.refresh(), served(chooser)) == ([], digests)
    DELTA.remove(run / "deltas/first")
    assert (chooser.refresh(), served(chooser)) == ([], digests[:1])
