"""What AVX-512 gains over AVX2, and what bfloat16 does to memory, speed and AUC."""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import slotgraph as sg
from benchmarks.step.compare import medians
from benchmarks.support.model_workloads import ModelWorkload
from slotgraph.bench.timing import Bench
from slotgraph.bench.workloads import WORKLOADS
from slotgraph.executor import native

ROUNDS, SECONDS, SEEDS = 5, 0.5, 3
DTYPES: dict[str, dict[str, Any]] = {
    "float32": {},
    "bfloat16 tables": {"table_dtype": "bfloat16"},
    "bfloat16 products": {"product_dtype": "bfloat16"},
}


def vector_widths() -> None:
    core: Any = native.core()
    workloads: dict[str, Any] = {name: WORKLOADS[name] for name in ("ctr-1024", "fm", "deepfm")}
    for name, workload in (workloads | {"autoint": ModelWorkload("autoint")}).items():
        (bench := Bench(workload, 32)).warm_up()

        def with_lanes(lanes: int, bench: Bench = bench) -> Callable[[float], float]:
            return lambda seconds: (core.use_lanes(min(lanes, core.native_lanes)), bench.round(seconds))[1]

        narrow, wide = medians({"AVX2": with_lanes(8), "AVX-512": with_lanes(16)}, ROUNDS, SECONDS).values()
        print(f"{name}: {wide / narrow:.2f}x with the widest vectors", flush=True)


def speed_and_memory(name: str) -> None:
    benches = {dtype: Bench(WORKLOADS[name], 64, **settings) for dtype, settings in DTYPES.items()}
    for bench in benches.values():
        bench.warm_up()
    rates = medians({dtype: bench.round for dtype, bench in benches.items()}, ROUNDS, SECONDS)
    for dtype, bench in benches.items():
        size, speed = bench.scope.table("factors0").stats().device_bytes, rates[dtype] / rates["float32"]
        print(f"{name}, {dtype}: {speed:.2f}x the speed; tables of {size / 1e6:,.0f} MB", flush=True)


def quality(criteo: Path) -> None:
    job = {
        "model": "deepfm",
        "format": "criteo",
        "train": sorted(criteo.glob("train-*")),
    }
    for dtype, settings in DTYPES.items():
        with tempfile.TemporaryDirectory() as scratch:
            runs = [sg.train(job | settings, seed=seed, out=f"{scratch}/{seed}") for seed in range(SEEDS)]
            auc = statistics.mean(run.evaluate(criteo / "valid.tsv")["auc"] for run in runs)
            print(f"Criteo, {dtype}: AUC {auc:.4f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with criteo/")
    data = parser.parse_args().data
    vector_widths()
    speed_and_memory("fm")
    speed_and_memory("deepfm")
    quality(data / "criteo")
