"""Keeps a worker on the model that the server's first process has chosen."""

import gc
import logging
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import NamedTuple

from slotgraph.executor.export.artifact import read_artifact
from slotgraph.executor.export.reading import PrivateCopy
from slotgraph.executor.serving.sizes import USUAL_ITEMS, USUAL_SIZES, Compiling
from slotgraph.executor.serving.version import Version
from slotgraph.graph.errors import SlotgraphError, StorageError
from slotgraph.server.orders import Load, Order
from slotgraph.server.settings import ServerOptions

log = logging.getLogger("slotgraph")


class _Loaded(NamedTuple):
    """A version that is ready for requests."""

    version: Version
    saved_at: float
    folder: Path  # of its last delta, or of the model


class Loader:
    """Holds the current version. Another is checked and compiled whole, and then swapped in at once."""

    def __init__(self, settings: ServerOptions, count: Callable[[str], None]) -> None:
        """`count` is called with "loaded" or "failed" for each load."""
        self._count = count
        self._compiling = Compiling.of(
            USUAL_SIZES, USUAL_ITEMS, only_ahead=True, most_items=settings.max_items
        )
        self._current: _Loaded | None = None
        self._next: _Loaded | None = None
        self.may_listen = threading.Event()

    @property
    def version(self) -> Version:
        assert self._current
        return self._current.version

    def serving(self) -> tuple[str, float]:
        """Returns the model's digest, and when it was saved."""
        current = self._current
        assert current
        return current.version.model.artifact.identity, current.saved_at

    def follow(self, orders: Connection) -> None:
        """Carries out orders until the connection closes, which raises EOFError or ConnectionError."""
        while True:
            match order := orders.recv():
                case Load():
                    orders.send(self._answer(order, orders))
                case Order.SWAP | Order.DROP:
                    if order is Order.SWAP:
                        self._swap()
                    self._next = None
                    gc.collect()  # a version's objects refer to each other, and they hold its tables
                case Order.COUNT_FAILURE:
                    self._count("failed")
                case Order.LISTEN:
                    self.may_listen.set()

    def _answer(self, order: Load, orders: Connection) -> tuple[str, ...] | StorageError:
        copies = [PrivateCopy(each.folder, recv_handle(orders), each.places) for each in order.copies]
        try:
            self._next = self._loaded(order, copies)
        except Exception as error:
            return StorageError(str(error) if isinstance(error, SlotgraphError | OSError) else repr(error))
        return self._next.version.model.columns

    def _loaded(self, order: Load, copies: list[PrivateCopy]) -> _Loaded:
        if self._current and not copies:  # the same model was saved again
            return self._current._replace(saved_at=order.saved_at)
        artifact = self.version.model.artifact if order.extends_served else None
        for each, copy in zip(order.copies, copies, strict=True):
            artifact = read_artifact(each.folder, each.manifest, copy, artifact)
        assert artifact
        version = Version(artifact, self._compiling, self.version if self._current else None)
        version.warm()
        return _Loaded(version, order.saved_at, order.copies[-1].folder)

    def _swap(self) -> None:
        assert self._next
        earlier, self._current = self._current, self._next
        if not earlier or earlier.version is not self.version:
            self._count("loaded")
            log.info(f"serving the model {self.serving()[0][:12]}, from {self._current.folder}")
