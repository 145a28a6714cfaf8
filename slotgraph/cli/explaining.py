"""The command that says why rows scored as they did."""

from pathlib import Path
from typing import Any

import click

from slotgraph.cli.column_options import joined_files
from slotgraph.cli.common import print_table
from slotgraph.cli.running import on_files


@click.command()
@on_files
@click.option("--summary", is_flag=True, help="Print each column's importance instead.")
@click.option("--output", metavar="NAME", help="The label to explain. [default: the first]")
@click.option(
    "--background",
    multiple=True,
    metavar="FILE",
    help="Explain against these rows, and not those of training. Repeat it for several.",
)
def explain(
    folder: Path, files: tuple[str, ...], summary: bool, output: str | None, background: Any, **reading: Any
) -> None:
    """Print each row's score, and its logit as a base plus a part for each raw column."""
    import numpy as np

    from slotgraph.jobs.scoring import explanations
    from slotgraph.jobs.scoring.score_text import ESCAPES, score_lines, with_ids
    from slotgraph.jobs.tasks.choice import load_model

    model = load_model(folder, joined_files(reading.pop("join"), reading.pop("join_key")))
    against = explanations.first_rows(model, background, reading) if background else None
    explainer = explanations.explainer_of(model, output, against)
    if summary:
        print_table(
            [["column", "importance"], *explanations.summary(model, explainer, files, reading).items()]
        )
        return
    names = [*filter(None, [model.features.spec.id]), *(name for name, _ in explainer.empty().columns())]
    click.echo("\t".join(name.translate(ESCAPES) for name in names).encode())
    for ids, found in explanations.explained(model, explainer, files, reading):
        numbers = np.stack([found.scores, found.base, *found.parts.values()], 1).astype("f4")
        classes = None if found.classes is None else found.classes.astype(str)
        click.echo(with_ids(score_lines([numbers], classes), ids), nl=False)
