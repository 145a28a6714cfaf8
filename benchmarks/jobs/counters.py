"""Counters on the flights: their quality, and their time beside pandas and LightGBM. Then a longer log."""

import argparse
import statistics
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
from sklearn.metrics import roc_auc_score

import slotgraph as sg
from benchmarks.jobs.whole_jobs import SLOTGRAPH, Bench
from benchmarks.quality.problems import flights
from slotgraph.jobs.api import FinishedRun

PEER = Path(__file__).parents[1] / "peers/hand_counters.py"
_PART_ROWS, _USERS, _ITEMS = 500_000, 50_000, 5000


def on_flights(bench: Bench, rounds: int) -> None:
    problem = flights(bench.arguments.data, bench.folder)
    train, test = problem.job["train"], pd.read_parquet(problem.test)
    job, ours, theirs = [*SLOTGRAPH, "train", "--train", train, "--time", "date", "--out"], [], []
    for _ in range(rounds):
        ours.append(bench.timed(*job, "counted", "--label-delay", "3h", out="counted").seconds)
        theirs.append(bench.timed(*bench.peer_python, PEER, train, "trees.txt").seconds)
    print(f"file to model: {statistics.median(ours):.1f} s, and the peer {statistics.median(theirs):.1f} s")
    bench.timed(*bench.peer_python, PEER, train, "trees.txt", problem.test)
    print(f"the peer's AUC: {float((bench.folder / 'stdout').read_text()):.4f}")
    bench.timed(*job, "plain")
    counted, plain = (FinishedRun(bench.folder / name, {}) for name in ("counted", "plain"))
    for case, scores in {
        "with counters": counted.predict(test),
        "on rows without labels": counted.predict(test.drop(columns="label")),
        "with no events after training": sg.Predictor(counted.folder).predict(test),
        "without counters": plain.predict(test),
    }.items():
        print(f"AUC {case}: {roc_auc_score(test.label, scores['label']):.4f}")


def made_up_log(path: Path, rows: int) -> Path:
    """Writes thirty days in no order. Each item's rate changes daily."""
    rng = np.random.default_rng(0)
    logits = rng.normal(-2, 1, (30, _ITEMS))
    schema = pa.schema(dict.fromkeys(["user_id", "item_id", "time", "click"], pa.int64()))
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for _ in range(rows // _PART_ROWS):
            user, item, seconds = (
                rng.integers(most, size=_PART_ROWS) for most in (_USERS, _ITEMS, 30 * 86_400)
            )
            click = rng.logistic(size=_PART_ROWS) < logits[seconds // 86_400, item]
            writer.write_table(pa.table([user, item, 1_700_000_000 + seconds, click * 1], schema))
    return path


def on_ten_times_the_rows(bench: Bench) -> None:
    job = [*SLOTGRAPH, "train", "--time", "time", "--label-delay", "1m", "--out", "long"]
    # Both logs fill histories this short, so their examples are equally large.
    for histories in ([], ["--user", "user_id", "--item", "item_id", "--set", "history_length=2"]):
        for rows in (bench.rows, 10 * bench.rows):
            log = made_up_log(bench.folder / "log.parquet", rows)
            seconds, megabytes = bench.timed(*job, *histories, "--train", log, out="long")
            print(
                f"{rows:,} rows{' with histories' if histories else ''}: {seconds:.1f} s, {megabytes:,.0f} MB"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=lambda path: Path(path).resolve(), required=True)
    parser.add_argument("--peer-python", type=lambda path: str(Path(path).absolute()), required=True)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--rounds", type=int, default=3, help="0 leaves the flights out")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(arguments, Path(folder))
        if arguments.rounds:
            on_flights(bench, arguments.rounds)
        on_ten_times_the_rows(bench)


if __name__ == "__main__":
    main()
