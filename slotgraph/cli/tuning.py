"""The command that searches for a better model."""

import math
import time
from pathlib import Path
from typing import Any

import click

from slotgraph.cli.column_options import with_joins
from slotgraph.cli.common import CommandWithFileLists, keep_pandas_out, print_json, print_metrics
from slotgraph.cli.job_options import job_options
from slotgraph.executor.system.compilation_cache import enable_compilation_cache

_USUAL_TRIALS = 20


@click.command(cls=CommandWithFileLists)
@job_options
@click.option(
    "--trials",
    type=click.IntRange(min=1),
    metavar="N",
    help=f"In all. [default: {_USUAL_TRIALS}, without --minutes]",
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
def tune(
    job_file: Path | None,
    assignments: tuple[str, ...],
    as_json: bool,
    trials: int | None,
    minutes: float | None,
    ensemble: int,
    **flags: Any,
) -> None:
    """Search the models and settings that the job leaves open. The same command run again resumes."""
    started = time.monotonic()
    if minutes is not None and not math.isfinite(minutes):
        raise click.UsageError(f"--minutes takes a number, not {minutes}")
    from slotgraph.jobs.progress import log
    from slotgraph.jobs.settings.files import given_settings

    settings = given_settings(job_file, with_joins(flags), assignments)
    keep_pandas_out()
    try:
        from slotgraph.jobs.search import tuning
    except ModuleNotFoundError as error:
        raise click.ClickException(f"{error}; install it with pip install 'slotgraph[tune]'") from None

    enable_compilation_cache()
    budget = tuning.Budget(
        trials or (math.inf if minutes else _USUAL_TRIALS), 60 * (minutes or math.inf), ensemble
    )
    tuned = tuning.tune(settings, budget, started)
    out = settings["out"]
    log(f"the best of {tuned.trials} trials is in {out}/model, and its job in {out}/resolved.yaml")
    if as_json:
        print_json(tuned._asdict())
    else:
        print_metrics(tuned.valid)
