"""Gives every command every kind of job, source and validation. Each worker of a launch runs it too."""

import itertools
import json
import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from click.testing import CliRunner

from slotgraph import fleet
from slotgraph.cli import slotgraph
from slotgraph.executor.data.events.replay import Log, without_states
from slotgraph.executor.data.features.log_spec import COUNTERS
from slotgraph.executor.system.compilation_cache import enable_compilation_cache
from slotgraph.graph.errors import SlotgraphError
from slotgraph.jobs.tasks.choice import load_model

USERS, DAYS = 20, 8
ROWS = USERS * DAYS
EVENTS = "--user user --item item --time day --ignore query --ignore title"
TASKS = {
    "click": "--model lr --time day --ignore query --ignore title",
    "counters": "--model lr --time day --label-delay 1h --set counters=[item] --ignore query --ignore title",
    "matching": "--model simnet-bow --set model.dim=2 --set model.hidden=2 --set model.loss=pointwise "
    "--group user --ignore user --ignore item --ignore day",
    "histories": f"--model lr {EVENTS}",
    "retrieval": f"--model two-tower --set model.dim=2 {EVENTS} --ignore click",
}
# Each way to validate, with the rows that it leaves to train on.
VALIDATIONS = {
    "none": ("", ROWS),
    "files": ("--valid later.csv", ROWS),
    "fraction": ("--valid-fraction 0.25", ROWS * 3 // 4),
    "date": ("--time day --valid-after 2024-01-07", ROWS * 3 // 4),
}
SOURCES = {"files": "rows.csv", "stream": "-"}


def write_logs(folder):
    for name, month in (("rows.csv", 1), ("later.csv", 2)):
        day, user = np.divmod(np.arange(ROWS), USERS)
        item = (user + day) % 6
        columns = {"day": [f"2024-0{month}-0{each + 1} 1{each}:00" for each in day], "click": item % 2}
        for key, values in {"user": user, "item": item}.items():
            columns[key] = [f"{key}{each}" for each in values]
        for key, values in {"query": user, "title": item}.items():
            columns[key] = [f"w{each} w{each + 1}" for each in values]
        pd.DataFrame(columns).to_csv(folder / name, index=False)


def attempt(command, reason):
    """Returns what the command prints, or None if it is refused. A refusal must be expected, and say why."""
    done = CliRunner().invoke(slotgraph, command.split(), input=Path("rows.csv").read_bytes())
    if reason is None:
        assert done.exit_code == 0, (command, done.exception, done.stderr)
        return done.stdout
    assert isinstance(done.exception, SlotgraphError | SystemExit) and done.exit_code, (
        command,
        done.exception,
    )
    assert reason in f"{done.exception} {done.stderr}", (command, done.exception, done.stderr)
    return None


def refusal(task, source, validation, workers):
    """Returns a part of the message with which training is refused, or None if it must work."""
    if source == "stream" and (task != "click" or validation in ("fraction", "date") or workers > 1):
        return "standard input"
    if task in ("histories", "retrieval") and validation == "fraction":
        return "--valid-after"
    return None


def check_training(task, validation, printed):
    holds_last_events = task in ("histories", "retrieval") and validation == "none"
    rows = VALIDATIONS[validation][1] - USERS * holds_last_events
    rows -= USERS * (task == "retrieval")  # a user's first event has no history to predict it from
    assert printed["examples"] == rows, (task, validation, printed)
    assert bool(printed["valid"]) == (validation != "none" or holds_last_events)


def check_counters(run):
    """However many workers trained it, the model holds what one pass over the whole log counts."""
    features = load_model(Path(run)).features
    log = Log(without_states(features, COUNTERS), pd.read_csv("rows.csv"))
    assert sum(block.size for block in log.blocks()) == ROWS
    asked = pd.read_csv("later.csv")
    ours, expected = (each.transform(asked).columns[COUNTERS] for each in (features, log.final_features()))
    np.testing.assert_array_equal(ours, expected)


def check_scoring(task, run, validates, workers):
    alone, is_first = "one process" if workers > 1 else None, fleet.is_first_worker()
    for source, path in SOURCES.items():
        shared = "standard input" if source == "stream" and workers > 1 else None
        reason = shared or ("one worker" if task == "retrieval" and workers > 1 else None)
        if printed := attempt(f"eval {run}/model {path} --json", reason):
            assert json.loads(printed)["examples"] == (USERS if task == "retrieval" else ROWS)
        if (printed := attempt(f"predict {run}/model {path}", shared)) is not None:
            assert len(printed.splitlines()) == ROWS * is_first
        reason = alone or (None if task == "retrieval" else "retriev")
        if printed := attempt(f"retrieve {run}/model {path} -k 2", reason):
            assert len(printed.splitlines()) == USERS
    reason = alone or (None if validates else "held no rows out")
    if printed := attempt(f"compare {run} --json", reason):
        assert json.loads(printed)["examples"]
    if printed := attempt(f"inspect {run}/model", alone):
        assert "== Plan" in printed


def main(folder, *placement):
    os.chdir(folder)
    enable_compilation_cache()
    fleet.init()
    workers = fleet.worker_num()
    for task, source, validation in itertools.product(TASKS, SOURCES, VALIDATIONS):
        run, reason = f"{task}-{source}-{validation}", refusal(task, source, validation, workers)
        flags = f"{TASKS[task]} --train {SOURCES[source]} {VALIDATIONS[validation][0]} {' '.join(placement)}"
        flags += " --epochs 1 --batch-size 40 --json"
        if printed := attempt(f"train {flags} --out {run}", reason):
            check_training(task, validation, json.loads(printed))
            if task == "counters":
                check_counters(run)
        if reason is None:
            check_scoring(task, run, validation != "none" or task in ("histories", "retrieval"), workers)
        else:
            assert not Path(run, "checkpoints").exists()
        reason = "one process" if workers > 1 else "standard input" if source == "stream" else reason
        if printed := attempt(f"tune {flags} --trials 1 --no-refit --out tuned-{run}", reason):
            assert json.loads(printed)["valid"]
    print("every combination passed")


if __name__ == "__main__":
    main(*sys.argv[1:])
