"""The command that sets runs side by side."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from slotgraph.cli.column_options import join_options, joined_files
from slotgraph.cli.common import (
    CommandWithFileLists,
    Location,
    json_flag,
    print_json,
    print_table,
    refuse_streams,
)
from slotgraph.executor.system.compilation_cache import enable_compilation_cache


def _as_text(run: Path) -> str:
    """A spreadsheet would take a cell such as =x for a formula."""
    return f"./{run}" if str(run).startswith(tuple("=+-@")) else str(run)


def _as_json(found: Any) -> dict[str, Any]:
    gaps = {name: [gap and gap._asdict() for gap in own] for name, own in found.gaps.items()}
    return {"examples": found.examples, "metrics": found.metrics, "gaps": gaps}


def _rows(found: Any, prefix: str = "") -> Iterator[list[Any]]:
    for name, values in found.metrics.items():
        yield [prefix + name, *values]
        shown = [
            f"{each.verdict}: {each.gap:+.6f} [{each.low:+.6f}, {each.high:+.6f}]"
            for each in found.gaps[name][1:]
        ]
        if shown:
            yield [f"{prefix}{name} gap", "", *shown]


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
@click.option(
    "--by", metavar="COLUMN", help="Also compare them for each of its values, or each `day` or `hour`."
)
@join_options("Use it in place of the table that the models join by this key.")
@click.option("--format", metavar="FORMAT", help="If it isn't that of the training files.")
@click.option("--pipe-command", metavar="COMMAND", help="A shell command that each file goes through.")
@json_flag
def compare(
    runs: tuple[Path, ...],
    files: tuple[str, ...],
    metrics: tuple[str, ...],
    by: str | None,
    as_json: bool,
    **reading: Any,
) -> None:
    """Show runs' metrics side by side, whether each gap is noise, and the settings that differ."""
    from slotgraph.jobs.progress import log
    from slotgraph.jobs.scoring import comparison

    refuse_streams(files, "each run reads the rows")
    joins = joined_files(reading.pop("join"), reading.pop("join_key"))
    enable_compilation_cache()
    found = comparison.compare(runs, list(files) or None, metrics, reading, by, joins)
    if as_json:
        segments = {value: _as_json(each) for value, each in found.segments.items()}
        whole = {"runs": list(map(str, runs)), **_as_json(found), "settings": found.settings}
        print_json(whole | ({"segments": segments} if by else {}))
        return
    log(f"on {found.examples:,} examples; a gap is to the first run, with its paired 95% interval")
    rows = [["run", *map(_as_text, runs)], *_rows(found)]
    for value, segment in found.segments.items():
        rows += [
            [f"{by}={value} examples", *[segment.examples] * len(runs)],
            *_rows(segment, f"{by}={value} "),
        ]
    rows += [
        [key, *(json.dumps(each, ensure_ascii=False) for each in own)] for key, own in found.settings.items()
    ]
    print_table(rows)
