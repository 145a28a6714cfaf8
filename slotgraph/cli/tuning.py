"""The command that searches for a better model."""

import time
from pathlib import Path
from typing import Any

import click

from slotgraph.cli.column_options import with_joins
from slotgraph.cli.common import CommandWithFileLists, keep_pandas_out, print_json, print_metrics
from slotgraph.cli.job_options import job_options
from slotgraph.executor.system.compilation_cache import enable_compilation_cache


@click.command(cls=CommandWithFileLists)
@job_options
@click.option(
    "--trials",
    type=click.IntRange(min=1),
    metavar="N",
    help="In all. [default: 20, without --minutes]",
)
@click.option(
    "--minutes", type=click.FloatRange(min=0, min_open=True), metavar="M", help="In all, with the last fit."
)
@click.option(
    "--ensemble",
    type=click.IntRange(1, 16),
    default=1,
    metavar="N",
    help="Save the average of the N best trials.",
)
@click.option("--prune", is_flag=True, help="Then drop the columns that the best trial can do without.")
def tune(
    job_file: Path | None,
    assignments: tuple[str, ...],
    as_json: bool,
    trials: int | None,
    minutes: float | None,
    ensemble: int,
    prune: bool,
    **flags: Any,
) -> None:
    """Search the models and settings that the job leaves open. The same command run again resumes."""
    started = time.monotonic()
    from slotgraph.jobs.progress import log
    from slotgraph.jobs.settings.files import given_settings

    settings = given_settings(job_file, with_joins(flags), assignments)
    keep_pandas_out()
    try:
        from slotgraph.jobs.search import tuning
    except ModuleNotFoundError as error:
        raise click.ClickException(f"{error}; install it with pip install 'slotgraph[tune]'") from None

    enable_compilation_cache()
    tuned = tuning.tune(settings, tuning.Budget.of(trials, minutes, ensemble, prune), started)
    out = settings["out"]
    log(f"the best of {tuned.trials} trials is in {out}/model, and its job in {out}/resolved.yaml")
    if as_json:
        *own, _ = tuned._asdict().items()
        print_json(dict(own) | (tuned.columns._asdict() if tuned.columns else {}))
    else:
        print_metrics(tuned.valid)
