"""What two workers run to check geo training: `python -m … FOLDER`."""

import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import slotgraph as sg
from slotgraph import fleet
from slotgraph.graph.builder.optimizers import smoothed
from slotgraph.graph.smoothing import Smoothing
from tests.support import assert_same_state, dataset_of, state_by_id

ROWS, BATCH, EVERY, RATE, START = 40, 8, 3, 0.3, 0.1
_rng = np.random.default_rng(0)
IDS = _rng.zipf(1.3, 211) % ROWS
EXAMPLES = {"id": IDS, "click": (_rng.random(len(IDS)) < 0.2 + 0.6 * (IDS % 2)).astype(np.float32)}


def started(table, optimizer, **settings):
    with sg.program_guard(main := sg.Program(), sg.Program()):
        id, click = sg.data("id", [-1, 1], "int64"), sg.data("click", [-1, 1])
        zero = sg.initializer.Constant(0)
        logit = table(id, click, sg.ParamAttr("t", initializer=zero)) + sg.create_parameter(
            [1], attr=sg.ParamAttr("bias", initializer=zero)
        )
        sg.metrics.auc(logit, click)
        optimizer.minimize(sg.mean(sg.nn.binary_cross_entropy_with_logits(logit, click)))
    executor = sg.Executor(scope=(scope := sg.Scope()), **settings)
    executor.run(main.startup)
    return main, logit, executor, scope


def fixed(id, click, attr):
    return sg.nn.embedding(id, [ROWS, 1], param_attr=attr)


def growing(id, click, attr):
    return sg.nn.sparse_embedding(id, 1, click=click, param_attr=attr)


def evicting(id, click, attr):
    rules = {"entry": sg.nn.CountFilterEntry(2, max_waiting=6), "retention": sg.nn.Retention(max_rows=9)}
    return sg.nn.sparse_embedding(id, 1, click=click, param_attr=attr, **rules)


def adagrad():
    return sg.optimizer.Adagrad(RATE, initial_accumulator_value=START)


def by_the_manual():
    """The weights, with the bias last, and the loss after a pass of Adagrad, by docs/sharding.md's rules."""
    common, loss, starts = (
        np.stack([np.zeros(ROWS + 1), np.full(ROWS + 1, START)]),
        0,
        range(0, len(IDS), BATCH),
    )
    copies, travelling = np.array([common, common]), None

    def merge(changes, trainers):
        common[:] += changes.sum(0) / np.maximum(trainers, 1) ** [[0.5], [1]]

    for number, first in enumerate(range(0, len(starts), EVERY), 1):
        before, trained = copies.copy(), np.zeros((2, ROWS + 1), bool)
        for start in starts[first : first + EVERY]:
            for worker, rows in enumerate(np.array_split(np.arange(len(IDS))[start : start + BATCH], 2)):
                (weights, squares), ids, clicks = copies[worker], IDS[rows], EXAMPLES["click"][rows]
                logits = weights[ids] + weights[-1]
                loss, errors = (
                    loss + np.sum(np.logaddexp(0, logits) - clicks * logits),
                    1 / (1 + np.exp(-logits)) - clicks,
                )
                gradient = np.append(np.bincount(ids, errors, ROWS), errors.sum()) / len(rows) / 2
                squares += gradient**2
                weights -= RATE * gradient / (np.sqrt(squares) + 1e-6)
                trained[worker, [*ids, -1]] = True
        changes = copies - before
        changes[..., :-1] = changes[..., :-1].astype(ml_dtypes.bfloat16)
        if travelling:
            merge(*travelling)
        copies, travelling = common + changes, (changes, trained.sum(0))
        if number % 4 == 0 or first + EVERY >= len(starts):
            merge(*travelling)
            copies, travelling = np.array([common, common]), None
    return common[0], loss / len(IDS)


def assert_copies_agree(scope):
    for name, own in (state := state_by_id(scope)).items():
        np.testing.assert_array_equal(*fleet.util.all_gather(own), err_msg=name)
    return state


def check_rules():
    expected, loss = by_the_manual()
    tiered, two = {"table_budget": 64}, {"devices": 2}
    for table, settings in ((fixed, {}), (fixed, tiered), (fixed, two), (growing, {}), (growing, two)):
        main, logit, executor, scope = started(
            table, adagrad(), **{"sync_every": EVERY, "devices": 1} | settings
        )
        result = executor.train_from_dataset(main, dataset := dataset_of(EXAMPLES, BATCH, main))
        assert (result.examples, result["loss"]) == (len(IDS), pytest.approx(loss, abs=1e-4))
        assert_copies_agree(scope)
        weights = np.append(scope.table("t").read(np.arange(ROWS)), scope.get("bias"))
        np.testing.assert_allclose(weights, expected, atol=2e-3)
        if table is growing:
            counts = [np.bincount(IDS, each, ROWS) for each in (None, EXAMPLES["click"])]
            np.testing.assert_array_equal(scope.table("t").counts(np.arange(ROWS)).T, counts)
    scored = executor.infer_from_dataset(main, dataset, logit, collect=True)
    np.testing.assert_allclose(scored.outputs[0].ravel(), weights[IDS] + weights[-1], atol=1e-6)
    assert scored["auc"] == pytest.approx(roc_auc_score(EXAMPLES["click"], scored.outputs[0]))


class Crash(Exception):
    pass


def check_resuming(folder):
    """Neither where windows end nor a restart changes a bit."""

    def run(table, out, every=1000, crash_at=None):
        optimizer = smoothed(sg.optimizer.Adam(0.1), Smoothing(0.9, 0.01))
        main, _, executor, scope = started(table, optimizer, sync_every=2, devices=1)

        def look(step):
            if scope.get("clock_0")[0] == crash_at:
                raise Crash

        epochs = sg.train_epoch_range(
            2, Path(folder, out), program=main, executor=executor, save_every_steps=5
        )
        for epoch in epochs:
            dataset, callback = dataset_of(EXAMPLES, BATCH, main), sg.Callback(look, every)
            epochs.state[str(epoch)] = list(
                executor.train_from_dataset(main, dataset, callback=callback).values()
            )
            scope.shrink()
        return assert_copies_agree(scope) | epochs.state

    for table in (fixed, evicting):
        whole = run(table, f"{table.__name__}-whole")
        with pytest.raises(Crash):
            run(table, table.__name__, 1, crash_at=46)
        assert_same_state(run(table, table.__name__, 1 + 2 * fleet.worker_index()), whole)
    assert len(whole["t@ids"]) <= 9 < whole["t@history"][1] and whole["t@adam.variance"].min() >= 0


def check_own_loops():
    """As in Paddle's scripts, from readers of unequal length. Descent at this rate counts a row's visits."""
    strategy = fleet.DistributedStrategy()
    strategy.a_sync, strategy.a_sync_configs, strategy.devices = True, {"k_steps": 2}, 1
    row = sg.data("row", [-1, 1], "int64")
    visits = sg.nn.embedding(
        row, [30, 1], param_attr=sg.ParamAttr("v", initializer=sg.initializer.Constant(0))
    )
    fleet.distributed_optimizer(sg.optimizer.SGD(2.0), strategy).minimize(-sg.sum(visits))
    (executor := sg.Executor()).run(sg.default_startup_program())
    own = range(8) if fleet.worker_index() else range(8, 30)
    loader = sg.DataLoader.from_generator([row]).set_sample_generator(lambda: ([each] for each in own), 2)
    assert [len(executor.run(feed=batch, fetch_list=row)[0]) for batch in loader][
        -1
    ] == 2 * fleet.is_first_worker()
    # Once the other has run out, a worker's changes are no longer halved.
    once = np.array([1] * 16 + [2] * 14)
    np.testing.assert_array_equal(sg.global_scope().get("v").ravel(), once)
    assert executor.train_from_dataset(dataset=loader).examples == 30
    executor.run(feed={"row": [0, 1]})
    fleet.stop_worker()
    np.testing.assert_array_equal(sg.global_scope().get("v").ravel(), 2 * once + (np.arange(30) < 2))


if __name__ == "__main__":
    fleet.init()
    check_rules()
    check_resuming(sys.argv[1])
    check_own_loops()
