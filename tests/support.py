"""Answers that don't come from the compiler: the NumPy interpreter in float64, and finite differences."""

import subprocess
import sys
from pathlib import Path

import numpy as np

import slotgraph as sg
from slotgraph.executor.data.columns import values_of
from slotgraph.executor.data.python.feeds import block_from_feed
from slotgraph.graph.backend import Backend, Segments
from slotgraph.graph.interpreter import interpret
from slotgraph.graph.ops.regularization import global_step_words
from slotgraph.graph.types import Declared

FIXTURES = Path(__file__).parent / "fixtures"


def started():
    executor = sg.Executor()
    executor.run(sg.default_startup_program())
    return executor


def state(scope=None):
    scope = scope or sg.global_scope()
    return {name: scope.get(name) for name in scope.names()}


def state_by_id(scope):
    """With the rows of growing tables, and all that goes with them, in the order of their ids."""
    values = state(scope)
    orders = {
        name.removesuffix("ids"): np.argsort(ids) for name, ids in values.items() if name.endswith("ids")
    }
    for name in values:
        prefixes = [prefix for prefix in orders if f"{name}@".startswith(prefix)]
        if prefixes and not name.endswith("@history"):
            values[name] = values[name][orders[max(prefixes, key=len)]]
    return values


def assert_same_state(first, second, **tolerance):
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_allclose(first[name], second[name], err_msg=name, **(tolerance or {"rtol": 0}))


def dataset_of(columns, batch_size, program=None):
    program = program or sg.default_main_program()
    dataset = sg.InMemoryDataset()
    dataset.init(batch_size, [program.var(name) for name in columns])
    dataset.load_into_memory(columns)
    return dataset


def reference(graph, feed, values):
    """Every value of a graph. `values` holds the state, and may pin computed values too."""
    feeds = [Declared(op.output, op.type) for op in graph.of_kind("feed")]
    columns = block_from_feed(feed, feeds).columns
    segments = {
        name: Segments.from_offsets(column.offsets)
        for name, column in columns.items()
        if isinstance(column, sg.Ragged)
    }
    inputs = {name: values_of(column) for name, column in columns.items()} | values
    inputs = {
        name: array.astype(float) if array.dtype.kind == "f" else array for name, array in inputs.items()
    }
    for op in graph.of_kind("clock"):
        inputs[op.output] = global_step_words(*values[op.output].tolist())
    return interpret(graph, inputs, Backend(segments, seed=graph.seed, float_dtype=float))


def dense_gradient(fetched, shape):
    if not isinstance(fetched, tuple):
        return values_of(fetched)
    gradient = np.zeros(shape)
    gradient[fetched.ids] = fetched.rows
    return gradient


def assert_gradient(graph, feed, values, loss, name, fetched, rng):
    """Along two random directions, the fetched gradient gives the slope that finite differences do."""
    at = reference(graph, feed, values)
    pinned = values | {op.output: at[op.output] for op in graph.of_kind("stop_gradient")}
    gradient = dense_gradient(fetched, at[name].shape)
    assert gradient.shape == at[name].shape
    for _ in range(2):
        direction = rng.normal(size=gradient.shape)
        above, below = (
            reference(graph, feed, pinned | {name: at[name] + step * direction})[loss]
            for step in (1e-6, -1e-6)
        )
        tolerance = 1e-5 + 1e-4 * np.linalg.norm(gradient)
        np.testing.assert_allclose(
            np.sum(gradient * direction), (above - below) / 2e-6, atol=tolerance, err_msg=name
        )


def random_lists(rng, examples, rows, longest=4):
    return [rng.integers(rows, size=rng.integers(longest + 1)).tolist() for _ in range(examples)]


def launched(*arguments, fails=False):
    command = [sys.executable, "-m", "slotgraph", "launch", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=Path(__file__).parents[1])
    assert (done.returncode != 0) == fails, done.stderr
    return done


def largest_file(folder):
    """Of those that hold state."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".json")
    return max(files, key=lambda path: path.stat().st_size)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
