import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import slotgraph as sg
from slotgraph import fleet
from tests.support import launched

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(script, *arguments):
    return launched("--nproc", 2, "--devices", 2, "--", sys.executable, EXAMPLES / script, *arguments).stdout


def test_ctr_from_a_dataset(tmp_path):
    printed = run("ctr_dataset.py", tmp_path)
    assert re.search(r"step 20  cost: 0\.\d+", printed)
    assert float(re.findall(r"auc (0\.\d+)", printed)[-1]) > 0.75
    program, feeds, targets = sg.load_inference_model(tmp_path / "model")
    feed = dict(zip(feeds, ([[2, 4, 6], [1, 3, 5]], [[1, 2], [198, 199]]), strict=True))
    (chances,) = sg.Executor().run(program, feed, targets)
    assert chances[0, 1] > 0.5 > chances[1, 1]


def test_simnet_from_a_reader():
    assert float(re.findall(r"pair accuracy (\S+)", run("simnet_reader.py"))[-1]) > 0.98


def test_ctr_on_tables_larger_than_the_device(tmp_path):
    printed = run("ctr_large_tables.py", tmp_path)
    assert float(re.findall(r"auc (0\.\d+)", printed)[-1]) > 0.75
    sg.load(None, tmp_path / "state")
    assert sg.global_scope().table("embedding_0.w").ids().tolist() == list(range(1, 200))


def test_a_graph_network_through_a_pipeline(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["pipeline_gnn.py"])
    runpy.run_path(str(EXAMPLES / "pipeline_gnn.py"), run_name="__main__")
    ours, popular = map(
        float, re.findall(r"Recall@20: (\S+); most popular: (\S+)", capsys.readouterr().out)[0]
    )
    assert ours > 5 * popular > 0


def test_an_index_retrieves_and_a_click_model_ranks(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(sys, "argv", ["retrieve_and_rank.py", str(tmp_path)])
    runpy.run_path(str(EXAMPLES / "retrieve_and_rank.py"), run_name="__main__")
    assert int(capsys.readouterr().out.partition("%")[0]) > 80


def test_fleet_saves_state_and_refuses_what_it_cannot_do(program, tmp_path, monkeypatch):
    monkeypatch.setattr(fleet, "_main_program", None)
    monkeypatch.setattr(fleet, "enable_compilation_cache", lambda: None)
    fleet.init()
    loss = sg.mean(sg.nn.fc(sg.data("x", [-1, 2]), 1))
    fleet.distributed_optimizer(sg.optimizer.SGD(0.1)).minimize(loss)
    assert fleet.main_program is program
    scope = sg.Scope()
    executor = sg.Executor(scope=scope)
    executor.run(program.startup)
    fleet.save_persistables(executor, tmp_path / "saved")
    fleet.save_inference_model(executor, tmp_path / "model", ["x"], loss)
    sg.load(program, tmp_path / "saved")
    np.testing.assert_array_equal(sg.global_scope().get("fc_0.w"), scope.get("fc_0.w"))
    with pytest.raises(sg.ProgramError, match="amp=True is not supported"):
        fleet.DistributedStrategy().amp = True
    for configs, message in (
        ({"k_steps": 9}, "without a_sync"),
        ({"send_queue_size": 1}, "takes only k_steps"),
    ):
        (strategy := fleet.DistributedStrategy()).a_sync_configs = configs
        with pytest.raises(sg.ProgramError, match=message):
            fleet.distributed_optimizer(sg.optimizer.SGD(0.1), strategy)
    monkeypatch.setenv("PADDLE_TRAINERS_NUM", "2")
    with pytest.raises(sg.ProgramError, match="slotgraph launch"):
        fleet.init()
