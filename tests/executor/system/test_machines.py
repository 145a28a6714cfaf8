"""Other machines: containers, forks, 64-bit JAX, other JAX versions, and the compilation cache."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import psutil
import pytest

from slotgraph.executor.serving.device import on_device
from slotgraph.executor.system import compilation_cache, limits

ROOT = Path(__file__).parents[3]
GB = 10**9


def python(script, *arguments, **variables):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables, timeout=250)
    assert done.returncode == 0, done.stderr
    return done


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text.replace("HERE", str(folder)))


V2 = {"proc/mountinfo": "30 1 0:26 / HERE/v2 rw shared:4 - cgroup2 cgroup2 rw\n"}
V1 = {
    "proc/mountinfo": "31 1 0:27 /docker/a HERE/mem rw - cgroup cgroup rw,memory\n"
    "32 1 0:28 / HERE/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
    "33 1 0:29 / HERE/set rw - cgroup cgroup rw,cpuset\n",
    "proc/cgroup": "5:memory:/docker/a\n4:cpu,cpuacct:/docker/a\n3:cpuset:/\n",
}
CONTAINERS = {
    "nested v2, limited above": (
        V2
        | {"proc/cgroup": "0::/pod/box\n", "v2/pod/box/memory.max": "max", "v2/pod/box/memory.stat": "anon 5"}
        | {"v2/pod/memory.max": str(GB), "v2/pod/memory.stat": "anon 400000000\nfile 500000000\n"}
        | {"v2/pod/cpu.max": "250000 100000", "v2/pod/box/cpu.max": "max 100000"},
        (GB, 600_000_000, 3),
    ),
    "v2 in its own namespace": (
        V2
        | {
            "proc/cgroup": "0::/\n",
            "v2/memory.max": str(GB),
            "v2/memory.stat": "anon 0",
            "v2/cpu.max": "1 9",
        },
        (GB, GB, 1),
    ),
    "v1": (
        V1
        | {"mem/memory.limit_in_bytes": str(GB), "mem/memory.stat": "rss 1\ntotal_rss 100000000\n"}
        | {"cpu/docker/a/cpu.cfs_quota_us": "200000", "cpu/docker/a/cpu.cfs_period_us": "100000"},
        (GB, 900_000_000, 2),
    ),
    "v1 without limits": (
        V1
        | {"mem/memory.limit_in_bytes": "9223372036854771712", "mem/memory.stat": "total_rss 1"}
        | {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"},
        (64 * GB, 32 * GB, 48),
    ),
    "no cgroups": ({}, (64 * GB, 32 * GB, 48)),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_containers_limits_are_found(name, tmp_path, monkeypatch):
    files, expected = CONTAINERS[name]
    write(tmp_path, files)
    memory = psutil.virtual_memory()._replace(total=64 * GB, available=32 * GB)
    monkeypatch.setattr(limits, "PROC", tmp_path / "proc")
    monkeypatch.setattr(limits, "visible_cores", lambda: 48)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    assert (*limits.host_memory(), limits.usable_cores()) == expected


SEVERAL_CORES = pytest.mark.skipif(sys.platform != "linux" or limits.usable_cores() < 2, reason="one core")


@SEVERAL_CORES
def test_xla_keeps_to_a_cpu_quota(tmp_path):
    write(tmp_path, CONTAINERS["v2 in its own namespace"][0] | {"v2/memory.max": "max"})
    script = """
import os, pathlib, sys
from slotgraph.executor.system import limits
limits.PROC = pathlib.Path(sys.argv[1])
import slotgraph as sg
sg.Executor().run(None, {"x": [1]}, sg.data("x", [-1, 1]) * 2.0)
print(len(os.listdir("/proc/self/task")))
"""
    assert int(python(script, tmp_path / "proc").stdout) < int(python(script, tmp_path / "none").stdout)


@SEVERAL_CORES
def test_a_forked_child_keeps_all_its_cores(tmp_path):
    script = """
import os, sys
import numpy as np
import slotgraph as sg
x = sg.data("x", [-1, 512])
y = sg.nn.fc(sg.nn.fc(x, 512, activation="relu"), 1)
sg.optimizer.SGD(0.01).minimize(sg.mean(y))
executor, feed, cores = sg.Executor(), {"x": np.ones((512, 512), np.float32)}, os.sched_getaffinity(0)
executor.run(sg.default_startup_program())
executor.run(feed=feed)
sg.save_inference_model(sys.argv[1], x, y, executor)
predictor = sg.Predictor(sys.argv[1], batch_sizes=[512])
for core in sorted(cores)[:2]:
    if not (child := os.fork()):
        os.sched_setaffinity(0, {core})
        os.sched_setaffinity(0, cores)
        predictor.run(feed)
        os._exit(os.sched_getaffinity(0) != cores)
    assert os.waitpid(child, 0)[1] == 0
"""
    python(script, tmp_path / "model")


def test_a_served_weight_has_been_copied_before_anyone_could_fork():
    unaligned = np.ones(1 << 24, np.float32)[1:]  # so that it must be copied
    assert all(on_device(unaligned).is_ready() for _ in range(5))


JOB = """
import sys
import numpy as np
import slotgraph as sg
rows = {"click": np.arange(200) % 3 == 0, "site": np.arange(200) % 9, "price": np.arange(200.0)}
common = {"model": {"name": "deepfm", "dropout": 0.1}, "train": rows, "valid": rows, "epochs": 2}
features = [{"name": "site", "kind": "categorical", "encoding": "raw"}, {"name": "price", "kind": "numeric"}]
growing = {"features": features, "label": "click", "table_budget": "20kB"}
for name, settings in {"plain": {"devices": 2}, "growing": growing}.items():
    run = sg.train(out=f"{sys.argv[1]}/{name}", **common, **settings)
    sg.export_inference_model(run.folder, run.folder / "small", to="int8")
    print(*sg.Predictor(run.folder, batch_sizes=[4]).predict(rows)["click"][:9, 0], run.valid["log_loss"])
"""


def test_64_bit_jax_and_refused_kernels_change_no_result(tmp_path):
    refusing = """
import jax
def refuse(*arguments, **options):
    raise jax.errors.JaxRuntimeError("INVALID_ARGUMENT: unsupported FFI API version")
jax.ffi.register_ffi_target = refuse
"""
    usual, wide = (python(JOB, tmp_path / x64, JAX_ENABLE_X64=x64).stdout.split() for x64 in "01")
    plain = python(refusing + JOB, tmp_path / "plain", JAX_ENABLE_X64="1")
    assert plain.stderr.count("refuses slotgraph's native kernels") == 1
    for other in (wide, plain.stdout.split()):
        assert list(map(float, other)) == pytest.approx(list(map(float, usual)), abs=1e-4)


def test_jaxs_private_apis_are_used_in_one_file():
    files = [file for folder in ("executor", "slotgraph") for file in (ROOT / folder).rglob("*.py")]
    private = [file.name for file in files if re.search(r"jax\._src|jaxlib", file.read_text())]
    assert private == ["jax_private.py"]


def test_every_allowed_version_of_jax_has_a_test_command():
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    low, high = map(int, re.search(r"jax>=0\.(\d+)[.\d]*,<0\.(\d+)", " ".join(requirements)).groups())
    versions = " ".join(f"0.{minor}" for minor in range(low, high))
    assert f"JAX_VERSIONS ?= {versions}\n" in (ROOT / "Makefile").read_text()


def test_the_compilation_cache_is_repaired_and_kept_to_its_limit(tmp_path):
    script = """
import sys
import jax
from slotgraph.executor.system import compilation_cache
compilation_cache.MOST_BYTES = int(sys.argv[1])
compilation_cache.enable_compilation_cache()
for size in map(int, sys.argv[2:]):
    jax.jit(lambda x: x + 1)(jax.numpy.asarray(bytearray(size)))
"""

    def sizes(*arguments):
        assert python(script, *arguments, XDG_CACHE_HOME=str(tmp_path)).stderr == ""
        return {path: path.stat().st_size for path in tmp_path.rglob("*-cache")}

    whole = sizes(compilation_cache.MOST_BYTES, 1, 2, 3)
    for path, size in zip(whole, (0, 40), strict=False):
        os.truncate(path, size)
    repaired = sizes(compilation_cache.MOST_BYTES, 1, 2, 3)
    assert repaired.keys() == whole.keys() and min(repaired.values()) > 40
    os.utime(oldest := next(iter(whole)), (1, 1))
    assert sizes(sum(repaired.values()) - 1).keys() == whole.keys() - {oldest}
