"""Scores as `predict` prints them."""

from collections.abc import Callable, Iterable

import numpy as np

from slotgraph.executor import native
from slotgraph.executor.distributed.process_group import ProcessGroup

# An id stays on its own line and in its own column, whatever it holds.
ESCAPES = str.maketrans({"\t": "\\t", "\n": "\\n", "\r": "\\r"})
_BATCHES_AT_ONCE = 32


def score_lines(outputs: Iterable[np.ndarray], ids: np.ndarray | None) -> bytes:
    """A line for each example: its id if it has one, and its scores, with tabs between them."""
    scores, core = np.hstack(list(outputs)), native.core()
    if core and scores.dtype == np.float32:
        text = core.print_scores(scores)
    else:
        text = "".join("\t".join(row) + "\n" for row in scores.astype(str).tolist()).encode()
    return with_ids(text, ids)


def with_ids(text: bytes, ids: np.ndarray | None) -> bytes:
    """Puts each id, if there are any, before its line."""
    if ids is None:
        return text
    names = ids.tolist()
    if not "".join(names).isprintable():
        names = [name.translate(ESCAPES) for name in names]
    return "".join(map("{}\t{}\n".format, names, text.decode().split("\n"))).encode()


class LinesInOrder:
    """Takes each worker's lines for each batch. The first worker writes them all, in the data's order."""

    def __init__(self, workers: ProcessGroup, write: Callable[[bytes], object]) -> None:
        self._workers, self._write, self._held = workers, write, list[bytes]()

    def add(self, lines: bytes) -> None:
        self._held.append(lines)
        if self._workers.count == 1 or len(self._held) == _BATCHES_AT_ONCE:
            self.flush()

    def flush(self) -> None:
        own = {f"{at}": np.frombuffer(lines, np.uint8) for at, lines in enumerate(self._held)}
        everyones = self._workers.exchange("printing scores", [own, *[{}] * (self._workers.count - 1)])
        if self._workers.index == 0 and own:
            self._write(b"".join(each[at].data for at in own for each in everyones))
        self._held = []
