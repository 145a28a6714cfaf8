"""The commands that build programs. Each imports what it needs itself, so that --help is quick."""

import os
import statistics
import tempfile
from pathlib import Path
from typing import Any

import click

from slotgraph.cli.column_options import with_joins
from slotgraph.cli.common import (
    CommandWithFileLists,
    Location,
    first_imports,
    json_flag,
    keep_pandas_out,
    print_json,
    print_metrics,
)
from slotgraph.cli.job_options import job_options
from slotgraph.executor.system.compilation_cache import enable_compilation_cache
from slotgraph.executor.system.locations import is_remote


@click.command(cls=CommandWithFileLists)
@job_options
def train(job_file: Path | None, assignments: tuple[str, ...], as_json: bool, **flags: Any) -> None:
    """Train a model on files. The same command run again resumes."""
    with first_imports():
        from slotgraph.executor.data.files.identity import identify_ahead
        from slotgraph.jobs.settings.files import given_settings
        from slotgraph.jobs.settings.schema import Settings

        job = Settings.of(given_settings(job_file, with_joins(flags), assignments))
        identify_ahead([*job.train, *job.valid])  # while JAX is imported
        keep_pandas_out()

        from slotgraph import fleet
        from slotgraph.jobs.progress import log
        from slotgraph.jobs.run import training
        from slotgraph.jobs.tasks.choice import task_of, with_model

    task = task_of(job := with_model(job))
    fleet.init()
    outcome = training.train(job, task)
    if not fleet.is_first_worker():
        return
    log(f"the model of epoch {outcome.kept_epoch} is in {job.folder / 'model'}")
    if as_json:
        print_json(
            {key: getattr(outcome, key) for key in ("examples", "steps", "examples_per_second", "valid")}
        )
    else:
        if outcome.valid:
            log("that epoch's validation metrics:")
        print_metrics(outcome.valid)


@click.command()
@click.option(
    "--out",
    type=Location(),
    metavar="DIR",
    help="Keep the data and the model in this new folder.",
)
def demo(out: Path | None) -> None:
    """Train DeepFM on synthetic clicks, and compare it with the best possible model."""
    from slotgraph.demo import TRAIN_ROWS, write_clicks
    from slotgraph.jobs.api import train

    if out is not None and is_remote(out):
        raise click.UsageError(f"the demo writes to a local folder, not to {out}")
    if out is not None and out.exists() and any(out.iterdir()):
        raise click.UsageError(f"{out} is not empty; the demo writes to a new folder")
    enable_compilation_cache()
    click.echo(f"The data is synthetic: {TRAIN_ROWS:,} made-up clicks with a planted signal.")
    with tempfile.TemporaryDirectory(prefix="slotgraph-demo-") as scratch:
        folder = out or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        files = {name: folder / f"{name}.csv" for name in ("train", "valid")}
        best = write_clicks(files["train"], files["valid"])
        outcome = train(files, model="deepfm", out=folder, epochs=6)
    click.echo(f"AUC of DeepFM:      {outcome.valid['auc']:.4f}")
    click.echo(f"Best possible AUC:  {best:.4f}  (from the true click probabilities)")
    click.echo("On your own data:   slotgraph train --train clicks.csv --out run")


@click.command()
@click.argument("target", metavar="DIR/model|JOB.yaml", type=Location())
@click.option(
    "--batch-size",
    type=click.IntRange(min=1),
    metavar="N",
    help="To plan memory for. [default: the job's, or 256]",
)
@click.option(
    "--devices",
    type=click.IntRange(min=1),
    metavar="N",
    help="In all. They needn't exist. [default: the job's, or 1]",
)
@click.option("--device-memory", metavar="SIZE", help="Of each, such as 32GB. [default: no limit]")
def inspect(target: Path, batch_size: int | None, devices: int | None, device_memory: str | None) -> None:
    """Show a job's plan, its program before and after the passes, and its parameters, sharding and memory."""
    from slotgraph.jobs import commands

    click.echo(commands.inspect(target, batch_size=batch_size, devices=devices, device_memory=device_memory))


@click.command()
@click.argument("names", nargs=-1, metavar="[WORKLOAD...]")
@click.option(
    "--rounds", type=click.IntRange(min=1), default=5, show_default=True, help="A figure is their median."
)
@json_flag
def bench(names: tuple[str, ...], rounds: int, as_json: bool) -> None:
    """Time full training steps of ctr-128, ctr-1024, fm, deepfm and simnet, or of those named."""
    from slotgraph.bench.timing import Bench
    from slotgraph.bench.workloads import WORKLOADS
    from slotgraph.executor.training.starting import FOLDER_VARIABLE
    from slotgraph.jobs.progress import progress_bar

    for name in set(names) - WORKLOADS.keys():
        raise click.UsageError(f"{name!r} is not one of the workloads: {', '.join(WORKLOADS)}")
    enable_compilation_cache()
    os.environ.pop(FOLDER_VARIABLE, None)  # its steps are not a job to checkpoint
    results = {}
    for name in names or WORKLOADS:
        with progress_bar(name, rounds, "rounds") as show:
            timed, rates = Bench(WORKLOADS[name]), list[float]()
            compiling = timed.warm_up()
            while len(rates) < rounds:
                rates.append(timed.round(seconds=1))
                show(len(rates))
        del timed  # before the next one's tables are made
        results[name] = {"examples_per_second": statistics.median(rates), "compile_seconds": compiling}
        if not as_json:
            click.echo(
                f"{name:<9} {statistics.median(rates):>10,.0f} examples/s   compiled in {compiling:.1f} s"
            )
    if as_json:
        print_json(results)
