import os
import signal

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import slotgraph as sg
from slotgraph.executor.runtime.compiled import StageState
from tests.support import assert_same_state, dataset_of, random_lists, started, state


class Clicks:
    def __init__(self, examples=50):
        words, dense = sg.data("words", [-1, 1], "int64", lod_level=1), sg.data("dense", [-1, 2])
        self.click = sg.data("click", [-1, 1], "int64")
        vectors = sg.nn.embedding(
            words, [20, 4], param_attr=sg.ParamAttr("table", initializer=sg.initializer.Normal())
        )
        attended = sg.nn.sequence_pool(
            vectors * sg.nn.sequence_softmax(sg.nn.fc(vectors, 1, bias_attr=False)), "sum"
        )
        # Zeros in the padding would make this logarithm infinite, and its parameters' gradients NaN.
        hidden = sg.concat([sg.nn.sequence_pool(vectors, "mean"), attended, sg.log(dense)])
        logit = sg.nn.fc(sg.nn.dropout(sg.nn.batch_norm(sg.nn.fc(hidden, 6, activation="tanh")), 0.2), 1)
        self.loss = sg.mean(sg.nn.binary_cross_entropy_with_logits(logit, self.click))
        self.score = sg.nn.sigmoid(logit)
        self.auc = sg.metrics.auc(self.score, self.click)
        sg.metrics.log_loss(self.score, self.click)
        sg.optimizer.Momentum(0.05, weight_decay=0.01).minimize(self.loss)
        rng = np.random.default_rng(0)
        self.columns = {
            "words": random_lists(rng, examples, 20),
            "dense": rng.uniform(0.5, 2, (examples, 2)),
            "click": np.arange(examples) % 2,
        }

    def rows(self, start, stop):
        return {name: column[start:stop] for name, column in self.columns.items()}


def test_a_padded_last_batch_gives_what_the_unpadded_one_does(program, kernels):
    model, outcomes = Clicks(5), []
    for batch_size in (5, 64):
        executor = started()
        outcomes.append(
            (executor.train_from_dataset(program, dataset_of(model.columns, batch_size)), state())
        )
    assert outcomes[0][0] == pytest.approx(outcomes[1][0], rel=1e-5)
    assert_same_state(outcomes[0][1], outcomes[1][1], rtol=1e-4, atol=1e-6)


def test_a_pass_equals_its_batches_run_one_by_one(program):
    model, executor = Clicks(), started()
    result = executor.train_from_dataset(program, dataset_of(model.columns, 16))
    passed = state()
    executor.run(program.startup)
    runs = [
        executor.run(feed=model.rows(at, at + 16), fetch_list=[model.loss, model.score, model.auc])
        for at in range(0, 50, 16)
    ]
    assert_same_state(passed, state(), rtol=1e-4, atol=1e-6)
    scores = np.vstack([run[1] for run in runs])
    expected = {
        "loss": np.average([run[0] for run in runs], weights=[16, 16, 16, 2]),
        "auc": roc_auc_score(model.columns["click"], scores),
        "log_loss": log_loss(model.columns["click"], scores),
    }
    assert result == pytest.approx(expected, rel=1e-4)
    assert runs[-1][2] == pytest.approx(expected["auc"])
    assert (result.steps, result.examples) == (4, 50)


def test_inference_changes_nothing_and_keeps_the_order(program):
    model, executor = Clicks(), started()
    executor.train_from_dataset(program, dataset_of(model.columns, 16))
    before = state()
    result = executor.infer_from_dataset(
        program, dataset_of(model.columns, 7), [model.score, "words"], collect=True
    )
    assert_same_state(before, state())
    (whole,) = executor.run(program.clone(for_test=True), model.columns, [model.score])
    np.testing.assert_allclose(result.outputs[0], whole, rtol=1e-5)
    assert result.outputs[1].tolist() == [[[id] for id in row] for row in model.columns["words"]]
    assert result["auc"] == pytest.approx(roc_auc_score(model.columns["click"], whole))
    del model.columns["click"]
    assert executor.infer_from_dataset(program, dataset_of(model.columns, 7), [model.score]) == {}


def test_training_and_evaluation_keep_separate_running_metrics(program):
    x = sg.data("x", [-1, 1])
    mean = sg.metrics.mean(x)
    sg.optimizer.SGD(0.1).minimize(sg.mean(sg.nn.fc(x, 1)))
    executor, test = started(), program.clone(for_test=True)
    executor.run(feed={"x": [1, 2]})
    assert executor.run(test, {"x": [10]}, mean) == [10]
    assert executor.run(feed={"x": [6]}, fetch_list=mean) == [3]
    sg.global_scope().reset_metrics()
    assert executor.run(feed={"x": [6]}, fetch_list=mean) == [6]


def test_batch_norm_tracks_running_statistics_through_shared_uses(program):
    x = sg.data("x", [-1, 1])
    normalised, _ = (sg.nn.batch_norm(each, momentum=0.5, name="norm") for each in (x, x + 4))
    executor = started()
    executor.run(feed={"x": [0, 4]})
    mean, variance = ((0 + 2) / 2 + 6) / 2, ((1 + 4) / 2 + 4) / 2
    (value,) = executor.run(program.clone(for_test=True), {"x": [9]}, normalised)
    assert value == pytest.approx((9 - mean) / variance**0.5, rel=1e-4)


def test_fetched_values_stay_valid_after_later_steps():
    model, executor = Clicks(), started()
    fetches = [model.score, "table", "fc_1.w", "fc_1.w@GRAD", "dense"]
    first = executor.run(feed=model.columns, fetch_list=fetches)
    copies = [value.copy() for value in first]
    for _ in range(3):
        later = executor.run(feed=model.columns, fetch_list=fetches)
    for value, copy in zip(first, copies, strict=True):
        np.testing.assert_array_equal(value, copy)
    assert not np.array_equal(first[1], later[1])


def test_printing_callbacks_and_timing(program, capsys):
    model, executor, seen = Clicks(), started(), []

    def callback(step):
        seen.append((step.steps, step.examples, float(step.fetches[0]), sg.global_scope().get("clock_0")[0]))
        if step.steps == 5:
            step.stop()

    dataset = dataset_of(model.columns, 8)
    result = executor.train_from_dataset(
        program, dataset, [model.loss], ["cost"], 2, debug=True, callback=callback
    )
    assert [(steps, examples, global_step) for steps, examples, _, global_step in seen] == [
        (n, 8 * n, n) for n in range(1, 6)
    ]
    assert result.steps == 5
    printed = capsys.readouterr()
    assert printed.out == f"step 2  cost: {seen[1][2]:.6g}\nstep 4  cost: {seen[3][2]:.6g}\n"
    for activity in ("waiting for input", "compiling", "steps", "mapping ids"):
        assert activity in printed.err


def test_a_callback_can_evaluate_and_set_state(program):
    model, executor, test = Clicks(), started(), program.clone(for_test=True)

    def callback(step):
        executor.run(test, model.columns, [model.score])
        sg.global_scope().set("table", np.full((20, 4), step.steps))

    executor.train_from_dataset(program, dataset_of(model.columns, 25), callback=callback)
    assert (sg.global_scope().get("table") == 2).all()
    executor.run(feed=model.columns)
    assert np.allclose(sg.global_scope().get("table"), 2, atol=0.5)


def test_two_programs_can_train_overlapping_tables_in_turn():
    ids, one = sg.data("ids", [-1, 1], "int64"), sg.initializer.Constant(1.0)
    first, second = (
        sg.nn.embedding(ids, [3, 1], param_attr=sg.ParamAttr(name, initializer=one)) for name in "ab"
    )
    both, other = sg.default_main_program(), sg.default_main_program().clone()
    sg.optimizer.SGD(0.1).minimize(sg.sum(first + second))
    with sg.program_guard(other):
        sg.optimizer.Adagrad(0.5).minimize(sg.sum(second))
    executor = started()
    for program in (both, other, both, other):
        executor.run(program, {"ids": [2]})
    np.testing.assert_allclose(
        [sg.global_scope().get(name)[2, 0] for name in "ab"], [0.8, 0.3 - 0.5 / 2**0.5], rtol=1e-4
    )


def test_ctrl_c_in_the_middle_of_a_step_loses_nothing(monkeypatch):
    model, executor = Clicks(), started()
    commit = StageState.commit

    def interrupted(self, arrays):
        os.kill(os.getpid(), signal.SIGINT)
        commit(self, arrays)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StageState, "commit", interrupted)
        executor.run(feed=model.columns)
    signal.signal(signal.SIGINT, previous)
    after = state()
    started().run(feed=model.columns)
    assert_same_state(after, state())
