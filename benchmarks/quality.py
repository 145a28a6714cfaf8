"""Every model with default settings on public data, and DeepCTR-Torch beside it. `make quality` runs it.

It rewrites the tables in docs/models.md, one for each data set that it is given, and fails if a result
falls short of what the project holds itself to.
"""

import argparse
import json
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import quality_data
import yaml
from quality_data import Problem

import slotgraph as sg
from slotgraph.jobs.model import Model
from slotgraph.models import simnet

PAGE = Path(__file__).parents[1] / "docs/models.md"
SEEDS = (0, 1, 2)


class Result(NamedTuple):
    """One model's scores on one data set, and how long it trained."""

    test: dict[str, float]
    valid: float  # the first metric
    epoch: int
    seconds: float


Results = dict[str, list[Result]]  # by the row's title, and then by seed
Checks = Iterator[tuple[str, bool]]


def scores(results: list[Result], metric: str) -> np.ndarray:
    return np.array([result.test[metric] for result in results])


def check_criteo(results: Results) -> Checks:
    yield "deepfm has an AUC of 0.755", scores(results["`deepfm`"], "auc").mean() >= 0.755
    yield "deepfm has a log loss of 0.476", scores(results["`deepfm`"], "log_loss").mean() <= 0.476
    ours = [each for title, each in results.items() if title.startswith("`")]
    yield "the best model has an AUC of 0.759", max(scores(each, "auc").mean() for each in ours) >= 0.759


def check_wikiqa(results: Results) -> Checks:
    title = max(results, key=lambda title: np.mean([result.valid for result in results[title]]))
    yield f"{title}, the best on dev, has a MAP of 0.62", scores(results[title], "map").mean() >= 0.62


def check_amazon(results: Results) -> Checks:
    attention, pooled = (scores(each, "auc") for each in results.values())
    spread = max(np.ptp(attention), np.ptp(pooled))
    yield "attention beats sum pooling by more than the spread", attention.mean() - pooled.mean() > spread


def check_census(results: Results) -> Checks:
    for label, least in (("income", 0.93), ("never_married", 0.98)):
        yield (
            f"mmoe has an AUC of {least} for {label}",
            scores(results["`mmoe`"], f"{label}/auc").mean() >= least,
        )


class Suite(NamedTuple):
    """A data set, with the models and metrics to run on it."""

    prepare: Callable[[Path, Path], Problem]
    models: list[dict[str, Any]]
    metrics: tuple[str, ...]
    check: Callable[[Results], Checks]


def named(*names: str) -> list[dict[str, Any]]:
    return [{"name": name} for name in names]


SUITES = {
    "criteo": Suite(
        quality_data.criteo,
        named("lr", "fm", "wide-deep", "deepfm", "dcn-v2", "xdeepfm", "autoint", "dlrm"),
        ("auc", "log_loss"),
        check_criteo,
    ),
    "wikiqa": Suite(
        quality_data.wikiqa,
        [
            *named(*simnet.MODELS),
            *({"name": "simnet-bow", "loss": loss} for loss in ("pointwise", "softmax")),
        ],
        ("map", "mrr"),
        check_wikiqa,
    ),
    "amazon": Suite(
        quality_data.amazon,
        [*named("din"), {"name": "din", "pooling": "sum"}],
        ("auc", "log_loss"),
        check_amazon,
    ),
    "census": Suite(quality_data.census, named("mmoe"), ("income/auc", "never_married/auc"), check_census),
}


def run_ours(problem: Problem, model: dict[str, Any], seed: int, folder: Path) -> Result:
    started = time.perf_counter()
    run = sg.train(problem.job, model=model, seed=seed, out=folder)
    seconds = time.perf_counter() - started
    kept = next(record["epoch"] for record in run.epochs if record["valid"] == run.valid)
    return Result(run.evaluate(problem.test), next(iter(run.valid.values())), kept, seconds)


def run_peer(python: str, problem: Problem, run: Path, scratch: Path) -> Results:
    """On the rows, the features, the width and the stopping rule of one of our runs."""
    model, job = Model.load(run), yaml.safe_load((run / "resolved.yaml").read_text())
    trained = model.notes.epochs[0]["examples"]
    parts = {"train": (job["train"], (0, trained)), "valid": (job["train"], (trained, None))}
    for part, (files, rows) in (parts | {"test": (problem.test, (0, None))}).items():
        columns = model.in_memory(files, rows=rows).to_block().columns
        np.savez(scratch / f"{part}.npz", **{name: column.ravel() for name, column in columns.items()})
    settings = {key: job[key] for key in ("epochs", "patience", "batch_size")} | {
        "folder": str(scratch),
        "rows": {output.name: output.rows for output in model.features.outputs if output.role == "ids"},
        "buckets": [output.name for output in model.features.outputs if output.ordered],
        "dim": job["model"]["dim"],
        "seeds": SEEDS,
    }
    command = [python, str(Path(__file__).parent / "peers/deepctr.py"), json.dumps(settings)]
    found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    results = [Result(*(each[key] for key in Result._fields)) for each in found]
    return {f"DeepCTR-Torch's DeepFM, with {found[0]['optimizer']}": results}


def table(results: Results, metrics: tuple[str, ...]) -> str:
    rows = [
        [
            "Model",
            *(f"Test `{metric}`" for metric in metrics),
            f"Validation `{metrics[0]}`",
            "Epoch kept",
            "Seconds",
        ]
    ]
    for title, each in results.items():
        spreads = (
            f"{scores(each, metric).mean():.4f} ({np.ptp(scores(each, metric)):.4f})" for metric in metrics
        )
        _, valid, epochs, seconds = zip(*each, strict=True)
        rows.append(
            [
                title,
                *spreads,
                f"{np.mean(valid):.4f}",
                ", ".join(map(str, epochs)),
                f"{np.median(seconds):.1f}",
            ]
        )
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([lines[0], "|---|" + "--:|" * (len(rows[0]) - 1), *lines[1:]])


def measure(name: str, data: Path, torch_python: str, scratch: Path) -> Results:
    problem, results = SUITES[name].prepare(data, scratch), {}
    for number, model in enumerate(SUITES[name].models):
        title = ", ".join(
            f"`{value}`" if key == "name" else f"`{key}: {value}`" for key, value in model.items()
        )
        folders = [scratch / f"{number}-{seed}" for seed in SEEDS]
        results[title] = [run_ours(problem, model, *each) for each in zip(SEEDS, folders, strict=True)]
        if model["name"] == "deepfm":
            results |= run_peer(torch_python, problem, folders[0], scratch)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="DATA_SET", help=f"of {', '.join(SUITES)}; by default all"
    )
    parser.add_argument("--data", type=Path, required=True, help="the folder that docs/models.md describes")
    parser.add_argument("--torch-python", required=True, help="an interpreter that has deepctr-torch")
    arguments, missed = parser.parse_args(), False
    for name in set(arguments.suites) - SUITES.keys():
        parser.error(f"{name!r} is not one of {', '.join(SUITES)}")
    for name in arguments.suites or SUITES:
        if not (arguments.data / name).is_dir():
            parser.error(f"{arguments.data / name} is not a folder; for make, set SLOTGRAPH_DATA")
        with tempfile.TemporaryDirectory() as scratch:
            results = measure(name, arguments.data, arguments.torch_python, Path(scratch))
        text = table(results, SUITES[name].metrics)
        print(text, flush=True)
        before, start, rest = PAGE.read_text().partition(f"<!-- {name} -->\n")
        PAGE.write_text(f"{before}{start}{text}\n{rest[rest.index('<!-- end -->') :]}")
        for claim, holds in SUITES[name].check(results):
            print(f"{'met' if holds else 'MISSED'}: {claim}", flush=True)
            missed |= not holds
    raise SystemExit(missed)


if __name__ == "__main__":
    main()
