"""Files and objects that change while a process lives are noticed."""

import os
import zlib
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest

import slotgraph as sg
from slotgraph.executor.data.datasets import batching
from slotgraph.executor.data.datasets.dataset import QueueDataset
from slotgraph.executor.data.files import chunks
from slotgraph.executor.data.files.identity import identity
from slotgraph.executor.data.files.opening import expand_paths
from slotgraph.jobs.run import training
from tests.executor.system.test_locations import invoke
from tests.slotgraph.jobs.support import checked


def clicks(flip=0, rows=90):
    """Flipping the labels keeps the size."""
    lines = (f"{int(row % 3 == 0) ^ flip},s{row % 6}\n" for row in range(rows))
    return ("click,site\n" + "".join(lines)).encode()


def write_keeping_times(path, content):
    before = path.stat() if path.exists() else None
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    if before:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture(params=["local", "s3"])
def place(request, tmp_path):
    """Its `put` writes as another program would, behind fsspec's back and leaving the times as they were."""
    if request.param == "s3":
        return request.getfixturevalue("s3")
    return SimpleNamespace(url=str(tmp_path), put=lambda key, data: write_keeping_times(tmp_path / key, data))


def numbers(path, threads=1, **options):
    dataset = QueueDataset()
    dataset.init(10, [sg.data("n", [-1, 1], "int64")], thread_num=threads, **options)
    dataset.set_filelist(path)
    return dataset


def values(batches):
    return [int(value) for batch in batches for value in np.ravel(batch["n"])]


def test_an_identity_follows_every_rewrite(place):
    for flip in (0, 1, 0, 1):
        place.put("a.csv", content := clicks(flip))
        assert identity(f"{place.url}/a.csv")[1:] == [len(content), zlib.crc32(content)]


def test_objects_that_are_added_replaced_or_deleted_are_listed(s3):
    s3.put("days/1.txt", b"1 5\n")
    fsspec.filesystem("s3").ls(f"{s3.url}/days")  # the user's own listing is cached
    assert expand_paths(f"{s3.url}/days") == [f"{s3.url}/days/1.txt"]
    s3.put("days/1.txt", b"1 6\n1 7\n")
    s3.put("days/2.txt", b"1 8\n")
    assert values(numbers(f"{s3.url}/days")) == [6, 7, 8]
    s3.client.delete_object(Bucket=s3.bucket, Key="days/1.txt")
    assert expand_paths(f"{s3.url}/days/*.txt") == [f"{s3.url}/days/2.txt"]


def test_a_dataset_reads_a_rewritten_file_afresh_and_says_so(place, monkeypatch, caplog):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 64)
    short, long = list(range(10)) * 10, list(range(100, 200))
    place.put("a.txt", "".join(f"1 {each}\n" for each in short + long).encode())
    dataset = numbers(f"{place.url}/a.txt", rows=(100, None))
    assert values(dataset) == values(dataset) == long and not caplog.text
    place.put("a.txt", "".join(f"1 {each}\n" for each in long + short).encode())  # at the same size
    assert values(dataset) == short
    assert caplog.text.count("a.txt has changed since the last pass") == 1


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    "new", [b"1 2\n" * 400_000, b"1 1\n", b"x" * 1_600_000], ids=["same size", "cut", "bad"]
)
def test_a_pass_hands_out_nothing_that_was_written_during_it(new, threads, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1 << 14)
    (path := tmp_path / "a.txt").write_bytes(b"1 1\n" * 400_000)
    batches = numbers(path, threads).batches()
    seen = set(values([next(batches)]))
    write_keeping_times(path, new)
    with pytest.raises(sg.DataError, match=r"a\.txt changed while it was being read"):
        for batch in batches:
            seen.add(int(np.max(batch["n"])))
    assert seen == {1}


def test_an_object_replaced_during_a_pass_ends_it(s3):
    s3.put("a.txt", b"1 1\n" * 400_000)
    s3.put("b.txt", b"1 1\n")
    batches = numbers(s3.url).batches()
    next(batches)
    s3.put("b.txt", b"1 2\n")
    with pytest.raises(sg.DataError, match=r"b\.txt changed while it was being read"):
        values(batches)


def job_on(place, out, **settings):
    files = {"train": f"{place.url}/train", "valid": f"{place.url}/valid.csv"}
    return checked({"model": "lr", "epochs": 3, "batch_size": 8, "out": str(out), **files, **settings})


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """The scores of the job whose files nobody touches."""
    folder = tmp_path_factory.mktemp("undisturbed")
    for key in ("train/1.csv", "valid.csv"):
        write_keeping_times(folder / key, clicks())
    training.train(*job_on(SimpleNamespace(url=folder), folder / "run"))
    return invoke("predict", folder / "run", folder / "valid.csv").stdout


@pytest.fixture
def filled(place):
    for key in ("train/1.csv", "valid.csv"):
        place.put(key, clicks())
    return place


@pytest.mark.parametrize("key", ["train/1.csv", "valid.csv"])
def test_a_job_stops_at_a_rewritten_file_and_goes_on_once_it_is_back(
    key, filled, undisturbed, tmp_path, caplog
):
    """With the training file, the whole job lives beside its data, so on S3 too."""
    out = f"{tmp_path if key == 'valid.csv' else filled.url}/run"
    job = job_on(filled, out)
    with pytest.raises(sg.DataError, match=f"{key} has changed since this job began"):
        training.train(*job, watcher=lambda epoch, merit: filled.put(key, clicks(flip=1)))
    filled.put(key, clicks())
    training.train(*job)
    assert f"resuming from {out}/checkpoints" in caplog.text
    assert invoke("predict", out, f"{filled.url}/valid.csv").stdout == undisturbed


def test_a_job_saves_its_steps_when_a_file_changes_during_a_pass(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(batching, "BLOCK_ROWS", 16)
    for name in ("1.csv", "2.csv"):
        write_keeping_times(tmp_path / "train" / name, clicks())
    job = {"model": "lr", "train": tmp_path / "train", "epochs": 1, "batch_size": 8, "shuffle_buffer": 0}
    sg.train(job, out=tmp_path / "whole")
    pieces = QueueDataset._pieces

    def rewriting(*arguments, **options):
        for piece in pieces(*arguments, **options):
            write_keeping_times(tmp_path / "train" / "2.csv", clicks(flip=1))
            yield piece

    with monkeypatch.context() as patch, pytest.raises(sg.DataError, match=r"2\.csv has changed since"):
        patch.setattr(QueueDataset, "_pieces", rewriting)
        sg.train(job, out=tmp_path / "run", threads=1)
    with pytest.raises(sg.SlotgraphError, match=r"2\.csv has changed, at the same size"):
        sg.train(job, out=tmp_path / "run")
    write_keeping_times(tmp_path / "train" / "2.csv", clicks())
    sg.train(job, out=tmp_path / "run")
    assert "resuming from" in caplog.text
    resumed, whole = (
        invoke("predict", tmp_path / run, tmp_path / "train").stdout for run in ("run", "whole")
    )
    assert resumed == whole


def test_a_job_does_not_train_on_other_rows_than_it_fitted_its_features_on(filled, tmp_path, monkeypatch):
    learn = training.profile_of

    def learn_and_rewrite(*arguments):
        learned = learn(*arguments)
        filled.put("train/1.csv", clicks().replace(b"s1", b"s9"))
        return learned

    monkeypatch.setattr(training, "profile_of", learn_and_rewrite)
    with pytest.raises(sg.DataError, match="has changed since this job began"):
        training.train(*job_on(filled, tmp_path / "run"))


def test_a_job_is_not_disturbed_by_a_copy_or_by_a_file_that_comes_late(filled, undisturbed, tmp_path, caplog):
    def write(epoch, merit):
        filled.put("train/1.csv", clicks())
        filled.put("train/2.csv", clicks(flip=1))

    training.train(*job_on(filled, tmp_path / "run"), watcher=write)
    assert invoke("predict", tmp_path / "run", f"{filled.url}/valid.csv").stdout == undisturbed
    assert f"after it began: {filled.url}/train/2.csv" in caplog.text
    with pytest.raises(sg.SlotgraphError, match=r"2\.csv is new"):
        training.train(*job_on(filled, tmp_path / "run"))


def test_the_data_cache_does_not_answer_for_a_rewritten_file(place):
    features = [{"name": "site", "kind": "categorical", "encoding": "hash", "rows": 8}]
    for flip in (0, 1):
        place.put("a.csv", clicks(flip, rows=30_000))
        dataset = QueueDataset()
        dataset.init(30_000, features={"features": features, "labels": ["click"]})
        dataset.set_filelist(f"{place.url}/a.csv")
        assert sum(np.sum(batch["click"]) for batch in dataset) == (20_000 if flip else 10_000)
