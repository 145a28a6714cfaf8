"""Explanations of Criteo rows beside the shap library's, and the pruning of 20 added columns of noise.

`make bench-explaining` runs it.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.special import logit

import slotgraph as sg

COLUMNS = [*(f"I{at}" for at in range(1, 14)), *(f"C{at}" for at in range(1, 27))]
ROWS, CHECKED_ROWS, TRUE_ORDERS, NOISE = 1000, 20, 4000, 20


def criteo(paths: list[Path]) -> pd.DataFrame:
    kinds = dict.fromkeys(COLUMNS[13:], object)
    return pd.concat(
        [pd.read_csv(each, sep="\t", names=["label", *COLUMNS], dtype=kinds) for each in paths],
        ignore_index=True,
    )


def against_shap(train: pd.DataFrame, valid: pd.DataFrame) -> None:
    """The truth is from 4,000 random orders, each from another whole training row."""
    import shap

    predictor, rng = sg.Predictor(sg.train(train=train, epochs=1)), np.random.default_rng(0)
    known = pd.concat([valid[:ROWS], train.sample(TRUE_ORDERS, random_state=0)])[COLUMNS]
    # shap masks numbers, so it gets each cell's row number.
    cells = {name: pa.array(known[name], from_pandas=True) for name in COLUMNS}
    places = np.tile(np.arange(len(known))[:, None], len(COLUMNS))

    def logits(chosen: np.ndarray) -> np.ndarray:
        table = pa.table(
            {name: cells[name].take(own) for name, own in zip(COLUMNS, chosen.T.astype(int), strict=True)}
        )
        return logit(predictor.predict(table)["label"].ravel().astype(float))

    turns, truth = rng.random((TRUE_ORDERS, len(COLUMNS))).argsort(1), []
    for row in range(CHECKED_ROWS):
        mixed = np.where(turns[:, None] < np.arange(len(COLUMNS) + 1)[:, None], row, places[ROWS:, None])
        changes = np.diff(logits(mixed.reshape(-1, len(COLUMNS))).reshape(TRUE_ORDERS, -1))
        truth.append(np.take_along_axis(changes, turns, 1).mean(0))
    peer = shap.PermutationExplainer(logits, places[ROWS : ROWS + 100].astype(float), seed=0)
    peer(places[:1].astype(float), silent=True)  # it compiles its loops
    ways = {
        "slotgraph": lambda: predictor.explain(valid[:ROWS])[COLUMNS].to_numpy(),
        "shap": lambda: peer(places[:ROWS].astype(float), silent=True).values,
    }
    for name, explain in ways.items():
        start, parts = time.perf_counter(), explain()
        error = np.sqrt(np.mean((parts[:CHECKED_ROWS] - truth) ** 2))
        print(
            f"{name}: {time.perf_counter() - start:.1f} s, with an RMS error of {error:.4f}",
            flush=True,
        )
    base, mean = predictor.explain(valid[:1]).base[0], logits(places[ROWS:]).mean()
    print(f"the base is {base:.3f}, and the training rows' mean logit {mean:.3f}")


def pruning(train: pd.DataFrame, valid: pd.DataFrame) -> None:
    """Half of the added columns are numbers, and the others have from 2 to 20,000 values."""
    rng = np.random.default_rng(0)
    for rows in (train, valid):
        for at, size in enumerate(np.geomspace(2, 20_000, NOISE // 2).astype(int)):
            rows[f"noise_number_{at}"] = rng.lognormal(size=len(rows)).round(3)
            rows[f"noise_id_{at}"] = "v" + pd.Series(rng.integers(size, size=len(rows))).astype(str)
    job = {"model": "deepfm", "train": train, "valid_fraction": 0.2, "refit": True}
    whole, run = sg.train(job), sg.tune(job, trials=1, prune=True)
    assert run.tuned and run.tuned.columns
    before, after = (each.evaluate(valid)["auc"] for each in (whole, run))
    noise = sum(name.startswith("noise") for name in run.tuned.columns.dropped)
    print(f"{run.tuned.columns}\n{noise} of them are noise; AUC went from {before:.4f} to {after:.4f}")


PARTS = {"shap": against_shap, "pruning": pruning}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default, all")
    parser.add_argument("--data", type=Path, required=True, help="the folder that docs/quality.md describes")
    options = parser.parse_args()
    for part in options.parts or PARTS:
        PARTS[part](
            criteo(sorted(options.data.glob("criteo/train-*"))), criteo([options.data / "criteo/valid.tsv"])
        )


if __name__ == "__main__":
    main()
