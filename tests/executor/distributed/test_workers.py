"""Jobs of several real processes, on loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys

import numpy as np
import psutil
import pytest

import slotgraph as sg
from slotgraph.jobs.api import FinishedRun
from tests.executor.distributed import (
    geo_job,
    job,
    messages_job,
    network,
    parsing_job,
    sharded_saving_job,
    windows_job,
)
from tests.support import assert_same_state, launched, state_by_id

JOB = (sys.executable, "-m", job.__name__)


def test_two_workers_of_two_devices_match_one_device_and_use_each_example_once(tmp_path):
    job.write_files(tmp_path)
    launched("--nproc", 2, "--", *JOB, "together", tmp_path)
    executor, feeds = job.counter()
    in_memory = job.dataset_on(job.files_in(tmp_path), feeds, sg.InMemoryDataset)
    expected = network.on_one_device() | {"shuffled": job.shuffled_rows(executor, in_memory)}
    for worker in range(2):
        assert_same_state(dict(np.load(tmp_path / f"worker-{worker}.npz")), expected, atol=1e-5, rtol=0)
    sg.load(None, tmp_path / "saved", scope=(scope := sg.Scope()))
    saved = state_by_id(scope)
    assert_same_state(saved, {name: expected[name] for name in saved}, atol=1e-5, rtol=0)


def test_where_the_workers_windows_end_changes_no_result(tmp_path):
    launched("--nproc", 2, "--", sys.executable, "-m", windows_job.__name__, tmp_path)
    expected = windows_job.outcomes()
    for worker in range(2):
        assert_same_state(dict(np.load(tmp_path / f"worker-{worker}.npz")), expected, atol=1e-5, rtol=0)


def test_geo_training_follows_its_rules_and_resumes_exactly(tmp_path):
    launched("--nproc", 2, "--devices", 2, "--", sys.executable, "-m", geo_job.__name__, tmp_path)


def test_messages_of_any_size_arrive_whole_and_every_workers_programs_are_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    launched("--nproc", 3, "--", sys.executable, "-m", messages_job.__name__, tmp_path)


def test_workers_that_share_the_parsing_get_the_features_and_batches_of_one(tmp_path):
    parsing_job.write_files(tmp_path)
    launched("--nproc", 3, "--", sys.executable, "-m", parsing_job.__name__, tmp_path)


def test_the_command_line_trains_in_geo_mode_and_scores_in_order(tmp_path):
    rows = np.random.default_rng(0).integers(20, size=70_000)  # enough for two exchanges of printed scores
    lines = (f"r{at},i{item},{(item + (at % 9 == 0)) % 2}\n" for at, item in enumerate(rows))
    (log := tmp_path / "log.csv").write_text("id,item,click\n" + "".join(lines))
    model, flags = tmp_path / "model", ["--model", "lr", "--id", "id", "--epochs", 1, "--sync-every", 20]
    commands = [
        ["train", *flags, "--train", log, "--valid-fraction", 0.1, "--out", tmp_path],
        ["predict", model, log, "--out", tmp_path / "scores"],
        ["eval", model, log, "--json"],
    ]
    script = "import sys, json, slotgraph.cli as c\n"
    script += "for each in json.loads(sys.argv[1]): c.slotgraph(each, standalone_mode=False)"
    listed = json.dumps([list(map(str, each)) for each in commands])
    done = launched("--nproc", 2, "--", sys.executable, "-c", script, listed)
    *_, evaluated = done.stdout.splitlines()
    assert done.stderr.count("too little work between exchanges") == 1
    alone = FinishedRun(model, {})
    assert json.loads(evaluated) == pytest.approx({"examples": len(rows), **alone.evaluate(log)})
    assert json.loads(evaluated)["auc"] > 0.88
    ids, scores = zip(*map(str.split, (tmp_path / "scores").read_text().splitlines()), strict=True)
    assert list(ids) == [f"r{at}" for at in range(len(rows))]
    np.testing.assert_allclose(np.float32(scores), alone.predict(log)["click"], atol=1e-6)


def steps_of(done):
    return list(map(json.loads, done.stdout.splitlines()))


def test_a_killed_worker_is_named_and_the_job_goes_on_with_any_number_of_workers(tmp_path, capsys):
    job.write_files(tmp_path)

    def run(out, *arguments, processes=2, restarts=0, fails=False):
        command = (*JOB, "killed", tmp_path, tmp_path / out, *arguments)
        return launched("--nproc", processes, "--restarts", restarts, "--", *command, fails=fails)

    def final(out):
        return dict(np.load(tmp_path / out / "final.npz"))

    expected, restarted = steps_of(run("plain")), run("restarted", 10, restarts=1)
    assert "worker 1 (pid" in restarted.stderr and "was killed by SIGKILL" in restarted.stderr
    assert steps_of(restarted) == expected[:10] + expected[8:]
    assert_same_state(final("restarted"), final("plain"), atol=0, rtol=0)

    # In the last epoch, whose batches then stay those of two workers.
    assert steps_of(first := run("regrouped", 17, fails=True)) == expected[:17]
    assert first.returncode == 128 + signal.SIGKILL
    assert steps_of(run("regrouped", 23, processes=3, fails=True)) == expected[16:23]
    job.killed(tmp_path, tmp_path / "regrouped")
    assert list(map(json.loads, capsys.readouterr().out.splitlines())) == expected[20:]
    assert_same_state(final("regrouped"), final("plain"), atol=1e-5, rtol=0)
    assert (final("plain")["visits"] == 2).all()


def test_without_the_launcher_the_others_stop_too(tmp_path):
    """Two launchers, as on two machines: neither can signal the other's worker."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    script = """
import os
from slotgraph import fleet
fleet.init()
fleet.util.barrier()
if fleet.worker_index():
    os.kill(os.getpid(), 9)
fleet.util.barrier()
"""
    start = [
        sys.executable,
        "-m",
        "slotgraph",
        "launch",
        "--nproc=1",
        "--nodes=2",
        f"--coordinator={address}",
    ]
    nodes = [
        subprocess.Popen(
            [*start, f"--node-rank={rank}", sys.executable, "-c", script], stderr=subprocess.PIPE, text=True
        )
        for rank in range(2)
    ]
    errors = [node.communicate(timeout=120)[1] for node in nodes]
    assert [node.returncode for node in nodes] == [1, 137]
    assert "another worker has stopped" in errors[0] and "worker 1 (pid" in errors[1]


def test_the_launcher_passes_a_signal_on_and_leaves_nobody_behind():
    script = "import os, time; print(f'{os.getpid()}\\n', end='', flush=True); time.sleep(100)"
    command = [
        sys.executable,
        "-m",
        "slotgraph",
        "launch",
        "--nproc=2",
        "--restarts=3",
        sys.executable,
        "-c",
        script,
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launcher:
        workers = [int(launcher.stdout.readline()) for _ in range(2)]
        launcher.terminate()
        assert (launcher.wait(60), launcher.stdout.read()) == (128 + signal.SIGTERM, "")
    for pid in workers:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--nodes", 2, "true"], "need --coordinator"),
        (["--node-rank", 1, "true"], "from 0 to 0"),
        (["--coordinator", "here", "true"], "HOST:PORT, not 'here'"),
        (["--interface", "nowhere0", "true"], "no interface 'nowhere0' with an IPv4 address; it has lo"),
        (["no-such-command"], "cannot run 'no-such-command'"),
    ],
)
def test_mistakes(arguments, message):
    assert message in launched("--nproc", 2, *arguments, fails=True).stderr


def test_a_worker_that_never_joined_is_refused(monkeypatch):
    monkeypatch.setenv("SLOTGRAPH_WORKERS", "2")
    with pytest.raises(sg.ProgramError, match=r"one of 2 workers; call fleet.init"):
        sg.Executor()


def test_a_wrapper_script_leaves_nobody_behind(tmp_path):
    stubborn = f"(trap '' TERM; echo $BASHPID > {tmp_path}/pid$SLOTGRAPH_WORKER; exec sleep 100) & "
    waits = f"until [ -s {tmp_path}/pid$SLOTGRAPH_WORKER ]; do sleep 0.01; done; exit 3"
    assert launched("--nproc", 1, "bash", "-c", stubborn + waits, fails=True).returncode == 3
    with contextlib.suppress(psutil.NoSuchProcess):
        assert psutil.Process(int((tmp_path / "pid0").read_text())).status() == psutil.STATUS_ZOMBIE


@pytest.mark.filterwarnings("ignore:UPath")
def test_workers_upload_their_own_shards_to_an_object_store(tmp_path):
    launched("--nproc", 2, "--", sys.executable, "-m", sharded_saving_job.__name__, f"shared://{tmp_path}")
    (manifest,) = (json.loads(path.read_text()) for path in tmp_path.glob("0*/manifest.json"))
    assert manifest["version"] == 4 and len(list(tmp_path.glob(f"0*/{manifest['content']}/part-*"))) == 2
    sharded_saving_job.assert_holds_the_step(f"shared://{tmp_path}")
