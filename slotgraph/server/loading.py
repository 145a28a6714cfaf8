"""Keeps a worker on the model that the server's first process has chosen."""

import contextlib
import gc
import logging
import tempfile
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import Any, NamedTuple

from slotgraph.executor.export.artifact import Artifact, read_artifact
from slotgraph.executor.export.reading import PrivateCopy
from slotgraph.executor.serving.sizes import USUAL_ITEMS, USUAL_SIZES, Compiling
from slotgraph.executor.serving.version import Version, with_joins
from slotgraph.graph.errors import DataError, SlotgraphError, StorageError
from slotgraph.server.events.following import Follower, follower_of
from slotgraph.server.orders import Load, Order, Ready, SideFile
from slotgraph.server.settings import ServerOptions
from slotgraph.server.traffic import Traffic, check_fits

log = logging.getLogger("slotgraph")


class Loaded(NamedTuple):
    """A version that is ready for requests."""

    version: Version
    followers: list[Follower]  # of the events, one for each model that takes them
    saved_at: float
    folders: list[Path]  # that it differs by from the version before
    artifacts: list[Artifact]  # as they are stored, without the tables of --join
    joins: dict[str, SideFile]


def _with_side_files(artifacts: list[Artifact], files: dict[str, SideFile]) -> list[Artifact]:
    if not files:
        return artifacts
    with tempfile.TemporaryDirectory(prefix="slotgraph-") as folder:
        paths = {
            key: Path(folder, f"{at}-table{''.join(files[key].path.suffixes)}")
            for at, key in enumerate(files)
        }
        for key, path in paths.items():
            path.write_bytes(files[key].content)
        try:
            return with_joins(artifacts, paths)
        except DataError as error:
            message = str(error)
            for key, path in paths.items():
                message = message.replace(str(path), str(files[key].path))
            raise DataError(message) from None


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
            first, *others = self.current.followers
            for each in others:
                each.model.read_events(rows)
            answer = first.accept(rows, body)
            for each in others:
                each.catch_up()
            return {"model": self.version.model.artifact.identity, **answer}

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
        copies = [
            [PrivateCopy(each.folder, recv_handle(orders), each.places) for each in chain.copies]
            for chain in order.chains
        ]
        try:
            self._next = self._loaded(order, copies)
        except Exception as error:
            return StorageError(str(error) if isinstance(error, SlotgraphError | OSError) else repr(error))
        version = self._next.version
        return Ready(version.model.columns, min(each.stored_watermark for each in version.event_takers))

    def _loaded(self, order: Load, copies: list[list[PrivateCopy]]) -> Loaded:
        if self._current and not (any(copies) or order.joins):  # the same model was saved again
            return self._current._replace(saved_at=order.saved_at)
        artifacts, joins = [], (self._current.joins if self._current else {}) | order.joins
        for at, chain in enumerate(order.chains):
            artifact = self.current.artifacts[at] if chain.extends_served else None
            for each, copy in zip(chain.copies, copies[at], strict=True):
                artifact = read_artifact(each.folder, each.manifest, copy, artifact)
            assert artifact
            artifacts.append(artifact)
        earlier = self.version if self._current else None
        version = Version(_with_side_files(artifacts, joins), self._compiling, earlier, self._settings.index)
        version.warm()
        if earlier:
            check_fits(version, earlier, order.requests)
        with contextlib.ExitStack() as on_failure:
            models = version.event_takers if self._settings.events else []
            followers = [
                on_failure.enter_context(contextlib.closing(follower_of(each, self._settings)))
                for each in models
            ]
            on_failure.pop_all()
        folders = [chain.copies[-1].folder for chain in order.chains if chain.copies]
        folders += [each.path for each in order.joins.values()]
        return Loaded(version, followers, order.saved_at, folders, artifacts, joins)

    def _swap(self) -> None:
        assert self._next
        with self._accepting:
            for follower in self._next.followers:
                follower.catch_up()
            self._next, self._current = self._current, self._next
        if not self._next or self._next.version is not self.version:
            self._count("loaded")
            sources = " and ".join(map(str, self.current.folders))
            log.info(f"serving the model {self.version.model.artifact.identity[:12]}, from {sources}")

    def _discard_other(self) -> None:
        followers, self._next = self._next.followers if self._next else [], None
        if not (self._current and followers is self._current.followers):
            while followers:
                followers.pop().close()
        gc.collect()  # a version's objects refer to each other, and they hold its tables
