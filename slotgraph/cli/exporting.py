"""`slotgraph export`: other forms of a trained model."""

from pathlib import Path

import click

from slotgraph.cli.column_options import join_options, joined_files
from slotgraph.cli.common import CommandWithFileLists, Location
from slotgraph.executor.system.locations import as_path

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
    from slotgraph.executor.export.saving import check_apart, export_inference_model
    from slotgraph.jobs.tasks.choice import load_model

    joins = joined_files(join, join_key)
    if form != "native" and (form == "delta") != bool(base):
        raise click.UsageError("--to delta needs --base; of the other forms, only native takes it")
    reads = form.endswith("-vectors") and form != "item-vectors"
    if calibrate_on and form.endswith(("-vectors", "-tower")):
        raise click.UsageError("--calibrate-on is for a model's probabilities, not for its vectors")
    reading = {"format": format, "pipe_command": pipe_command}
    if (
        reads != bool(files)
        or (any(reading.values()) and not (reads or calibrate_on))
        or (id and (not reads or form == "user-vectors"))
    ):
        raise click.UsageError(
            "the vectors of users, queries and titles need --on FILE; "
            "no other form takes it or --format, and only texts take --id"
        )
    if form.endswith("-vectors"):
        from slotgraph.jobs.scoring.vectors import write_vectors

        if any(as_path(file).resolve() == out.resolve() for file in files):
            raise click.UsageError(f"--out would overwrite {out}, which is one of the files to read")
        write_vectors(chain, form.removesuffix("-vectors"), files, out, joins, id, **reading)
    elif form.endswith("-tower"):
        check_apart(chain, out)
        load_model(chain if chain[1:] else chain[0], joins).tower(form.removesuffix("-tower")).save(out)
    else:
        from slotgraph.jobs.scoring import calibration

        fitted = (
            calibration.refitted(load_model(chain, joins), calibrate_on, **reading) if calibrate_on else {}
        )
        export_inference_model(chain, out, to=form, base=base or None, joins=joins, parameters=fitted)
