"""Saving in the background. The next step reuses the state's memory, so a copy is taken first."""

import threading
from collections.abc import Callable, Mapping

import numpy as np

from slotgraph.executor.tables.store import ArrayRows, ResidentRows, Rows
from slotgraph.graph.plans.layout import TableGroup


class BackgroundSaver:
    """One save at a time, from buffers that are kept, since touching new memory costs more than copying."""

    def __init__(self) -> None:
        self._buffers: dict[TableGroup | str, np.ndarray] = {}
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None

    @property
    def busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()
        self.raise_failure()

    def start(self, state: Mapping[str, Rows], write: Callable[[dict[str, Rows]], None]) -> None:
        self.wait()
        snapshot = self._snapshot(state)

        def work() -> None:
            try:
                write(snapshot)
            except BaseException as error:
                self._failure = error

        self._thread = threading.Thread(target=work, name="slotgraph-checkpoint")
        self._thread.start()

    def _snapshot(self, state: Mapping[str, Rows]) -> dict[str, Rows]:
        spare, self._buffers = self._buffers, {}

        def copy(key: TableGroup | str, array: object) -> np.ndarray:
            if key not in self._buffers:
                # On a CPU this is a view, which must be gone before the next step, or XLA copies the state.
                source = np.asarray(array)
                self._buffers[key] = spare.pop(key) if key in spare else np.empty_like(source)
                np.copyto(self._buffers[key], source)
            return self._buffers[key]

        snapshot = dict(state)
        for name, rows in state.items():
            if isinstance(rows, ResidentRows):
                group, first, count, column, width = rows.place
                snapshot[name] = ArrayRows(
                    copy(group, rows.store.array)[first : first + count, column : column + width]
                )
            elif isinstance(rows, ArrayRows):
                snapshot[name] = ArrayRows(copy(name, rows.array))
        return snapshot
