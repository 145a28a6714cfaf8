"""End to end with XLA's own optimisations, which the other tests turn down to compile faster."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score


@pytest.fixture(autouse=True)
def shipped(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "")


def test_a_job_gives_the_same_scores_with_native_kernels_and_with_plain_xla(cli, tmp_path):
    rng = np.random.default_rng(0)
    sites, ads = rng.integers(40, size=(2, 6000))
    clicks = rng.random(6000) < np.where(sites % 3 == 0, 0.7, 0.1)
    rows = [f"{int(click)},s{site},a{ad}\n" for click, site, ad in zip(clicks, sites, ads, strict=True)]
    (data := tmp_path / "clicks.csv").write_text("click,site,ad\n" + "".join(rows))
    scores = []
    for native in ("1", "feed"):
        out, env = tmp_path / native, os.environ | {"SLOTGRAPH_NATIVE": native}
        options = ("--model", "deepfm", "--train", data, "--valid", data, "--batch-size", 64, "--json")
        # The two round differently, and further epochs at a growing rate would amplify that.
        trained = json.loads(cli("train", *options, "--epochs", 1, "--out", out, env=env).stdout)
        scores.append(np.loadtxt(cli("predict", out / "model", data, env=env).stdout.splitlines()))
        assert trained["valid"]["auc"] == pytest.approx(roc_auc_score(clicks, scores[-1]), abs=1e-4)
        assert trained["valid"]["auc"] > 0.78
    np.testing.assert_allclose(*scores, atol=5e-4)


def test_windows_change_no_bit_there_either(pytestconfig):
    test = "tests/executor/test_windows.py::test_results_are_bit_identical_wherever_windows_end"
    cases = [f"{test}[fixed-feed]", f"{test}[evicting and tiered-1]"]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *cases]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert "2 passed" in done.stdout, done.stdout
