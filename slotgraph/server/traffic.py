"""Keeps a few recent requests, and tries a new model on them before it is swapped in."""

import pickle
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from slotgraph.executor.data.rows import plain_name
from slotgraph.graph.errors import DataError, StorageError

if TYPE_CHECKING:  # the first process merges samples, and loads no model
    from slotgraph.executor.serving.version import Version

Kind = Literal["predict", "rank", "retrieve", "similar", "events"]
_REQUESTS, _ROWS, _MOST_BYTES = 64, 32, 256 << 10  # of each kind, of each request, and of what is kept of it
_SECONDS_APART, _RECENT_SECONDS = 0.05, 600.0


class KeptRequest(NamedTuple):
    """Some rows of a request that was answered, with its other arguments."""

    time: float
    kind: Kind
    content: bytes  # pickled by this server's own workers


def _names_in(value: Any, prefix: str = "") -> Iterable[str]:
    if isinstance(value, dict):
        for key, each in value.items():
            yield prefix + key
            yield f"{prefix}{key}_value"  # a map's weights
            yield from _names_in(each, f"{prefix}{key}.")
    elif isinstance(value, list):
        for each in value:
            yield from _names_in(each, prefix)


def lacking(columns: Iterable[str], rows: list[Any]) -> tuple[str, ...]:
    """Returns the columns that none of the rows has."""
    given = set(map(plain_name, set(_names_in(rows))))
    return tuple(name for name in columns if plain_name(name) not in given)


class Traffic:
    """One worker's sample of its latest requests."""

    def __init__(self) -> None:
        self._kept: defaultdict[Kind, deque[KeptRequest]] = defaultdict(lambda: deque(maxlen=_REQUESTS))

    def note(self, kind: Kind, rows: list[Any], **arguments: Any) -> None:
        kept, now = self._kept[kind], time.monotonic()
        if not rows or (len(kept) == _REQUESTS and now - kept[-1].time < _SECONDS_APART):
            return
        if len(content := pickle.dumps((rows[:: -(-len(rows) // _ROWS)], arguments))) <= _MOST_BYTES:
            kept.append(KeptRequest(now, kind, content))

    def kept(self) -> list[KeptRequest]:
        return [request for kept in list(self._kept.values()) for request in list(kept)]


def latest(requests: Sequence[KeptRequest]) -> list[KeptRequest]:
    """Merges several workers' samples. It leaves out requests that are much older than the newest."""
    newest, by_kind = max((each.time for each in requests), default=0), defaultdict(list)
    for request in sorted(requests):
        if request.time > newest - _RECENT_SECONDS:
            by_kind[request.kind].append(request)
    return [request for own in by_kind.values() for request in own[-_REQUESTS:]]


def _answering(version: "Version", kind: Kind) -> Callable[..., object]:
    if kind == "retrieve":
        return lambda rows, query: next(
            version.retriever.retrieve(version.retriever.read(rows), query, rows.__getitem__)
        )
    if kind == "similar":
        return lambda rows, query: version.retriever.search.allowed(query)
    if kind == "rank":
        return lambda rows, context, output: version.ranker.scores(context, rows, output)
    if kind == "events":
        return lambda rows: [each.read_events(rows) for each in version.event_takers]
    return version.model.predict


def _columns(version: "Version", kind: Kind) -> tuple[str, ...]:
    if kind in ("retrieve", "similar"):
        return version.retriever.columns if kind == "retrieve" else ()
    if kind == "events":
        return tuple(name for each in version.event_takers for name in each.event_columns)
    return version.model.needed_columns


def check_fits(new: "Version", old: "Version", requests: Sequence[KeptRequest]) -> None:
    """Raises if the new version would refuse these requests, or lack what the old one got or gave."""
    for kind in dict.fromkeys(each.kind for each in requests):
        asked = [pickle.loads(each.content) for each in requests if each.kind == kind]
        given = [[rows, arguments.get("context")] for rows, arguments in asked]
        try:
            if absent := lacking(
                [name for name in _columns(new, kind) if name not in _columns(old, kind)], given
            ):
                names = ", ".join(map(repr, absent))
                raise StorageError(
                    f"the new model reads {names}, which recent requests to /{kind} don't have"
                )
            for rows, arguments in asked:
                _answering(new, kind)(rows, **arguments)
        except DataError as error:
            cause = str(error).removeprefix("the table, ")
            raise StorageError(f"the new model would refuse recent requests to /{kind}: {cause}") from None
        lost = [
            name for name in old.model.artifact.output_names if name not in new.model.artifact.output_names
        ]
        if lost and kind == "predict":
            raise StorageError(
                f"the new model has no output {lost[0]!r}, which requests to /predict are getting"
            )
