"""Keeps a worker on the model that the server's first process has chosen."""

import gc
import logging
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import Any, NamedTuple

from slotgraph.executor.export.artifact import read_artifact
from slotgraph.executor.export.reading import PrivateCopy
from slotgraph.executor.serving.sizes import USUAL_ITEMS, USUAL_SIZES, Compiling
from slotgraph.executor.serving.version import Version
from slotgraph.graph.errors import SlotgraphError, StorageError
from slotgraph.server.events.following import Follower, follower_of
from slotgraph.server.orders import Load, Order, Ready
from slotgraph.server.settings import ServerOptions
from slotgraph.server.traffic import Traffic, check_fits

log = logging.getLogger("slotgraph")


class Loaded(NamedTuple):
    """A version that is ready for requests."""

    version: Version
    follower: Follower | None  # of the events
    saved_at: float
    folder: Path  # of its last delta, or of the model


class Loader:
    """Holds the current version. Another is checked, compiled and caught up, and then swapped in at once."""

    def __init__(self, settings: ServerOptions, count: Callable[[str], None]) -> None:
        """`count` is called with "loaded" or "failed" for each load."""
        self._settings, self._count = settings, count
        self._compiling = Compiling.of(
            USUAL_SIZES, USUAL_ITEMS, only_ahead=True, most_items=settings.max_items
        )
        self._current: Loaded | None = None
        self._next: Loaded | None = None
        self._accepting = threading.Lock()  # no event is acknowledged during a swap
        self.traffic, self.may_listen = Traffic(), threading.Event()

    @property
    def current(self) -> Loaded:
        assert self._current
        return self._current

    @property
    def version(self) -> Version:
        return self.current.version

    def accept(self, rows: list[Any], body: bytes) -> dict[str, Any]:
        """Stores a request's events, and returns its answer."""
        with self._accepting:
            assert self.current.follower
            return {"model": self.version.model.artifact.identity, **self.current.follower.accept(rows, body)}

    def follow(self, orders: Connection) -> None:
        """Carries out orders until the connection closes, which raises EOFError or ConnectionError."""
        while True:
            match order := orders.recv():
                case Load():
                    orders.send(self._answer(order, orders))
                case Order.SEND_TRAFFIC:
                    orders.send(self.traffic.kept())
                case Order.SWAP | Order.DROP:
                    if order is Order.SWAP:
                        self._swap()
                    self._discard_other()
                case Order.COUNT_FAILURE:
                    self._count("failed")
                case Order.LISTEN:
                    self.may_listen.set()

    def _answer(self, order: Load, orders: Connection) -> Ready | StorageError:
        copies = [PrivateCopy(each.folder, recv_handle(orders), each.places) for each in order.copies]
        try:
            self._next = self._loaded(order, copies)
        except Exception as error:
            return StorageError(str(error) if isinstance(error, SlotgraphError | OSError) else repr(error))
        return Ready(self._next.version.model.columns, self._next.version.model.stored_watermark)

    def _loaded(self, order: Load, copies: list[PrivateCopy]) -> Loaded:
        if self._current and not copies:  # the same model was saved again
            return self._current._replace(saved_at=order.saved_at)
        artifact = self.version.model.artifact if order.extends_served else None
        for each, copy in zip(order.copies, copies, strict=True):
            artifact = read_artifact(each.folder, each.manifest, copy, artifact)
        assert artifact
        version = Version(artifact, self._compiling, self.version if self._current else None)
        version.warm()
        if self._current:
            check_fits(version, self.version, order.requests)
        follower = follower_of(version.model, self._settings) if self._settings.events else None
        return Loaded(version, follower, order.saved_at, order.copies[-1].folder)

    def _swap(self) -> None:
        assert self._next
        with self._accepting:
            if self._next.follower:
                self._next.follower.catch_up()
            self._next, self._current = self._current, self._next
        if not self._next or self._next.version is not self.version:
            self._count("loaded")
            log.info(
                f"serving the model {self.version.model.artifact.identity[:12]}, from {self.current.folder}"
            )

    def _discard_other(self) -> None:
        follower, self._next = self._next and self._next.follower, None
        if follower and not (self._current and follower is self._current.follower):
            follower.close()
        del follower
        gc.collect()  # a version's objects refer to each other, and they hold its tables
