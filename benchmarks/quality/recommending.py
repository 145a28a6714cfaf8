"""Recommending in a made-up shop, whose catalogue changes each day, and ranking graded results.

`make bench-recommending` runs it. It fails if a target is missed.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.datasets import load_svmlight_file
from sklearn.metrics import ndcg_score

import slotgraph as sg
from benchmarks.support.checks import Checks, all_met

SEEDS, LIGHTGBM_NDCG = range(5), 0.765


def week_job(week: Path, folder: Path) -> dict[str, Any]:
    """Returns the settings of the first seven days, whose item table has nothing from the eighth."""
    known = pd.concat([pd.read_csv(week / f"items{day}.csv") for day in range(1, 8)])
    known.drop_duplicates("item").to_csv(folder / "items.csv", index=False)
    joins = [{"file": folder / "items.csv", "key": "item"}, {"file": week / "users.csv", "key": "user"}]
    days = [week / f"day{day}.csv" for day in range(1, 8)]
    return {"train": days, "join": joins, "user": "user", "item": "item", "time": "time"}


def places_of_clicks(predictor: sg.Predictor, day: pd.DataFrame) -> tuple[np.ndarray, set[str]]:
    """Replays a day. Returns where each clicked item stood among the best 20, and all that were returned."""
    places, returned = [], set[str]()
    for _, shown in day.groupby("request"):
        if shown.click.any():
            items = predictor.retrieve(shown[["user", "time"]][:1], 20)[0].items
            places += [
                items.index(each) if each in items else np.inf for each in shown.item[shown.click == 1]
            ]
            returned.update(items)
        predictor.observe(shown)
    return np.array(places), returned


def eighth_day(week: Path, folder: Path) -> tuple[pd.DataFrame, pd.DataFrame, int]:
    """Returns the clicks with their places, the impressions with their scores, and the delisted results."""
    job, day = week_job(week, folder), pd.read_csv(week / "day8.csv")
    labelled = job | {"label": "click", "label_delay": "1m"}
    sg.train(job, model="two-tower", ignore=["request", "position"], out=folder / "retrieval")
    sg.train(labelled, position="position", ignore=["request"], out=folder / "ranker")
    sg.train(labelled, ignore=["request", "position"], out=folder / "blind")
    joins, clicks = {"item": week / "items8.csv"}, day[day.click == 1].copy()
    clicks["is_new"], delisted = ~clicks.item.isin(pd.read_csv(folder / "items.csv").item), set[str]()
    for name, ranker in (("alone", None), ("ranked", folder / "ranker")):
        predictor = sg.Predictor(folder / "retrieval", joins=joins, ranker=ranker)
        clicks[name], returned = places_of_clicks(predictor, day)
        delisted |= returned - set(pd.read_csv(joins["item"]).item)
    scores = pd.read_parquet(week / "truth.parquet").query("day == 8")[["p_first"]]
    for name in ("ranker", "blind"):
        predictor, found = sg.Predictor(folder / name, joins=joins), []
        for _, shown in day.groupby("request"):
            found.append(predictor.predict(shown.drop(columns=["position", "click"]))["click"].ravel())
            predictor.observe(shown)
        scores[name] = np.concatenate(found)
    return clicks.assign(user=str(week) + clicks.user), scores, len(delisted)


def shop(folder: Path, options: argparse.Namespace) -> Checks:
    days = [eighth_day(week, Path(tempfile.mkdtemp(dir=folder))) for week in options.week]
    clicks, scores = (pd.concat(day[part] for day in days) for part in (0, 1))
    delisted = sum(count for *_, count in days)
    yield f"{delisted} delisted items are returned", not delisted
    old, new = np.isfinite(clicks.alone).groupby(clicks.is_new).mean()
    yield f"Recall@20 is {new:.4f} for new items, and {old:.4f} for the others", new >= old / 2
    before, after = ((own < 10) / np.log2(own + 2) for own in (clicks.alone, clicks.ranked))
    by_user = (after - before - (after - before).mean()).groupby(clicks.user).sum()
    noise = 1.96 * np.linalg.norm(by_user) / len(after)
    yield (
        f"NDCG@10 is {before.mean():.4f}, and {after.mean():.4f} with a ranker (±{noise:.4f})",
        after.mean() - before.mean() > noise,
    )
    errors, fits = scores.sub(scores.p_first, axis=0).pow(2).mean() ** 0.5, scores.corr().p_first
    yield (
        f"against the true chance in first place, the RMS error is {errors.ranker:.4f} and the correlation "
        f"{fits.ranker:.4f}; with the position ignored, {errors.blind:.4f} and {fits.blind:.4f}",
        errors.ranker < errors.blind and fits.ranker > fits.blind,
    )


def graded(folder: Path, options: argparse.Namespace) -> Checks:
    train, test = (options.data / "ranking" / name for name in ("rank.train", "rank.test"))
    grades, found = load_svmlight_file(test)[1], []
    groups = np.split(np.arange(len(grades)), np.loadtxt(f"{test}.query", int).cumsum()[:-1])
    for seed in SEEDS:
        run = sg.train(train=train, loss="listwise", seed=seed, out=folder / f"graded-{seed}")
        scores = run.predict(test)["label"].ravel()
        found.append(np.mean([ndcg_score([grades[own]], [scores[own]], k=10) for own in groups]))
    yield (
        f"listwise: NDCG@10 {np.mean(found):.4f}, from {min(found):.4f} to {max(found):.4f}",
        np.mean(found) >= LIGHTGBM_NDCG,
    )


PARTS = {"shop": shop, "graded": graded}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default, all")
    parser.add_argument("--data", type=Path, required=True, help="the folder that docs/quality.md describes")
    parser.add_argument(
        "--week", type=Path, nargs="+", required=True, help="a shop's days; see docs/quality.md"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        is_met = [all_met(PARTS[part](Path(scratch), options)) for part in options.parts or PARTS]
    sys.exit(not all(is_met))


if __name__ == "__main__":
    main()
