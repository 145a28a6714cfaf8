"""Splitting a graph between a context and its candidates keeps its meaning, and moves the work."""

import numpy as np
import pytest

import slotgraph as sg
from slotgraph.graph.analysis import mixes_examples
from slotgraph.graph.passes.context import CONTEXT, split_context
from slotgraph.graph.passes.editor import prune
from slotgraph.graph.plans.planner import with_results
from slotgraph.graph.verifier import verify
from slotgraph.models import ctr, simnet
from slotgraph.models.inputs import Field, Inputs, Objective
from tests.executor.serving.support import randomised
from tests.executor.serving.test_scores import bundled
from tests.random_programs import random_program
from tests.support import reference, state


def for_serving(program, fetches):
    return prune(with_results(program.clone(for_test=True).graph, [each.name for each in fetches]))


def assert_same_meaning(graph, feed, context):
    feed = {name: [column[1]] * len(column) if name in context else column for name, column in feed.items()}
    weights, split = state(), split_context(graph, context)
    expected = reference(graph, feed, weights)
    if split.context:
        verify(split.context)
        assert {op.output for op in split.context.of_kind("feed")} <= context
        one = reference(split.context, {name: feed[name][:1] for name in context}, weights)
        weights[CONTEXT] = one[split.context.results[0]][0]
    verify(split.candidates)
    found = reference(split.candidates, feed, weights)
    for name, own in zip(graph.results, split.candidates.results, strict=True):
        np.testing.assert_allclose(found[own], expected[name], rtol=1e-9, atol=1e-9)
    return split


def contexts(graph, rng):
    """Slots of equal lengths stay together."""
    slots = {op.output: op.type.sequence or op.output for op in graph.of_kind("feed")}
    for _ in range(6):
        chosen = {slot for slot in sorted(set(slots.values())) if rng.random() < 0.5}
        yield {name for name, slot in slots.items() if slot in chosen}


@pytest.mark.parametrize("seed", range(25))
def test_a_random_program_keeps_its_meaning(seed, program):
    made = random_program(seed)
    graph = for_serving(program, made.fetches[1:])
    graph = for_serving(program, [made.inner]) if mixes_examples(graph) else graph
    randomised()
    for context in contexts(graph, np.random.default_rng(seed)):
        assert_same_meaning(graph, made.feed, context)


@pytest.mark.parametrize("name", ctr.MODELS | simnet.MODELS)
def test_a_bundled_model_keeps_its_meaning(name, program):
    scores, feed = bundled(name)
    graph = for_serving(program, scores)
    randomised()
    for context in contexts(graph, np.random.default_rng(0)):
        assert_same_meaning(graph, feed, context)


def test_deepfm_leaves_nothing_of_the_context_in_the_batch(program):
    fields = [Field(sg.data(f"f{at}", [-1, 1], "int64"), 9, f"f{at}") for at in range(6)]
    buckets = sg.concat([field.ids for field in fields[:2]]) + np.array([0, 9])
    dense = sg.gather(sg.constant(np.arange(18, dtype="float32") / 9), buckets).reshape([-1, 2])
    rows = [sg.unsqueeze(sg.nn.embedding(field.ids, [9, 2]), 1) for field in fields[:2]]
    inputs = Inputs(fields, [dense, sg.concat(rows, 1)[:, :, 0]], [Objective(sg.data("click", [-1, 1]))])
    graph = for_serving(program, ctr.MODELS["deepfm"](inputs, dim=4, hidden=[7]).scores.values())
    randomised()
    feed = {field.name: np.random.default_rng(at).integers(9, size=5) for at, field in enumerate(fields)}
    own = assert_same_meaning(graph, feed, {"f0", "f2", "f4"}).candidates
    assert [op.output for op in own.of_kind("feed")] == ["f1", "f3", "f5"]
    assert max(own.types[op.inputs[0]].shape[1] for op in own.of_kind("matmul")) == 3 * 4 + 2
