"""The command that sets runs side by side."""

import json
from pathlib import Path
from typing import Any

import click

from slotgraph.cli.common import CommandWithFileLists, Location, json_flag, print_json, print_table
from slotgraph.executor.system.compilation_cache import enable_compilation_cache


def _as_text(run: Path) -> str:
    """A spreadsheet would take a cell such as =x for a formula."""
    return f"./{run}" if str(run).startswith(tuple("=+-@")) else str(run)


@click.command(cls=CommandWithFileLists)
@click.argument("runs", nargs=-1, required=True, metavar="RUN...", type=Location())
@click.option(
    "--on",
    "files",
    multiple=True,
    metavar="FILE...",
    help="Labelled files. [default: the runs' validation rows]",
)
@click.option(
    "--metric", "metrics", multiple=True, metavar="NAME", help="Repeat it for several. [default: the jobs']"
)
@click.option("--format", metavar="FORMAT", help="If it isn't that of the training files.")
@click.option("--pipe-command", metavar="COMMAND", help="A shell command that each file goes through.")
@json_flag
def compare(
    runs: tuple[Path, ...], files: tuple[str, ...], metrics: tuple[str, ...], as_json: bool, **reading: Any
) -> None:
    """Show runs' metrics side by side, whether each gap is noise, and the settings that differ."""
    from slotgraph.jobs.progress import log
    from slotgraph.jobs.scoring import comparison

    if "-" in files:
        raise click.UsageError("each run reads the rows, so --on cannot read standard input")
    enable_compilation_cache()
    found = comparison.compare(runs, files, metrics, reading)
    if as_json:
        gaps = {name: [gap and gap._asdict() for gap in own] for name, own in found.gaps.items()}
        print_json({"runs": list(map(str, runs)), **found._asdict(), "gaps": gaps})
        return
    log(f"on {found.examples:,} examples; a gap is to the first run, with its paired 95% interval")
    rows: list[list[Any]] = [["run", *map(_as_text, runs)]]
    for name, values in found.metrics.items():
        shown = [
            f"{each.verdict}: {each.gap:+.6f} [{each.low:+.6f}, {each.high:+.6f}]" if each else ""
            for each in found.gaps[name]
        ]
        rows += [[name, *values], *[[f"{name} gap", *shown]] * (len(runs) > 1)]
    print_table(
        rows
        + [
            [key, *(json.dumps(each, ensure_ascii=False) for each in own)]
            for key, own in found.settings.items()
        ]
    )
