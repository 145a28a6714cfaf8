"""`slotgraph serve`: a model behind HTTP."""

import os
from importlib.util import find_spec
from typing import Any

import click
from click.core import ParameterSource

from slotgraph.cli.column_options import join_options, joined_files
from slotgraph.cli.common import Location
from slotgraph.executor.system.locations import as_path
from slotgraph.server.settings import TOKEN_VARIABLE, ServerOptions, token

_EXTRA = ("httptools", "msgspec", "orjson", "prometheus_client", "starlette", "uvicorn")
_COUNT, _SECONDS = click.IntRange(min=1), click.FloatRange(0, 86_400, min_open=True)


@click.command(context_settings={"show_default": True})
@click.argument("folder", metavar="DIR", type=Location())
@click.option("--name", default="model", metavar="NAME", help="What the routes under /v2/models call it.")
@click.option("--host", default="127.0.0.1", metavar="ADDRESS", help="Where it listens.")
@click.option(
    "--port", default=8000, type=click.IntRange(0, 65535), metavar="N", help="0 takes any free one."
)
@click.option("--no-token", is_flag=True, help="Let other machines in without SLOTGRAPH_TOKEN.")
@click.option("--workers", default=1, type=_COUNT, metavar="N", help="Processes, which share the tables.")
@click.option("--watch", is_flag=True, help="Pick up new deltas and whole new models.")
@click.option("--poll", default=1.0, type=_SECONDS, metavar="SECONDS", help="How often --watch looks.")
@click.option(
    "--context",
    "contexts",
    multiple=True,
    metavar="COLUMN,...",
    help="Columns that /rank's contexts have. The server doesn't start unless the model reads them.",
)
@click.option(
    "--events",
    metavar="DIR|kafka://HOST:PORT/TOPIC",
    help="Keep counters and histories fresh with events, which are kept in this local folder or this topic.",
)
@click.option(
    "--ranker", metavar="DIR", type=Location(), help="A click model that orders the candidates of /retrieve."
)
@join_options("Use it in place of the table that a model joins by this key. --watch picks up its changes.")
@click.option(
    "--index/--no-index",
    default=None,
    show_default="from a million items",
    help="Search items through an approximate index.",
)
@click.option("--max-body", default=8 << 20, type=_COUNT, metavar="BYTES", help="Of a request.")
@click.option("--max-rows", default=10_000, type=_COUNT, metavar="N", help="Rows or candidates in a request.")
@click.option(
    "--max-items",
    default=5_000_000,
    type=_COUNT,
    metavar="N",
    help="In all of a request's lists, texts and crosses. A context counts for each candidate.",
)
@click.option(
    "--max-queue", default=1024, type=_COUNT, metavar="N", help="Requests that may wait for a worker."
)
@click.option(
    "--timeout",
    default=10.0,
    type=_SECONDS,
    metavar="SECONDS",
    help="For a request's headers to arrive, and for its body.",
)
@click.pass_context
def serve(command: click.Context, contexts: tuple[str, ...], **given: Any) -> None:
    """Answer requests over HTTP with a run's model.

    If SLOTGRAPH_TOKEN is set, they need it as a bearer token. A --host that is not loopback needs that
    token, or --no-token.
    """
    for module in (module for module in _EXTRA if not find_spec(module)):
        raise click.ClickException(f"serve needs {module}: pip install 'slotgraph[serve]'")
    from slotgraph.server import running

    joins = {
        key: as_path(file) for key, file in joined_files(given.pop("join"), given.pop("join_key")).items()
    }
    settings = ServerOptions(
        contexts=tuple(tuple(each.split(",")) for each in contexts), joins=joins, **given
    )
    if not settings.watch and command.get_parameter_source("poll") is not ParameterSource.DEFAULT:
        raise click.UsageError("--poll has no effect without --watch")
    if settings.events is not None and not (settings.journal or settings.events.startswith("kafka://")):
        raise click.UsageError("--events takes a folder on a local disk, or kafka://HOST:PORT/TOPIC")
    if not settings.name or "/" in settings.name:
        raise click.UsageError("--name is a part of a path, so it is not empty and has no slash")
    if TOKEN_VARIABLE in os.environ and not token():
        raise click.UsageError(
            f"{TOKEN_VARIABLE} is empty; give it a token, or unset it to serve without one"
        )
    if settings.no_token and token():
        raise click.UsageError(f"--no-token contradicts {TOKEN_VARIABLE}; leave out one of them")
    running.serve(settings)
