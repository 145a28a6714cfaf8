"""Pipelines against the same program in one piece."""

import functools
import json
import sys
import threading

import numpy as np
import pytest

import slotgraph as sg
from slotgraph.executor.runtime import pipeline
from slotgraph.graph.plans.stages import prerequisite, schedule_tasks
from tests.executor.distributed import network
from tests.support import assert_same_state, dataset_of, launched, started, state, state_by_id

TWO, FOUR = [(0, None), (0, None), (1, None), (1, None)], [(device, None) for device in range(4)]


@functools.cache
def unpipelined():
    return network.outcome(*network.declare(mixing=False), sg.Executor(scope=sg.Scope()))


def pipelined(stages, microbatches, schedule):
    def wrap(optimizer):
        return sg.optimizer.PipelineOptimizer(optimizer, num_microbatches=microbatches, schedule=schedule)

    return network.declare(stages=stages, wrap=wrap, mixing=False)


@pytest.mark.parametrize(
    ("stages", "microbatches", "schedule", "placement"),
    [
        (TWO, 5, "1F1B", {"devices": 4, "sharding": {"words": "row_wise"}}),
        ([("cpu", None), (0, None), (0, None), (0, None)], 3, "F-then-B", {"table_budget": 8000}),
        (FOUR, 5, "1F1B", {}),
        ([(0, 0), (1, 1), (0, 2), (1, 3)], 3, "F-then-B", {}),
    ],
    ids=["2 with replicas", "2 from the host", "4", "4 on two devices"],
)
def test_twenty_steps_match_the_unpipelined_program(stages, microbatches, schedule, placement):
    got = network.outcome(*pipelined(stages, microbatches, schedule), sg.Executor(**placement))
    assert_same_state(got, unpipelined(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("workers", [2, 4], ids=["4 stages on two", "2 with replicas"])
def test_stages_can_be_workers(workers, tmp_path):
    launched(
        "--nproc",
        workers,
        "--devices",
        4 // workers,
        "--",
        sys.executable,
        "-m",
        "tests.executor.distributed.pipeline_job",
        tmp_path,
    )
    assert_same_state(dict(np.load(tmp_path / "outcome.npz")), unpipelined(), atol=1e-5, rtol=0)
    for folder, expected in (("saved", unpipelined()), ("resumed", np.load(tmp_path / "whole.npz"))):
        sg.load(network.declare(mixing=False)[0], tmp_path / folder, scope=(scope := sg.Scope()))
        saved = state_by_id(scope)
        assert_same_state(saved, {name: expected[name] for name in saved}, atol=1e-5, rtol=0)


def layers(count=2, guarded=True):
    values = [sg.data("x", [-1, 3])]
    for number in range(count):
        if guarded:
            with sg.device_guard(number):
                values.append(sg.nn.fc(values[-1], 3, activation="tanh", name=f"layer{number}"))
        else:
            values.append(sg.nn.fc(values[-1], 3, activation="tanh", name=f"layer{number}"))
    return values[1:], sg.mean(sg.square(values[-1] - 0.5))


X = {"x": np.random.default_rng(0).normal(size=(60, 3))}


def test_cut_list_is_device_guard_and_each_stage_holds_its_own_state(program):
    values, loss = layers(3, guarded=False)
    adam = sg.optimizer.Adam(0.1)
    sg.optimizer.PipelineOptimizer(adam, 2, cut_list=[[values[0]], values[1]], place_list=[2, 0, 1]).minimize(
        loss
    )
    loaded = sg.Program.from_json(program.to_json())
    started().run(loaded, X)
    scope = sg.global_scope()
    held = {name: scope.rows(name).array.device.id for name in scope.names() if name.startswith("layer")}
    assert len(held) == 18 and all(device == (2, 0, 1)[int(name[5])] for name, device in held.items())


def test_checkpoints_and_artifacts_know_no_pipeline(tmp_path):
    def run(folder, epochs, guarded):
        main, scope = sg.Program(), sg.Scope()
        with sg.program_guard(main, sg.Program()):
            values, loss = layers(guarded=guarded)
            adam = sg.optimizer.Adam(0.01)
            (sg.optimizer.PipelineOptimizer(adam, 4) if guarded else adam).minimize(loss)
        executor = sg.Executor(scope=scope)
        executor.run(main.startup)
        for _ in sg.train_epoch_range(epochs, tmp_path / folder, program=main, executor=executor):
            executor.train_from_dataset(main, dataset_of(X, 16, main))
        sg.save_inference_model(tmp_path / "model", ["x"], values[-1], executor)
        loaded, _, targets = sg.load_inference_model(tmp_path / "model")
        assert "stage" not in str(loaded)
        return state(scope) | {"scores": sg.Executor().run(loaded, X, targets)[0]}

    for epochs, guarded in ((1, True), (2, False), (3, True)):
        got = run("switching", epochs, guarded)
    assert_same_state(got, run("plain", 3, False), atol=1e-5)


def test_batch_norm_uses_each_microbatch_and_a_weighted_mean_the_whole_batch(program):
    x, weight = sg.data("x", [-1, 3]), sg.data("weight", [-1, 1])
    with sg.device_guard(0):
        normal = sg.nn.batch_norm(x, momentum=0.0, name="norm")
    with sg.device_guard(1):
        loss = sg.sum(sg.square(normal) * weight) / sg.sum(weight)
    sg.optimizer.PipelineOptimizer(sg.optimizer.SGD(0.1), 2).minimize(loss)
    rows, weights = X["x"][:7], np.arange(7.0)[:, None]
    got, got_loss = started().run(program, {"x": rows, "weight": weights}, [normal, loss])
    expected = np.concatenate(
        [(each - each.mean(0)) / np.sqrt(each.var(0) + 1e-5) for each in (rows[:4], rows[4:])]
    )
    np.testing.assert_allclose(got, expected, atol=1e-5)
    np.testing.assert_allclose(got_loss, (expected**2 * weights).sum() / weights.sum(), rtol=1e-5)
    np.testing.assert_allclose(sg.global_scope().get("norm.mean"), rows.mean(0), atol=1e-6)


@pytest.mark.parametrize(("schedule", "most"), [("1F1B", 2), ("F-then-B", 6)])
def test_the_trace_shows_stages_overlapping_and_bounded_activations(
    schedule, most, program, tmp_path, monkeypatch
):
    sg.optimizer.PipelineOptimizer(sg.optimizer.SGD(0.1), 6, schedule=schedule).minimize(layers()[1])
    forward, together = pipeline.StagedBatch._forward, threading.Barrier(2, timeout=60)

    def meeting(batch, task):
        if task.stage + task.microbatch == 1:  # neither ends until the other has begun
            together.wait()
        forward(batch, task)

    monkeypatch.setattr(pipeline.StagedBatch, "_forward", meeting)
    started().train_from_dataset(program, dataset_of(X, 60), trace=tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = {(each["args"]["stage"], each["name"]): each for each in events if each["ph"] == "X"}
    assert len(spans) == 2 * (12 + 1)
    first, second = spans[0, "forward 1"], spans[1, "forward 0"]
    assert first["tid"] != second["tid"]
    assert max(first["ts"], second["ts"]) < min(first["ts"] + first["dur"], second["ts"] + second["dur"])
    held = [each["args"]["bytes"] for each in events if each["name"] == "stage 0 activations"]
    assert max(held) == most * held[0] > 0


def test_a_failing_stage_raises_in_the_caller_and_changes_nothing(program, monkeypatch):
    values, loss = layers(3)
    sg.optimizer.PipelineOptimizer(sg.optimizer.SGD(0.1), 4).minimize(loss + sg.mean(values[0]))
    executor, backward = started(), pipeline.StagedBatch._backward
    before = state()

    def failing(batch, task):
        if task[:2] == (1, 2):
            raise MemoryError("out of room")
        backward(batch, task)

    with (
        monkeypatch.context() as patch,
        pytest.raises(MemoryError, match="backward pass of stage 1, micro-batch 2"),
    ):
        patch.setattr(pipeline.StagedBatch, "_backward", failing)
        executor.run(program, X)
    with pytest.raises(sg.NonFiniteError, match="at step 1"):
        executor.run(program, {"x": np.append(X["x"][1:], [[np.nan] * 3], 0)})
    assert_same_state(before, state())
    executor.run(program, X)
    assert not np.array_equal(before["layer0.w"], state()["layer0.w"])


@pytest.mark.parametrize("seed", range(30))
def test_no_schedule_deadlocks(seed):
    rng = np.random.default_rng(seed)
    devices, microbatches = rng.integers(3, size=rng.integers(1, 7)).tolist(), int(rng.integers(1, 9))
    orders, done = schedule_tasks(devices, microbatches, ("1F1B", "F-then-B")[seed % 2]), {None}
    while ready := [
        tasks for tasks in orders.values() if tasks and prerequisite(tasks[0], len(devices)) in done
    ]:
        task = ready[rng.integers(len(ready))].pop(0)
        assert not task.backward or task._replace(backward=False) in done
        done.add(task)
    assert len(done) == 1 + 2 * len(devices) * microbatches


def test_impossible_cuts_and_too_few_devices_are_refused_naming_the_ops(program):
    values, loss = layers()
    sgd = sg.optimizer.PipelineOptimizer(sg.optimizer.SGD(0.1), 2)
    sgd.minimize(loss)
    started()
    with pytest.raises(
        sg.ProgramError, match=r"(?s)takes 2 devices.* has 3.*matmul.*on device 0.*on device 1  # test_"
    ):
        sg.Executor(devices=3).run(program, X)
    with pytest.raises(sg.ProgramError, match="already has a pipeline"):
        sg.optimizer.PipelineOptimizer(sg.optimizer.SGD(0.1), 3).minimize(loss)
    with sg.device_guard(0):
        sg.exp(values[1])
    with pytest.raises(
        sg.ProgramError, match=r"(?s)cannot go back from stage 1 to 0.*tanh.*exp.*# test_pipeline"
    ):
        sgd.minimize(loss)
    with sg.device_guard(2, stage=1):
        sg.log(values[1])
    with pytest.raises(sg.ProgramError, match=r"(?s)stage 1 is on two devices.*log"):
        sgd.minimize(loss)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_microbatches": 0}, "from 1 up"),
        ({"schedule": "GPipe"}, "not one of 1F1B, F-then-B"),
        ({"place_list": [0, 1]}, "needs a cut_list"),
        ({"cut_list": [1, 0]}, "stage 1 would be empty"),
        ({"cut_list": [0], "place_list": ["gpu", 0]}, "a device is a number"),
    ],
)
def test_mistakes(options, message):
    values, loss = layers(3, guarded=False)
    cuts = {"cut_list": [values[at] for at in options["cut_list"]]} if "cut_list" in options else {}
    with pytest.raises(sg.ProgramError, match=message):
        sg.optimizer.PipelineOptimizer(sg.optimizer.SGD(0.1), **options | cuts).minimize(loss)
