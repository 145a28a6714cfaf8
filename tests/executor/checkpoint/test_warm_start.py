import numpy as np
import pytest

import slotgraph as sg
from tests.support import assert_same_state, started, state


def declare(slots, rows, head, optimizer):
    ids = [sg.data(slot, [-1, 1], "int64") for slot in slots]
    vectors = [sg.nn.embedding(each, [rows, 4], param_attr=f"{each.name}_table") for each in ids]
    score = sg.nn.fc(
        sg.nn.fc(sg.sum(sg.stack(vectors), 1), 3, name="hidden", bias_attr=False),
        1,
        name=head,
        bias_attr=False,
    )
    optimizer.minimize(sg.mean(sg.square(score - 1)))
    return ids, score


@pytest.fixture
def yesterday(tmp_path):
    with sg.program_guard(sg.Program(), sg.Program()), sg.scope_guard(sg.Scope()):
        ids, score = declare("ab", 5, "old_head", sg.optimizer.Adagrad(0.1))
        executor = started()
        executor.run(feed={"a": [0, 4], "b": [1, 2]})
        sg.save_persistables(executor, tmp_path / "saved")
        sg.save_inference_model(tmp_path / "model", ids, score, executor)
        return state()


def test_the_same_program_gets_everything(yesterday, program, tmp_path):
    declare("ab", 5, "old_head", sg.optimizer.Adagrad(0.01))
    started()
    report = sg.warm_start(program, tmp_path / "saved")
    assert (report.grown, report.initialized, report.left_over) == ([], [], [])
    assert_same_state(state(), yesterday)


@pytest.mark.parametrize("source", ["saved", "model"])
def test_a_changed_program_gets_what_fits(source, yesterday, program, tmp_path):
    declare("ac", 8, "new_head", sg.optimizer.Adam())
    executor = started()
    fresh = state()
    report = sg.warm_start(program, tmp_path / source)
    assert (report.loaded, report.grown) == (["a_table", "hidden.w"], ["a_table"])
    assert {"c_table", "new_head.w", "a_table@adam.mean", "clock_0"} <= set(report.initialized)
    assert {"b_table", "old_head.w"} <= set(report.left_over)
    assert "given new rows: a_table\n" in str(report)
    grown = np.vstack([yesterday["a_table"], fresh["a_table"][5:]])
    assert_same_state(state(), fresh | {"a_table": grown, "hidden.w": yesterday["hidden.w"]})
    executor.run(feed={"a": [7], "c": [0]})


def test_skipped_parameters_keep_their_fresh_optimizer_state(yesterday, program, tmp_path):
    declare("ab", 5, "old_head", sg.optimizer.Adagrad(0.1))
    started()
    assert sg.warm_start(program, tmp_path / "saved", skip=["b_table"]).initialized == [
        "b_table",
        "b_table@adagrad.squares",
    ]
    with pytest.raises(sg.ProgramError, match="nothing in"):
        sg.warm_start(program, tmp_path / "saved", skip=[each.name for each in program.all_parameters()])


def test_an_optimizer_without_state_starts_its_schedule_afresh(yesterday, program, tmp_path):
    declare("ab", 5, "old_head", sg.optimizer.SGD(0.1))
    started()
    assert sg.warm_start(program, tmp_path / "saved").initialized == ["clock_0"]
