"""Checks every click model's probabilities on made-up logs of several rates, sizes and orders."""

import argparse
import itertools
import math
import tempfile

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss

import slotgraph as sg
from benchmarks.support.checks import Checks, all_met
from slotgraph.executor.system.compilation_cache import enable_compilation_cache
from slotgraph.models import ctr

RATES, TEST_ROWS = (0.001, 0.008, 0.25, 0.97), 50_000
WAYS = list(itertools.product([False, True], [None, 0.1]))  # sorted by label, and the validation fraction


def made_up(rows: int, rate: float, seed: int) -> pd.DataFrame:
    """Returns users, items, histories and prices, with each row's true chance of a click."""
    effects, rng = np.random.default_rng(0), np.random.default_rng(seed)
    user, item, price = rng.integers(200, size=rows), rng.integers(50, size=rows), rng.lognormal(size=rows)
    logits = effects.normal(0, 0.5, 200)[user] + effects.normal(0, 0.5, 50)[item] - 0.3 * np.log(price)
    shifts = np.linspace(-10, 10, 401)
    means = [np.mean(1 / (1 + np.exp(-logits[:3000] - shift))) for shift in shifts]
    chance = 1 / (1 + np.exp(-logits - np.interp(rate, means, shifts)))
    click = (rng.random(rows) < chance).astype(int)
    history = np.array([f"{each} {each * 7 % 50}" for each in range(50)])[rng.integers(50, size=rows)]
    columns = {"user_id": user, "item_id": item, "history": history, "price": price}
    return pd.DataFrame(
        columns | {"click": click, "buy": click * rng.integers(2, size=rows), "chance": chance}
    )


def holds(model: str, rows: int, rate: float, is_sorted: bool, fraction: float | None) -> tuple[str, bool]:
    train, test = made_up(rows, rate, 1), made_up(TEST_ROWS, rate, 2)
    train = train.sort_values("click") if is_sorted else train
    labels = ["click", "buy"] if model == "esmm" else ["click"]
    with tempfile.TemporaryDirectory() as out:
        job = {"model": model, "label": labels, "ignore": ["chance", "buy"][: 3 - len(labels)], "out": out}
        scores = sg.train(job, train=train, valid_fraction=fraction).predict(test)["click"].astype(float)

    def expected_loss(scores: np.ndarray) -> float:
        both = np.repeat([1, 0], TEST_ROWS), np.tile(scores, 2)
        return log_loss(*both, sample_weight=np.append(test.chance, 1 - test.chance))

    true, seen = test.chance.mean(), train.click.mean()
    ratio = expected_loss(scores) / expected_loss(np.full(TEST_ROWS, seen))
    is_level = abs(scores.mean() - true) <= max(
        0.1 * true, abs(seen - true) + math.sqrt(true * (1 - true) / rows)
    )
    is_right = is_level and ratio <= 1
    way = f"{'sorted' if is_sorted else 'mixed'}, {'validated' if fraction else 'not validated'}"
    found = f"mean score {scores.mean() / true:.2f} of the rate, log loss {ratio:.4f} of the mean's"
    return f"{model}, {rows:,} rows at {rate:.1%}, {way}: {found}", is_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(ctr.MODELS))
    parser.add_argument("--rows", type=int, nargs="+", default=[3000, 30_000, 2_000_000])
    parser.add_argument("--all", action="store_true", help="try every order and validation, not each in turn")
    arguments = parser.parse_args()
    enable_compilation_cache()

    def checks() -> Checks:
        for turn, (model, rows) in enumerate(itertools.product(arguments.models, arguments.rows)):
            for at, rate in enumerate(RATES):
                ways = WAYS if arguments.all else [WAYS[(turn + turn // len(WAYS) + at) % len(WAYS)]]
                yield from (holds(model, rows, rate, *way) for way in ways)

    raise SystemExit(not all_met(checks()))


if __name__ == "__main__":
    main()
