"""Every model with default settings, beside CatBoost, LightGBM and DeepCTR-Torch. `make quality` runs it.

It rewrites the rows of the table in docs/quality.md for each data set that it is given, and fails if a
result falls short of what the project holds itself to.
"""

import argparse
import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow.parquet
import yaml

import slotgraph as sg
from benchmarks.quality import problems
from benchmarks.quality.problems import Problem
from benchmarks.support.checks import Checks, all_met
from slotgraph.executor.system.compilation_cache import enable_compilation_cache
from slotgraph.jobs.tasks.choice import load_model

PAGE = Path(__file__).parents[2] / "docs/quality.md"
SEEDS = (0, 1, 2)
SLOW_SECONDS = 3  # a model that no target names, and that takes longer, gets one seed
TABLE_HEAD = "| Data | Model | First metric | Second | Epoch kept | Seconds |\n|---|---|--:|--:|--:|--:|\n"
TREES = ("CatBoost", "LightGBM")


class Result(NamedTuple):
    """One model's scores on one data set, and how long it trained."""

    test: dict[str, float]
    seconds: float
    epoch: float | None = None


Results = dict[str, list[Result]]  # by the row's title, and then by seed


def scores(results: list[Result], metric: str) -> np.ndarray:
    return np.array([result.test[metric] for result in results])


def seconds(results: list[Result]) -> float:
    return float(np.median([result.seconds for result in results]))


def check_against_trees(results: Results) -> Checks:
    if trees := [scores(results[name], "auc").mean() for name in TREES if name in results]:
        yield (
            "deepfm is within 0.003 of the trees",
            scores(results["`deepfm`"], "auc").mean() > max(trees) - 0.003,
        )


def check_app_usage(results: Results) -> Checks:
    yield "deepfm has an AUC of 0.985", scores(results["`deepfm`"], "auc").mean() >= 0.985


def check_wikiqa(results: Results) -> Checks:
    yield "knrm has a MAP of 0.67", scores(results["`knrm`"], "map").mean() >= 0.67


def check_amazon(results: Results) -> Checks:
    attention, pooled = (scores(results[title], "auc") for title in ("`din`", "`din`, `pooling: sum`"))
    yield "attention beats sum pooling", attention.mean() > pooled.mean()


def check_census(results: Results) -> Checks:
    for label, least in (("income", 0.93), ("never_married", 0.98)):
        yield (
            f"mmoe has an AUC of {least} for {label}",
            scores(results["`mmoe`"], f"{label}/auc").mean() >= least,
        )


class Suite(NamedTuple):
    """A data set, with the models and metrics to run on it."""

    title: str
    prepare: Callable[[Path, Path], Problem]
    models: list[dict[str, Any]]
    metrics: tuple[str, ...]
    check: Callable[[Results], Checks]
    peers: tuple[str, ...] = TREES


def named(*names: str) -> list[dict[str, Any]]:
    return [{"name": name} for name in names]


CLICK_METRICS, WITH_TARGETS = ("auc", "log_loss"), ("deepfm", "knrm")
SUITES = {
    "criteo": Suite(
        "Criteo",
        problems.criteo,
        named(
            "lr",
            "fm",
            "ffm",
            "wide-deep",
            "deepfm",
            "dcn-v2",
            "xdeepfm",
            "autoint",
            "dlrm",
            "fibinet",
            "masknet",
            "finalmlp",
        ),
        CLICK_METRICS,
        check_against_trees,
    ),
    **{
        name: Suite(title, getattr(problems, name), named("lr", "deepfm"), CLICK_METRICS, check_against_trees)
        for name, title in {
            "flights": "Flights",
            "talkingdata": "TalkingData",
            "access": "Access",
            "anime": "Anime",
        }.items()
    },
    **{
        f"flights:{last}": Suite(
            f"Flights, the last {last:,}",
            partial(problems.flights, last=last),
            named("deepfm"),
            CLICK_METRICS,
            lambda results: iter(()),
            (),
        )
        for last in (30_000, 120_000, 490_000, 510_000)
    },
    "ml-100k": Suite(
        "MovieLens", problems.movielens, named("lr", "deepfm"), CLICK_METRICS, check_against_trees
    ),
    "apps": Suite("App usage", problems.app_usage, named("lr", "deepfm"), CLICK_METRICS, check_app_usage),
    "amazon": Suite(
        "Beauty",
        problems.amazon,
        [*named("din"), {"name": "din", "pooling": "sum"}, *named("bst")],
        CLICK_METRICS,
        check_amazon,
    ),
    "census": Suite(
        "Census", problems.census, named("mmoe", "ple"), ("income/auc", "never_married/auc"), check_census
    ),
    "wikiqa": Suite(
        "WikiQA",
        problems.wikiqa,
        named("simnet-bow", "simnet-cnn", "simnet-gru", "simnet-lstm", "knrm"),
        ("map", "mrr"),
        check_wikiqa,
    ),
}


def run_ours(problem: Problem, model: dict[str, Any], runs: Path, seed: int) -> Result:
    folder, started = runs / str(seed), time.perf_counter()
    run = sg.train(problem.job, model=model, seed=seed, out=folder)
    took = time.perf_counter() - started
    return Result(run.evaluate(problem.test), took, load_model(folder).notes.kept_epoch)


def run_trees(python: str, name: str, files: list[Path], seed: int) -> Result:
    command = [python, Path(__file__).parents[1] / "peers/trees.py", name, *files, str(seed)]
    return Result(
        **json.loads(subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, check=True).stdout)
    )


def over_seeds(name: str, run: Callable[[int], Result]) -> list[Result]:
    first = run(SEEDS[0])
    return [first, *map(run, SEEDS[1:] if name in WITH_TARGETS or first.seconds < SLOW_SECONDS else ())]


def run_deepctr(python: str, problem: Problem, run: Path, scratch: Path) -> Results:
    """On the rows, the features and the width of one of our runs. The last tenth of the rows stops it."""
    model, job = load_model(run), yaml.safe_load((run / "resolved.yaml").read_text())
    trained = model.notes.epochs[0]["examples"] * 9 // 10
    parts = {"train": (job["train"], (0, trained)), "valid": (job["train"], (trained, None))}
    for part, (files, rows) in (parts | {"test": (problem.test, (0, None))}).items():
        columns = model.in_memory(files, rows=rows).to_block().columns
        np.savez(scratch / f"{part}.npz", **{name: column.ravel() for name, column in columns.items()})
    settings = {key: job[key] for key in ("patience", "batch_size")} | {
        "epochs": 100,
        "folder": str(scratch),
        "rows": {output.name: output.rows for output in model.features.outputs if output.role == "ids"},
        "buckets": [output.name for output in model.features.outputs if output.ordered],
        "dim": job["model"]["dim"],
        "seeds": SEEDS,
    }
    command = [python, str(Path(__file__).parents[1] / "peers/deepctr.py"), json.dumps(settings)]
    found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    results = [Result(*(each[key] for key in Result._fields)) for each in found]
    return {f"DeepCTR-Torch's DeepFM, with {found[0]['optimizer']}": results}


def rows_of(suite: Suite, results: Results) -> list[str]:
    def spread(values: np.ndarray) -> str:
        return f"{values.mean():.4f}" + f" ({np.ptp(values):.4f})" * (len(values) > 1)

    lines = []
    for title, each in results.items():
        epochs = ", ".join(str(result.epoch) for result in each if result.epoch)
        cells = [
            suite.title,
            title,
            *(spread(scores(each, metric)) for metric in suite.metrics),
            epochs,
            f"{seconds(each):.1f}",
        ]
        lines.append(f"| {' | '.join(cells)} |\n")
    return lines


def rewrite(suite: Suite, rows: list[str]) -> None:
    before, start, rest = PAGE.read_text().partition(TABLE_HEAD)
    table, end, after = rest.partition("\n\n")
    old = f"{table}\n".splitlines(True)
    kept = {
        each.title: [row for row in old if row.startswith(f"| {each.title} |")] for each in SUITES.values()
    }
    titles = {row.split("|")[2] for row in rows}
    rows = sorted(
        [*rows, *(row for row in kept[suite.title] if row.split("|")[2] not in titles)],
        key=lambda row: "`" not in row,
    )
    table = "".join(row for own in (kept | {suite.title: rows}).values() for row in own)
    PAGE.write_text(f"{before}{start}{table.rstrip()}{end}{after}")


def measure(name: str, data: Path, python: str, scratch: Path, is_wanted: Callable[[str], bool]) -> Results:
    problem, results = SUITES[name].prepare(data, scratch), {}
    for number, model in enumerate(SUITES[name].models):
        if not is_wanted(model["name"]):
            continue
        title = ", ".join(
            f"`{value}`" if key == "name" else f"`{key}: {value}`" for key, value in model.items()
        )
        results[title] = over_seeds(model["name"], partial(run_ours, problem, model, scratch / str(number)))
        if (name, model["name"]) == ("criteo", "deepfm") and is_wanted("DeepCTR"):
            results |= run_deepctr(python, problem, scratch / f"{number}/{SEEDS[0]}", scratch)
    if problem.flat and (peers := list(filter(is_wanted, SUITES[name].peers))):
        files = [scratch / f"flat-{part}.parquet" for part in ("train", "test")]
        for rows, file in zip(problem.flat(), files, strict=True):
            pyarrow.parquet.write_table(rows, file)
        results |= {peer: over_seeds(peer, partial(run_trees, python, peer, files)) for peer in peers}
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="DATA_SET", help=f"of {', '.join(SUITES)}; by default all"
    )
    parser.add_argument("--data", type=Path, required=True, help="the folder that docs/quality.md describes")
    parser.add_argument(
        "--torch-python", required=True, help="a Python that has deepctr-torch, catboost and lightgbm"
    )
    parser.add_argument(
        "--only", nargs="+", metavar="MODEL", help="run these models or peers, and keep the other rows"
    )
    arguments, missed = parser.parse_args(), False
    enable_compilation_cache()
    for name in set(arguments.suites) - SUITES.keys():
        parser.error(f"{name!r} is not one of {', '.join(SUITES)}")
    for name in arguments.suites or SUITES:
        if name != "apps" and not (folder := arguments.data / name.partition(":")[0]).is_dir():
            parser.error(f"{folder} is not a folder; for make, set SLOTGRAPH_DATA")
        with tempfile.TemporaryDirectory() as scratch:
            results = measure(
                name,
                arguments.data,
                arguments.torch_python,
                Path(scratch),
                lambda each: not arguments.only or each in arguments.only,
            )
        rewrite(SUITES[name], rows := rows_of(SUITES[name], results))
        print("".join(rows), flush=True)
        if not arguments.only:
            missed |= not all_met(SUITES[name].check(results))
    raise SystemExit(missed)


if __name__ == "__main__":
    main()
