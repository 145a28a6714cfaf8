"""Starts the server's workers, keeps them all on one model, replaces the dead, and drains them."""

import contextlib
import logging
import math
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from multiprocessing.connection import wait
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any, NamedTuple

from slotgraph.graph.errors import StorageError
from slotgraph.server.choosing import Link, begins_with
from slotgraph.server.orders import ChainChange, Copied, Load, Order, Ready, SideFile
from slotgraph.server.settings import METRICS_VARIABLE, ServerOptions
from slotgraph.server.traffic import latest

_SECONDS_BETWEEN_RESTARTS = 1
_SECONDS_TO_EXIT = 5  # once the drain is over
log = logging.getLogger("slotgraph")


class _Worker:
    """A worker's process, and the connection that carries its orders. Orders to a dead one are dropped."""

    def __init__(self, settings: ServerOptions, listener: socket.socket, scratch: Path | None) -> None:
        self.orders, theirs = multiprocessing.Pipe()
        descriptors = (theirs.fileno(), listener.fileno())
        variables = {"PYTHONPATH": os.pathsep.join(sys.path)}
        if scratch:
            variables[METRICS_VARIABLE] = str(scratch / "metrics")
        # Ctrl-C reaches the whole process group, and only this process should answer it.
        interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "slotgraph.server.worker", *map(str, descriptors)],
                pass_fds=descriptors,
                env=os.environ | variables,
            )
        finally:
            signal.signal(signal.SIGINT, interrupt)
            theirs.close()
        self.tell((settings, scratch))

    def tell(self, order: object, descriptors: Sequence[int] = ()) -> None:
        with contextlib.suppress(ConnectionError):
            self.orders.send(order)
            for descriptor in descriptors:
                send_handle(self.orders, descriptor, self.process.pid)

    def answer(self) -> Any:
        """Returns what it sends, or an error if it has ended."""
        try:
            return self.orders.recv()
        except (EOFError, ConnectionError):
            return ChildProcessError(f"a worker ended with status {self.process.wait()} while it was loading")

    def end(self) -> None:
        self.process.kill()
        self.process.wait()
        self.orders.close()


def _recent_requests(workers: Sequence[_Worker]) -> list[Any]:
    for worker in workers:
        worker.tell(Order.SEND_TRAFFIC)
    answers = [worker.answer() for worker in workers]
    return latest([request for own in answers if not isinstance(own, Exception) for request in own])


class _Served(NamedTuple):
    """All that the workers serve."""

    chains: Sequence[Sequence[Link]] = ()  # the model's, and then any ranker's
    joins: Mapping[str, SideFile] = {}


def _swap(workers: Sequence[_Worker], served: _Served, wanted: _Served) -> Ready:
    """Moves all the workers from one version to another, or none of them."""
    changes, links = [], list[Link]()
    for before, chain in zip_longest(served.chains, wanted.chains, fillvalue=()):
        extends = bool(before) and begins_with(chain, before)
        links += (new := chain[len(before) :] if extends else chain)
        changes.append(
            ChainChange(
                [Copied(stored.folder, stored.manifest, copy.places) for stored, copy in new], extends
            )
        )
    joins = {key: file for key, file in wanted.joins.items() if file != served.joins.get(key)}
    requests = _recent_requests(workers) if served.chains else []
    for worker in workers:
        order = Load(
            changes, joins, wanted.chains[0][-1].stored.saved_at, requests if worker is workers[0] else ()
        )
        worker.tell(order, [link.copy.descriptor for link in links])
    answers = [worker.answer() for worker in workers]
    errors = [answer for answer in answers if isinstance(answer, Exception)]
    for worker in workers:
        worker.tell(Order.DROP if errors else Order.SWAP)
    if errors:
        raise errors[0]
    return answers[0]


class Workers:
    """All of a server's workers. `scratch` is the folder through which several add up their metrics."""

    def __init__(self, settings: ServerOptions, listener: socket.socket, scratch: Path | None) -> None:
        self._settings, self._listener, self._scratch = settings, listener, scratch
        self._workers = [_Worker(settings, listener, scratch) for _ in range(settings.workers)]
        self._served = _Served()
        self.served = Ready((), -math.inf)

    def swap(self, chain: Sequence[Link], ranker: Sequence[Link], joins: Mapping[str, SideFile]) -> None:
        wanted = _Served([chain, ranker] if ranker else [chain], joins)
        self.served = _swap(self._workers, self._served, wanted)
        self._served = wanted

    def tell(self, order: Order) -> None:
        for worker in self._workers:
            worker.tell(order)

    def keep_alive(self, seconds: float | None) -> None:
        """Waits for `seconds` or until a worker dies, and restarts dead workers on the served chain."""
        # A worker sends only when asked, so a connection that is readable now has closed.
        closed = wait([worker.orders for worker in self._workers], seconds)
        for place, dead in enumerate(self._workers):
            if dead.orders not in closed:
                continue
            log.warning(f"warning: a worker ended with status {dead.process.wait()}; starting another")
            dead.end()
            new = self._workers[place] = _Worker(self._settings, self._listener, self._scratch)
            try:
                _swap([new], _Served(), self._served)
                new.tell(Order.LISTEN)
            except (StorageError, ChildProcessError) as error:
                log.warning(f"warning: {error}")
                new.process.kill()
                time.sleep(_SECONDS_BETWEEN_RESTARTS)

    def drain(self) -> None:
        """Closes the port, and lets the workers answer the requests that they have."""
        self._listener.close()  # the port takes connections for as long as any process holds it
        deadline = time.monotonic() + self._settings.drain_seconds + _SECONDS_TO_EXIT
        try:
            for worker in self._workers:
                worker.process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                for worker in self._workers:
                    worker.process.wait(deadline - time.monotonic())
        finally:
            for worker in self._workers:
                worker.end()
