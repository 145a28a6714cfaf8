"""The server's options and its fixed limits."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

TOKEN_VARIABLE = "SLOTGRAPH_TOKEN"
METRICS_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"  # the folder through which workers' metrics are added up
MOST_HEADER_BYTES = 64 << 10
MOST_NESTING = 5  # of lists and objects in one value
MOST_OTHER_NAMES, MOST_NAME_CHARACTERS = 2000, 1 << 16  # in a request, beside those of the model's columns
MOST_COMPARISONS = 10**9  # of users with items, in a request to retrieve
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "handlers": {"stderr": {"class": "logging.StreamHandler"}},
    "loggers": {
        name: {"handlers": ["stderr"], "level": level, "propagate": False}
        for name, level in (("slotgraph", "INFO"), ("uvicorn", "ERROR"))
    },
}


def token() -> bytes:
    """Returns the bearer token that requests need, which is empty if they need none."""
    return os.environb.get(TOKEN_VARIABLE.encode(), b"").strip()


@dataclass(frozen=True)
class ServerOptions:
    """The command's arguments."""

    folder: Path
    name: str
    host: str
    port: int
    no_token: bool
    workers: int
    watch: bool
    poll: float
    contexts: tuple[tuple[str, ...], ...]
    events: str | None
    ranker: Path | None
    joins: dict[str, Path]
    index: bool | None
    max_body: int
    max_rows: int
    max_items: int
    max_queue: int
    timeout: float

    @property
    def journal(self) -> Path | None:
        """The folder that keeps the events, unless a topic does."""
        return Path(self.events) if self.events and "://" not in self.events else None

    @property
    def drain_seconds(self) -> int:
        return math.ceil(2 * self.timeout)


class Refusal(Exception):
    """A request that is answered with an error."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
