"""Every click model with its defaults on 400 and 4,000 rows, against scikit-learn's logistic regression."""

import argparse
import itertools
import tempfile

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import slotgraph as sg
from slotgraph.executor.system.compilation_cache import enable_compilation_cache
from slotgraph.models import ctr

CASES = list(itertools.product((400, 4000), (None, 0.2)))


def clicks(size: int, seed: int) -> pd.DataFrame:
    """Two categories and a number add up to the logit. A third category and a list are noise."""
    rng = np.random.default_rng(seed)
    site, ad, noise, first, second = (rng.integers(count, size=size) for count in (4, 10, 30, 5, 5))
    rows = pd.DataFrame({"site": site, "ad": ad, "noise": noise}).astype(str).radd("v")
    rows = rows.assign(
        x=rng.normal(size=size), past=[f"p{a}|p{b}" for a, b in zip(first, second, strict=True)]
    )
    return rows.assign(label=(rng.logistic(size=size) < site - 1.5 + 1.5 * rows.x + ad % 3 - 1) * 1)


def one_hot(rows: pd.DataFrame) -> pd.DataFrame:
    return pd.get_dummies(rows.drop(columns=["label", "past"])).join(rows.past.str.get_dummies())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(ctr.MODELS))
    enable_compilation_cache()
    fresh = clicks(4000, 1)
    print(
        "Log loss on fresh rows, at",
        ", ".join(f"{size} rows{' with validation' * bool(share)}" for size, share in CASES),
    )
    fitted = (
        LogisticRegression().fit(one_hot(rows), rows.label) for rows in (clicks(size, 0) for size, _ in CASES)
    )
    print(
        "scikit-learn",
        *(f"{log_loss(fresh.label, each.predict_proba(one_hot(fresh))):.3f}" for each in fitted),
        sep="\t",
    )
    for model in parser.parse_args().models:
        losses = []
        for size, share in CASES:
            rows, labels = clicks(size, 0), ["label", "sale"] if model == "esmm" else ["label"]
            rows = rows.assign(sale=rows.label * (rows.index % 2)) if model == "esmm" else rows
            with tempfile.TemporaryDirectory() as out:
                run = sg.train(model=model, train=rows, label=labels, valid_fraction=share, out=out)
                losses.append(log_loss(fresh.label, run.predict(fresh)["label"]))
        print(model, *(f"{loss:.3f}" for loss in losses), sep="\t", flush=True)


if __name__ == "__main__":
    main()
