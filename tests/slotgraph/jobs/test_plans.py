"""A job is resolved once, stores its plan, and reads its data no more than it must."""

import json
from pathlib import Path

import pydantic
import pytest

import slotgraph as sg
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.plan import Plan
from slotgraph.jobs.resolve import resolve
from tests.slotgraph.jobs.support import checked, planned
from tests.slotgraph.jobs.test_defaults import plain
from tests.slotgraph.test_cli import invoke


@pytest.fixture(autouse=True)
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plain(1200).to_csv("rows.csv", index=False)


JOB = {"model": {"name": "deepfm", "dim": 2}, "train": "rows.csv", "seed": 3}


def test_a_plan_is_frozen_and_resolving_gives_the_same_one_again():
    plan, task, profile = planned(JOB)
    assert checked(JOB)[0].written == JOB | {"train": ["rows.csv"]}
    assert resolve(checked(JOB)[0], task, profile).to_json() == plan.to_json()
    assert Plan.from_json(json.loads(json.dumps(plan.to_json()))) == plan
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        plan.batch_size = 1
    assert plan.deriving({"model.dim": 4}, "why").chosen["model.dim"] == 4 and plan.model["dim"] == 2


def test_inspect_gives_each_chosen_value_its_reason():
    Path("job.yaml").write_text(json.dumps(JOB))
    planned_lines = invoke("inspect", "job.yaml").stdout.splitlines()
    sg.train(JOB, out="run")
    trained_lines = invoke("inspect", "run/model").stdout.splitlines()
    for lines in (planned_lines, trained_lines):
        assert {"seed: 3  # given", "model.dim: 2  # given"} <= set(lines)
        assert "batch_size: 16  # about the root of the examples" in lines
        assert "model.hidden: [128, 64]  # what deepfm asks for on 1,200 examples" in lines
        assert "early_stopping_fraction: 0.197  # nothing else says when to stop, or calibrates" in lines


@pytest.mark.parametrize("model", ["lr", JOB["model"]])
def test_a_default_job_reads_its_data_twice_besides_its_epochs(model):
    """Once to infer the features, and once for the profile. The epochs share a third."""
    run = sg.train(model=model, train="rows.csv", format="csv", pipe_command="echo >> reads; cat", out="run")
    assert len(Path("reads").read_text()) == 3 < len(run.epochs)


def test_a_resumed_run_must_ask_for_what_it_began_with():
    job = {"model": "lr", "train": "rows.csv", "out": "run", "epochs": 1}
    given = {"ignore": "noise", "categorical": "ad", "batch_size": 64, "optimizer": {"learning_rate": 0.1}}
    sg.train(job, **given)
    for key in given:
        with pytest.raises(JobError, match=rf"{key}.* was .*, and is not given"):
            sg.train(job, **{other: given[other] for other in given if other != key})
    with pytest.raises(JobError, match=r"optimizer.epsilon was 1e-06, and is 0.5"):
        sg.train(job | given, optimizer={"learning_rate": 0.1, "epsilon": 0.5})
    assert len(sg.train(job | given, seed=0, format="csv", epochs=2).epochs) == 2
    assert len(sg.train("run/resolved.yaml", epochs=3).epochs) == 3
