"""A scheduler's tasks are one job only if they run the same command. All of it stays on loopback."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from click.testing import CliRunner

import slotgraph as sg
from slotgraph.cli import slotgraph
from slotgraph.executor.distributed import joining, roll_call
from slotgraph.executor.distributed.environment import Membership, membership


def under_srun(task):
    return {
        "SLURM_JOB_ID": str(os.getpid()),
        "SLURM_STEP_ID": "7",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_NUM_NODES": "1",
        "SLURM_PROCID": str(task),
        "SLURM_LOCALID": str(task),
    }


def under_mpirun(task):
    numbers = {"SIZE": 2, "LOCAL_SIZE": 2, "RANK": task, "LOCAL_RANK": task}
    return {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in numbers.items()}


@pytest.fixture
def address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    """A folder with a model, two files of 300 and 500 rows, and each file's scores from a lone process."""
    folder, rng = tmp_path_factory.mktemp("tasks"), np.random.default_rng(0)
    for task, rows in enumerate((300, 500)):
        lines = (f"i{item},{item % 2}\n" for item in rng.integers(20, size=rows))
        (folder / f"{task}.csv").write_text("item,click\n" + "".join(lines))
    sg.train(train=str(folder / "0.csv"), model="lr", epochs=1, out=str(folder / "run"))
    commands = (["predict", str(folder / "run/model"), str(folder / f"{task}.csv")] for task in (0, 1))
    return folder, [CliRunner().invoke(slotgraph, each, catch_exceptions=False).stdout for each in commands]


def predict_in_two_tasks(folder, out, variables):
    command = [sys.executable, "-m", "slotgraph", "predict", folder / "run/model"]
    tasks = [
        subprocess.Popen(
            [*command, folder / f"{task}.csv", "--out", out / str(task)],
            env=os.environ | variables(task),
            stderr=subprocess.PIPE,
            text=True,
        )
        for task in (0, 1)
    ]
    try:
        return [(task.communicate(timeout=200)[1], task.returncode) for task in tasks]
    finally:
        for task in tasks:
            task.kill()


def test_tasks_with_their_own_files_write_their_own_outputs(scored, address, tmp_path):
    folder, expected = scored
    meeting = {"SLOTGRAPH_COORDINATOR": address}
    for log, status in predict_in_two_tasks(folder, tmp_path, lambda task: under_srun(task) | meeting):
        assert status == 0 and "works alone" in log, log
    assert [(tmp_path / name).read_text() for name in "01"] == expected
    assert [len(each.splitlines()) for each in expected] == [300, 500]


def test_the_workers_of_one_job_refuse_different_outputs(scored, address, tmp_path):
    job = {"SLOTGRAPH_COORDINATOR": address, "SLOTGRAPH_WORKERS": "2"}
    results = predict_in_two_tasks(scored[0], tmp_path, lambda task: job | {"SLOTGRAPH_WORKER": str(task)})
    assert all(status for _, status in results) and any("the same --out" in log for log, _ in results)
    assert not list(tmp_path.iterdir())


def verdicts(commands, address, monkeypatch):
    """Each task that has a command takes part, on a thread of its own."""
    monkeypatch.setattr(roll_call, "_command_digest", commands.__getitem__)
    tasks = [Membership(len(commands), task, None, address) for task, own in enumerate(commands) if own]
    with ThreadPoolExecutor(len(tasks)) as threads:
        return list(threads.map(lambda own: roll_call.are_one_job(own, address), tasks))


@pytest.mark.parametrize(
    "commands", ["aa", "ab", "a" * 40, "aaab", "baaa", "aabb"], ids=lambda text: text[:5]
)
def test_all_tasks_reach_the_same_verdict(commands, address, monkeypatch, caplog):
    assert verdicts(commands, address, monkeypatch) == [len(set(commands)) == 1] * len(commands)
    assert "not all tasks started" not in caplog.text


@pytest.mark.parametrize("commands", [["a", None], [None, "a"], ["a", "a", None]], ids=str)
def test_nobody_waits_for_ever_for_a_task_that_runs_something_else(commands, address, monkeypatch, caplog):
    monkeypatch.setattr(roll_call, "_SECONDS_BEHIND_A_SCRIPT", 0.2)
    assert verdicts(commands, address, monkeypatch) == [False] * (len(commands) - 1)
    assert "not all tasks started" in caplog.text


def test_the_first_task_does_not_wait_for_the_rest_once_one_differs(address, monkeypatch, caplog):
    monkeypatch.setattr(roll_call, "_command_digest", "abc".__getitem__)
    with ThreadPoolExecutor(2) as threads:
        tasks = [Membership(3, task, None, address) for task in (0, 1)]
        assert not any(threads.map(roll_call.are_one_job, tasks, [address] * 2))
    assert not roll_call.are_one_job(Membership(3, 2, None, address), address)
    assert caplog.text.count("folders or pipes differ") == 3


def test_a_taken_port_is_named(address):
    host, port = address.split(":")
    with (
        socket.create_server((host, int(port))),
        pytest.raises(sg.ProgramError, match=f"listen on {address}"),
    ):
        roll_call.are_one_job(Membership(2, 0, None, address), address)


def test_what_makes_two_commands_differ(tmp_path, monkeypatch):
    def digest(task, *arguments):
        monkeypatch.setattr(sys, "argv", ["slotgraph", *arguments])
        return roll_call._command_digest(task)

    first = digest(0, "train", "--out", "run")
    assert digest(1, "train", "--out", "run") == first != digest(1, "train", "--out", "other")
    for pipe in ("-", "--train=-", "/dev/stdin", "/dev/fd/63"):
        assert digest(0, "eval", pipe) != digest(1, "eval", pipe)
    monkeypatch.chdir(tmp_path)
    assert digest(1, "train", "--out", "run") != first


@pytest.mark.parametrize("scheduler", [under_srun, under_mpirun])
def test_a_task_that_is_alone_stays_so(scheduler, monkeypatch):
    """As does one that `launch --nproc 1` starts, which has the same variable."""
    asked = []
    monkeypatch.setattr(os, "environ", os.environ | scheduler(1))
    monkeypatch.setattr(joining, "are_one_job", lambda own, _: asked.append(own.number))
    sg.fleet.init()
    sg.fleet.init()
    assert asked == [1] and sg.fleet.worker_num() == 1
    assert os.environ["SLOTGRAPH_WORKERS"] == "1" and membership() is None


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (under_srun(1) | {"SLURM_STEP_NODELIST": "node[03-09],other"}, "node03:9"),
        (under_mpirun(1) | {"OMPI_MCA_orte_hnp_uri": "4096.0;tcp://127.0.0.2,127.0.0.3:5"}, "127.0.0.2:9"),
    ],
)
def test_tasks_on_several_machines_meet_on_the_first(variables, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | variables | {"JAX_COORDINATOR_PORT": "9"})
    assert joining._coordinator(Membership(2, 1, None, None)) == expected
