"""Answers requests in a worker's process. Its arguments are the descriptors of its orders and its socket."""

import contextlib
import gc
import logging
import logging.config
import os
import shutil
import signal
import socket
import sys
import threading
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import uvicorn

from slotgraph.executor import native
from slotgraph.executor.system.accelerators import has_accelerator
from slotgraph.executor.system.compilation_cache import enable_compilation_cache
from slotgraph.server.connections import LimitedProtocol
from slotgraph.server.loading import Loader
from slotgraph.server.routes import Service
from slotgraph.server.settings import LOGGING, ServerOptions

# Longer than load balancers keep an idle connection, so that we never close one as they send on it.
_KEEP_ALIVE_SECONDS = 75
_OBJECTS_BETWEEN_COLLECTIONS = 100_000
_SWITCH_SECONDS = 1e-4  # the longest that a request waits for the GIL while events are added
log = logging.getLogger("slotgraph")


def _follow_then_stop(loader: Loader, orders: Connection, is_orphan: threading.Event) -> None:
    try:
        with contextlib.suppress(EOFError, ConnectionError):
            loader.follow(orders)
        is_orphan.set()
    finally:
        os.kill(os.getpid(), signal.SIGTERM)


def _http_server(service: Service, settings: ServerOptions) -> uvicorn.Server:
    config = uvicorn.Config(
        service.application(),
        http=partial(LimitedProtocol, timeout=settings.timeout),  # type: ignore[arg-type]
        ws="none",
        lifespan="off",
        backlog=socket.SOMAXCONN,
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=settings.drain_seconds,
    )
    return uvicorn.Server(config)


def _work(orders: Connection, listener: socket.socket, settings: ServerOptions, scratch: Path | None) -> None:
    logging.config.dictConfig(LOGGING)
    if not native.core() or has_accelerator():
        enable_compilation_cache()
    # Otherwise each full collection would pause all requests to scan every imported object.
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    if settings.events:
        sys.setswitchinterval(_SWITCH_SECONDS)
    service, is_orphan = Service(settings), threading.Event()
    threading.Thread(target=_follow_then_stop, args=[service.loader, orders, is_orphan], daemon=True).start()
    service.loader.may_listen.wait()
    server = _http_server(service, settings)
    signal.signal(signal.SIGTERM, server.handle_exit)  # until now there was nothing to drain
    host, port = listener.getsockname()[:2]
    log.info(f"serving {settings.name} at http://{f'[{host}]' if ':' in host else host}:{port}")
    server.run([listener])
    if scratch and is_orphan.is_set():
        shutil.rmtree(scratch, ignore_errors=True)


def main() -> None:
    orders, listener = Connection(int(sys.argv[1])), socket.socket(fileno=int(sys.argv[2]))
    _work(orders, listener, *orders.recv())
    os._exit(0)  # an ordinary exit may crash while the loading thread is inside XLA


if __name__ == "__main__":
    main()
