"""The commands that find items in a retrieval model's catalogue."""

from pathlib import Path
from typing import Any

import click

from slotgraph.cli.column_options import join_options, joined_files, with_options
from slotgraph.cli.common import Location
from slotgraph.cli.running import check_ranker_options, on_files, ranker_options
from slotgraph.executor.system.compilation_cache import enable_compilation_cache

_query_options: Any = with_options(
    click.option(
        "-k",
        default=10,
        show_default=True,
        type=click.IntRange(min=1),
        metavar="N",
        help="Items on each line.",
    ),
    click.option(
        "--where",
        multiple=True,
        metavar="FILTER",
        help="Such as 'price<20', 'brand!=acme' or 'size in S,M'. An item must pass all of them.",
    ),
    click.option("--exclude", multiple=True, metavar="ITEM", help="Leave it out. Repeat it for several."),
    click.option(
        "--among", multiple=True, metavar="ITEM", help="Choose from these alone. Repeat it for several."
    ),
    click.option(
        "--at-most", multiple=True, metavar="COLUMN=N", help="No more items of a line share a value of it."
    ),
)


def _query(flags: dict[str, Any], **more: Any) -> Any:
    """Takes a query's flags out of a command's."""
    from slotgraph.executor.serving.retrieval.query import Query

    limits = {}
    for column, _, count in (each.rpartition("=") for each in flags.pop("at_most")):
        if not (column and count.isdecimal()):
            raise click.UsageError("--at-most takes a column and a number, as in brand=2")
        limits[column] = int(count)
    lists: dict[str, Any] = {name: flags.pop(name) or None for name in ("where", "exclude", "among")}
    return Query.of(flags.pop("k"), at_most=limits, **lists, **more)


def _print_line(name: str, items: list[str]) -> None:
    from slotgraph.jobs.scoring.score_text import ESCAPES

    click.echo("\t".join(each.translate(ESCAPES) for each in (name, *items)).encode())


@click.command()
@on_files
@_query_options
@click.option("--exclude-seen", is_flag=True, help="Leave out the items of a user's own events.")
@ranker_options
def retrieve(
    folder: Path,
    files: tuple[str, ...],
    exclude_seen: bool,
    ranker: Path | None,
    candidates: int | None,
    **flags: Any,
) -> None:
    """Read users' events, and print a line for each user: their id, and then their best items' ids."""
    from slotgraph.jobs.progress import log
    from slotgraph.jobs.scoring.vectors import open_retriever, requests_in

    check_ranker_options(ranker, candidates, files)
    query = _query(flags, candidates=candidates, exclude_seen=exclude_seen)
    enable_compilation_cache()
    retriever = open_retriever(folder, joined_files(flags.pop("join"), flags.pop("join_key")), ranker)
    users, new, short = 0, 0, 0
    for user, items, scores in retriever.retrieve(*requests_in(retriever, files, query, **flags)):
        _print_line(user, items)
        users, new, short = users + 1, new + (scores is None), short + (len(items) < query.k)
    log(
        f"{users:,} users"
        + (f"; nothing is known of {new:,}, who got the most popular items" if new else "")
        + (f"; for {short:,}, fewer than {query.k} items qualify" if short else "")
    )


@click.command()
@click.argument("folder", metavar="DIR/model", type=Location())
@click.argument("items", nargs=-1, required=True, metavar="ITEM...")
@_query_options
@join_options("Use it in place of the table that the model joins by this key.")
def similar(folder: Path, items: tuple[str, ...], **flags: Any) -> None:
    """Print a line for each item: its id, and then its nearest items' ids."""
    from slotgraph.jobs.scoring.vectors import open_retriever

    query = _query(flags)
    enable_compilation_cache()
    retriever = open_retriever(folder, joined_files(flags["join"], flags["join_key"]))
    retriever.search.warn_of_unmatched(query)
    for item, others, _ in retriever.similar(items, query):
        _print_line(item, others)
