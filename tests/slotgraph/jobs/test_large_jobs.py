"""The command line on growing tables, several devices and several workers."""

import json

import numpy as np
import pytest
import yaml

import slotgraph as sg
from slotgraph.jobs.errors import JobError
from tests.slotgraph.test_cli import invoke
from tests.support import launched

USERS = [0, 2**32, 2**63, 2**64 - 1]


@pytest.fixture
def job(tmp_path):
    """A user's place among the four decides the click. Every example has an id of its own too."""
    rng = np.random.default_rng(0)
    lines = [
        f"click:{at % 2} user:{USERS[at]} once:{10**12 + row}\n"
        for row, at in enumerate(rng.integers(4, size=600))
    ]
    (tmp_path / "clicks.txt").write_text("".join(lines))
    model = {"name": "fm", "dim": 2}
    return {
        "model": model,
        "format": "slot",
        "label": "click",
        "train": str(tmp_path / "clicks.txt"),
        "batch_size": 50,
    }


def ids_of(folder, table):
    return sg.load_inference_model(folder / "model")[0].scope.table(table).ids().tolist()


def test_raw_ids_get_growing_tables_that_go_on_from_day_to_day(job, tmp_path):
    sg.train(job, out=tmp_path / "monday", table_budget="4kB", epochs=1)
    assert ids_of(tmp_path / "monday", "factors.user") == USERS
    assert len(ids_of(tmp_path / "monday", "linear.once")) == 600
    (tmp_path / "new.txt").write_text(
        f"click:1 user:{USERS[3]} once:7\nclick:0 user:{USERS[2]} once:{10**12}\n"
    )
    predicted = invoke("predict", tmp_path / "monday", tmp_path / "new.txt")
    first, second = map(float, predicted.stdout.split())
    assert first > 0.5 > second and "25.0% of their ids were unseen" in predicted.stderr
    sg.train(
        job,
        train=tmp_path / "new.txt",
        out=tmp_path / "tuesday",
        init_from=tmp_path / "monday",
        shrink=True,
        admit_count=2,
    )
    clicked = (tmp_path / "clicks.txt").read_text().count("click:1")
    assert len(ids_of(tmp_path / "tuesday", "linear.once")) == clicked


def test_a_budget_that_fits_training_fits_validation(job, tmp_path):
    job |= {"valid": job["train"]}
    budgeted = sg.train(job, out=tmp_path / "budgeted", table_budget="4kB")
    assert budgeted.valid == pytest.approx(sg.train(job, out=tmp_path / "free").valid, abs=1e-5)


def test_two_workers_give_the_model_of_one_process(job, tmp_path):
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job | {"valid_fraction": 0.2, "epochs": 2}))
    done = launched(
        "--nproc",
        2,
        "--",
        "slotgraph",
        "train",
        tmp_path / "job.yaml",
        "--devices",
        2,
        "--out",
        tmp_path / "two",
        "--json",
    )
    (line,) = done.stdout.splitlines()
    alone = sg.train(tmp_path / "job.yaml", out=tmp_path / "one")
    assert json.loads(line)["valid"] == pytest.approx(alone.valid, abs=1e-5)
    assert done.stderr.count("epoch 1:") == 1
    assert ids_of(tmp_path / "two", "linear.once") == ids_of(tmp_path / "one", "linear.once")


def test_inspect_plans_for_a_cluster_that_is_not_here(job, tmp_path):
    features = [{"name": "user", "kind": "categorical", "encoding": "hash", "rows": 10**9}]
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job | {"features": features, "optimizer": "adagrad"}))
    shown = invoke("inspect", tmp_path / "job.yaml", "--devices", 64, "--device-memory", "1GB").stdout
    assert "Sharding over 64 devices" in shown and "row_wise 375 MB" in " ".join(shown.split())
    with pytest.raises(sg.ProgramError, match=r"need 3 GB of each device.* has 1 GB"):
        invoke("inspect", tmp_path / "job.yaml", "--devices", 8, "--device-memory", "1GB")
    with pytest.raises(JobError, match="`max_rows` is for growing tables"):
        sg.train(tmp_path / "job.yaml", max_rows=5, out=tmp_path / "run")
