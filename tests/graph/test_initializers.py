import numpy as np
import pytest
from scipy import stats

import slotgraph as sg
from tests.support import started

INITIALIZERS = sg.initializer


def drawn(initializer, shape, name="w", seed=0):
    main, startup, scope = sg.Program(), sg.Program(), sg.Scope()
    with sg.program_guard(main, startup):
        sg.create_parameter(shape, attr=sg.ParamAttr(name, initializer=initializer))
    main.random_seed = seed
    sg.Executor(scope=scope).run(startup)
    return scope.get(name)


@pytest.mark.parametrize(
    ("initializer", "distribution"),
    [
        (INITIALIZERS.Uniform(-1, 3), stats.uniform(-1, 4)),
        (INITIALIZERS.Normal(2, 0.5), stats.norm(2, 0.5)),
        (INITIALIZERS.XavierUniform(), stats.uniform(-0.1, 0.2)),
        (INITIALIZERS.KaimingNormal(), stats.norm(0, (2 / 400) ** 0.5)),
    ],
)
def test_distributions(initializer, distribution):
    values = drawn(initializer, [400, 200])
    assert stats.kstest(values.ravel(), distribution.cdf).pvalue > 0.001
    for neighbours in ((values[1:], values[:-1]), (values[:, 1:], values[:, :-1])):
        assert abs(np.corrcoef(*(each.ravel() for each in neighbours))[0, 1]) < 0.015


def test_a_row_depends_only_on_the_seed_the_name_and_its_number():
    uniform = INITIALIZERS.Uniform()
    rows = drawn(uniform, [50, 4])
    np.testing.assert_array_equal(drawn(uniform, [20_000, 4])[:50], rows)
    assert (drawn(uniform, [50, 4], name="v") != rows).all()
    assert (drawn(uniform, [50, 4], seed=1) != rows).all()


def test_a_table_has_the_same_values_wherever_it_lies():
    slots = [sg.data(name, [-1, 1], "int64") for name in "ab"]
    loss = sg.sum(
        sg.concat(
            [
                sg.nn.embedding(
                    slot, [50, 4], param_attr=sg.ParamAttr(name, initializer=INITIALIZERS.Uniform())
                )
                for slot, name in zip(slots, "vw", strict=True)
            ]
        )
    )
    sg.optimizer.Adam(0.0).minimize(loss)
    started().run(feed={"a": [0], "b": [0]})
    np.testing.assert_array_equal(sg.global_scope().get("w"), drawn(INITIALIZERS.Uniform(), [50, 4]))


def test_dropout_is_keyed_by_each_examples_ordinal(program):
    dropped = sg.nn.dropout(sg.data("x", [-1, 50]), 0.25)

    def run(*sizes):
        executor = started()
        return np.vstack(
            [executor.run(feed={"x": np.ones((size, 50))}, fetch_list=dropped)[0] for size in sizes]
        )

    whole = run(200)
    np.testing.assert_array_equal(run(7, 93, 100), whole)
    np.testing.assert_allclose(np.unique(whole), [0, 1 / 0.75])
    assert abs((whole == 0).mean() - 0.25) < 0.015
    assert len(np.unique(whole, axis=0)) == 200
    program.random_seed = 1
    assert (run(200) != whole).any()
    assert (sg.Executor().run(program.clone(for_test=True), {"x": np.ones((3, 50))}, dropped)[0] == 1).all()


def test_dropout_of_items_is_keyed_alike_also_past_2_to_the_32_examples():
    dropped = sg.nn.dropout(sg.data("x", [-1, 8], lod_level=1))
    rows = [np.ones((length, 8)) for length in (3, 0, 2, 4)]

    def run(first, *batches):
        executor = started()
        sg.global_scope().set("clock_0", [0, first])
        return np.vstack([executor.run(feed={"x": batch}, fetch_list=dropped)[0].values for batch in batches])

    np.testing.assert_array_equal(run(2**32 - 2, rows), run(2**32 - 2, rows[:3], rows[3:]))
    assert (run(2**32, rows) != run(0, rows)).any()
