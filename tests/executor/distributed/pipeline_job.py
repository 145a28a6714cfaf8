"""Pipelines whose stages are workers: `python -m … FOLDER`. Worker 0 leaves its results there."""

import sys
from pathlib import Path

import numpy as np
import pytest

import slotgraph as sg
from slotgraph import fleet
from tests.executor.distributed import network
from tests.executor.distributed.test_pipeline import TWO, X, layers, pipelined
from tests.support import assert_same_state, dataset_of, state, state_by_id

# Two workers are two stages. Four are two replicas of those.
CASES = {
    2: ([("cpu", 0), (0, 1), ("cpu", 2), (0, 3)], 3, "F-then-B", {"table_budget": 8000, "devices": 1}),
    4: (TWO, 5, "1F1B", {"sharding": {"words": "row_wise"}}),
}


def resumed(folder, executor, main, *stops):
    """Two epochs, with a restart after each of these."""
    for epochs in (*stops, 2):
        executor.run(main.startup)
        for _ in sg.train_epoch_range(epochs, folder, program=main, executor=executor):
            executor.train_from_dataset(main, dataset_of(network.examples(50), network.BATCH, main))
    return state_by_id(executor.scope_for(main))


def check_network(folder):
    *shape, placement = CASES[fleet.worker_num()]
    (main, fetches), executor = pipelined(*shape), sg.Executor(scope=(scope := sg.Scope()), **placement)
    values = network.outcome(main, fetches, executor)
    holds_words = len(scope.rows("words").store.storages[0].array) > 0
    holds_shared = scope.rows("shared.w").array is not None
    assert (
        sum(fleet.util.all_gather(holds_words))
        == sum(fleet.util.all_gather(holds_shared))
        == fleet.worker_num() // 2
    )
    if fleet.is_first_worker():  # alone, while the others go on
        np.savez(Path(folder, "outcome.npz"), **values)
        sg.save(main, Path(folder, "saved"), scope=scope)
    executor.run(main, network.examples(7))
    whole = resumed(Path(folder, "whole"), executor, main)
    assert_same_state(resumed(Path(folder, "resumed"), executor, main, 1), whole, atol=0, rtol=0)
    if fleet.is_first_worker():
        np.savez(Path(folder, "whole.npz"), **whole)


def check_failures():
    sg.optimizer.PipelineOptimizer(sg.optimizer.SGD(0.1), 2).minimize(layers()[1])
    executor = sg.Executor()
    executor.run(sg.default_startup_program())
    for batch in dataset_of(X, 30):
        executor.run(feed=batch)
    before = state()
    with pytest.raises(sg.NonFiniteError, match="at step 3"):
        executor.run(feed={"x": np.append(X["x"], [[np.nan] * 3], 0)})
    with pytest.raises(sg.DataError, match="stages of one pipeline, but have different examples"):
        executor.run(feed={"x": X["x"] + fleet.worker_index()})
    assert_same_state(before, state(), atol=0, rtol=0)
    with sg.program_guard(main := sg.Program(), sg.Program()):
        loss = layers(3)[1]
    with pytest.raises(sg.ProgramError, match="needs 3 workers, or a multiple"):
        executor.run(main, X, [loss])


def check_geo():
    """There each worker has a whole pipeline, and trains as it would in one piece."""
    states = []
    for guarded in (True, False):
        with sg.program_guard(main := sg.Program(), sg.Program()):
            sgd, loss = sg.optimizer.SGD(0.1), layers(guarded=guarded)[1]
            (sg.optimizer.PipelineOptimizer(sgd, 2) if guarded else sgd).minimize(loss)
        executor = sg.Executor(scope=(scope := sg.Scope()), sync_every=2, devices=1 + guarded)
        executor.run(main.startup)
        executor.train_from_dataset(main, dataset_of(X, 12, main))
        states.append(state(scope))
    assert_same_state(*states, atol=1e-6)


if __name__ == "__main__":
    fleet.init()
    check_network(sys.argv[1])
    check_failures()
    if fleet.worker_num() == 2:  # which have two devices each
        check_geo()
