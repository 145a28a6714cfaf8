"""`slotgraph promote`: the gate between a new model and the server."""

from pathlib import Path
from typing import Any

import click

from slotgraph.cli.column_options import join_options, joined_files
from slotgraph.cli.common import CommandWithFileLists, Location, json_flag, print_json, print_table


@click.command(cls=CommandWithFileLists)
@click.argument("run", required=False, type=Location())
@click.option(
    "--to", required=True, metavar="DIR", type=Location(), help="The folder that the server watches."
)
@click.option("--on", multiple=True, metavar="FILE...", help="Labelled rows that neither model trained on.")
@click.option(
    "--by",
    multiple=True,
    metavar="COLUMN",
    help="Also test each of its large segments. Repeat it for several.",
)
@click.option(
    "--metric", "metrics", multiple=True, metavar="NAME", help="Repeat it for several. [default: the jobs']"
)
@join_options("Test both models with it, and store it in place of the table that is joined by this key.")
@click.option("--format", metavar="FORMAT", help="If it isn't that of the training files.")
@click.option("--pipe-command", metavar="COMMAND", help="A shell command that each file goes through.")
@click.option("--force", is_flag=True, help="Publish it, whatever the gate finds.")
@click.option("--keep", default=3, show_default=True, metavar="N", help="Models to keep, with the live one.")
@click.option("--undo", is_flag=True, help="Go back to the model before the live one.")
@json_flag
def promote(run: Path | None, on: tuple[str, ...], as_json: bool, **given: Any) -> None:
    """Make a run's model the live one, unless it is worse, badly calibrated or needs other columns."""
    from slotgraph.jobs.progress import log
    from slotgraph.jobs.promotion import promoting

    joins = joined_files(given.pop("join"), given.pop("join_key"))
    found = promoting.promote(run, on=on or None, joins=joins, **given)
    if as_json:
        print_json(found._asdict())
    elif found.metrics:
        names = list(next(iter(found.metrics.values())))
        print_table([["metric", *names], *([name, *own.values()] for name, own in found.metrics.items())])
    reasons = "".join(f"\n  {reason}" for reason in found.reasons)
    if found.action == "refused":
        raise click.ClickException(f"{run} is not promoted, as{reasons}\n--force overrides this")
    live = f"the model {str(found.live)[:12]} is live in {given['to']}"
    log(
        {
            "unchanged": f"{live} already",
            "undone": f"{live} again",
            "forced": f"warning: {live}, although{reasons}",
        }.get(found.action, f"{live}, as a delta" if found.is_delta else live)
    )
