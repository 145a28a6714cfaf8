"""The commands that run a trained model on files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from slotgraph.cli.common import json_flag, print_json, print_metrics
from slotgraph.executor.compilation_cache import enable_compilation_cache

# An id stays on its own line and in its own column, whatever it holds.
_ESCAPES = str.maketrans({"\t": "\\t", "\n": "\\n", "\r": "\\r"})


def _on_files(command: Callable[..., None]) -> Callable[..., None]:
    for decorate in (
        click.option(
            "--threads", "thread_num", default=2, show_default=True, metavar="N", help="Threads that parse."
        ),
        click.option(
            "--pipe-command", metavar="COMMAND", help="A shell command that each file goes through."
        ),
        click.option("--format", metavar="FORMAT", help="If it isn't that of the training files."),
        click.argument("files", nargs=-1, required=True, metavar="FILE..."),
        click.argument("folder", metavar="DIR/model", type=click.Path(path_type=Path)),
    ):
        command = decorate(command)
    return command


@click.command("eval")
@_on_files
@click.option("--max-bad-lines", default=0, metavar="N", help="Skip and count up to this many bad lines.")
@json_flag
def evaluate(folder: Path, files: tuple[str, ...], as_json: bool, **reading: Any) -> None:
    """Print a model's metrics on labelled files."""
    from slotgraph.jobs.model import Model
    from slotgraph.jobs.progress import log_skipped, progress_bar

    enable_compilation_cache()
    model = Model.load(folder)
    with progress_bar("evaluating") as show:
        metrics, summary = model.evaluate(files, lambda step: show(step.examples), **reading)
    log_skipped(summary)
    if as_json:
        print_json({"examples": metrics.examples, **metrics})
    else:
        print_metrics(metrics)


@click.command()
@_on_files
def predict(folder: Path, files: tuple[str, ...], **reading: Any) -> None:
    """Print a score for each example, in order, after its id and a tab if it has one."""
    from slotgraph.jobs.model import Model
    from slotgraph.jobs.progress import log

    enable_compilation_cache()
    model = Model.load(folder)
    id_column = model.features.spec.id

    def write(batch: Any, scores: Any) -> None:
        lines = scores.astype(str).tolist()
        if id_column in batch:
            lines = [
                f"{str(id).translate(_ESCAPES)}\t{line}"
                for id, line in zip(batch[id_column].tolist(), lines, strict=True)
            ]
        click.echo(("\n".join(lines) + "\n").encode(), nl=False)

    summary = model.predict(files, write, **reading)
    unseen = summary.unseen_values / max(summary.values, 1)
    log(f"{summary.examples:,} examples; {unseen:.1%} of their ids were unseen, or too rare, in training")
