"""A CPU device reads the host's packed inputs in place, so the host must not refill them too early."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import slotgraph as sg
from slotgraph.executor.distributed.mesh import AXIS
from slotgraph.executor.inputs.builder import WindowBuilder
from slotgraph.executor.lowering.stage import StagePrograms
from slotgraph.executor.lowering.updates import Updater

IDS = np.array([3, 5, 5, 9, 11, 3, 5, 40])


def declare_table(optimizer):
    """Each occurrence of an id has a gradient of 1."""
    with sg.device_guard(0):
        start = sg.ParamAttr("table", initializer=sg.initializer.Constant(0))
        vectors = sg.nn.embedding(sg.data("ids", [-1, 1], "int64"), [50, 1], param_attr=start)
    optimizer.minimize(sg.sum(vectors))


def assert_one_step_taken():
    np.testing.assert_allclose(sg.global_scope().get("table").ravel(), -np.bincount(IDS, minlength=50), 1e-6)


@pytest.mark.parametrize(
    "placement", [{}, {"devices": 2, "sharding": {"table": "row_wise"}}], ids=["alone", "with replicas"]
)
def test_a_pipelines_update_may_run_after_the_host_has_refilled_its_inputs(placement, monkeypatch):
    """Nobody waits for the update, so on a busy machine it does. Here the refill always comes first."""
    built, build, make_programs = [], WindowBuilder.build, StagePrograms.__init__

    def recording_build(*arguments):
        built.append(build(*arguments))
        return built[-1]

    def with_a_late_update(programs, *arguments):
        make_programs(programs, *arguments)
        apply = programs.apply

        def late(*operands):
            built[-1].packed.words.fill(0)
            return apply(*operands)

        programs.apply = late

    monkeypatch.setattr(WindowBuilder, "build", recording_build)
    monkeypatch.setattr(StagePrograms, "__init__", with_a_late_update)
    declare_table(sg.optimizer.PipelineOptimizer(sg.optimizer.SGD(1.0), 2))
    executor = sg.Executor(**placement)
    executor.run(sg.default_startup_program())
    executor.run(feed={"ids": IDS})
    assert_one_step_taken()


def test_inputs_are_reused_only_once_the_slowest_device_is_done(monkeypatch):
    """The host reads a step's results from the first device, which may be ahead of the others."""
    apply, finished = Updater.apply, []

    def slow_on_the_second_device(updater, dense, rows, assigned, norms, all_finite, reads):
        turns = 2_000_000 * jax.lax.axis_index(AXIS) * all_finite
        dawdled = jax.lax.fori_loop(0, turns, lambda _, x: jnp.sin(x), 1.0)
        return apply(updater, dense, rows, assigned, norms, all_finite & (dawdled > 0), reads)

    def recycle(*_):
        finished.append(sg.global_scope().rows("w").array.is_ready())

    monkeypatch.setattr(Updater, "apply", slow_on_the_second_device)
    monkeypatch.setattr(WindowBuilder, "recycle", recycle)
    sg.optimizer.SGD(1.0).minimize(sg.sum(sg.data("x", [-1, 1]) * sg.create_parameter([1], attr="w")))
    executor = sg.Executor(devices=2)
    executor.run(sg.default_startup_program())
    for _ in range(3):
        executor.run(feed={"x": np.ones((4, 1))})
    assert finished == [True] * 3
