from collections import Counter

import numpy as np
import pytest

import slotgraph as sg
from slotgraph.graph.passes import optimize
from slotgraph.graph.plans.planner import plan_step, with_results
from slotgraph.graph.verifier import verify
from tests.random_programs import random_program
from tests.support import reference, started, state


def kinds(*fetches):
    plan = plan_step(sg.default_main_program().graph, [fetch.name for fetch in fetches])
    return Counter(op.kind for op in plan.graph.ops)


@pytest.mark.parametrize("seed", range(150))
def test_every_pass_keeps_the_meaning(seed, program):
    case = random_program(seed)
    started()
    values, names = state(), [fetch.name for fetch in case.fetches]
    expected = reference(program.graph, case.feed, values)
    seen = []

    def compare(name, graph):
        seen.append(name)
        verify(graph)
        actual = reference(graph, case.feed, values)
        for result, original in zip(graph.results, names, strict=True):
            np.testing.assert_allclose(
                actual[result], expected[original], rtol=1e-9, atol=1e-12, err_msg=name
            )

    optimize(with_results(program.graph, names), observe=compare)
    assert len(seen) == 16


def test_pruning_keeps_only_what_is_fetched():
    x = sg.data("x", [-1, 1])
    sg.exp(x + sg.data("unused", [-1, 1]))
    assert kinds(sg.log(x)) == {"feed": 1, "log": 1}


def test_common_subexpressions_are_shared_but_dropout_never_is():
    x = sg.data("x", [-1, 1])
    counts = kinds(sg.exp(x * 2) + sg.exp(x * 2) + sg.nn.dropout(x) + sg.nn.dropout(x))
    assert (counts["exp"], counts["multiply"], counts["constant"], counts["dropout"]) == (1, 1, 1, 2)


def test_constants_are_folded():
    assert kinds(sg.data("x", [-1, 1]) * sg.sqrt(sg.constant(3.0) + 1)) == {
        "feed": 1,
        "constant": 1,
        "multiply": 1,
    }


def test_pooling_is_fused_also_with_weights():
    ids = sg.data("ids", [-1, 1], "int64", lod_level=1)
    weights = sg.data("weights", [-1, 1], lod_level=1, aligned_with=ids)
    pooled = sg.nn.sequence_pool(weights * sg.nn.embedding(ids, [9, 4]), "mean")
    assert kinds(pooled) == {"feed": 2, "table": 1, "lookup": 1, "reshape": 1}


def factorization(slots):
    ids = [sg.data(f"slot{number}", [-1, 1], "int64") for number in range(slots)]
    factors = sg.stack([sg.nn.embedding(slot, [9 + number, 4]) for number, slot in enumerate(ids)])
    linear = sg.concat([sg.nn.embedding(slot, [9 + number, 1]) for number, slot in enumerate(ids)])
    return ids, sg.sum(factors) + sg.sum(linear)


def test_many_slots_become_one_lookup_of_one_array(program):
    _, loss = factorization(30)
    sg.optimizer.Adagrad(0.1).minimize(loss)
    counts, (group,) = kinds(), plan_step(program.graph, []).groups
    assert (counts["lookup"], counts["split"], counts["concat"]) == (1, 0, 0)
    assert group.group.widths == (4, 1, 4, 1)
    assert (group.group.shard_rows, group.group.width) == (sum(range(9, 39)), 10)


def test_tables_that_are_trained_differently_are_not_stacked(program):
    ids = [sg.data(f"slot{number}", [-1, 1], "int64") for number in range(3)]
    attrs = [sg.ParamAttr(learning_rate=rate) for rate in (1, 2, 1)]
    loss = sg.sum(
        sg.concat(
            [sg.nn.embedding(slot, [9, 4], param_attr=attr) for slot, attr in zip(ids, attrs, strict=True)]
        )
    )
    sg.optimizer.SGD(0.1).minimize(loss)
    assert [len(group.group.slices) for group in plan_step(program.graph, []).groups] == [2, 1]


def test_fetches_never_move_a_table(program):
    ids, loss = factorization(3)
    extra = sg.nn.embedding(ids[1], [9, 4], param_attr="embedding_0.w")
    sg.optimizer.Adam().minimize(loss)
    layout = plan_step(program.graph, []).layout
    for fetch in (extra.name, "embedding_0", "embedding_1@GRAD", "embedding_4.w@GRAD"):
        assert plan_step(program.graph, [fetch]).layout == layout
    test = plan_step(program.clone(for_test=True).graph, [extra.name], resident=layout)
    assert test.layout == {"embedding_0.w": layout["embedding_0.w"]}


def test_a_bias_that_widens_a_product_is_not_fused(program):
    widened = sg.nn.fc(sg.data("x", [-1, 3]), 1, bias_attr=False) + sg.create_parameter([4])
    kinds = [op.kind for op in plan_step(program.graph, [widened.name]).dense_ops]
    assert kinds == ["layer", "add"]


def test_the_sums_of_a_factorization_machine_become_one_op(program):
    x = sg.data("x", [-1, 3, 4])
    fetches = [sg.sum(x, -2), sg.sum(sg.square(x), 1, keepdim=True), sg.sum(sg.square(x), 2)]
    graph = plan_step(program.graph, [each.name for each in fetches]).graph
    assert [len(graph.of_kind(kind)) for kind in ("moments", "sum")] == [1, 1]
    values = np.arange(24.0).reshape(2, 3, 4)
    expected = [values.sum(1), (values**2).sum(1, keepdims=True), (values**2).sum(2)]
    for ours, theirs in zip(started().run(program, {"x": values}, fetches), expected, strict=True):
        np.testing.assert_array_equal(ours, theirs.astype(np.float32), strict=True)


def test_moments_of_joined_and_scaled_fields_are_taken_part_by_part(program):
    x, values = sg.data("x", [-1, 3, 4]), sg.data("values", [-1, 2])
    rng = np.random.default_rng(0)
    vectors, feed = (
        rng.normal(size=(2, 4)),
        {"x": rng.normal(size=(5, 3, 4)), "values": rng.normal(size=(5, 2))},
    )
    shared = sg.create_parameter([2, 4], attr=sg.initializer.Assign(vectors))
    fields = sg.concat([x, sg.unsqueeze(values, 2) * shared], 1)
    fetches = [sg.sum(fields, 1), sg.sum(sg.square(fields), 1)]
    graph = plan_step(program.graph, [each.name for each in fetches]).graph
    assert not graph.of_kind("concat", "multiply")
    whole = np.concatenate([feed["x"], feed["values"][..., None] * vectors], 1)
    np.testing.assert_allclose(
        started().run(program, feed, fetches), [whole.sum(1), (whole**2).sum(1)], atol=1e-5
    )
