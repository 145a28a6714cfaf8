"""Where windows end changes no result."""

import numpy as np
import pytest

import slotgraph as sg
from slotgraph.executor.runtime.runner import Runner
from slotgraph.executor.tables import store
from tests.random_programs import random_program
from tests.support import assert_same_state, dataset_of, random_lists, started, state, state_by_id

STEPS, BATCH = 45, 6
LIMITED = {"entry": sg.nn.CountFilterEntry(2, max_waiting=60), "retention": sg.nn.Retention(max_rows=90)}
# The sparse_embedding's options, or None for a fixed table; and the executor's.
TABLES = {
    "fixed": (None, {}),
    "growing": ({}, {}),
    "by chance": ({"entry": sg.nn.ProbabilityEntry(0.4)}, {}),
    "by count": ({"entry": sg.nn.CountFilterEntry(3)}, {}),
    "evicting": (LIMITED, {}),
    "tiered": (None, {"table_budget": 2400}),
    "evicting and tiered": (LIMITED, {"table_budget": 1600}),
    "replicated": (None, {"devices": 2, "sharding": {"t": "replicated"}}),
    "sharded": (None, {"devices": 3, "sharding": {"t": "row_wise"}}),
    "sharded, evicting and tiered": (LIMITED, {"devices": 2, "table_budget": 1400}),
}


@pytest.fixture
def windows(monkeypatch):
    """The lengths of the windows that are launched."""
    lengths, launch = [], Runner.launch

    def noting(runner, inputs, first, stop):
        lengths.append(stop - first)
        launch(runner, inputs, first, stop)

    monkeypatch.setattr(Runner, "launch", noting)
    monkeypatch.setattr(store, "FIRST_BYTES", 2000)  # so that growing tables are resized on the way
    return lengths


def declare(options):
    words, other = (sg.data(name, [-1, 1], "int64", lod_level=1) for name in ("words", "other"))
    click, x = sg.data("click", [-1, 1]), sg.data("x", [-1, 1])

    def pooled(ids):
        if options is None:
            return sg.nn.sequence_pool(sg.nn.embedding(ids, [300, 3], param_attr="t"), "mean")
        return sg.nn.sequence_pool(
            sg.nn.sparse_embedding(ids, 3, click=click, param_attr="t", **options), "mean"
        )

    logit = sg.nn.fc(sg.nn.dropout(sg.concat([pooled(words), sg.stop_gradient(pooled(other)), x]), 0.2), 1)
    sg.metrics.auc(logit, click)
    loss = sg.mean(sg.nn.binary_cross_entropy_with_logits(logit, click))
    sg.optimizer.Adagrad(0.3, grad_clip=sg.optimizer.ClipGradByGlobalNorm(0.5)).minimize(loss)
    return logit


def examples(seed):
    """Later ones are longer, so that the padded sizes grow along the way. The last batch is short."""
    rng, size = np.random.default_rng(seed), STEPS * BATCH - 2
    words = [(rng.zipf(1.1, rng.integers(3 + row // 60)) % 300).tolist() for row in range(size)]
    other = random_lists(rng, size, 300, 1)
    return {"words": words, "other": other, "click": rng.integers(2, size=size), "x": rng.random(size)}


@pytest.mark.parametrize(
    ("kind", "native"),
    [
        *((kind, "1") for kind in TABLES),
        *((kind, "0") for kind in ("by chance", "evicting and tiered", "sharded")),
        *((kind, "feed") for kind in ("fixed", "evicting and tiered")),
    ],
)
def test_results_are_bit_identical_wherever_windows_end(kind, native, program, windows, monkeypatch):
    monkeypatch.setenv("SLOTGRAPH_NATIVE", native)
    (options, settings), outcomes, cuts = TABLES[kind], [], set()
    logit, executor = declare(options), sg.Executor(**settings)
    for seed in range(3):
        dataset, outcomes = dataset_of(examples(seed), BATCH), []
        for every in (1000, 1, int(np.random.default_rng(seed).integers(2, 14))):
            executor.run(program.startup)
            callback = sg.Callback(lambda step: None, every)
            windows.clear()
            trained = executor.train_from_dataset(program, dataset, callback=callback)
            cuts.add(tuple(windows))
            sg.global_scope().shrink()
            again = executor.train_from_dataset(program, dataset, callback=callback)
            tested = executor.infer_from_dataset(program, dataset, logit, callback=callback, collect=True)
            arrays = {name: array.tobytes() for name, array in state().items()}
            outcomes.append((trained, again, tested, tested.outputs[0].tobytes(), arrays))
        assert outcomes[0] == outcomes[1] == outcomes[2]
    assert len(cuts) >= 4 and max(map(max, cuts)) >= 4
    assert options is not LIMITED or sg.global_scope().table("t").stats().evicted > 20


@pytest.mark.parametrize("kind", ["fixed", "evicting and tiered", "sharded"])
def test_a_loop_of_runs_gives_what_a_pass_does(kind, program):
    options, settings = TABLES[kind]
    declare(options)
    executor = sg.Executor(**settings)
    columns = {name: column[: 32 * 8] for name, column in examples(0).items()}
    executor.run(program.startup)
    executor.train_from_dataset(program, dataset_of(columns, 8))
    expected = state()
    executor.run(program.startup)
    for batch in dataset_of(columns, 8):
        executor.run(program, batch)
    assert_same_state(state(), expected)


@pytest.mark.parametrize("seed", range(6))
def test_random_programs_give_the_same_from_blocks_of_one_batch(seed, program, windows):
    case, outcomes = random_program(seed), []
    loader = sg.DataLoader.from_generator([program.var(name) for name in case.feed])
    loader.set_batch_generator(lambda: [case.feed] * 20)
    for callback in (None, lambda step: None):
        outcomes.append((dict(started().train_from_dataset(program, loader, callback=callback)), state()))
    np.testing.assert_equal(*outcomes)


@pytest.mark.parametrize(
    ("kind", "bad"), [("growing", 24), ("by count", 20), ("sharded, evicting and tiered", 3)]
)
def test_steps_after_a_nan_leave_no_trace_in_the_id_map(kind, bad, program, kernels):
    options, settings = TABLES[kind]
    declare(options)
    executor, columns, outcomes = sg.Executor(**settings), examples(bad), []
    columns["x"][bad * BATCH :][:BATCH] = np.nan
    for callback in (None, lambda step: None):
        executor.run(program.startup)
        with pytest.raises(sg.NonFiniteError, match=f"at step {bad + 1}"):
            executor.train_from_dataset(program, dataset_of(columns, BATCH), callback=callback)
        executor.train_from_dataset(program, dataset_of(examples(0), BATCH))
        outcomes.append(state_by_id(sg.global_scope()))
    assert_same_state(*outcomes)


def test_a_callback_ends_a_window_only_when_it_is_due(program, windows):
    sg.optimizer.SGD(1.0).minimize(-sg.sum(sg.create_parameter([1], attr="w") * sg.data("x", [-1, 1])))
    executor, dataset, seen = started(), dataset_of({"x": np.ones(100)}, 1), []

    def look(step):
        seen.append((step.steps, sg.global_scope().get("w").item()))
        if step.steps == 60:
            step.stop()

    assert executor.train_from_dataset(program, dataset, callback=sg.Callback(look, every=20)).steps == 60
    assert seen == [(20, 20), (40, 40), (60, 60)] and windows == [16, 4, 12, 8, 8, 12]
    seen.clear()
    executor.train_from_dataset(program, dataset, callback=look)
    assert seen == [(step, 60 + step) for step in range(1, 61)]
    for arguments in ((look, 0), (look, 2.5), (3, 1)):
        with pytest.raises(sg.ProgramError):
            sg.Callback(*arguments)


def test_printed_state_is_that_of_its_step(program, capsys, windows):
    sg.optimizer.SGD(1.0).minimize(-sg.sum(sg.create_parameter([1], attr="w") * sg.data("x", [-1, 1])))
    started().train_from_dataset(program, dataset_of({"x": np.ones(30)}, 1), "w", print_period=13)
    assert capsys.readouterr().out == "step 13  w: 13\nstep 26  w: 26\n" and max(windows) == 13


@pytest.mark.parametrize("bad", [0, 5, 16, 21])
def test_the_steps_before_a_bad_id_are_taken(bad, program, kernels):
    first, second = (sg.data(name, [-1, 1], "int64") for name in ("first", "second"))
    zero = sg.ParamAttr("visits", initializer=sg.initializer.Constant(0))
    sg.optimizer.SGD(1.0).minimize(
        -sg.sum(sg.nn.embedding(first, [2, 1], param_attr=zero)) + sg.sum(sg.nn.embedding(second, [2, 3]))
    )
    columns = {"first": 7 * (np.arange(30) == bad + 2), "second": 9 * (np.arange(30) == bad)}
    with pytest.raises(sg.DataError, match="id 9 in 'second'"):
        started().train_from_dataset(program, dataset_of(columns, 1))
    assert state()["visits"][0] == bad


def test_saves_fall_on_their_steps_inside_a_window(program, tmp_path):
    sg.optimizer.SGD(1.0).minimize(sg.mean(sg.nn.fc(sg.data("x", [-1, 1]), 1)))
    executor, dataset = started(), dataset_of({"x": np.ones(50)}, 1)
    for _ in sg.train_epoch_range(1, tmp_path, save_every_steps=21, keep=9):
        executor.train_from_dataset(program, dataset)
    clocks = []
    for folder in sorted(tmp_path.glob("0*")):
        sg.load(None, folder, scope=(scope := sg.Scope()))
        clocks.append(int(scope.get("clock_0")[0]))
    assert clocks == [21, 42, 50]
