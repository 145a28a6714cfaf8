"""The planner, for clusters that aren't here."""

import numpy as np
import pytest

import slotgraph as sg
from slotgraph.executor.tables.keys import Keys, fixed_rows, owners_of
from slotgraph.graph.layout.shards import KINDS, Cluster, device_bytes
from slotgraph.graph.layout.sizes import parse_bytes
from slotgraph.graph.plans.planner import plan_step
from slotgraph.graph.plans.report import format_shards, table_shards

GB = 10**9


def planned(sizes, cluster, frozen=()):
    main = sg.Program()
    with sg.program_guard(main, sg.Program()):
        vectors = []
        for name, (rows, width) in sizes.items():
            ids, attr = (
                sg.data(f"{name} ids", [-1, 1], "int64"),
                sg.ParamAttr(name, trainable=name not in frozen),
            )
            table = sg.nn.embedding if rows else sg.nn.sparse_embedding
            vectors.append(table(ids, [rows, width] if rows else width, param_attr=attr))
        sg.optimizer.Adagrad(0.1).minimize(sg.mean(sg.nn.fc(sg.concat(vectors), 1)))
    return plan_step(main.graph, [], None, cluster)


def kinds(plan):
    return {shard.tables[0]: shard.kind for shard in table_shards(plan, 1024)}


def test_size_traffic_and_memory_decide():
    even = {f"even{at}": (10**6, 8) for at in range(8)}
    sizes = {"small": (100, 16), "huge": (10**8, 16), "growing": (0, 16), "frozen": (10**6, 32), **even}
    plan = planned(sizes, Cluster(4, 8 * GB), ["frozen"])
    expected = {"small": "replicated", "huge": "row_wise", "growing": "row_wise", "frozen": "replicated"}
    assert kinds(plan) == expected | dict.fromkeys(even, "table_wise")
    assert sum(device_bytes(each.group) for each in plan.groups) == 4 * (
        3200 + 8 * 10**8 + 32 * 10**6 + 32 * 10**6
    )
    assert kinds(planned(sizes, Cluster(5, 8 * GB)))["even0"] == "row_wise"
    assert kinds(planned(sizes, Cluster(16, GB), ["frozen"]))["frozen"] == "row_wise"
    assert (
        kinds(planned(sizes, Cluster(4, 8 * GB, sharding=(("small", "table_wise"),))))["small"]
        == "table_wise"
    )
    huge = next(line for line in format_shards(plan, 1024).splitlines() if line.startswith("huge"))
    assert huge.split() == [
        "huge",
        "row_wise",
        "3.2",
        "GB",
        f"{256 * (20 + 64 + 64) * 0.75 / 1000:.3g}",
        "kB",
    ]


def test_what_does_not_fit_is_refused_until_the_host_takes_it():
    sizes = {"small": (100, 4), "huge": (10**9, 16)}
    with pytest.raises(
        sg.ProgramError, match=r"need 32 GB of each device.* has 16 GB.*'huge'.* more devices"
    ):
        planned(sizes, Cluster(4, 16 * GB))
    plan = planned(sizes, Cluster(4, 16 * GB, table_budget=8 * GB))
    assert {shard.tables[0]: shard.tiered for shard in table_shards(plan, 1)} == {
        "small": False,
        "huge": True,
    }
    assert 7.99 * GB < sum(device_bytes(each.group) for each in plan.groups) <= 8 * GB


@pytest.mark.parametrize("seed", range(20))
def test_every_id_has_a_row_of_its_own_within_its_shard(seed):
    rng = np.random.default_rng(seed)
    sizes = {f"table{at}": (int(rng.integers(1, 40)), 2) for at in range(rng.integers(1, 7))}
    chosen = tuple((name, str(rng.choice(KINDS[1:]))) for name in sizes)
    (group,) = (
        each.group for each in planned(sizes, Cluster(int(rng.integers(2, 9)), sharding=chosen)).groups
    )
    every = [Keys.of(number, np.arange(table_slice.rows)) for number, table_slice in enumerate(group.slices)]
    places = [
        each for keys in every for each in zip(owners_of(group, keys), fixed_rows(group, keys), strict=True)
    ]
    assert len(set(places)) == sum(rows for rows, _ in sizes.values())
    assert all(0 <= owner < group.devices and 0 <= row < group.shard_rows for owner, row in places)


def test_sizes():
    given = (12, "12", "1.5kB", "2 GiB", "80G", 2e9, "1tb")
    assert [parse_bytes(each, "size") for each in given] == [12, 12, 1500, 2**31, 80 * GB, 2 * GB, 1000 * GB]
    for bad in (0, -1, True, "", "MB", "1 furlong", float("inf")):
        with pytest.raises(sg.ProgramError, match="size is a number of bytes"):
            parse_bytes(bad, "size")
