"""What XLA's own analysis says of the compiled step, and how many steps get compiled."""

from dataclasses import replace

import numpy as np
import pytest

import slotgraph as sg
from slotgraph.bench.workloads import WORKLOADS
from slotgraph.executor.data.columns import Batch
from slotgraph.executor.distributed.placement import Placement
from slotgraph.executor.inputs.host import HostBlock
from slotgraph.executor.inputs.window import BoundBatch
from slotgraph.executor.runtime.compiled import FusedStep
from slotgraph.graph.plans.buffers import plan_buffers
from slotgraph.graph.plans.planner import plan_step
from tests.support import dataset_of, random_lists, started


def analysed(program, fetches, feed):
    """No state is made, so the tables can be of any size."""
    step = FusedStep(plan_step(program.graph, fetches), Placement().mesh(program.graph, None))
    host = HostBlock(step.builder.host_program, feed)
    capacities = step.builder.build(
        [BoundBatch(Batch(host.block, 0, host.block.size), host)], None, {}, 1
    ).capacities
    return step.executable(capacities).memory_analysis(), plan_buffers(step.plan, capacities)


def shared_table(rows, optimizer):
    main = sg.Program()
    with sg.program_guard(main, sg.Program()):
        slots = [sg.data(name, [-1, 1], "int64", lod_level=1) for name in ("query", "title", "peek")]
        query, title, peek = (sg.nn.embedding(slot, [rows, 16], param_attr="words") for slot in slots)
        linear = sg.nn.sequence_pool(sg.nn.embedding(slots[0], [rows, 1]), "sum")
        match = sg.nn.sequence_pool(query, "sum") * sg.nn.sequence_pool(title, "max")
        optimizer.minimize(sg.mean(sg.nn.fc(match, 1) + linear))
        return main, [peek.name, sg.nn.sequence_pool(peek, "mean").name, "words@GRAD"]


@pytest.mark.parametrize("fetching", [False, True], ids=["no fetch", "fetch-only lookups"])
@pytest.mark.parametrize(
    "optimizer",
    [
        sg.optimizer.SGD(0.1),
        sg.optimizer.Adam(weight_decay=0.1, grad_clip=sg.optimizer.ClipGradByGlobalNorm(1)),
    ],
    ids=["sgd", "adam"],
)
def test_tables_are_updated_in_place_whatever_their_size(optimizer, fetching, kernels):
    rng = np.random.default_rng(0)
    feed = {name: random_lists(rng, 32, 1000) for name in ("query", "title", "peek")}
    temporaries = []
    for rows in (100_000, 1_000_000):
        main, fetches = shared_table(rows, optimizer)
        memory, plan = analysed(main, fetches if fetching else [], feed)
        assert memory.alias_size_in_bytes == plan.bytes_by_use["state, updated in place"] >= rows * 17 * 4
        temporaries.append(memory.temp_size_in_bytes)
    assert temporaries[0] == temporaries[1] < 100_000 * 4


@pytest.mark.parametrize("rows", [1000, None], ids=["small tables", "full size"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_the_buffer_plan_is_within_a_tenth_of_xla(name, rows):
    workload = replace(WORKLOADS[name], rows=rows or WORKLOADS[name].rows)
    declared = workload.declare()
    memory, plan = analysed(declared.main, [], workload.examples(declared, 1))
    kept = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    assert memory.alias_size_in_bytes == plan.bytes_by_use["state, updated in place"]
    assert plan.total_bytes - plan.temporary_bytes == pytest.approx(kept, rel=0.001)
    assert plan.total_bytes == pytest.approx(kept + memory.temp_size_in_bytes, rel=0.1)


def test_varying_lengths_need_few_compilations(program):
    rng = np.random.default_rng(0)
    slots = [sg.data(f"slot{number}", [-1, 1], "int64", lod_level=1) for number in range(8)]
    pooled = [
        sg.nn.sequence_pool(sg.nn.embedding(slot, [500, 4]), how)
        for slot, how in zip(slots, ["sum", "max"] * 4, strict=True)
    ]
    sg.optimizer.SGD(0.1).minimize(sg.mean(sg.concat(pooled)))
    columns = {
        slot.name: random_lists(rng, 6405, 500, longest=3 + 5 * number) for number, slot in enumerate(slots)
    }
    executor = started()
    assert executor.train_from_dataset(program, dataset_of(columns, 32)).steps == 201
    step, _ = executor.compiled(program, (), sg.global_scope())
    assert 1 <= len(step.runs) <= 4


def test_evaluating_and_saving_leave_the_tables_where_they_are(program, tmp_path):
    vectors = sg.nn.embedding(sg.data("ids", [-1, 1], "int64"), [5000, 8], param_attr="table")
    sg.optimizer.Adagrad(0.1).minimize(sg.mean(vectors))
    executor, test, addresses = started(), program.clone(for_test=True), set()
    for _ in range(3):
        executor.run(feed={"ids": [1]})
        executor.run(test, {"ids": [1]}, [vectors, "table"])
        sg.save(program, tmp_path / "saved")
        addresses.add(sg.global_scope().rows("table").store.array.unsafe_buffer_pointer())
    assert len(addresses) == 1
