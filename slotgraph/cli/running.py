"""The commands that run a trained model on files."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from slotgraph.cli.column_options import join_options, joined_files, with_options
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
from slotgraph.executor.system.locations import as_path, is_remote, replacing_file


def on_files(command: Callable[..., None]) -> Callable[..., None]:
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


ranker_options: Any = with_options(
    click.option(
        "--ranker",
        metavar="DIR",
        type=Location(),
        help="A click model that orders a retrieval model's candidates.",
    ),
    click.option(
        "--candidates", type=click.IntRange(min=1), metavar="N", help="For the ranker. [default: 500]"
    ),
)


def check_ranker_options(ranker: Path | None, candidates: int | None, files: tuple[str, ...]) -> None:
    if ranker:
        refuse_streams(files, "--ranker reads the rows twice")
    elif candidates:
        raise click.UsageError("--candidates has no effect without --ranker")


def _shared_model(folder: Path, files: tuple[str, ...], reading: dict[str, Any]) -> Any:
    """Joins any other workers, and opens the model with the side tables that it takes out of `reading`."""
    with first_imports():
        from slotgraph import fleet
        from slotgraph.executor.distributed.joining import join
        from slotgraph.executor.system.accelerators import has_accelerator
        from slotgraph.jobs.tasks.choice import load_model

    join()
    if fleet.worker_num() > 1 or has_accelerator():  # otherwise nothing needs JAX
        fleet.init()
    if fleet.worker_num() > 1:
        refuse_streams(files, "each of several workers reads the rows")
    return load_model(folder, joined_files(reading.pop("join"), reading.pop("join_key")), current_workers())


@click.command("eval")
@on_files
@click.option("--max-bad-lines", default=0, metavar="N", help="Skip and count up to this many bad lines.")
@click.option(
    "--metric", "names", multiple=True, metavar="NAME", help="Repeat it for several. [default: the job's]"
)
@click.option(
    "--report",
    metavar="FILE.html",
    type=Location(),
    help="Also write a page of metrics, curves and explanations.",
)
@click.option(
    "--by",
    metavar="COLUMN",
    help="Also give the metrics and the calibration for each of its values, or each `day` or `hour`.",
)
@ranker_options
@json_flag
def evaluate(
    folder: Path,
    files: tuple[str, ...],
    names: tuple[str, ...],
    report: Path | None,
    by: str | None,
    ranker: Path | None,
    candidates: int | None,
    as_json: bool,
    **reading: Any,
) -> None:
    """Print a model's metrics on labelled files."""
    with first_imports():
        from slotgraph import fleet
        from slotgraph.jobs.tasks.choice import load_two_stages, task_of_spec

    check_ranker_options(ranker, candidates, files)
    if ranker:
        fleet.init()
        joins = joined_files(reading.pop("join"), reading.pop("join_key"))
        model = load_two_stages(folder, ranker, joins, candidates)
    else:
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
@on_files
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
