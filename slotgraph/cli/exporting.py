"""`slotgraph export`: other forms of a trained model."""

from pathlib import Path
from typing import Any

import click

from slotgraph.cli.column_options import join_options, joined_files
from slotgraph.cli.common import CommandWithFileLists, Location

_PATH, _TOWERS = Location(), ("user", "item", "query", "title")


@click.command(cls=CommandWithFileLists)
@click.argument("chain", metavar="DIR/model [DELTA]...", nargs=-1, required=True, type=_PATH)
@click.option(
    "--to",
    "form",
    required=True,
    type=click.Choice(
        [
            "native",
            "onnx",
            "fp32",
            "fp16",
            "int8",
            "delta",
            "query-tower",
            "title-tower",
            *(f"{tower}-vectors" for tower in _TOWERS),
        ]
    ),
    help="A folder that scores raw rows from C, Java and Go; an ONNX file; "
    "the model with its tables at a precision; what changed since --base; "
    "a tower of a matching model, for which predict prints vectors; or a Parquet file of a tower's vectors.",
)
@click.option(
    "--base",
    multiple=True,
    metavar="ARTIFACT",
    type=_PATH,
    help="The model that a delta follows. Give it again for each of that model's deltas, in order.",
)
@click.option(
    "--on",
    "files",
    multiple=True,
    metavar="FILE",
    help="The events or texts to make vectors of. Repeat it for several.",
)
@click.option(
    "--calibrate-on", multiple=True, metavar="FILE...", help="Newer labelled rows, to fit its calibration on."
)
@click.option(
    "--pipe-command", metavar="COMMAND", help="A shell command that each of those files goes through."
)
@click.option("--format", metavar="FORMAT", help="Of those, if it isn't that of the training files.")
@click.option("--id", metavar="COLUMN", help="The texts' ids. [default: the texts themselves]")
@join_options("Store it in place of the table that the model joins by this key.")
@click.option("--out", required=True, metavar="PATH", type=_PATH, help="Where it goes.")
def export(
    chain: tuple[Path, ...],
    form: str,
    base: tuple[Path, ...],
    files: tuple[str, ...],
    calibrate_on: tuple[str, ...],
    pipe_command: str | None,
    format: str | None,
    id: str | None,
    join: tuple[str, ...],
    join_key: tuple[str, ...],
    out: Path,
) -> None:
    """Write a model, with any deltas applied, in another form."""
    from slotgraph.jobs import exporting

    reading: dict[str, Any] = {
        "id": id,
        "format": format,
        "pipe_command": pipe_command,
        "joins": joined_files(join, join_key),
    }
    exporting.export(
        chain, to=form, out=out, base=base, on=files or None, calibrate_on=calibrate_on or None, **reading
    )
