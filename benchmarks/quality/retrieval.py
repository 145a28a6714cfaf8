"""Retrieval on Amazon reviews: quality, an epoch beside PyTorch's, and a step at 100,000 and a million items.

`make bench-retrieval` runs it. It fails if a target is missed.
"""

import argparse
import json
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet

import slotgraph as sg
from benchmarks.peers import neighbourhoods
from benchmarks.support.checks import Checks, all_met
from benchmarks.support.peer_settings import at_its_fastest
from slotgraph.executor.data.columns import Block, values_of
from slotgraph.executor.data.events.catalogue import Items
from slotgraph.executor.metrics.search import best_items
from slotgraph.executor.system.compilation_cache import enable_compilation_cache
from slotgraph.jobs.api import FinishedRun
from slotgraph.jobs.profile import profile_of
from slotgraph.jobs.progress import quietly
from slotgraph.jobs.resolve import resolve
from slotgraph.jobs.run.starting import Start, begin, new_trainer
from slotgraph.jobs.settings.schema import Settings
from slotgraph.jobs.tasks.choice import task_of
from slotgraph.jobs.tasks.examples import Examples

COLUMNS = {"user": "user", "item": "item", "time": "time"}
TARGETS = {"sasrec": {"recall@10": 0.085, "ndcg@10": 0.045}, "two-tower": {"recall@10": 0.06}}
ROUNDS = 3


def write_logs(reviews: Path, folder: Path) -> None:
    """Each line has a user, and then their items in order. The last is the test."""
    lines = [line.split() for line in reviews.read_text().splitlines()]
    for name, stop in (("all", None), ("train", -1)):
        rows = (f"{user},{item},{at}\n" for user, *items in lines for at, item in enumerate(items[:stop]))
        (folder / f"{name}.csv").write_text("user,item,time\n" + "".join(rows))


def quality(folder: Path, options: argparse.Namespace) -> Checks:
    for model, targets in TARGETS.items():
        started = time.perf_counter()
        run = sg.train(model=model, train=folder / "train.csv", out=folder / model, **COLUMNS)
        seconds, found = time.perf_counter() - started, run.evaluate(folder / "all.csv")
        figures = ", ".join(f"{name} {value:.4f}" for name, value in found.items())
        yield (
            f"{model}: {figures}; {len(run.epochs)} epochs in {seconds:.0f} s",
            all(found[name] >= least for name, least in targets.items()),
        )
    yield from against_neighbourhoods(folder)


def against_neighbourhoods(folder: Path) -> Checks:
    """Runs EASE and item-KNN, each with its best setting on the users' last items but one."""
    log = pd.read_csv(folder / "all.csv")
    ours = min(FinishedRun(folder / model, {}).evaluate(log)["ndcg@10"] for model in TARGETS)
    users, items = (pd.factorize(log[name])[0] for name in ("user", "item"))
    from_end = log.groupby("user").cumcount(ascending=False).to_numpy()
    for name, (recall, ndcg) in neighbourhoods.best_scores(users, items, from_end).items():
        yield f"{name}: recall@10 {recall:.4f}, ndcg@10 {ndcg:.4f}", ours > ndcg


Epochs = Callable[[int], Examples]


def ready(model: str, train: Path, out: Path, **settings: Any) -> tuple[Start, Epochs]:
    job = Settings.of({"model": model, "train": train, "out": out, **COLUMNS, **settings})
    with quietly():
        profile = profile_of(job, task := task_of(job))
        run = begin(task, resolve(job, task, profile), profile, new_trainer(job))
    return run, run.examples.round


def epoch_seconds(run: Start, epochs: Epochs, number: int) -> float:
    started = time.perf_counter()
    run.trainer.train_from_dataset(run.model.program, epochs(number))
    return time.perf_counter() - started


def against_pytorch(folder: Path, options: argparse.Namespace) -> Checks:
    """The peer gets our examples, ready and in memory. Ours cuts them out of the log as it goes."""
    for model in TARGETS:
        run, epochs = ready(model, folder / "train.csv", folder / "timed")
        names = [op.output for op in run.model.program.graph.of_kind("feed")]
        batches = [
            {
                name: (values_of(column := batch[name]).ravel(), getattr(column, "offsets", None))
                for name in names
            }
            for batch in epochs(0).batches()
        ]
        scope, items = run.trainer.scope_for(run.model.program), Items.of(run.model.features)
        epoch_seconds(run, epochs, 0)
        weights = {
            op.output: scope.get(op.output) for op in run.model.program.graph.of_kind("parameter", "table")
        }
        (loss,) = run.model.program.graph.of_kind("optimize")[0].inputs[:1]
        drawn = run.model.program.graph.of_kind("sample")[0].output
        first = next(epochs(0).batches())
        checked = run.trainer.run(run.model.program.clone(for_test=True), first, [loss, drawn])
        problem = {
            "options": run.plan.model,
            "batches": batches,
            "weights": weights,
            "counts": items.counts,
            "offsets": np.pad(np.log(items.exposures.astype(np.float32)), (items.first, 0)),
            "first": items.first,
            "check": checked,
        }
        (folder / "problem").write_bytes(pickle.dumps(problem))
        command = [
            *at_its_fastest(folder),
            options.torch_python,
            Path(__file__).parents[1] / "peers/pytorch_retrieval.py",
            folder / "problem",
        ]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:
            assert peer.stdin and peer.stdout
            chosen, rounds = peer.stdout.readline().strip(), []
            for number in range(ROUNDS):
                ours = epoch_seconds(run, epochs, number + 1)
                print(file=peer.stdin, flush=True)
                rounds.append((ours, json.loads(peer.stdout.readline())))
        ours, theirs = np.median(rounds, 0)
        yield (
            f"{model}: an epoch takes {ours:.2f} s, and PyTorch's {theirs:.2f} ({chosen}): "
            f"{theirs / ours:.1f}x",
            theirs >= 2 * ours,
        )


def scaling(folder: Path, options: argparse.Namespace) -> Checks:
    """Two million made-up events, half of which go round the catalogue, and half to popular items."""
    rng, events, paths = np.random.default_rng(0), 2_000_000, []
    for size in (100_000, 1_000_000):
        items = np.append(np.arange(events // 2), rng.zipf(1.15, events // 2)) % size
        table = pa.table(
            {"user": np.arange(events) // 10, "item": rng.permutation(items), "time": np.arange(events) % 10}
        )
        paths.append(folder / f"{size}.parquet")
        pyarrow.parquet.write_table(table, paths[-1])
    for model in TARGETS:
        runs = [ready(model, path, folder / f"{model}-{path.stem}") for path in paths]
        datasets = []
        for run, epochs in runs:
            datasets.append(dataset := sg.InMemoryDataset())
            dataset.init(run.plan.batch_size)
            examples = Block.concat(list(epochs(0).blocks()))
            dataset.load_into_memory(
                examples.take(rng.permutation(examples.size)[: 150 * run.plan.batch_size])
            )
        rounds = [
            [
                run.trainer.train_from_dataset(run.model.program, dataset)
                for (run, _), dataset in zip(runs, datasets, strict=True)
            ]
            for _ in range(1 + ROUNDS)
        ]
        small, large = (
            statistics.median(1000 * each.seconds / each.steps for each in own[1:])
            for own in zip(*rounds, strict=True)
        )
        yield (
            f"{model}: a step takes {small:.1f} ms, and with ten times the items {large:.1f}: "
            f"{large / small:.2f}x",
            large <= 1.5 * small,
        )
    vectors, peaks = rng.standard_normal((1_000_000, 64), np.float32), []
    for users, size in ((256, 100_000), (2560, 1_000_000)):
        tracemalloc.start()
        best_items(vectors[:users], vectors[:size], 10)
        peaks.append(tracemalloc.get_traced_memory()[1] / 2**20)
        tracemalloc.stop()
    yield (
        f"a search takes {peaks[0]:.0f} MB, and {peaks[1]:.0f} with ten times the users and the items",
        peaks[1] < 1.5 * peaks[0],
    )


PARTS = {"quality": quality, "pytorch": against_pytorch, "scaling": scaling}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default, all")
    parser.add_argument("--reviews", type=Path, required=True, help="such as amazon/Beauty.txt")
    parser.add_argument("--torch-python", default=sys.executable)
    options = parser.parse_args()
    enable_compilation_cache()
    with tempfile.TemporaryDirectory() as scratch:
        write_logs(options.reviews, Path(scratch))
        is_met = [all_met(PARTS[part](Path(scratch), options)) for part in options.parts or PARTS]
    sys.exit(not all(is_met))


if __name__ == "__main__":
    main()
