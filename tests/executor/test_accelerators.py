"""The step that a GPU runs. Without one, it is lowered for CUDA, and run on the CPU."""

import re
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

import slotgraph as sg
from slotgraph.executor.distributed import placement
from slotgraph.executor.inputs import builder
from slotgraph.executor.kernels.segments import deduplicate
from slotgraph.executor.kernels.xla import XlaKernels
from slotgraph.executor.lowering.xla_options import compiler_options
from slotgraph.executor.runtime import compiled
from slotgraph.graph.layout.shards import Cluster, device_bytes
from slotgraph.graph.plans.buffers import estimate_capacities
from slotgraph.graph.plans.planner import plan_step
from slotgraph.models import ctr, retrieval, simnet
from slotgraph.models.inputs import Catalogue, Field, Inputs, Objective
from tests.random_programs import random_program
from tests.support import assert_gradient, assert_same_state, dataset_of, random_lists, started, state

MODELS, ROWS = ctr.MODELS | simnet.MODELS | retrieval.MODELS, 1_000_003


@pytest.fixture(autouse=True)
def accelerated(monkeypatch):
    monkeypatch.setattr(compiled, "choose_kernels", lambda platform: XlaKernels(accelerated=True))
    monkeypatch.setattr(placement, "_host_apart", lambda: True)


def field(name, lod_level=0):
    return Field(sg.data(name, [-1, 1], "int64", lod_level=lod_level), ROWS, "items")


def inputs_of(name):
    history, labels = field("history", 1), ("click", "buy")[: 1 + (name in ("mmoe", "ple", "esmm"))]
    tasks = [Objective(sg.data(label, [-1, 1])) for label in labels]
    if name in simnet.MODELS:
        return Inputs([field("query", 1), history], [], tasks)
    item = field("item")
    if name in ctr.MODELS:
        return Inputs([item, field("user"), history], [sg.data("x", [-1, 2])], tasks)
    targets, after = item.ids, None
    if name == "sasrec":
        targets = sg.data("targets", [-1, 1], "int64", lod_level=1)
        after = sg.data("after", [-1, 1], "int64", lod_level=1, aligned_with=targets)
    known = np.arange(2000), np.ones(2000), history.ids, 8, item.ids, targets, after
    return Inputs([], [], tasks, catalogue=Catalogue(*known, lambda ids: ([replace(item, ids=ids)], [])))


def step_of(name):
    sg.optimizer.Adagrad(0.1).minimize(MODELS[name](inputs_of(name)).loss)
    graph = sg.default_main_program().graph
    step = compiled.FusedStep(
        plan_step(graph, [], None, Cluster(host_apart=True)), placement.Placement().mesh(graph, None)
    )
    return step, estimate_capacities(step.plan, 8, 2)


@pytest.mark.parametrize("name", MODELS)
def test_every_model_lowers_for_cuda(name):
    step, capacities = step_of(name)
    text = step.traced(capacities, 4).lower(lowering_platforms=("cuda",)).as_text()
    assert "custom_call" not in text
    assert text.count("stablehlo.dot_general") == text.count("precision = [HIGHEST, HIGHEST]")
    # Only loops of a fixed length, within a step.
    assert "stablehlo.while" not in text or name in ("simnet-gru", "simnet-lstm", *retrieval.MODELS)

    scatters = re.findall(
        r'"stablehlo\.scatter".*?unique_indices = (\w+).*?\n(.*?)\}\) : .*? -> (\S+)', text, re.S
    )
    assert len(scatters) == text.count('"stablehlo.scatter"')
    assert not [each for each in scatters if each[0] == "false" and re.search(r"add .*<f32>", each[1])]
    tables = [f"tensor<{group.group.shard_rows}x{group.group.words}xf32>" for group in step.plan.groups]
    for table in set(tables):
        # Each is donated, and the only array of its size that the step makes is its update in place.
        assert len(re.findall(rf"{table} \{{[^%]*tf.aliasing_output", text)) == tables.count(table)
        made = re.findall(rf"^ *(?:%\S+ = )?(\S+).*(?:->| :) {table}$", text, re.M)
        assert made == ["})"] * tables.count(table) == ["})" for each in scatters if each[2] == table]


def test_the_compiled_step_copies_no_table():
    step, capacities = step_of("deepfm")
    options = compiler_options(step.plan, capacities, "gpu")
    assert (
        step.traced(capacities, 4).lower().compile(options).memory_analysis().temp_size_in_bytes
        < ROWS * 34 * 4
    )


@pytest.mark.parametrize("count", [0, 1, 8, 9, 64, 301, 4097])
def test_sums_by_position(count):
    rng = np.random.default_rng(0)
    items, positions = rng.normal(size=(count, 3)), rng.zipf(1.3, count) % 23 - 1
    items[positions == 2] = np.inf  # which must stay in its own sum
    np.add.at(expected := np.zeros((23, 3)), positions, items)
    combine = jax.jit(partial(XlaKernels(accelerated=True).combine_items, count=20, largest=False))
    np.testing.assert_allclose(combine(items, positions), expected[:20], atol=1e-5)


@pytest.mark.parametrize(("table_rows", "real"), [(1, 1), (7, 0.8), (500, 1), (500, 0.5), (500, 0)])
def test_deduplication(table_rows, real):
    rng = np.random.default_rng(0)
    rows, is_real = rng.integers(table_rows, size=300), rng.random(300) < real
    found = jax.jit(deduplicate, static_argnums=2)(rows, is_real, table_rows)
    unique, count, positions, (owners, order) = jax.tree.map(np.asarray, found)
    np.testing.assert_array_equal(owners, np.where(is_real, positions, -1)[order])
    np.testing.assert_array_equal(order, np.argsort(np.where(is_real, positions, 300), kind="stable"))
    assert unique[:count].tolist() == list(dict.fromkeys(rows[is_real]))
    np.testing.assert_array_equal(unique[positions][is_real], rows[is_real])
    assert not unique[count:].any() and not positions[~is_real].any()


@pytest.mark.parametrize("seed", range(4))
def test_gradients_match_finite_differences(seed, program):
    case, executor = random_program(seed), started()
    names, before, rng = (
        [each.name for each in program.all_parameters()],
        state(),
        np.random.default_rng(seed),
    )
    for name, gradient in zip(
        names, executor.run(None, case.feed, [f"{name}@GRAD" for name in names]), strict=True
    ):
        assert_gradient(program.graph, case.feed, before, case.loss.name, name, gradient, rng)


def trained(folder, crash_at=None):
    rng = np.random.default_rng(0)
    columns = {"words": random_lists(rng, 4000, 20), "click": rng.integers(2, size=4000)}
    with sg.program_guard(sg.Program(), sg.Program()), sg.scope_guard(sg.Scope()):
        words, click = sg.data("words", [-1, 1], "int64", lod_level=1), sg.data("click", [-1, 1])
        vectors = sg.nn.sequence_pool(sg.nn.tanh(sg.nn.embedding(words, [20, 4])), "sum")
        logit = sg.nn.fc(sg.gather(vectors, [0, 3, 3], 1), 1)
        sg.metrics.auc(logit, click)
        sg.optimizer.Adam(0.01).minimize(sg.mean(sg.nn.binary_cross_entropy_with_logits(logit, click)))
        executor = started()

        def look(step):
            if step.steps == crash_at:
                raise KeyError

        for _ in sg.train_epoch_range(1, folder, save_every_steps=7):
            result = executor.train_from_dataset(
                None, dataset_of(columns, 200), callback=look if crash_at else None
            )
        return state() | dict(result)


def test_steps_that_are_queued_one_by_one_equal_a_loop_and_resume_exactly(tmp_path, monkeypatch):
    whole = trained(tmp_path / "whole")
    with pytest.raises(KeyError):
        trained(tmp_path / "resumed", crash_at=10)
    assert_same_state(trained(tmp_path / "resumed"), whole)
    monkeypatch.setattr(compiled, "choose_kernels", lambda platform: XlaKernels())
    monkeypatch.setattr(placement, "_host_apart", lambda: False)
    assert_same_state(trained(tmp_path / "looped"), whole, atol=1e-4)


@pytest.mark.parametrize(("budget", "fetches"), [(None, ["table@GRAD"]), ("8kB", [])])
def test_the_host_and_the_device_deduplicate_to_the_same_bits(budget, fetches, program):
    ids, click = sg.data("ids", [-1, 1], "int64", lod_level=1), sg.data("click", [-1, 1])
    vectors = sg.nn.sequence_pool(sg.nn.embedding(ids, [2000, 4], param_attr="table"), "sum")
    sg.optimizer.Adagrad(0.1).minimize(sg.mean(sg.square(sg.nn.fc(vectors, 1) - click)))
    rng, states = np.random.default_rng(0), []
    columns = {"ids": random_lists(rng, 590, 30), "click": rng.integers(2, size=590)}
    for own_budget, own_fetches in ((None, []), (budget, fetches)):
        with sg.scope_guard(sg.Scope()):
            executor = sg.Executor(table_budget=own_budget)
            executor.run(program.startup)
            executor.train_from_dataset(None, dataset_of(columns, 100), fetch_list=own_fetches)
            states.append(state())
    assert_same_state(*states)


def test_threads_that_fill_a_window_report_its_first_bad_id(program, monkeypatch):
    monkeypatch.setattr(builder, "usable_cores", lambda: 4)
    table = sg.nn.embedding(sg.data("ids", [-1, 1], "int64"), [80, 1], param_attr="table")
    sg.optimizer.SGD(1.0).minimize(sg.sum(table))
    executor, before, ids = started(), state()["table"], np.arange(80)
    ids[[35, 75]] = 135, 175
    with pytest.raises(sg.DataError, match="135"):
        executor.train_from_dataset(program, dataset_of({"ids": ids}, 10))
    np.testing.assert_allclose(before - state()["table"], np.arange(80)[:, None] < 30, atol=1e-6)


def test_tables_that_an_accelerator_has_no_room_for_go_to_the_host(program):
    sg.optimizer.Adagrad(0.1).minimize(sg.mean(sg.nn.embedding(field("ids").ids, [10**9, 16])))
    for memory, held in ((80 * 10**9, 60 * 10**9), (200 * 10**9, 128 * 10**9)):
        (group,) = plan_step(program.graph, [], None, Cluster(1, memory, host_apart=True)).groups
        assert device_bytes(group.group) == held
