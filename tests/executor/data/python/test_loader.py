import itertools
import json
import threading
import traceback
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from slotgraph.executor.data.python.loader import DataLoader, EOFException, batch
from slotgraph.graph.errors import DataError, ProgramError
from tests.executor.data.support import examples, plain, var

VARIABLES = [var("words", ragged=True), var("click", "float32")]
SAMPLES = [([n] * (n % 3), n) for n in range(11)]
ALL = {"words": [words for words, _ in SAMPLES], "click": [[n] for n in range(11)]}


def columns(make):
    return lambda: (make({name: values[at : at + 4] for name, values in ALL.items()}) for at in (0, 4, 8))


SETUPS = {
    "samples": lambda loader: loader.set_sample_generator(lambda: SAMPLES, 4),
    "dicts": lambda loader: loader.set_sample_generator(
        lambda: ({"click": c, "words": w} for w, c in SAMPLES), 4
    ),
    "lists": lambda loader: loader.decorate_sample_list_generator(batch(lambda: SAMPLES, 4)),
    "columns": lambda loader: loader.set_batch_generator(columns(lambda given: tuple(given.values()))),
    "frames": lambda loader: loader.set_batch_generator(columns(pd.DataFrame)),
    "tables": lambda loader: loader.set_batch_generator(columns(pa.table)),
}


@pytest.mark.parametrize("capacity", [0, 2])
@pytest.mark.parametrize("setup", SETUPS)
def test_every_kind_of_generator_on_every_pass(setup, capacity):
    loader = SETUPS[setup](DataLoader.from_generator(VARIABLES, capacity))
    assert [feed.size for feed in loader] == [4, 4, 3]
    assert examples(loader) == examples(loader()) == ALL


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize(
    "setup",
    [
        SETUPS["lists"],
        SETUPS["samples"],
        lambda it: it.set_sample_generator(lambda: SAMPLES, 2, shuffle_buffer=6),
    ],
)
def test_every_cursor_resumes_exactly(setup, cache):
    loader = setup(DataLoader.from_generator(VARIABLES, cache=cache))
    loader.set_epoch(5)
    batches = list(loader)
    assert sorted(examples(batches)["click"]) == ALL["click"]
    restarted = setup(DataLoader.from_generator(VARIABLES, cache=cache))
    assert restarted.fingerprint() == loader.fingerprint()
    for done, feed in enumerate(batches, 1):
        assert examples(restarted.batches(json.loads(json.dumps(feed.cursor)))) == examples(batches[done:])


def test_start_eof_and_reset():
    words = var("words", ragged=True)
    words.program = SimpleNamespace(readers=[])
    loader = SETUPS["lists"](DataLoader.from_generator([words, VARIABLES[1]], 2, iterable=False))
    assert words.program.readers == [loader]
    for _ in range(2):
        with pytest.raises(ProgramError, match="not started"):
            loader.next_batch()
        loader.start()
        assert examples(loader.next_batch() for _ in range(3)) == ALL
        with pytest.raises(EOFException):
            loader.next_batch()
        with pytest.raises(ProgramError, match="already started"):
            loader.start()
        loader.reset()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[3, 4], [9], [1, 4], [2]]),
        ({"drop_last": True}, [[3, 4], [9], [1, 4]]),
        ({"can_over_batch_size": False}, [[3], [4], [9], [1, 4], [2]]),
    ],
)
def test_budgets(options, expected):
    assert (
        list(batch(lambda: [3, 4, 9, 1, 4, 2], 5, calc_batch_size=lambda cost: cost, **options)()) == expected
    )


def test_the_cache_keeps_only_a_whole_pass_and_is_shuffled_anew():
    calls = []
    loader = DataLoader.from_generator(VARIABLES, cache=True)
    loader.set_sample_generator(lambda: calls.append(1) or SAMPLES, 2, shuffle_buffer=6)
    next(iter(loader))
    orders = [examples(loader)["click"] for _ in range(3)]
    assert len(calls) == 2
    assert orders[1] != orders[2] and sorted(orders[2]) == ALL["click"]


@pytest.mark.parametrize("capacity", [0, 2])
def test_an_exception_arrives_with_its_traceback(capacity):
    def broken_reader():
        yield from SAMPLES[:4]
        raise KeyError("mine")

    feeds = iter(DataLoader.from_generator(VARIABLES, capacity).set_sample_generator(broken_reader, 4))
    assert next(feeds).size == 4
    with pytest.raises(KeyError, match="mine") as caught:
        next(feeds)
    assert traceback.extract_tb(caught.tb)[-1].name == "broken_reader"


def test_abandoning_a_pass_closes_the_reader():
    closed = threading.Event()

    def endless():
        try:
            yield from itertools.cycle(SAMPLES)
        finally:
            closed.set()

    for _ in DataLoader.from_generator(VARIABLES, 1).set_sample_generator(endless, 2):
        break
    assert closed.wait(20)


def test_a_reader_may_reuse_its_buffer():
    def refilling(shape):
        buffer = np.zeros(shape, np.int64)
        for n in range(3):
            buffer[:] = n
            yield (buffer,)

    loader = DataLoader.from_generator([var("x")])
    assert examples(list(loader.set_sample_generator(lambda: refilling(1), 3))) == {"x": [[0], [1], [2]]}
    assert [plain(feed["x"]) for feed in list(loader.set_batch_generator(lambda: refilling((1, 1))))] == [
        [[0]],
        [[1]],
        [[2]],
    ]


@pytest.mark.parametrize(
    ("reader", "message"),
    [
        (lambda: [*SAMPLES[:5], ([1.5], 0)], "sample 1 of batch 1 of the reader: .*'words'.*1.5"),
        (lambda: [([1], 0, 7)], "3 values, not one for each of words, click"),
        (lambda: [{"words": [1]}], "no 'click'"),
        (list, "no examples"),
        (iter(SAMPLES), "a reader is a function"),
    ],
)
def test_bad_readers_are_explained(reader, message):
    with pytest.raises(DataError, match=message):
        list(DataLoader.from_generator(VARIABLES).set_sample_generator(reader, 4))
