"""Counters against sums over all the earlier rows, however the log is cut up."""

import numpy as np
import pandas as pd
import pytest

import slotgraph as sg
from slotgraph.executor.data.columns import Block
from slotgraph.executor.data.datasets import spool
from slotgraph.executor.data.events.counters import columns_of_feed
from slotgraph.executor.data.events.replay import ORDINAL, Log
from slotgraph.executor.data.events.staleness import STALE
from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.executor.data.features.log_spec import COUNTERS, Counters, seconds_in
from slotgraph.executor.data.features.spec import FeatureSpec
from slotgraph.jobs.features.counters import with_counters

START, (CENTRE, DEVIATION, PRIOR) = 1_700_000_000, (0.3, 0.5, 2.0)
KEYS = [
    {"half_lives": ["10s", "never"]},
    {"key": "user", "half_lives": ["30s", "5m"], "mean_of": "price", "same": "item"},
    {"key": ["user", "item"], "half_lives": ["1m"], "labels_only": True},
]


def events(seed, size=160, span=120):
    """Many rows are simultaneous, and some lack a price. They are in no order."""
    rng = np.random.default_rng(seed)
    rows = {"user": rng.choice(list("abcde"), size), "time": START + rng.integers(span, size=size)}
    rows = pd.DataFrame(rows).assign(click=(rng.random(size) < 0.4) * 1)
    # A user's simultaneous rows share their item, so that the last positive's is one value.
    items = rng.choice(list("xyz"), (span, 5))[rows.time - START, rows.user.map("abcde".index)]
    return rows.assign(item=items, price=np.where(rng.random(size) < 0.2, np.nan, rng.integers(9, size=size)))


def counting(rows, delay, expiry="never"):
    features = [{"name": name, "kind": "categorical"} for name in ("user", "item")]
    spec = FeatureSpec.of({"features": features, "labels": ["click"], "time": "time"})
    moments = CENTRE, DEVIATION, PRIOR
    counters = Counters(keys=KEYS, label_delay=delay, expiry=expiry, label="binary", moments=moments)
    return with_counters(sg.fit_features(spec, rows), counters)


def naive(spec, log, rows):
    """What each of the rows sees of the log."""
    delay, found = seconds_in(spec.label_delay), []
    for row in rows.itertuples():
        found.append([])
        for _, counter, name in columns_of_feed(spec):
            is_own = np.all([log.time < row.time, *(log[key] == getattr(row, key) for key in counter.key)], 0)
            ages, clicks, prices, items = (
                each.to_numpy()[is_own] for each in (row.time - log.time, log.click, log.price, log.item)
            )
            is_known, last_word = (ages >= delay) & ~np.isnan(clicks), name.split()[-1]
            if name.startswith("last"):
                own = {"event": ages, "label": ages[is_known], "positive": ages[is_known & (clicks > 0)]}
                age = min(own[last_word], default=np.inf) - delay * (last_word != "event")
                found[-1].append((1 + age * 4096 / seconds_in(counter.half_lives[0])) ** -0.5)
                continue
            if name.startswith("same"):
                positives = sorted(
                    zip(*(each[is_known & (clicks > 0)] for each in (ages, items)), strict=True)
                )
                found[-1].append(bool(positives) and positives[0][1] == row.item)
                continue
            weights = 0.5 ** ((ages - delay) / seconds_in(last_word))
            if name.startswith("mean"):
                has = (ages >= delay) & ~np.isnan(prices)
                found[-1].append(weights[has] @ prices[has] / (1 + weights[has].sum()))
            elif name.startswith("label"):
                total = weights[is_known] @ (clicks[is_known] - CENTRE) / DEVIATION
                found[-1].append(total / (PRIOR + weights[is_known].sum()))
            elif counter.labels_only:
                found[-1].append(PRIOR / (PRIOR + weights[is_known].sum()))
            else:
                found[-1].append(1 / (1 + np.sum(0.5 ** (ages / seconds_in(last_word)))))
    return np.array(found, float)


def replayed(features, data, column=COUNTERS):
    """Returns each row's counters in the log's own order, and the features as they are then stored."""
    log = Log(features.for_prediction(), data)
    block = Block.concat(list(log.blocks(trains=column == STALE)))
    seen = block.columns[column][block.columns[ORDINAL].ravel().argsort()]
    return seen, FittedFeatures.from_state(*log.final_features().to_state())


@pytest.mark.parametrize(("seed", "delay"), [(0, "0"), (1, "1s"), (2, "7s"), (3, "1m")])
def test_any_cut_into_files_and_days_gives_the_naive_counters(seed, delay, kernels, tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "BUCKET_ROWS", 16)  # so that the log is sorted on disk, in many parts
    rng, log = np.random.default_rng(seed), events(seed)
    log["click"] = log.click.mask(rng.random(len(log)) < 0.1)
    features = counting(log.dropna(), delay)
    expected = naive(features.spec.counters, log, log)
    files = [str(tmp_path / f"{at}.csv") for at in range(3)]
    for file, rows in zip(
        files, np.split(log.index, np.sort(rng.choice(range(1, 159), 2, False))), strict=True
    ):
        log.loc[rows].to_csv(file, index=False)
    np.testing.assert_allclose(replayed(features, files)[0], expected, atol=1e-5)

    # Days overlap, and some rows come a day late.
    day = np.searchsorted(START + np.array([40, 80]), log.time) + (rng.random(len(log)) < 0.1)
    for today in range(4):
        rows = log[(day == today) | ((day == today - 1) & (log.time % 40 > 30))]
        # A late row that comes without its counted twin cannot be told from it.
        rows = log[log.user.isin(rows.user) & log.time.isin(rows.time) & (day <= today)]
        is_new = (rows.time >= features.counter_state.watermark).to_numpy()
        seen, features = replayed(features, rows)
        expected = naive(features.spec.counters, log[day <= today], rows[is_new])
        np.testing.assert_allclose(seen[is_new], expected.reshape(-1, seen.shape[1]), atol=1e-5)

    asked = events(9, 30).assign(time=log.time.max() + rng.integers(90, size=30))
    served = features.for_prediction().transform(asked).columns[COUNTERS]
    np.testing.assert_allclose(served, naive(features.spec.counters, log, asked), atol=1e-5)


@pytest.mark.parametrize("column", [COUNTERS, STALE])
@pytest.mark.parametrize("seed", range(3))
def test_a_later_label_never_changes_an_earlier_example(seed, column):
    log, moment = events(seed, 2000), START + 30 * (seed + 1)
    features = counting(log, "7s")
    changed = log.assign(click=log.click.where(log.time < moment, 1 - log.click))
    before, after = (replayed(features, each, column)[0] for each in (log, changed))
    differs = (before != after).any(1)
    assert log.time[differs].min() == moment + 7


def test_rows_before_the_watermark_are_not_scored_from_their_future():
    log = events(0)
    fresh, stored = replayed(counting(log, "7s"), log)
    early = log.time < log.time.max()
    np.testing.assert_array_equal(replayed(stored, log)[0][early], fresh[early])
    served = stored.for_prediction().transform(log[early]).columns[COUNTERS]
    np.testing.assert_allclose(served, naive(stored.spec.counters, log[:0], log[early]))


def test_idle_keys_expire(kernels):
    log = events(0, 600).assign(time=START + np.arange(600), user=[f"u{at // 3}" for at in range(600)])
    _, stored = replayed(counting(log, "1s", expiry="30s"), log)
    assert len(stored.states[f"{COUNTERS}/1/keys"]) == 11
    asked = log[-60:].assign(time=START + 600)
    served = stored.for_prediction().transform(asked).columns[COUNTERS]
    of_user = [column.counter.key == ["user"] for column in columns_of_feed(stored.spec.counters)]
    for rows, visible in ((slice(20), log[:0]), (slice(-20, None), log)):
        expected = naive(stored.spec.counters, visible, asked[rows])
        np.testing.assert_allclose(served[rows][:, of_user], expected[:, of_user], atol=1e-5)


def test_damaged_arrays_are_refused():
    log = events(0)
    stored = replayed(counting(log, "7s"), log)[1]
    name = f"{COUNTERS}/1/0"
    with pytest.raises((ValueError, sg.SlotgraphError), match="do not fit"):
        stored.with_states({name: stored.states[name][:-1]}).transform(log)


def test_a_row_that_comes_again_with_another_label_counts_once():
    log = events(0)
    stored = replayed(counting(log, "7s"), log)[1]
    asked = events(1, 30).assign(time=START + 200)
    again = replayed(stored, log.assign(click=1 - log.click))[1]
    np.testing.assert_array_equal(*(each.transform(asked).columns[COUNTERS] for each in (stored, again)))
