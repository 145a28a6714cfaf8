"""`slotgraph export`: other forms of a trained model."""

from pathlib import Path

import click


@click.command()
@click.argument("folder", metavar="DIR/model", type=click.Path(path_type=Path))
@click.option(
    "--to",
    "form",
    required=True,
    type=click.Choice(["query-tower", "title-tower"]),
    help="A tower of a matching model, for which predict prints vectors.",
)
@click.option("--out", required=True, metavar="PATH", type=click.Path(path_type=Path), help="Where it goes.")
def export(folder: Path, form: str, out: Path) -> None:
    """Write a model in another form."""
    from slotgraph.jobs.model import Model, model_folder

    if out.resolve() == model_folder(folder).resolve():
        raise click.UsageError("--out would replace the model itself")
    Model.load(folder).tower(form.removesuffix("-tower")).save(out)
