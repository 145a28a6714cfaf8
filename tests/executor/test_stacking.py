"""Steps that are prepared and run several at a time, against the same steps one by one."""

import numpy as np
import pytest

import slotgraph as sg
from slotgraph.executor.data.columns import Batch
from slotgraph.executor.data.convert import block_from_feed
from slotgraph.executor.distributed.process_group import ALONE
from slotgraph.executor.inputs.feeder import Feeder
from slotgraph.executor.inputs.host import HostBlock
from slotgraph.executor.inputs.routing import Router
from slotgraph.executor.inputs.stacking import Stacker
from slotgraph.graph.plans.buffers import GLOBAL_STEP
from slotgraph.graph.plans.planner import plan_step
from tests.executor.test_executor import Clicks
from tests.random_programs import random_program
from tests.support import assert_same_state, dataset_of, started, state


def test_stacks_hold_what_single_steps_are_given(kernels):
    for seed in range(18):
        with sg.program_guard(program := sg.Program(), sg.Program()):
            case, rng = random_program(seed), np.random.default_rng(seed)
        plan = plan_step(program.graph, [])
        feeds = [program.var(name) for name in case.feed]
        few = block_from_feed(case.feed, feeds)
        usual = [None, 9, 40][seed % 3]
        sizes = np.where(rng.random(40) < 0.7, usual or 8, rng.integers(1, 30, 40))
        # Early batches repeat one example, so that later ones outgrow their padding.
        host = HostBlock(
            plan, few.take(rng.integers(few.size, size=sizes.sum()) * (np.arange(sizes.sum()) > 60))
        )
        batches = [
            Batch(host.block, stop - size, stop, None)
            for size, stop in zip(sizes.tolist(), sizes.cumsum().tolist(), strict=True)
        ]
        reached, feeder = {}, Feeder(plan)
        stacker, router = Stacker(plan, reached), Router(plan, feeder, ALONE)
        while batches:
            for ours in stacker.prepare(batches, host, usual):
                prepared = feeder.prepare(batches.pop(0), host, usual)
                size = prepared.capacities["batch"]
                theirs = router.route(prepared, usual, {}, reached.get(size, {}), (0, 0))
                assert (ours.batch, ours.size, ours.capacities) == (
                    theirs.batch,
                    theirs.size,
                    theirs.capacities,
                )
                np.testing.assert_array_equal(ours.counts, theirs.counts)
                reached[size], ((expected,),) = ours.capacities, theirs.inputs
                assert ours.inputs.stack.arrays.keys() == expected.keys()
                for name in expected.keys() - {GLOBAL_STEP}:
                    found = ours.inputs.stack.arrays[name][ours.inputs.first]
                    real = len(set(expected[name].tolist())) if name.endswith("@touched") else None
                    np.testing.assert_array_equal(
                        found[:real], expected[name][:real], f"{seed} {name}", strict=True
                    )


def test_a_pass_is_the_same_with_a_callback_that_makes_it_go_step_by_step(program):
    model, outcomes = Clicks(150), []
    for callback in (None, lambda step: None):
        result = started().train_from_dataset(program, dataset_of(model.columns, 4), callback=callback)
        outcomes.append((result, state()))
    assert outcomes[0][0] == pytest.approx(outcomes[1][0], rel=1e-5)
    assert_same_state(outcomes[0][1], outcomes[1][1], rtol=1e-4, atol=1e-5)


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


def test_saves_fall_on_their_steps_inside_a_stack(program, tmp_path):
    sg.optimizer.SGD(1.0).minimize(sg.mean(sg.nn.fc(sg.data("x", [-1, 1]), 1)))
    executor, dataset = started(), dataset_of({"x": np.ones(50)}, 1)
    for _ in sg.train_epoch_range(1, tmp_path, save_every_steps=21, keep=9):
        executor.train_from_dataset(program, dataset)
    clocks = []
    for folder in sorted(tmp_path.glob("0*")):
        sg.load(None, folder, scope=(scope := sg.Scope()))
        clocks.append(int(scope.get("clock_0")[0]))
    assert clocks == [21, 42, 50]
