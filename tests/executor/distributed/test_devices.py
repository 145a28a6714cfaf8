"""Several devices of one process against one device."""

import re

import numpy as np
import pytest

import slotgraph as sg
from slotgraph.executor.distributed.placement import Placement
from slotgraph.executor.runtime.compiled import FusedStep
from slotgraph.graph.layout.shards import Cluster, device_bytes
from slotgraph.graph.plans.buffers import estimate_capacities
from slotgraph.graph.plans.planner import plan_step
from tests.executor.distributed import network
from tests.support import assert_same_state, dataset_of, state_by_id


def mixed(shift):
    """Over three shifts, every table has every kind."""
    kinds = ("replicated", "table_wise", "row_wise")
    return {name: kinds[(at + shift) % 3] for at, name in enumerate(network.FIXED)}


@pytest.mark.parametrize(
    "placement",
    [
        {"devices": 2, "sharding": mixed(0)},
        {"devices": 4, "sharding": mixed(1)},
        {"devices": 8, "sharding": mixed(2)},
        {"devices": 3, "table_budget": 3000},
    ],
    ids=lambda each: str(each["devices"]),
)
def test_every_kind_of_sharding_matches_one_device(placement):
    got = network.outcome(*network.declare(), sg.Executor(**placement))
    assert_same_state(got, network.on_one_device(), atol=1e-5, rtol=0)


def lookups(rows, *, growing=False):
    main = sg.Program()
    with sg.program_guard(main, sg.Program()):
        slots = [sg.data(f"slot{at}", [-1, 1], "int64", lod_level=1) for at in range(4)]
        vectors = [
            sg.nn.sparse_embedding(ids, 8, name=ids.name)
            if growing
            else sg.nn.embedding(ids, [rows, 8], name=ids.name)
            for ids in slots
        ]
        pooled = sg.concat([sg.nn.sequence_pool(each, "sum") for each in vectors])
        sg.optimizer.Adagrad(0.1).minimize(sg.mean(sg.nn.fc(pooled, 1)))
    return main


def test_no_collective_or_temporary_grows_with_the_table(kernels):
    found = []
    for rows in (100_000, 1_000_000):
        kinds = {
            "slot0.w": "replicated",
            "slot1.w": "table_wise",
            "slot2.w": "row_wise",
            "slot3.w": "row_wise",
        }
        graph = lookups(rows).graph
        plan = plan_step(graph, [], None, Cluster(4, sharding=tuple(kinds.items())))
        compiled = FusedStep(plan, Placement(4).mesh(graph, None)).executable(
            estimate_capacities(plan, 64, 4)
        )
        collectives = re.findall(
            r"= (.*?) (all-\w+(?:-all)?|collective-permute|reduce-scatter)\(", compiled.as_text()
        )
        memory = compiled.memory_analysis()
        assert memory.alias_size_in_bytes >= sum(device_bytes(group.group) for group in plan.groups)
        found.append((collectives, memory.temp_size_in_bytes))
    assert found[0] == found[1] and found[0][1] < 1_000_000
    assert sorted(kind for _, kind in found[0][0]).count("all-to-all") == 2


@pytest.mark.parametrize("growing", [False, True], ids=["fixed", "growing"])
def test_ids_that_all_go_to_one_device_overflow_nothing(growing):
    main, states = lookups(40_000, growing=growing), []
    for devices in (1, 4):
        scope = sg.Scope()
        executor = sg.Executor(
            scope=scope, devices=devices, sharding={f"slot{at}.w": "row_wise" for at in range(4)}
        )
        executor.run(main.startup)
        for ids in (np.arange(16), 4 * np.arange(4000)):
            executor.run(main, {f"slot{at}": (ids + 4 - at).reshape(8, -1) for at in range(4)})
        states.append(state_by_id(scope))
    assert_same_state(*states, atol=1e-6)
    assert growing or scope.table("slot0.w").stats().device_bytes == 40_000 * 16 * 4


@pytest.mark.parametrize(("before", "after"), [(4, 1), (1, 4), (2, 3)])
def test_a_checkpoint_goes_on_with_another_number_of_devices(before, after, tmp_path, caplog):
    steps = []

    def run(devices, last):
        main, scope = network.declare()[0], sg.Scope()
        executor = sg.Executor(
            scope=scope, devices=devices, sharding={"words": "row_wise", "users": "table_wise"}
        )
        executor.run(main.startup)

        def note(step):
            steps.append(step.steps)
            assert step.steps != last

        for _ in sg.train_epoch_range(1, tmp_path, program=main, executor=executor, save_every_steps=4):
            result = executor.train_from_dataset(
                main, dataset_of(network.examples(), network.BATCH, main), callback=note
            )
        return state_by_id(scope) | {"train auc": result["auc"]}

    with pytest.raises(AssertionError):
        run(before, 11)
    got = run(after, None)
    assert steps == [*range(1, 12), *range(9, 21)]
    assert f"the number of devices was {before} and is {after}" in caplog.text
    assert_same_state(got, {name: network.on_one_device()[name] for name in got}, atol=1e-5, rtol=0)


def test_a_non_finite_loss_on_one_device_stops_all(program):
    x, ids = sg.data("x", [-1, 1]), sg.data("ids", [-1, 1], "int64")
    sg.optimizer.SGD(0.1).minimize(sg.mean(sg.nn.fc(sg.nn.embedding(ids, [8, 2], name="t"), 1) * sg.log(x)))
    executor = sg.Executor(devices=4, sharding={"t.w": "row_wise"})
    executor.run(program.startup)
    before = state_by_id(sg.global_scope())
    with pytest.raises(sg.NonFiniteError, match="the loss was NaN or infinite at step 1"):
        executor.run(program, {"x": [2, 2, 2, -1], "ids": [0, 1, 2, 3]})
    assert_same_state(before, state_by_id(sg.global_scope()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": 9}, r"9 cpu devices are needed, and there are 8; .* JAX_NUM_CPU_DEVICES=9"),
        ({"devices": 0}, "from 1 up"),
        (
            {"devices": 2, "sharding": {"slot0.w": "column_wise"}},
            "not one of replicated, table_wise, row_wise",
        ),
        ({"devices": 2, "sharding": {"slot0": "row_wise"}}, "not a table; did you mean 'slot0.w'"),
        ({"devices": 2, "sharding": {"slot0.w": "replicated"}}, "a growing table is always sharded by id"),
    ],
)
def test_mistakes(options, message):
    main = lookups(0, growing=True)
    with pytest.raises(sg.ProgramError, match=message):
        executor = sg.Executor(**options)
        executor.run(main.startup)
        executor.run(main, {f"slot{at}": [[1]] for at in range(4)})
