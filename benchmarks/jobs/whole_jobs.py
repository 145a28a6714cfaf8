"""Whole commands, from process start to exit, beside Vowpal Wabbit and DeepCTR-Torch."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.support.peer_settings import at_its_fastest
from benchmarks.support.whole_job_data import read_criteo, written

HERE = Path(__file__).parent
SLOTGRAPH = [sys.executable, "-m", "slotgraph"]
MODELS = ("lr", "fm", "deepfm")


class Cost(NamedTuple):
    """What one command took."""

    seconds: float
    megabytes: float


def line(work: str, ours: str, theirs: str, ratio: str) -> None:
    print(f"| {work} | {ours} | {theirs} | {ratio} |", flush=True)


class Bench:
    """Runs commands in one folder, with its own caches."""

    def __init__(self, arguments: argparse.Namespace, folder: Path) -> None:
        self.arguments, self.folder, self.rows = arguments, folder, arguments.rows
        self.peer_python = [*at_its_fastest(folder), arguments.peer_python]
        os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

    def file(self, kind: str = "tsv", rows: int | None = None) -> Path:
        return written(self.arguments.data / "criteo", self.folder, rows or self.rows, kind)

    def timed(self, *command: Any, out: str | None = None) -> Cost:
        """With no data cache, and the files in the page cache. What it prints goes to a file."""
        for stale in ["cache/slotgraph/data", *filter(None, [out])]:
            shutil.rmtree(self.folder / stale, ignore_errors=True)
        os.sync()
        for path in (each for each in command if isinstance(each, Path) and each.is_file()):
            subprocess.run(["cat", path], stdout=subprocess.DEVNULL, check=True)
        # A child's peak memory starts at its parent's, so a small process stands between.
        with (self.folder / "stdout").open("w") as stdout, (self.folder / "stderr").open("w+") as stderr:
            measuring = [
                sys.executable,
                HERE.parent / "support/measured.py",
                self.folder / "cost",
                *map(str, command),
            ]
            if subprocess.run(measuring, cwd=self.folder, stdout=stdout, stderr=stderr).returncode:
                raise SystemExit((self.folder / "stderr").read_text())
        return Cost(*json.loads((self.folder / "cost").read_text()))

    def train(self, model: str, kind: str = "tsv", rows: int | None = None) -> Cost:
        out, format = f"{model}-{kind}-{rows or self.rows}", ["--format", "criteo"] * (kind == "tsv")
        return self.timed(
            *SLOTGRAPH,
            "train",
            "--model",
            model,
            *format,
            "--train",
            self.file(kind, rows),
            "--epochs",
            1,
            "--out",
            out,
            out=out,
        )

    def medians(self, warm: list[str], runs: dict[str, Callable[[], Any]]) -> dict[str, Any]:
        """Of alternating rounds, after an untimed run of those that fill the compilation cache."""
        for name in warm:
            runs[name]()
        rounds = [{name: run() for name, run in runs.items()} for _ in range(self.arguments.rounds)]
        return {
            name: [statistics.median(each) for each in zip(*(own[name] for own in rounds), strict=True)]
            for name in runs
        }

    def vowpal_wabbit(self) -> None:
        peer = [*self.peer_python, "-m", "vowpalwabbit", "--quiet", "-d", self.file("vw")]
        runs = {
            "lr": partial(self.train, "lr"),
            "learn": partial(self.timed, *peer, "--loss_function", "logistic", "-b", 24, "-f", "model.vw"),
            "fm": partial(self.train, "fm"),
            "predict": partial(self.timed, *SLOTGRAPH, "predict", f"lr-tsv-{self.rows}/model", self.file()),
            "test": partial(self.timed, *peer, "-t", "-i", "model.vw", "-p", "scores.vw"),
            "csv": partial(self.train, "lr", "csv"),
            "parquet": partial(self.train, "lr", "parquet"),
        }
        took = {name: cost[0] for name, cost in self.medians(["lr", "fm", "predict", "csv"], runs).items()}
        works = {"lr": "`train --model lr`", "fm": "`train --model fm`", "predict": "`predict`, with `lr`"}
        for (ours, work), theirs in zip(works.items(), ("learn", "learn", "test"), strict=True):
            line(
                work,
                f"{took[ours]:.1f} s",
                f"Vowpal Wabbit, {took[theirs]:.1f} s",
                f"{took[theirs] / took[ours]:.2f}x the speed",
            )
        for kind in ("csv", "parquet"):
            line(
                f"`lr` from {kind}",
                f"{took[kind]:.1f} s",
                f"from Criteo text, {took['lr']:.1f} s",
                f"{took[kind] / took['lr']:.2f}x the time",
            )

    def deepctr(self) -> None:
        rows = self.rows // 4
        peer = [*self.peer_python, HERE.parent / "peers/deepctr_job.py", self.file(rows=rows), "torch"]
        runs = {
            "ours": partial(self.train, "deepfm", rows=rows),
            "theirs": partial(self.timed, *peer, out="torch"),
        }
        ours, theirs = (cost[0] for cost in self.medians(["ours"], runs).values())
        line(
            f"`train --model deepfm`, {rows:,} rows",
            f"{ours:.1f} s",
            f"pandas and DeepCTR-Torch, {theirs:.1f} s",
            f"{theirs / ours:.1f}x the speed",
        )

    def second_epoch(self) -> None:
        for model in MODELS:
            file = self.file(rows=self.rows // 4 if model == "deepfm" else None)
            self.timed(sys.executable, HERE / "second_epoch.py", model, file, self.arguments.rounds)
            streamed, held = map(float, (self.folder / "stdout").read_text().split())
            line(
                f"A second epoch of `{model}`",
                f"{streamed:,.0f}/s",
                f"from memory, {held:,.0f}/s",
                f"{streamed / held:.0%}",
            )

    def requests(self) -> None:
        self.train("deepfm", rows=(trained := self.rows // 4))
        rows = read_criteo(self.arguments.data / "criteo/valid.tsv").drop_columns("label").slice(0, 500)
        (self.folder / "rows").write_text("\n".join(map(json.dumps, rows.to_pylist())))

        def serve() -> tuple[float, float]:
            client = HERE.parent / "serving/python_client.py"
            command = [sys.executable, client, f"deepfm-tsv-{trained}/model", "rows"]
            start = time.time()
            clock, seconds = map(float, subprocess.check_output(command, cwd=self.folder).split())
            return clock - start, seconds

        first, row = self.medians(["ours"], {"ours": serve})["ours"]
        line("One raw row of `deepfm`", f"{row * 1e6:.0f} µs", "", "")
        line("From process start to a first score", f"{first:.2f} s", "", "")

    def scaling(self) -> None:
        runs = {"few": partial(self.train, "lr"), "many": partial(self.train, "lr", rows=10 * self.rows)}
        few, many = (Cost(*cost) for cost in self.medians(list(runs), runs).values())
        line(
            f"`lr` on {10 * self.rows:,} rows",
            f"{many.seconds:.0f} s",
            f"a tenth of them, {few.seconds:.1f} s",
            f"{many.seconds / few.seconds:.1f}x the time",
        )
        line(
            "Its peak memory",
            f"{many.megabytes:,.0f} MB",
            f"a tenth of them, {few.megabytes:,.0f} MB",
            f"{many.megabytes / few.megabytes:.2f}x",
        )


def main() -> None:
    parts = ["vowpal_wabbit", "deepctr", "second_epoch", "requests", "scaling"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=parts, help=", ".join(parts))
    parser.add_argument(
        "--data", type=Path, required=True, help="a folder with criteo/train-* and criteo/valid.tsv"
    )
    parser.add_argument("--peer-python", help="a Python that has vowpalwabbit, pandas and deepctr-torch")
    parser.add_argument("--folder", type=Path, help="keeps the files, about 20 GB, for the next run")
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.peer_python:
        arguments.peer_python = os.path.abspath(arguments.peer_python)
    elif set(parts[:2]) & set(arguments.parts):
        parser.error(f"{' and '.join(parts[:2])} cannot run without --peer-python")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(arguments, (arguments.folder or Path(scratch)).resolve())
        bench.folder.mkdir(parents=True, exist_ok=True)
        print("| Work | slotgraph | Beside | |\n|---|--:|--:|--:|")
        for part in arguments.parts:
            getattr(bench, part)()


if __name__ == "__main__":
    main()
