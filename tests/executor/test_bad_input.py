import re

import numpy as np
import pytest

import slotgraph as sg
from tests.support import assert_same_state, dataset_of, started, state

GOOD = {"words": [[1], [2, 3]], "x": [[1.0, 2.0], [3.0, 4.0]], "click": [0, 1]}


def declare(transform=lambda hidden, x: hidden):
    words, x = sg.data("words", [-1, 1], "int64", lod_level=1), sg.data("x", [-1, 2])
    click = sg.data("click", [-1, 1], "int64")
    hidden = sg.concat([sg.nn.sequence_pool(sg.nn.embedding(words, [10, 4], param_attr="table"), "sum"), x])
    logit = sg.nn.fc(transform(sg.nn.batch_norm(hidden), x), 1)
    sg.optimizer.Adam(0.1).minimize(sg.mean(sg.nn.binary_cross_entropy_with_logits(logit, click)))
    return [words, x, click]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": None, "xx": GOOD["x"]}, "the feed has no 'x'; did you mean 'xx'?"),
        ({"x": [[1.0], [2.0]]}, "'x' (float32[batch, 2]) has shape [2, 1], not [n, 2]"),
        ({"click": [0]}, "differ in their number of examples"),
        (
            {"words": [[1], [2, 10]]},
            "example 1: id 10 in 'words' is outside the table 'table', whose ids are 0 to 9",
        ),
        ({"words": [[-1], []]}, "example 0: id -1 in 'words'"),
        ({"words": [[1], [2**32 + 1]]}, "id 4294967297 in 'words'"),
        ({"words": [[1], [2**64 - 1]]}, "id 18446744073709551615 in 'words'"),
        ({"words": [[1.5], [2]]}, "not a whole number"),
        ({"click": [0, -1]}, "example 1: 'click' holds -1, but a label lies between 0 and 1"),
        ({"words": [], "x": [], "click": []}, "no examples"),
        ({"table": np.zeros((10, 4))}, "'table' cannot be fed"),
    ],
)
def test_a_bad_feed_is_named_and_changes_nothing(change, message, kernels):
    declare()
    executor = started()
    before = state()
    with pytest.raises(sg.DataError, match=re.escape(message)):
        executor.run(feed={name: value for name, value in (GOOD | change).items() if value is not None})
    assert_same_state(before, state())


def test_running_before_startup():
    declare()
    with pytest.raises(sg.ProgramError, match="has no value yet: run the startup program"):
        sg.Executor().run(feed=GOOD)


def test_a_second_model_does_not_silently_replace_the_first(program):
    declare()
    executor = started()
    executor.run(feed=GOOD)
    with sg.program_guard(sg.Program(), sg.Program()):
        declare()
        started().run(feed=GOOD)
    with pytest.raises(sg.ProgramError, match="another program's startup"):
        executor.run(program, GOOD)


def test_a_misspelt_fetch():
    declare()
    with pytest.raises(sg.ProgramError, match=r"cannot fetch 'tabel@GRAD'.*did you mean 'table'"):
        started().run(feed=GOOD, fetch_list=["tabel@GRAD"])


def test_integers_never_lose_their_upper_bits():
    big, x = sg.data("big", [-1, 1], "int64"), sg.data("x", [-1, 2])
    same = sg.equal(sg.argmax(sg.nn.fc(x, 2), keepdim=True), big)
    with pytest.raises(sg.DataError, match="'big' holds 4294967296, but integers that meet computed values"):
        started().run(feed={"big": [2**32], "x": [[0, 0]]}, fetch_list=same)


def test_aligned_slots_must_have_equal_lengths():
    ids = sg.data("ids", [-1, 1], "int64", lod_level=1)
    weighted = sg.nn.embedding(ids, [5, 2]) * sg.data("weights", [-1, 1], lod_level=1, aligned_with=ids)
    with pytest.raises(
        sg.DataError, match="example 1: 'weights' has 1 items, but it is aligned with 'ids', which has 2"
    ):
        started().run(feed={"ids": [[1], [2, 3], []], "weights": [[1], [1], [1]]}, fetch_list=weighted)


@pytest.mark.parametrize(
    ("line", "message"),
    [("1 77 2 1 1 1 0", r"clicks.txt:3: id 77 in 'words'"), ("1 z 2 1 1 1 0", r"clicks.txt:3.*'words'.*'z'")],
)
def test_a_bad_line_is_named_with_its_file_and_slot(line, message, program, tmp_path):
    (tmp_path / "clicks.txt").write_text(f"1 1 2 1 2 1 0\n1 2 2 3 4 1 1\n{line}\n")
    dataset = sg.QueueDataset()
    dataset.init(batch_size=2, use_var=declare())
    dataset.set_filelist([tmp_path / "clicks.txt"])
    with pytest.raises(sg.DataError, match=message):
        started().train_from_dataset(program, dataset)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_non_finite_step_never_reaches_the_weights(poison, program, kernels):
    declare()
    rng = np.random.default_rng(0)
    columns = {
        "words": rng.integers(10, size=(40, 2)),
        "x": rng.normal(size=(40, 2)),
        "click": np.arange(40) % 2,
    }
    executor = started()
    executor.train_from_dataset(
        program, dataset_of({name: column[:8] for name, column in columns.items()}, 4)
    )
    after_two_steps = state()
    columns["x"][9, 1] = poison
    executor.run(program.startup)
    with pytest.raises(sg.NonFiniteError, match="the loss was NaN or infinite at step 3"):
        executor.train_from_dataset(program, dataset_of(columns, 4))
    assert_same_state(after_two_steps, state())
    executor.run(feed=GOOD)
    assert not np.array_equal(after_two_steps["table"], state()["table"])


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda hidden, x: hidden * sg.log(x[:, :1] - 2), r"the loss.*the value of\n  %log_0"),
        (lambda hidden, x: sg.sqrt(hidden * 0), r"a gradient.*the gradient through\n  %sqrt_0"),
    ],
)
def test_debug_names_the_first_op_and_its_line(transform, message, kernels):
    declare(transform)
    executor = started()
    before = state()
    with pytest.raises(sg.NonFiniteError, match=message) as caught:
        executor.run(feed=GOOD, debug=True)
    assert f"{__file__}:{transform.__code__.co_firstlineno}" in str(caught.value)
    assert_same_state(before, state())


def test_a_gradient_that_is_infinite_only_in_a_table_is_caught(kernels):
    rows = sg.nn.embedding(sg.data("ids", [-1, 1], "int64"), [3, 2], param_attr=sg.initializer.Constant(0))
    sg.optimizer.SGD(0.1).minimize(sg.sum(sg.sqrt(rows)))
    with pytest.raises(sg.NonFiniteError, match="step 1"):
        started().run(feed={"ids": [1]})
    assert not state()["embedding_0.w"].any()


@pytest.mark.parametrize("bad", [0, 15, 20, 33])
def test_a_nan_among_steps_that_share_a_call(bad, program):
    """The batch size changes near the end, so some steps are still waiting for their call."""
    x = sg.data("x", [-1, 1])
    sg.optimizer.SGD(1.0).minimize(sg.mean(-sg.create_parameter([1], attr="count") * x))
    loader = sg.DataLoader.from_generator([x])
    loader.set_batch_generator(
        lambda: (np.full((8 + 8 * (at > 34), 1), np.nan if at == bad else 1) for at in range(40))
    )
    with pytest.raises(sg.NonFiniteError, match=f"at step {bad + 1}\\b"):
        started().train_from_dataset(program, loader)
    assert (state()["count"].item(), state()["clock_0"].tolist()) == (bad, [bad, 8 * bad])
