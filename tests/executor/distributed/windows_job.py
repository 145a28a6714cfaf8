"""What two workers run to show that their windows change no result: `python -m … FOLDER`."""

import sys
from pathlib import Path

import numpy as np
import pytest

import slotgraph as sg
from slotgraph import fleet
from slotgraph.executor.runtime.runner import Runner
from tests.executor import test_windows
from tests.executor.distributed import job
from tests.executor.kernels import test_candidates
from tests.support import assert_same_state, dataset_of, state, state_by_id

TABLES = {
    "replicated": (None, {"sharding": {"t": "replicated"}}),
    "evicting and tiered": (test_windows.LIMITED, {"table_budget": 1400}),
}


def outcome(kind, every=1000):
    """Only the first worker has a callback, and it reads the table."""
    options, settings = TABLES[kind]
    with sg.program_guard(main := sg.Program(), sg.Program()):
        logit, dataset = test_windows.declare(options), dataset_of(test_windows.examples(0), 6)
    executor = sg.Executor(scope=(scope := sg.Scope()), **(settings if fleet.worker_num() > 1 else {}))
    executor.run(main.startup)
    seen = {}
    callback = sg.Callback(lambda step: seen.update({step.steps: scope.get("t").sum()}), every)
    trained = executor.train_from_dataset(main, dataset, callback=None if fleet.worker_index() else callback)
    scores = executor.infer_from_dataset(main, dataset, logit, collect=True).outputs[0]
    return state_by_id(scope) | dict(trained) | {"scores": scores}, seen


def with_candidates(kind):
    with sg.program_guard(main := sg.Program(), sg.Program()):
        sg.optimizer.Adagrad(0.3, initial_accumulator_value=0.1).minimize(test_candidates.declared(kind)[0])
    executor = sg.Executor(scope=(scope := sg.Scope()), sharding={"items": "row_wise"})
    executor.run(main.startup)
    executor.train_from_dataset(main, dataset_of(test_candidates.FEED, 8, main))
    return state(scope)


def outcomes():
    found = {kind: outcome(kind)[0] for kind in TABLES}
    found |= {kind: with_candidates(kind) for kind in ("sampled", "computed")}
    return {f"{kind} {name}": value for kind, own in found.items() for name, value in own.items()}


def check_cuts(lengths):
    for kind in TABLES:
        lengths.clear()
        whole, _ = outcome(kind)
        assert max(lengths) >= 4
        (each, after_each), (some, after_some) = outcome(kind, 1), outcome(kind, 7)
        assert_same_state(each, whole)
        assert_same_state(some, whole)
        assert after_some == {step: own for step, own in after_each.items() if step % 7 == 0}
        assert len(after_some) == 6 * fleet.is_first_worker()


def check_bad_input():
    """The batches before it are trained on, though the workers had read on."""
    executor, feeds = job.counter()

    def failing():
        yield from ({"row": np.arange(at, at + 10), "click": np.arange(10) % 2} for at in (0, 10, 20))
        raise KeyError("the reader's own")

    with pytest.raises(KeyError, match="the reader's own"):
        executor.train_from_dataset(None, sg.DataLoader.from_generator(feeds).set_batch_generator(failing))
    assert sg.global_scope().get("visits").ravel().tolist() == [1] * 30 + [0] * (job.ROWS - 30)


if __name__ == "__main__":
    fleet.init()
    lengths, launch = [], Runner.launch
    Runner.launch = lambda runner, *window: (lengths.append(window[2] - window[1]), launch(runner, *window))
    check_cuts(lengths)
    check_bad_input()
    np.savez(Path(sys.argv[1], f"worker-{fleet.worker_index()}.npz"), **outcomes())
