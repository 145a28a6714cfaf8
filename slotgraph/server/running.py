"""Runs the server's first process, which binds the port, chooses the model and supervises the workers."""

import contextlib
import ipaddress
import logging
import logging.config
import resource
import signal
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

from slotgraph.executor.data.rows import find_name
from slotgraph.executor.export.promotions import promoted_folder
from slotgraph.executor.system.locations import scratch_for
from slotgraph.graph.errors import DataError, SlotgraphError, StorageError, suggestion
from slotgraph.server.choosing import Chooser, Link, SideFiles
from slotgraph.server.events.journal import Journal
from slotgraph.server.orders import Order
from slotgraph.server.settings import LOGGING, TOKEN_VARIABLE, ServerOptions, token
from slotgraph.server.workers import Workers

log = logging.getLogger("slotgraph")


def is_loopback(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


def check_exposure(address: str, *, no_token: bool) -> None:
    """Refuses an address that other machines can reach, unless there is a token or the user waived it."""
    if not (is_loopback(address) or token() or no_token):
        raise SlotgraphError(
            f"anyone who can reach {address} could query the model, and so learn of its users' histories. "
            f"Set {TOKEN_VARIABLE} to a secret that clients send as a bearer token, "
            "or pass --no-token if something else guards the port"
        )


def _bound(settings: ServerOptions) -> socket.socket:
    """Returns the server's socket, which refuses connections until the workers are ready."""
    host, port = settings.host, settings.port
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        check_exposure(str(address[0]), no_token=settings.no_token)
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    return listener


@contextlib.contextmanager
def _metrics_scratch() -> Iterator[Path]:
    """Yields a folder that the next server deletes, if this one and its workers are all killed at once."""
    with scratch_for(Path(tempfile.gettempdir(), "slotgraph-serve")) as scratch:
        (scratch / "metrics").mkdir(0o700)
        yield scratch


def _check_contexts(settings: ServerOptions, columns: tuple[str, ...]) -> None:
    for context in settings.contexts:
        for name in context:
            if not find_name(name, columns):
                raise DataError(f"--context: the model reads no column {name!r}{suggestion(name, columns)}")


def _drop_old_events(journal: Journal, settings: ServerOptions, watermark: float) -> list[str]:
    """Keeps only the events that the served model needs, or one that `promote --undo` could bring back."""
    try:
        promoted = filter(None, map(promoted_folder, filter(None, [settings.folder, settings.ranker])))
        marks = [each.watermark for _, shelf in promoted for each in shelf.kept if each.watermark is not None]
        journal.drop_before(min([watermark, *marks]))
    except (StorageError, OSError) as error:
        return [str(error)]
    return []


def _supervise(
    settings: ServerOptions, listener: socket.socket, workers: Workers, journal: Journal | None
) -> None:
    def swap_ranker(chain: list[Link]) -> None:
        if chooser.chain:  # the first one is loaded together with the model
            workers.swap(chooser.chain, chain, tables.files)

    def ranker_chain() -> list[Link]:
        return rankers[0].chain if rankers else []

    tables: SideFiles = SideFiles(
        settings.joins, lambda files: workers.swap(chooser.chain, ranker_chain(), files)
    )
    chooser: Chooser = Chooser(
        settings.folder, lambda chain: workers.swap(chain, ranker_chain(), tables.files)
    )
    rankers = [Chooser(settings.ranker, swap_ranker)] if settings.ranker else []
    problems = [problem for each in (*rankers, chooser) for problem in each.start(with_deltas=settings.watch)]
    _check_contexts(settings, workers.served.columns)
    listener.listen(socket.SOMAXCONN)
    workers.tell(Order.LISTEN)
    reported: list[str] = []
    dropped_for = None
    while True:
        if journal and dropped_for is not workers.served:
            problems += _drop_old_events(journal, settings, workers.served.watermark)
            dropped_for = workers.served
        for problem in set(problems).difference(reported):
            workers.tell(Order.COUNT_FAILURE)
            digest = chooser.chain[-1].stored.manifest["identity"]
            log.warning(f"warning: {problem}; the model {digest[:12]} goes on serving")
        reported = problems
        workers.keep_alive(settings.poll if settings.watch else None)
        if settings.watch:
            problems = [
                problem for each in (chooser, *rankers) for problem in each.refresh()
            ] + tables.refresh()


def serve(settings: ServerOptions) -> None:
    """Serves until SIGTERM or Ctrl-C."""
    with (
        _bound(settings) as listener,
        _metrics_scratch() if settings.workers > 1 else contextlib.nullcontext() as scratch,
        contextlib.suppress(KeyboardInterrupt),
    ):
        logging.config.dictConfig(LOGGING)
        # Each delta's copy is an open file, like each connection.
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, signal.default_int_handler)
        journal = Journal(settings.journal) if settings.journal else None
        workers = Workers(settings, listener, scratch)
        try:
            _supervise(settings, listener, workers, journal)
        finally:
            workers.drain()
