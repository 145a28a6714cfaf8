"""A search goes on after its journal was cut short."""

import json

import pytest

from slotgraph.executor.system.claims import claimed
from slotgraph.graph.errors import StorageError
from slotgraph.jobs.errors import JobError
from tests.executor.system.test_locations import CSV, invoke


def test_a_torn_last_line_is_dropped_and_other_damage_is_named(tmp_path):
    (data := tmp_path / "clicks.csv").write_text(CSV)
    command = ("tune", "--model", "lr", "--train", data, "--valid", data, "--epochs", 1, "--trials", 1)
    command += ("--json", "--out", tmp_path / "run")
    found = json.loads(invoke(*command).stdout)
    whole = (journal := tmp_path / "run" / "study.log").read_bytes()
    for torn in (whole[:-1], whole[:-9], whole + b'{"op_code":4,"wor', whole + bytes(50), whole + b"\xff{\n"):
        journal.write_bytes(torn)
        assert json.loads(invoke(*command).stdout) == found
        assert all(map(json.loads, journal.read_bytes().splitlines()))
    journal.write_bytes(damaged := whole + b"{\n" + whole)
    with pytest.raises(JobError, match=f"study.log is damaged at line {len(whole.splitlines()) + 1}"):
        invoke(*command)
    assert journal.read_bytes() == damaged
    with claimed(tmp_path / "run"), pytest.raises(StorageError, match="another job is using"):
        invoke(*command)
