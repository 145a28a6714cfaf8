"""Runs the commands of docs/live.md, and those of the jobs in deploy/."""

import datetime
import json
import os
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import yaml

from slotgraph.executor import native
from slotgraph.executor.export.promotions import Promotions
from tests.server.support import serving, wait_until
from tests.slotgraph.jobs.test_jobs import clicks
from tests.slotgraph.test_cli import invoke
from tests.slotgraph.test_docs import ROOT, blocks
from tests.week import week


@pytest.fixture
def logs(tmp_path, monkeypatch):
    """Writes the first days of a week into these folders, each as its day and its evening."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)

    def write(*folders):
        week(tmp_path)
        for number, folder in enumerate(map(Path, folders), 1):
            folder.mkdir(parents=True)
            rows = pd.read_csv(f"day{number}.csv")[["time", "user", "item", "click"]]
            is_evening = rows.time > rows.time.quantile(0.8)
            rows["time"] = pd.to_datetime(rows.time, unit="s").dt.strftime("%Y-%m-%dT%H:%M:%SZ")
            rows[~is_evening].to_csv(folder / "day.csv", index=False)
            rows[is_evening].to_csv(folder / "evening.csv", index=False)

    return write


@pytest.mark.skipif(not native.core(), reason="the native core is missing")
def test_the_manuals_day(logs):
    logs("monday", "tuesday")
    first, requests, night = (
        [shlex.split(line) for line in block.splitlines()] for block in blocks("docs/live.md", "sh")
    )
    for line in first[:-1]:
        invoke(*line[1:])
    with serving(*first[-1][2:-1]) as server:
        addressed = ([each.replace(":8000", f":{server.port}") for each in line] for line in requests)
        scored, shown, clicked = (
            json.loads(subprocess.check_output([*each, "--noproxy", "*", "--fail"])) for each in addressed
        )
        assert 0 < scored["scores"]["click"][0] < 1 and shown["counted"] == clicked["repeated"] == 1
        invoke(*night[0][1:])
        for line in night[1:]:
            invoke(*line[1:])
            live = Promotions.read(Path("live")).kept[-1].model
            assert (live == scored["model"]) == ("--undo" in line)
            wait_until(lambda live=live: server.ask("/v2/models/model")[1]["versions"] == [live])


def container(name):
    spec = next(yaml.safe_load_all((ROOT / f"deploy/{name}.yaml").read_text()))["spec"]
    return spec.get("jobTemplate", {"spec": spec})["spec"]["template"]["spec"]["containers"][0]


def test_the_daily_job_trains_on_from_the_day_before(logs, monkeypatch):
    logs("logs/2026-06-01", "logs/2026-06-02")
    invoke(
        "train",
        "--train",
        "logs/2026-06-01/day.csv",
        "--time",
        "time",
        "--label-delay",
        "15m",
        "--epochs",
        1,
        "--out",
        "runs/2026-06-01",
    )
    *shell, script = container("daily")["command"]
    night = datetime.date(2026, 6, 3)
    subprocess.run([*shell, script.replace("-d '", f"-d '{night} ")], check=True)
    assert "runs/2026-06-01" in Path("runs/2026-06-02/resolved.yaml").read_text()
    assert Promotions.read(Path("live")).history[0]["run"] == "runs/2026-06-02"


def test_the_workers_job_runs_on_loopback(logs):
    Path("logs").mkdir()
    clicks().drop(columns=["buy", "history"]).to_csv("logs/day.csv", index=False)
    worker = container("workers")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = {"SLOTGRAPH_COORDINATOR": f"127.0.0.1:{free.getsockname()[1]}"}
    started = [
        subprocess.Popen(
            [*worker["command"], "--epochs", "1"],
            env=os.environ | {each["name"]: each.get("value", index) for each in worker["env"]} | address,
        )
        for index in "01"
    ]
    try:
        assert [each.wait(120) for each in started] == [0, 0] and Path("run/model").is_dir()
    finally:
        for each in started:
            each.kill()
