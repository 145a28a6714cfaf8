"""How users install slotgraph. Dependencies are borrowed from this environment, to save time."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from slotgraph.executor import native

ROOT = Path(__file__).parents[2]


def run(*command, cwd, **variables):
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("GIT_")
    } | variables
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture
def repository(tmp_path):
    """The working tree as a commit."""
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    folder = tmp_path / "repository"
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).stdout.splitlines():
        if os.path.lexists(ROOT / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "-A"], [*identity, "commit", "-m", "test"]):
        run("git", *command, cwd=folder)
    return folder


def install_and_run_demo(requirement, tmp_path, **variables):
    environment, elsewhere = tmp_path / "environment", tmp_path / "elsewhere"
    venv.create(environment)
    python = environment / "bin/python"
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-deps",
        "--no-cache-dir",
        requirement,
        cwd=tmp_path,
        **variables,
    )
    (packages,) = environment.glob("lib/*/site-packages")
    assert [path.name for path in packages.iterdir() if not path.name.endswith("-info")] == ["slotgraph"]
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    elsewhere.mkdir()
    for name in ("models", "graph", "executor"):
        (elsewhere / f"{name}.py").write_text("raise SystemExit('slotgraph imported a module of the user')")
    done = run(environment / "bin/slotgraph", "demo", cwd=elsewhere, PYTHONPATH=str(elsewhere), XLA_FLAGS="")
    ours, best = map(float, re.findall(r"AUC.*?(0\.\d+)", done.stdout))
    assert "synthetic" in done.stdout
    assert best - 0.03 < ours < best
    if not (missing := done.stderr.count("native core is missing")):
        model = ROOT / "tests/fixtures/6ae48d3-jobs/run/model"
        run(
            environment / "bin/slotgraph", "export", model, "--to", "native", "--out", "native", cwd=elsewhere
        )
        scores = run(
            "sh", "-c", "bin/slotgraph-score . < examples/rows.jsonl", cwd=elsewhere / "native"
        ).stdout
        assert scores and scores == (elsewhere / "native/examples/scores.tsv").read_text()
        assert all(
            (elsewhere / "native" / name).is_file()
            for name in ("go/go.mod", "lib/libslotgraph.a", "include/slotgraph.h")
        )
    return missing


def test_a_wheel_built_from_the_sdist(repository, tmp_path):
    quickly = "-Ccmake.define.CMAKE_CXX_FLAGS_RELEASE=-O1"  # the other tests run the fully optimised core
    run(sys.executable, "-m", "build", quickly, "--outdir", tmp_path / "dist", cwd=repository)
    (wheel,) = tmp_path.glob("dist/*.whl")
    assert install_and_run_demo(wheel, tmp_path) == (0 if native.core() else 1)


def test_a_git_url_without_a_compiler(repository, tmp_path):
    assert install_and_run_demo(f"git+{repository.as_uri()}", tmp_path, CXX=str(tmp_path / "missing")) == 1
