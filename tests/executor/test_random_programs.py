"""Compiled steps against the NumPy interpreter of the program as it was declared."""

import numpy as np
import pytest

import slotgraph as sg
from tests.random_programs import random_program
from tests.support import assert_gradient, dense_gradient, reference, started, state


@pytest.mark.parametrize("seed", range(40))
def test_outputs_gradients_and_updates(seed, program, monkeypatch):
    monkeypatch.setenv("SLOTGRAPH_NATIVE", "0" if seed % 3 == 2 else "1")
    case, graph = random_program(seed), program.graph
    executor = started()
    before = state()
    targets = [each.name for each in program.all_parameters()] + [case.inner.name] * (seed % 2)
    fetched = executor.run(feed=case.feed, fetch_list=[*case.fetches, *(f"{name}@GRAD" for name in targets)])
    expected = reference(graph, case.feed, before)
    for variable, value in zip(case.fetches, fetched, strict=False):
        np.testing.assert_allclose(value, expected[variable.name], rtol=1e-4, atol=1e-5)
    for name, gradient in zip(targets, fetched[len(case.fetches) :], strict=True):
        assert_gradient(graph, case.feed, before, case.loss.name, name, gradient, np.random.default_rng(seed))
        if name in before:
            rate = 0.5 * program.var(name).op.attrs["trainable"]
            stepped = before[name] - rate * dense_gradient(gradient, before[name].shape)
            np.testing.assert_allclose(sg.global_scope().get(name), stepped, atol=1e-6, err_msg=name)
