"""The orders that the server's first process sends to its workers."""

import enum
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple


class Copied(NamedTuple):
    """Describes the private copy of a model or a delta."""

    folder: Path
    manifest: dict[str, Any]
    places: dict[str, slice]


class ChainChange(NamedTuple):
    """Describes a model and its deltas."""

    copies: list[Copied]
    extends_served: bool  # the copies are only the deltas that come after the served chain


class SideFile(NamedTuple):
    """A table for --join, as the first process read it."""

    path: Path
    content: bytes


class Load(NamedTuple):
    """Tells a worker to compile a version beside the one that it serves. The copies' descriptors follow.

    The worker answers with `Ready`, or with a StorageError.
    """

    chains: list[ChainChange]  # the model's, and then any ranker's
    joins: dict[str, SideFile]  # by key: those that have changed
    saved_at: float
    requests: Sequence[Any] = ()  # recent ones, which the model must be able to answer


class Ready(NamedTuple):
    """Describes the model that a worker has loaded."""

    columns: tuple[str, ...]
    watermark: float


class Order(enum.Enum):
    """The other orders."""

    SEND_TRAFFIC = enum.auto()  # the only one that gets an answer
    SWAP = enum.auto()  # serve what was loaded
    DROP = enum.auto()  # discard what was loaded, since another worker could not load it
    COUNT_FAILURE = enum.auto()
    LISTEN = enum.auto()
