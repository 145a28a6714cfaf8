"""Replacing an output never lets more people read it."""

import os
import stat
import struct

import pytest

import slotgraph as sg
from slotgraph.executor.system.locations import replacing_file, write_file
from tests.executor.system.test_locations import CSV, invoke, model


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(autouse=True)
def open_umask():
    earlier = os.umask(0o022)
    yield
    os.umask(earlier)


@pytest.mark.parametrize("old", [0o600, 0o640, 0o444, 0o664], ids=oct)
def test_a_file_keeps_its_mode_and_is_built_in_private(old, tmp_path):
    write_file(path := tmp_path / "scores", b"old")
    assert mode(path) == 0o644
    path.chmod(old)
    (link := tmp_path / "link").symlink_to(path)
    with replacing_file(link) as new:
        new.write_bytes(b"new")
        assert mode(new.parent) == 0o700
    assert (mode(path), path.read_bytes()) == (old, b"new")


def test_a_folder_keeps_its_modes_and_new_entries_take_the_strictest(program, tmp_path):
    model()
    sg.save(program, saved := tmp_path / "saved")
    for path in (saved, *saved.rglob("*")):
        path.chmod(0o750 if path.is_dir() else 0o600)
    (saved / "manifest.json").chmod(0o640)
    before = set(saved.rglob("*"))
    sg.save(program, saved)
    assert set(saved.rglob("*")) - before  # Orbax names its files at random
    for path in (saved, *saved.rglob("*")):
        assert mode(path) == (0o750 if path.is_dir() else 0o640 if path.name == "manifest.json" else 0o600)


def test_the_group_is_kept_or_else_gets_no_more_than_everyone(tmp_path, monkeypatch):
    others = [12345] if os.getuid() == 0 else sorted(set(os.getgroups()) - {os.getgid()})
    if not others:
        pytest.skip("this user is in one group")
    write_file(path := tmp_path / "scores", b"old")
    os.chown(path, -1, others[0])
    path.chmod(0o640)
    write_file(path, b"new")
    assert (path.stat().st_gid, mode(path)) == (others[0], 0o640)

    def refuse(*arguments):
        raise PermissionError

    monkeypatch.setattr(os, "chown", refuse)
    write_file(path, b"newer")
    assert mode(path) == 0o600


def test_an_access_list_is_kept(tmp_path):
    write_file(path := tmp_path / "scores", b"old")
    # The owner and the user 12345 may read, but not the group, though the mode's group bits are set.
    entries = [(1, 6, -1), (2, 4, 12345), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    access = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *each) for each in entries)
    try:
        os.setxattr(path, "system.posix_acl_access", access)
    except (AttributeError, OSError):
        pytest.skip("this file system has no access lists")
    write_file(path, b"new")
    assert os.getxattr(path, "system.posix_acl_access") == access


def test_every_output_of_the_commands_stays_private(tmp_path):
    (data := tmp_path / "clicks.csv").write_text(CSV)
    run = (out := tmp_path / "out") / "run"

    def write_all(epochs):
        invoke("train", "--model", "lr", "--train", data, "--epochs", epochs, "--out", run)
        invoke("predict", run, data, "--out", out / "scores")
        invoke("eval", run, data, "--report", out / "report.html")
        invoke("export", run, "--to", "onnx", "--out", out / "model.onnx")
        invoke("export", run, "--to", "fp32", "--out", out / "exported")
        return [path for path in out.rglob("*") if "checkpoints" not in path.parts]

    for path in write_all(1):
        path.chmod(mode(path) & 0o700)
    assert [path for path in write_all(2) if mode(path) & 0o77] == []
