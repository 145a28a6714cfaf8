"""One job at a time writes a folder, on a local disk or on an S3 server."""

import errno
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import s3fs

import slotgraph as sg
from slotgraph.executor.system import claims
from slotgraph.executor.system.claims import claimed
from slotgraph.executor.system.locations import as_path, replacing_file, write_file
from slotgraph.jobs.run import training
from tests.executor.system.test_locations import CSV, model, train
from tests.slotgraph.jobs.support import checked


@pytest.fixture(params=["local", "s3"])
def folder(request, tmp_path):
    return (
        tmp_path / "run" if request.param == "local" else as_path(f"{request.getfixturevalue('s3').url}/run")
    )


@pytest.fixture
def job(tmp_path):
    (data := tmp_path / "clicks.csv").write_text(CSV)
    return {"model": "lr", "train": str(data), "epochs": 2, "batch_size": 8}


@pytest.fixture
def other_machine(monkeypatch, tmp_path):
    """No holder's file lock can be seen."""
    names = (tmp_path / f"sign-{number}" for number in range(10_000))

    def sign_of_life(token, lock=threading.Lock()):  # noqa: B008
        with lock:
            return next(names)

    monkeypatch.setattr(claims, "_sign_of_life", sign_of_life)
    monkeypatch.setattr(claims, "RENEWAL_SECONDS", 0.05)


def test_a_second_job_is_refused_before_it_reads_its_data(folder, job):
    with claimed(folder), pytest.raises(sg.StorageError, match=r"another job is using .*run;"):
        sg.train(job, train="absent.csv", out=str(folder))
    with claimed(folder), claimed(folder / "checkpoints"):
        write_file(folder / "checkpoints" / "file", b"ours")


def test_loops_and_saves_claim_their_folders(s3, program):
    executor, _ = model()
    with claimed(as_path(f"{s3.url}/run")):
        for write in (lambda place: train(executor, place), lambda place: sg.save(program, place)):
            with pytest.raises(sg.StorageError, match="another job is using"):
                write(f"{s3.url}/run")
    assert s3.keys() == []


def test_of_jobs_that_start_together_one_wins(s3):
    folder, together = as_path(f"{s3.url}/run"), threading.Barrier(4, timeout=60)

    def attempt(number):
        together.wait()
        try:
            with claimed(folder):
                together.wait()
                return True
        except sg.StorageError:
            together.wait()
            return False

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(attempt, range(4))) == [False, False, False, True]


def test_a_living_job_on_another_machine_keeps_its_claim(s3, other_machine):
    with claimed(folder := as_path(f"{s3.url}/run")):
        with pytest.raises(sg.StorageError, match="another job is using"), claimed(folder):
            pass
        write_file(folder / "file", b"ours")
    assert s3.keys() == ["run/file"]


KILLED = """
import os, sys
from slotgraph.executor.system.claims import claimed
from slotgraph.executor.system.locations import as_path
with claimed(as_path(sys.argv[1])):
    os.kill(os.getpid(), 9)
"""


def test_a_job_killed_on_this_machine_is_taken_over_without_a_wait(s3, caplog):
    subprocess.run([sys.executable, "-c", KILLED, f"{s3.url}/run"], timeout=120)
    assert s3.keys() == ["run/.claims/1"]
    with claimed(as_path(f"{s3.url}/run")):
        assert "run/.claims/1" not in s3.keys()  # noqa: SIM118
    assert s3.keys() == [] and "waiting" not in caplog.text


def test_a_job_killed_on_another_machine_is_taken_over_when_its_lease_expires(s3, monkeypatch, caplog):
    monkeypatch.setattr(claims, "RENEWAL_SECONDS", 0.05)
    monkeypatch.setattr(claims, "EXPIRY_SECONDS", 0.1)
    s3.put("run/.claims/41", b"a dead job's")
    with claimed(folder := as_path(f"{s3.url}/run")):
        write_file(folder / "file", b"ours")
    assert s3.keys() == ["run/file"] and "waiting up to" in caplog.text


def test_a_job_that_has_lost_its_lease_writes_nothing_more(s3, job, monkeypatch):
    monkeypatch.setattr(claims, "RENEWAL_SECONDS", 3600)
    taken = {}

    def take_over(epoch, merit):
        s3.put("run/.claims/2", b"another job's")
        s3.client.delete_object(Bucket=s3.bucket, Key="run/.claims/1")
        taken.update({key: s3.get(key) for key in s3.keys()})  # noqa: SIM118

    with pytest.raises(sg.StorageError, match="writes nothing more"):
        training.train(*checked(job | {"valid": job["train"], "out": f"{s3.url}/run"}), watcher=take_over)
    assert {key: s3.get(key) for key in s3.keys()} == taken  # noqa: SIM118


def test_a_job_whose_folder_was_moved_away_leaves_the_next_one_alone(tmp_path):
    with claimed(folder := tmp_path / "run"):
        folder.rename(tmp_path / "moved")
        with pytest.raises(sg.StorageError, match="writes nothing more"):
            write_file(folder / "metrics.jsonl", b"late")
    assert not folder.exists()


def test_a_store_without_conditional_writes_still_has_claims(s3, monkeypatch):
    pipe = s3fs.S3FileSystem._pipe_file

    async def unconditional(system, path, data, mode="overwrite"):
        if mode == "create":
            raise OSError(errno.ENOSYS, "not implemented")
        return await pipe(system, path, data)

    monkeypatch.setattr(s3fs.S3FileSystem, "_pipe_file", unconditional)
    folder = as_path(f"{s3.url}/run")
    folder = folder.__class__(str(folder), use_listings_cache=False, skip_instance_cache=True)
    with claimed(folder), pytest.raises(sg.StorageError, match="another job"), claimed(folder):
        pass


def test_a_misspelt_bucket_is_refused_and_not_created(s3, job, program):
    model()
    before, place = s3.client.list_buckets()["Buckets"], f"{s3.url}x/run"
    for write in (
        lambda: sg.train(job, train="absent.csv", out=place),
        lambda: sg.save(program, place),
        lambda: next(iter(sg.train_epoch_range(1, place))),
        lambda: write_file(as_path(place), b"scores"),
        lambda: replacing_file(as_path(place)).__enter__(),  # before anything is scored
    ):
        with pytest.raises(sg.StorageError, match=f"{s3.bucket}x/run: .*bucket .*does not exist"):
            write()
    assert s3.client.list_buckets()["Buckets"] == before


def test_a_job_that_fails_before_it_writes_leaves_no_folder(tmp_path, job):
    with pytest.raises(sg.DataError):
        sg.train(job, train="absent.csv", out=tmp_path / "runs" / "first")
    assert not (tmp_path / "runs").exists()
