"""Joins by several columns and as of a time, against pandas."""

import numpy as np
import pandas as pd
import pytest

import slotgraph as sg
from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.executor.data.features.log_spec import Join
from slotgraph.executor.data.features.spec import FeatureSpec

START = 1_700_000_000


def fitted(log, table, tmp_path, key="shop,item=sku@since"):
    table.to_csv(tmp_path / "prices.csv", index=False)
    join = {"file": str(tmp_path / "prices.csv"), **Join.parsed(key)}
    features = [{"name": "price", "kind": "categorical", "encoding": "raw", "missing": 0}]
    spec = FeatureSpec.of({"features": features, "joins": [join], "time": "time"})
    return FittedFeatures.from_state(*sg.fit_features(spec, log).to_state())


@pytest.mark.parametrize("seed", range(3))
def test_each_example_gets_the_row_that_held_at_its_time(seed, kernels, tmp_path):
    rng = np.random.default_rng(seed)

    def rows(size, item, time):
        shops, items = rng.choice(list("abc"), (2, size))  # alike, so that swapping them would show
        return pd.DataFrame({"shop": shops, item: items, time: START + rng.integers(20, size=size)})

    log, table = rows(200, "item", "time").sort_values("time"), rows(30, "sku", "since").drop_duplicates()
    table["price"] = np.arange(len(table)) + 1
    features, by = fitted(log, table, tmp_path), {"left_by": ["shop", "item"], "right_by": ["shop", "sku"]}

    def expected(log):
        joined = pd.merge_asof(log, table.sort_values("since"), left_on="time", right_on="since", **by)
        return joined.price.fillna(0).tolist()

    assert 0 in expected(log)
    assert features.transform(log).columns["price"].ravel().tolist() == expected(log)
    untimed = features.for_prediction().transform(log.assign(time=None)).columns["price"]
    assert untimed.ravel().tolist() == expected(log.assign(time=START + 99))


def test_a_key_twice_is_refused_with_advice_that_works(tmp_path):
    log = pd.DataFrame({"item": ["a"], "time": [START + 1]})
    table = pd.DataFrame({"item": "a", "since": [START, START + 2], "price": [1, 2]})
    with pytest.raises(sg.DataError, match=r"prices.csv:3: the key 'a' is also at .*:2.*KEY@COLUMN"):
        fitted(log, table, tmp_path, "item")
    assert fitted(log, table, tmp_path, "item@since").transform(log).columns["price"].tolist() == [[1]]
    with pytest.raises(sg.DataError, match="one row for each key and time"):
        fitted(log, table.assign(since=START), tmp_path, "item@since")
