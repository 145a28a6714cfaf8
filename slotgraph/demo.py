"""Synthetic clicks with a planted signal, so the best possible score is known."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from slotgraph.executor.metrics.histograms import Auc

_CARDINALITIES = {"user": 100, "item": 80, "site": 30, "device": 4}
TRAIN_ROWS, VALID_ROWS = 100_000, 20_000


def write_clicks(train: Path, valid: Path, seed: int = 0) -> float:
    """Each value has an effect of its own, and users have tastes in items. Returns the true chances' AUC."""
    rng, size = np.random.default_rng(seed), TRAIN_ROWS + VALID_ROWS
    values = {name: rng.integers(count, size=size) for name, count in _CARDINALITIES.items()}
    price = rng.lognormal(3, 0.7, size).round(2)
    tastes, traits = (rng.normal(0, 0.8, (_CARDINALITIES[name], 3)) for name in ("user", "item"))
    logit = sum(rng.normal(0, 0.4, count)[values[name]] for name, count in _CARDINALITIES.items())
    logit = logit + (tastes[values["user"]] * traits[values["item"]]).sum(1) - 0.5 * np.log(price)
    chance = 1 / (1 + np.exp(-logit))
    click = (rng.random(size) < chance).astype(np.int8)
    named = {name: np.char.add(f"{name}_", numbers.astype(str)) for name, numbers in values.items()}
    table = pa.table({"click": click, **named, "price": price})
    pyarrow.csv.write_csv(table[:TRAIN_ROWS], train)
    pyarrow.csv.write_csv(table[TRAIN_ROWS:], valid)
    best = Auc()
    best.add({"score": chance[TRAIN_ROWS:], "label": click[TRAIN_ROWS:]})
    return best.value()
