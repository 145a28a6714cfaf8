"""What the commands share."""

import contextlib
import gc
import importlib.abc
import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import click

from slotgraph.executor.system.limits import parsing_threads
from slotgraph.executor.system.locations import as_path

json_flag = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


def threads_option(name: str) -> Any:
    help = "Threads that parse. [default: one for each core]"
    return click.option("--threads", name, type=int, default=parsing_threads, metavar="N", help=help)


class Location(click.ParamType):
    """A local path or a URL."""

    name = "path"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return as_path(value)


class CommandWithFileLists(click.Command):
    """Lets `--train a b c` take all that a shell pattern expands to."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        lists = {name for option in self.params if option.metavar == "FILE..." for name in option.opts}
        spread: list[str] = []
        current = None
        for argument in args:
            if argument.startswith("-") and argument != "-":
                current = name if (name := argument.partition("=")[0]) in lists else None
            elif current and spread[-1] != current:
                spread.append(current)
            spread.append(argument)
        return super().parse_args(ctx, spread)


def refuse_streams(files: Sequence[str], reason: str) -> None:
    from slotgraph.executor.data.files import streams

    if stream := streams.stream_among(files):
        raise click.UsageError(f"{reason}, so it cannot read {streams.name_of(stream)}; give it files")


def print_json(document: Mapping[str, Any]) -> None:
    from slotgraph.jobs.run.folder import strict_json

    click.echo(json.dumps(strict_json(document)))


def print_metrics(metrics: Mapping[str, float]) -> None:
    for name, value in metrics.items():
        click.echo(f"{name}\t{value:.6f}")


def print_table(rows: Iterable[Sequence[Any]]) -> None:
    """With tabs between the cells."""
    from slotgraph.jobs.scoring.score_text import ESCAPES

    for row in rows:
        click.echo(
            "\t".join(
                f"{cell:.6f}" if isinstance(cell, float) else str(cell).translate(ESCAPES) for cell in row
            )
        )


class _NoPandas(importlib.abc.MetaPathFinder):
    """Makes pandas look as if it were not installed."""

    def find_spec(self, name: str, *rest: Any, **options: Any) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


@contextlib.contextmanager
def first_imports() -> Iterator[None]:
    """JAX's import makes half a million lasting objects, in which the collector would look for garbage."""
    with contextlib.ExitStack() as after:
        if "jax" not in sys.modules and gc.isenabled():
            gc.disable()
            after.callback(gc.enable)
            after.callback(gc.freeze)
        yield


def keep_pandas_out() -> None:
    """Arrow imports pandas, in a quarter of a second, only to ask whether a value is one of its own."""
    import pyarrow

    sys.meta_path.insert(0, finder := _NoPandas())
    pyarrow.array([""])  # it asks once, and again only when it really needs pandas
    sys.meta_path.remove(finder)
