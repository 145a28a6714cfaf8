"""The flags that say what the data's columns are, which several commands share."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., None])


def with_options(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    return lambda command: functools.reduce(
        lambda decorated, option: option(decorated), options[::-1], command
    )


def join_options(help: str) -> Callable[[Command], Command]:
    return with_options(
        click.option("--join", multiple=True, metavar="FILE", help=help),
        click.option(
            "--join-key",
            multiple=True,
            metavar="COLUMN",
            help="The key of each --join, in their order. "
            "shop,item=sku@since has two columns, the file's name for one, and its column of times.",
        ),
    )


def joined_files(files: Sequence[str], keys: Sequence[str]) -> dict[str, str]:
    """By their keys."""
    if len(files) != len(keys) or len(set(keys)) < len(keys):
        raise click.UsageError("give each --join FILE a --join-key COLUMN of its own")
    return dict(zip(keys, files, strict=True))


def with_joins(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The flags as a job's keys."""
    from slotgraph.executor.data.features.log_spec import Join

    joins = [
        {"file": file, **Join.parsed(key)}
        for key, file in joined_files(flags["join"], flags["join_key"]).items()
    ]
    return {key: value for key, value in flags.items() if key != "join_key"} | {"join": joins or None}


def _repeated(flag: str, metavar: str, help: str) -> Callable[[Command], Command]:
    return click.option(flag, multiple=True, metavar=metavar, help=f"{help} Repeat it for several.")


column_options: Any = with_options(
    _repeated("--label", "COLUMN", "The column to predict."),
    _repeated("--positive", "VALUE", "A label that means 1, or a threshold such as '>=4'."),
    click.option("--id", metavar="COLUMN", help="The examples' ids, which predict prints."),
    click.option("--weight", metavar="COLUMN", help="Sample weights."),
    click.option("--group", metavar="COLUMN", help="The query or user that examples are ranked within."),
    click.option(
        "--user", metavar="COLUMN", help="With --item and --time, each row gets its user's earlier items."
    ),
    click.option("--item", metavar="COLUMN", help="What each of a user's events is about."),
    _repeated("--categorical", "COLUMN", "Read it as ids."),
    _repeated("--numeric", "COLUMN", "Read it as amounts."),
    _repeated("--ignore", "COLUMN", "Leave it out."),
    _repeated("--missing", "VALUE", "It stands for a missing value, as NA does."),
    click.option(
        "--time", metavar="COLUMN", help="When each example happened. It gives the hour and the weekday."
    ),
    click.option(
        "--time-format", metavar="FORMAT", help="Such as YYMMDDHH. ISO 8601 and Unix time need none."
    ),
    join_options("A table with a row for each key, such as users or items. It is stored with the model."),
)

validation_options: Any = with_options(
    click.option(
        "--valid",
        multiple=True,
        metavar="FILE...",
        help="Validate on these, stop early and keep the best epoch.",
    ),
    click.option(
        "--valid-fraction", type=float, metavar="F", help="Validate on this share of the last training rows."
    ),
    click.option("--valid-after", metavar="TIME", help="Validate on the rows whose --time is this or later."),
)
