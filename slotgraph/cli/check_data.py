"""`slotgraph check-data`: read files as training would, and say what is in them."""

import dataclasses
import json
from typing import TYPE_CHECKING, Any

import click

from slotgraph.cli.column_options import column_options, validation_options, with_joins
from slotgraph.cli.common import CommandWithFileLists, json_flag, threads_option

if TYPE_CHECKING:
    from slotgraph.executor.data.features.infer.overview import Overview
    from slotgraph.executor.data.features.spec import FeatureSpec


def _format_options(
    context: click.Context, parameter: click.Parameter, given: tuple[str, ...]
) -> dict[str, Any]:
    options = {}
    for item in given:
        key, equals, value = item.partition("=")
        if not equals:
            raise click.BadParameter(f"{item!r} is not KEY=VALUE")
        options[key] = {"true": True, "false": False}.get(value.lower(), value)
    return options


@click.command("check-data", cls=CommandWithFileLists)
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@click.option("--format", "format_name", metavar="FORMAT", help="Needed only where the files don't show it.")
@click.option(
    "--format-option",
    "options",
    multiple=True,
    metavar="KEY=VALUE",
    callback=_format_options,
    help="An option of the format, such as header=false or order=id:slot.",
)
@click.option("--loss", metavar="NAME", help="As for train: it decides the kind of label.")
@column_options
@validation_options
@click.option("--pipe-command", metavar="COMMAND", help="A shell command that each file goes through.")
@click.option("--max-bad-lines", default=0, metavar="N", help="Skip and count up to this many bad lines.")
@threads_option("threads")
@json_flag
def check_data(
    files: tuple[str, ...], format_name: str | None, options: dict[str, Any], as_json: bool, **flags: Any
) -> None:
    """Print rows, positive rate, and each slot's coverage, cardinality and lengths, and warn of leaks."""
    from slotgraph.jobs import checking
    from slotgraph.jobs.features import columns
    from slotgraph.jobs.settings.schema import Settings
    from slotgraph.jobs.tasks.choice import task_of

    if options and not format_name:
        raise click.UsageError("--format-option needs --format")
    given = {key: value for key, value in with_joins(flags).items() if value not in (None, ())}
    format = {"name": format_name, **options} if format_name else None
    job = Settings.of({"model": "lr", "train": files, "format": format, **given})
    spec = task_of(job).feature_spec(job, needs_label=False)
    click.echo("\n".join(["Inferred features:", str(spec), *columns.choices(spec), ""]), err=True)
    found = checking.check(job, spec)
    for warning in found.warnings:
        click.echo(f"warning: {warning}", err=True)
    click.echo(json.dumps(dataclasses.asdict(found)) if as_json else _report(found, spec))


def _report(found: "Overview", spec: "FeatureSpec") -> str:
    lines = [f"rows: {found.rows:,}"]
    if found.skipped_lines:
        lines.append(f"skipped lines: {found.skipped_lines:,}, starting with {found.first_skipped}")
    for label in spec.labels:
        if label.kind == "binary":
            lines.append(f"positive rate of {label.name}: {found.label_means[label.name]:.2%}")
        elif label.kind == "number":
            lines.append(f"mean of {label.name}: {found.label_means[label.name]:.4g}")
    if not spec.labels:
        lines.append("no label was recognised; name it with --label")
    width = max(len("slot"), *(len(slot.name) for slot in found.slots))
    lines += ["", f"{'slot':{width}}  kind         coverage  cardinality  length: min     mean     max"]
    lines += [
        f"{slot.name:{width}}  {slot.kind:11}  {slot.coverage:8.1%}  {slot.cardinality:11,}  "
        f"{slot.min_length:11}  {slot.mean_length:7.2f}  {slot.max_length:6}"
        for slot in found.slots
    ]
    return "\n".join(lines)
