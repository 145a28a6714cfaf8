"""Whole commands, from process start to exit, beside Vowpal Wabbit, xLearn and DeepCTR-Torch."""

import argparse
import inspect
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.support.peer_settings import at_its_fastest
from benchmarks.support.whole_job_data import read_criteo, wide, written
from slotgraph.models import ctr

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

    def train(
        self, model: str, kind: str = "tsv", rows: int | None = None, slotgraph: list[str] = SLOTGRAPH
    ) -> Cost:
        out = f"{model}-{kind}-{rows or self.rows}" if slotgraph == SLOTGRAPH else "other"
        format = ["--format", "criteo"] if kind == "tsv" else []
        flags = ["--model", model, *format, "--train", self.file(kind, rows), "--epochs", 1, "--out", out]
        return self.timed(*slotgraph, "train", *flags, out=out)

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
        took = self.medians(["lr", "fm", "predict", "csv"], runs)
        self.compare("`train --model lr`", "Vowpal Wabbit", took["lr"], took["learn"])
        self.compare("`train --model fm`", "Vowpal Wabbit", took["fm"], took["learn"])
        self.compare("`predict`, with `lr`", "Vowpal Wabbit", took["predict"], took["test"])
        for kind in ("csv", "parquet"):
            line(
                f"`lr` from {kind}",
                f"{took[kind][0]:.1f} s",
                f"from Criteo text, {took['lr'][0]:.1f} s",
                f"{took[kind][0] / took['lr'][0]:.2f}x the time",
            )

    def xlearn(self) -> None:
        def theirs(model: str, file: Path, width: int) -> Cost:
            Path(f"{file}.bin").unlink(missing_ok=True)  # its data cache
            return self.timed(
                *self.peer_python, HERE.parent / "peers/xlearn_job.py", model, file, width, "model.xl"
            )

        for model, kind in {"fm": "libsvm", "ffm": "libffm"}.items():
            width = inspect.signature(getattr(ctr, model)).parameters["dim"].default
            runs = {
                "ours": partial(self.train, model),
                "theirs": partial(theirs, model, self.file(kind), width),
            }
            self.compare(f"`train --model {model}`", "xLearn", *self.medians(["ours"], runs).values())

    def release(self) -> None:
        """Another version of slotgraph, with `--other-python`."""
        other, file = [self.arguments.other_python, "-m", "slotgraph"], self.file()
        runs = {
            "train": partial(self.train, "deepfm"),
            "its train": partial(self.train, "deepfm", slotgraph=other),
            "predict": partial(self.timed, *SLOTGRAPH, "predict", f"deepfm-tsv-{self.rows}/model", file),
            "its predict": partial(self.timed, *other, "predict", "other/model", file),
        }
        took = self.medians(list(runs), runs)
        for work in ("train", "predict"):
            self.compare(f"`{work}`, with `deepfm`", "the other version", took[work], took[f"its {work}"])

    def wide(self) -> None:
        flags = ["--train", wide(self.folder, 2000, 2000), "--epochs", 1, "--out", "wide"]
        runs = {"wide": partial(self.timed, *SLOTGRAPH, "train", *flags, out="wide")}
        seconds, megabytes = self.medians(["wide"], runs)["wide"]
        line("`train`, on 2,000 columns of 2,000 rows", f"{seconds:.1f} s, {megabytes:,.0f} MB", "", "")

    @staticmethod
    def compare(work: str, peer: str, ours: Sequence[float], theirs: Sequence[float]) -> None:
        line(work, f"{ours[0]:.1f} s", f"{peer}, {theirs[0]:.1f} s", f"{theirs[0] / ours[0]:.2f}x the speed")

    def deepctr(self) -> None:
        rows = self.rows // 4
        peer = [*self.peer_python, HERE.parent / "peers/deepctr_job.py", self.file(rows=rows), "torch"]
        runs = {
            "ours": partial(self.train, "deepfm", rows=rows),
            "theirs": partial(self.timed, *peer, out="torch"),
        }
        work = f"`train --model deepfm`, {rows:,} rows"
        self.compare(work, "pandas and DeepCTR-Torch", *self.medians(["ours"], runs).values())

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
    parts = ["vowpal_wabbit", "xlearn", "deepctr", "wide", "second_epoch", "requests", "scaling"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=parts, help=", ".join([*parts, "release"]))
    parser.add_argument(
        "--data", type=Path, required=True, help="a folder with criteo/train-* and criteo/valid.tsv"
    )
    parser.add_argument("--peer-python", help="a Python that has vowpalwabbit, xlearn and deepctr-torch")
    parser.add_argument(
        "--other-python", type=os.path.abspath, help="one with another slotgraph, for release"
    )
    parser.add_argument("--folder", type=Path, help="keeps the files, about 20 GB, for the next run")
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.peer_python:
        arguments.peer_python = os.path.abspath(arguments.peer_python)
    elif set(parts[:3]) & set(arguments.parts):
        parser.error(f"{', '.join(parts[:3])} cannot run without --peer-python")
    if "release" in arguments.parts and not arguments.other_python:
        parser.error("release cannot run without --other-python")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(arguments, (arguments.folder or Path(scratch)).resolve())
        bench.folder.mkdir(parents=True, exist_ok=True)
        print("| Work | slotgraph | Beside | |\n|---|--:|--:|--:|")
        for part in arguments.parts:
            getattr(bench, part)()


if __name__ == "__main__":
    main()
