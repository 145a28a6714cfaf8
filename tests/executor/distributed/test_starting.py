"""Workers' cores and addresses, and starting them under a scheduler. All of it stays on loopback."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import slotgraph as sg
from slotgraph.executor.distributed.environment import membership
from tests.support import launched

MEET = """
import psutil
from slotgraph import fleet
fleet.init()
everyone = fleet.util.all_gather(fleet.worker_index())
own = [each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"]
assert own and all(ip.removeprefix("::ffff:") == "127.0.0.1" for ip in own), own
fleet.util.print_on_rank(str(everyone), 0)
"""
SLURM = {
    "SLURM_JOB_ID": str(os.getpid()),
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURM_STEP_NUM_NODES": "1",
    "SLURM_PROCID": "1",
    "SLURM_LOCALID": "1",
}
MPI = {
    f"OMPI_COMM_WORLD_{name}": str(value)
    for name, value in {"SIZE": 8, "RANK": 6, "LOCAL_SIZE": 4, "LOCAL_RANK": 2}.items()
}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux keeps a process to its cores")
def test_workers_get_cores_of_their_own_if_there_are_enough():
    def cores(workers, *flags):
        script = "import os; os.write(1, b'%a\\n' % sorted(os.sched_getaffinity(0)))"
        printed = launched("--nproc", workers, *flags, sys.executable, "-c", script).stdout
        return sorted(map(json.loads, printed.splitlines()))

    every = sorted(os.sched_getaffinity(0))
    assert cores(len(every)) == [[core] for core in every]
    assert cores(2, "--share-cores") == [every] * 2
    assert cores(len(every) + 1) == [every] * (len(every) + 1)


def test_slurms_tasks_on_one_machine_meet_on_loopback():
    tasks = [
        subprocess.Popen(
            [sys.executable, "-c", MEET],
            env=os.environ | SLURM | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    assert [task.communicate(timeout=120)[0] for task in tasks] == ["[0, 1]\n", ""]
    assert [task.returncode for task in tasks] == [0, 0]


@pytest.mark.skipif(not all(map(shutil.which, ["mpirun", "ip"])), reason="needs Open MPI and iproute2")
def test_mpiruns_ranks_meet_on_loopback():
    """mpirun listens on every other interface, so it gets a network that has none."""
    alone = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    start = [*alone, "mpirun", "--allow-run-as-root", "--oversubscribe", "-H", "localhost:2", "-n", "2"]
    assert subprocess.check_output([*start, sys.executable, "-c", MEET], text=True, timeout=120) == "[0, 1]\n"


def test_xla_waits_for_a_busy_worker_as_long_as_we_say():
    script = """
import signal
from slotgraph import fleet
from slotgraph.executor.distributed import joining
joining.PATIENCE_SECONDS = type("Short", (int,), {"__floordiv__": lambda *_: 5})(3)  # but minutes to start
fleet.init()
fleet.util.barrier()
signal.pause() if fleet.worker_index() else fleet.util.barrier()
"""
    assert "cannot be reached" in launched("--nproc", 2, sys.executable, "-c", script, fails=True).stderr


def test_what_the_schedulers_variables_mean(monkeypatch):
    def given(variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            own = membership()
            return own and (*own, own.host)

    named = {"SLOTGRAPH_COORDINATOR": "first.invalid:9", "SLOTGRAPH_INTERFACE": "lo"}
    assert given(SLURM | {"SLURM_STEP_NUM_TASKS": "1"}) is None
    assert given(SLURM | {"SLURM_STEP_NUM_NODES": "2"}) == (2, 1, None, None, None)
    assert given(SLURM)[2] == given(SLURM | {"CUDA_VISIBLE_DEVICES": "2,3"})[2] == [1]
    for own in ({"CUDA_VISIBLE_DEVICES": "3"}, {"CUDA_VISIBLE_DEVICES": "2,3", "SLURM_GPUS_PER_TASK": "2"}):
        assert given(SLURM | own)[2] is None
    assert given(SLURM | {"SLURM_STEP_ID": "0"})[3] != given(SLURM | {"SLURM_STEP_ID": "1"})[3]
    assert given(SLURM | MPI | named) == (8, 6, [2], "first.invalid:9", "127.0.0.1")
    assert given(MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "8"})[4] == "127.0.0.1"
    with pytest.raises(sg.ProgramError, match="mpirun -x SLOTGRAPH_COORDINATOR=HOST:PORT"):
        given(MPI)
    with pytest.raises(sg.ProgramError, match="'SLURM_LOCALID' is not set"):
        given({"SLURM_STEP_NUM_TASKS": "2"})
