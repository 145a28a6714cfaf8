"""A record of when each device worked on what, in the Trace Event format that Perfetto opens."""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from typing import Any

from slotgraph.executor.system.locations import as_path, is_remote, write_file
from slotgraph.graph.errors import StorageError

_MOST_EVENTS = 200_000


class Timeline:
    """A pipeline's trace events, with a track for each device."""

    def __init__(self) -> None:
        self._events: list[dict[str, Any]] = []
        self._tracks: dict[int | str, int] = {}
        self._start = time.perf_counter()

    def name_tracks(self, devices: list[int | str]) -> None:
        for device in devices:
            if device in self._tracks:
                continue
            self._tracks[device] = len(self._tracks) + 1
            name = {"name": f"device {device}"}
            self._events.append(
                {"name": "thread_name", "ph": "M", "pid": 1, "tid": self._tracks[device], "args": name}
            )

    def _add(self, began: float, **event: Any) -> None:
        if len(self._events) < _MOST_EVENTS:
            self._events.append({"pid": 1, "ts": 1e6 * (began - self._start), **event})

    def span(self, device: int | str, name: str, began: float, **arguments: Any) -> None:
        """Records a piece of work that ends now."""
        lasted = 1e6 * (time.perf_counter() - began)
        self._add(began, name=name, ph="X", dur=lasted, tid=self._tracks[device], args=arguments)

    def counter(self, name: str, **values: int) -> None:
        self._add(time.perf_counter(), name=name, ph="C", args=values)

    def document(self) -> dict[str, Any]:
        return {"traceEvents": self._events, "displayTimeUnit": "ms"}


@contextlib.contextmanager
def recording(location: str | os.PathLike[str]) -> Iterator[Timeline]:
    """Yields a timeline, and writes it when the block ends, even after an error.

    The file is also written at the start, so that a bad path fails before any training.
    """
    timeline, path = Timeline(), as_path(location)
    if not (is_remote(path) or path.parent.is_dir()):
        raise StorageError(f"cannot write the trace {path}: there is no folder {path.parent}")
    write_file(path, json.dumps(timeline.document()).encode())
    try:
        yield timeline
    finally:
        write_file(path, json.dumps(timeline.document()).encode())
