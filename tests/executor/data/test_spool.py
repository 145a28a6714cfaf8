"""The spool shuffles a whole log, and a sample tells how a log is ordered."""

import numpy as np
import pandas as pd
import pytest

import slotgraph as sg
from slotgraph.executor.data.columns import Block, Origin, Ragged
from slotgraph.executor.data.datasets import spool
from slotgraph.executor.data.features.fit.fitting import prepare, sample_rows
from slotgraph.executor.data.features.infer.order import row_order
from slotgraph.executor.data.features.source import RawSource

SIZE = 5000


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(spool, "BUCKET_ROWS", 400)
    monkeypatch.setattr(spool, "_WRITE_BYTES", 20_000)


def spooled(spread, piece, units=None, epoch=0):
    numbers = np.arange(SIZE)
    lists = Ragged.from_lengths(numbers.repeat(numbers % 3)[:, None], numbers % 3)
    whole = Block({"number": numbers[:, None], "list": lists}, SIZE, Origin.from_line("a.csv:", 2))
    rows, units = spool.Spool(SIZE, spread, seed=1), (numbers if units is None else units).astype(np.uint64)
    for start in range(0, SIZE, piece):
        own = slice(start, start + piece)
        rows.add(
            whole.slice(own.start, own.stop),
            units[own],
            numbers[own] / SIZE,
            np.ones(len(numbers[own]), bool),
        )
    blocks, firsts = zip(*rows.blocks(epoch), strict=True)
    assert max(each.size for each in blocks) < 900
    block = Block.concat(blocks)
    order = block.columns["number"].ravel()
    assert block.columns["list"].values.ravel().tolist() == order.repeat(order % 3).tolist()
    assert block.where(7) == f"a.csv:{order[7] + 2}" and sorted(order) == numbers.tolist()
    return order, np.concatenate(firsts)


@pytest.mark.parametrize(("spread", "correlation"), [(1, 0), (0.5, 0.7), (0, 1)])
def test_the_spread_says_how_much_of_the_order_is_left(spread, correlation, kernels):
    order, _ = spooled(spread, 700)
    assert np.corrcoef(order, np.arange(SIZE))[0, 1] == pytest.approx(correlation, abs=0.05)
    assert order.tolist() == spooled(spread, 64)[0].tolist()
    assert (order.tolist() == spooled(spread, 700, epoch=1)[0].tolist()) == (spread == 0)


def test_the_rows_of_a_unit_stay_together():
    order, is_first = spooled(1, 700, np.arange(SIZE) % 1000)
    assert (order.reshape(-1, 5) % 1000 == order[::5, None] % 1000).all()
    assert np.flatnonzero(is_first).tolist() == list(range(0, SIZE, 5))


def log(seed, size=6000):
    rng = np.random.default_rng(seed)
    user, item = rng.integers(150, size=size), rng.integers(30, size=size)
    columns = {"user": user, "item": item, "country": user % 4}
    rows = pd.DataFrame(columns).astype(str).radd("v")
    return rows.assign(label=(rng.logistic(size=size) < item % 3 - 3) * 1)


def timed(rows):
    return rows.assign(shown=pd.date_range("2024-01-01", periods=len(rows), freq="7min").astype(str))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("arrange", "expected"),
    [
        (lambda rows: rows, (None, False, True, False)),
        (lambda rows: rows.sort_values("label"), (None, True, False, False)),
        (lambda rows: rows.sort_values("user"), (None, True, False, False)),
        (timed, ("rising", False, False, False)),
        (lambda rows: timed(rows)[::-1], ("falling", False, False, False)),
        (lambda rows: timed(rows).sample(frac=1, random_state=0), (None, False, True, False)),
        (lambda rows: timed(rows).sort_values("country", kind="stable"), (None, True, False, False)),
        (lambda rows: pd.concat([rows, rows]), (None, False, True, True)),
        (
            lambda rows: pd.concat([rows] * 3).assign(
                new=lambda rows: rows.user + np.arange(len(rows)).astype(str)
            ),
            (None, False, True, True),
        ),
    ],
    ids=[
        "mixed",
        "by label",
        "by user",
        "rising",
        "falling",
        "shuffled times",
        "partitioned",
        "twice",
        "new ids",
    ],
)
def test_a_sample_shows_the_order_and_any_copies(arrange, expected, seed):
    source = RawSource(rows := arrange(log(seed)), None, None)
    plan = prepare(sg.infer_features(rows), source).plan()
    order = row_order(sample_rows(plan, source)[0].block(plan.fields), plan.extractor.spec)
    assert (order.by_time, order.is_sorted, order.is_mixed, bool(order.copied)) == expected
