"""The commands that run a trained model on files."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from slotgraph.cli.column_options import join_options, joined_files
from slotgraph.cli.common import (
    Location,
    first_imports,
    json_flag,
    print_json,
    print_metrics,
    print_table,
    refuse_streams,
    threads_option,
)
from slotgraph.executor.distributed.process_group import current_workers
from slotgraph.executor.system.compilation_cache import enable_compilation_cache
from slotgraph.executor.system.locations import as_path, is_remote, replacing_file


def _on_files(command: Callable[..., None]) -> Callable[..., None]:
    for decorate in (
        join_options("Use it in place of the table that the model joins by this key."),
        threads_option("thread_num"),
        click.option(
            "--pipe-command", metavar="COMMAND", help="A shell command that each file goes through."
        ),
        click.option("--format", metavar="FORMAT", help="If it isn't that of the training files."),
        click.argument("files", nargs=-1, required=True, metavar="FILE..."),
        click.argument("folder", metavar="DIR/model", type=Location()),
    ):
        command = decorate(command)
    return command


def _shared_model(folder: Path, files: tuple[str, ...], reading: dict[str, Any]) -> Any:
    """Joins any other workers, and opens the model with the side tables that it takes out of `reading`."""
    with first_imports():
        from slotgraph import fleet
        from slotgraph.jobs.tasks.choice import load_model

    fleet.init()
    if fleet.worker_num() > 1:
        refuse_streams(files, "each of several workers reads the rows")
    return load_model(folder, joined_files(reading.pop("join"), reading.pop("join_key")), current_workers())


@click.command("eval")
@_on_files
@click.option("--max-bad-lines", default=0, metavar="N", help="Skip and count up to this many bad lines.")
@click.option(
    "--metric", "names", multiple=True, metavar="NAME", help="Repeat it for several. [default: the job's]"
)
@click.option(
    "--report",
    metavar="FILE.html",
    type=Location(),
    help="Also write a page of metrics, curves and slot importance.",
)
@click.option(
    "--by",
    metavar="COLUMN",
    help="Also give the metrics and the calibration for each of its values, or each `day` or `hour`.",
)
@json_flag
def evaluate(
    folder: Path,
    files: tuple[str, ...],
    names: tuple[str, ...],
    report: Path | None,
    by: str | None,
    as_json: bool,
    **reading: Any,
) -> None:
    """Print a model's metrics on labelled files."""
    with first_imports():
        from slotgraph import fleet
        from slotgraph.jobs.tasks.choice import task_of_spec

    model = _shared_model(folder, files, reading)
    if report and (
        report.suffix.lower() not in (".html", ".htm") or not (is_remote(report) or report.parent.is_dir())
    ):
        raise click.UsageError(f"--report takes an .html file in a folder that exists, not {report}")
    if fleet.worker_num() > 1 and (report or by):
        raise click.UsageError("--report and --by take one worker; run it without launch")
    if report or by:
        refuse_streams(files, f"{'--report' if report else '--by'} reads the rows twice")
    if any(each.startswith("kafka://") for each in files):
        raise click.UsageError("a topic never ends, so eval would print nothing; give it files")
    task = task_of_spec(model.features.spec)
    total, metrics, segments = task.evaluate(model, files, names, by, report, reading)
    if not fleet.is_first_worker():
        return
    if as_json:
        each = {"segments": {value: {"examples": examples, **own} for value, examples, own in segments}}
        print_json({"examples": total, **metrics} | (each if by else {}))
        return
    print_metrics(metrics)
    if by:
        # A value never starts a cell, where a spreadsheet could take it for a formula.
        rows = ([f"{by}={value}", examples, *own.values()] for value, examples, own in segments)
        print_table([[], ["segment", "examples", *segments[0].metrics], *rows])


@click.command()
@_on_files
@click.option("--out", metavar="FILE", type=Location(), help="Write them here, once all are scored.")
def predict(folder: Path, files: tuple[str, ...], out: Path | None, **reading: Any) -> None:
    """Print each example's scores, in order, after its id and a tab if it has one."""
    with first_imports():
        from slotgraph import fleet
        from slotgraph.executor.data.files.opening import expand_paths
        from slotgraph.jobs.progress import log, log_problems
        from slotgraph.jobs.scoring.score_text import LinesInOrder, score_lines
        from slotgraph.jobs.scoring.unseen import UnseenIds

    model = _shared_model(folder, files, reading)
    id_column = model.features.spec.id
    if len(model.outputs) > 1:
        log(f"the scores are for {', '.join(output.name for output in model.outputs)}")
    for label in (label for label in model.features.spec.labels if label.classes):
        log(f"the scores for {label.name} are the chances of {', '.join(map(str, label.classes or ()))}")

    if (counters := model.features.spec.counters) and counters.label:
        log(
            f"the counters go on through these rows, with any labels once they are {counters.label_delay} old"
        )

    growing = UnseenIds(model)

    def write(batch: Any, outputs: Any) -> None:
        growing.count(batch)
        lines.add(score_lines(outputs.values(), batch.get(id_column)))

    if len({each["out"] for each in current_workers().gather("beginning to predict", {"out": str(out)})}) > 1:
        raise click.UsageError("the workers of one job write one output, so give them all the same --out")
    if out and any(as_path(file).resolve() == out.resolve() for file in expand_paths(files)):
        raise click.UsageError(f"--out would overwrite {out}, which is one of the files to score")
    with contextlib.ExitStack() as stack:
        out = out if fleet.is_first_worker() else None
        stream = stack.enter_context(stack.enter_context(replacing_file(out)).open("wb")) if out else None
        lines = LinesInOrder(current_workers(), lambda text: click.echo(text, stream, nl=False))
        summary = model.predict(files, write, whole_batches=False, **reading)
        lines.flush()
    log_problems(summary)
    rowless, looked_up = fleet.util.all_reduce([growing.unseen, growing.total])
    unseen = (summary.unseen_values + rowless) / max(summary.values + looked_up, 1)
    log(f"{summary.examples:,} examples; {unseen:.1%} of their ids were unseen, or too rare, in training")


@click.command()
@_on_files
@click.option(
    "-k", default=10, show_default=True, type=click.IntRange(min=1), metavar="N", help="Items for each user."
)
@click.option("--exclude-seen", is_flag=True, help="Leave out the items of a user's own events.")
def retrieve(folder: Path, files: tuple[str, ...], k: int, exclude_seen: bool, **reading: Any) -> None:
    """Read users' events, and print a line for each user: their id, and then their best items' ids."""
    from slotgraph.executor.data.features.plan.cells import MISSING_KEY
    from slotgraph.jobs.progress import log
    from slotgraph.jobs.scoring.score_text import ESCAPES
    from slotgraph.jobs.scoring.vectors import open_retriever, read_events

    enable_compilation_cache()
    retriever = open_retriever(folder, joined_files(reading.pop("join"), reading.pop("join_key")))
    events, users, new = read_events(retriever, files, **reading), 0, 0
    if nameless := (events.users == MISSING_KEY).sum():
        log(f"warning: {nameless:,} events have no user, and are left out")
    for user, items, scores in retriever.retrieve(events, k, exclude_seen):
        click.echo("\t".join(each.translate(ESCAPES) for each in (user, *items)).encode())
        users, new = users + 1, new + (scores is None)
    log(f"{users:,} users; {new:,} had no event with a known item, and got the most popular items")
