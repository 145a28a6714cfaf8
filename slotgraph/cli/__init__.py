"""The command line. Results go to stdout; progress, logs and errors go to stderr."""

import atexit
import gc
import os

import click

from slotgraph.cli import (
    check_data,
    comparing,
    explaining,
    exporting,
    launching,
    promoting,
    retrieving,
    running,
    serving,
    training,
    tuning,
)
from slotgraph.executor.distributed.environment import WORKERS
from slotgraph.executor.distributed.joining import abandon
from slotgraph.executor.system.credentials import redacted
from slotgraph.graph.errors import SlotgraphError

_OBJECTS_BETWEEN_COLLECTIONS = 100_000
_FOR_WORKERS = ("train", "eval", "predict", "launch")


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="slotgraph")
@click.pass_context
def slotgraph(context: click.Context) -> None:
    """Train, inspect and run CTR and text-matching models. Start with `slotgraph demo`."""
    from slotgraph.cli.display import displaying

    if os.environ.get(WORKERS, "1") != "1" and context.invoked_subcommand not in _FOR_WORKERS:
        raise click.UsageError(f"{context.invoked_subcommand} runs in one process, so run it without launch")
    context.with_resource(displaying())


for command in (
    training.demo,
    training.train,
    tuning.tune,
    comparing.compare,
    promoting.promote,
    training.inspect,
    training.bench,
    running.evaluate,
    running.predict,
    explaining.explain,
    retrieving.retrieve,
    retrieving.similar,
    serving.serve,
    exporting.export,
    check_data.check_data,
    launching.launch,
):
    slotgraph.add_command(command)


def main() -> None:
    # Imports and tracing make a million lasting objects, which the collector would search again and again.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    # Otherwise NumPy's idle BLAS threads spin for a tenth of a second after each product.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "12")
    try:
        slotgraph(prog_name="slotgraph")
    except (SlotgraphError, OSError) as error:
        # Here the line that declared an op is a bundled model's, which is no help to the user.
        message = redacted(str(error).partition("\n  at ")[0])
        click.echo(f"Error: {message}", err=True)
        abandon(1)
