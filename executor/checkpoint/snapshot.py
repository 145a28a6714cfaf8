"""Saves checkpoints in the background. The next step reuses the state's memory, so a copy is taken first."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from slotgraph.executor.tables.rows import ArrayRows, Rows
from slotgraph.executor.tables.stage_rows import StageRows
from slotgraph.executor.tables.store import ResidentRows


class BackgroundSaver:
    """Runs one save at a time on a thread.

    It reuses its buffers, since touching new memory costs more than copying.
    """

    def __init__(self) -> None:
        self._buffers: dict[object, np.ndarray] = {}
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
        """Copies the state, and writes the copy on a thread.

        If a table is larger than its device, the state is instead written in place, which blocks.
        """
        self.wait()
        if not all(rows.store.can_freeze for rows in state.values() if isinstance(rows, ResidentRows)):
            write(dict(state))
            return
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

        def copy(key: object, array: object) -> np.ndarray:
            # On a CPU this is a view, which must be gone before the next step, or XLA copies the state.
            source, buffer = np.asarray(array), spare.pop(key, None)
            if buffer is None or buffer.size < source.size:  # a table that has grown will grow further
                buffer = np.empty(source.size if buffer is None else source.size * 3 // 2, source.dtype)
            self._buffers[key], own = buffer, buffer[: source.size].reshape(source.shape)
            np.copyto(own, source)
            return own

        snapshot, frozen = dict(state), {}
        for name, rows in state.items():
            if isinstance(rows, ResidentRows):
                if rows.store not in frozen:
                    frozen[rows.store] = rows.store.frozen(copy)
                snapshot[name] = replace(rows, store=frozen[rows.store])
            elif isinstance(rows, ArrayRows):
                snapshot[name] = ArrayRows(copy(name, rows.array))
            elif isinstance(rows, StageRows) and rows.mesh.is_here:
                snapshot[name] = rows.frozen(copy(name, rows.array))
        return snapshot
