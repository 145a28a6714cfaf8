"""The queue, with a stand-in for the model that notes its batches."""

import asyncio
from types import SimpleNamespace

import numpy as np

from slotgraph.server.batching import Batcher, Work


def answers(requests, *, most_waiting=99, mixes_examples=False, body_bytes=0):
    batches = []

    def predict(rows):
        batches.append(rows)
        return {"double": np.array([2 * int(row) for row in rows])}

    async def ask():
        version = SimpleNamespace(model=SimpleNamespace(predict=predict, mixes_examples=mixes_examples))
        batcher = Batcher(lambda: version, most_waiting, lambda rows: None)
        return await asyncio.gather(
            *(batcher.answer(Work(len(rows), rows, body_bytes=body_bytes)) for rows in requests),
            return_exceptions=True,
        )

    return [
        each if isinstance(each, Exception) else each[1]["double"].tolist() for each in asyncio.run(ask())
    ], batches


def test_requests_that_wait_together_are_scored_together():
    found, batches = answers([[1], [2, 3], [4] * 1021, [5]])
    assert found == [[2], [4, 6], [8] * 1021, [10]]
    assert list(map(len, batches)) == [1024, 1]


def test_a_bad_request_fails_alone():
    found, _ = answers([[1], [2], ["x"], [4], [5]])
    assert isinstance(found.pop(2), ValueError)
    assert found == [[2], [4], [8], [10]]


def test_a_model_whose_scores_depend_on_the_batch_gets_each_request_alone():
    assert answers([[1], [2, 3]], mixes_examples=True)[1] == [[1], [2, 3]]


def test_a_full_queue_refuses():
    *served, refused = answers([[1], [2], [3]], most_waiting=2)[0]
    assert (served, refused.status) == ([[2], [4]], 503)


def test_large_bodies_are_scored_alone_and_only_so_many_may_wait():
    found, batches = answers([[number] for number in range(9)], body_bytes=8 << 20)
    assert batches == [[number] for number in range(8)]
    assert found[8].status == 503
