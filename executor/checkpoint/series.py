"""A folder of numbered checkpoints that one job at a time adds to."""

import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from slotgraph.executor.checkpoint.format import CHECKPOINT, Checkpoint
from slotgraph.executor.distributed.process_group import notice
from slotgraph.executor.system.claims import claimed
from slotgraph.executor.system.folders import MANIFEST
from slotgraph.executor.system.locations import is_remote, remove_abandoned, writing
from slotgraph.graph.errors import StorageError

T = TypeVar("T")
_NAME = r"(\d{6,})-step-\d+"


def best_checkpoint_name(checkpoint: Checkpoint) -> str | None:
    return checkpoint.data.get("loop", {}).get("best", {}).get("checkpoint")


class Series:
    """Names, finds, locks and prunes the checkpoints in one folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._damaged: set[Path] = set()

    def _numbered(self, *, finished: bool = True) -> list[tuple[int, Path]]:
        """Lists the finished checkpoints, or else the unfinished ones, newest first.

        In an object store, one without a manifest is unfinished.
        """
        try:
            entries = list(self.folder.iterdir()) if self.folder.is_dir() else []
            found = [(int(match[1]), path) for path in entries if (match := re.fullmatch(_NAME, path.name))]
            whole = [not is_remote(path) or (path / MANIFEST).exists() for _, path in found]
        except OSError as error:
            raise StorageError(f"cannot list the checkpoints in {self.folder}: {error}") from None
        wanted = (each for each, is_whole in zip(found, whole, strict=True) if is_whole == finished)
        return sorted(wanted, key=lambda each: (each[0], each[1].name), reverse=True)

    def next_name(self, steps: int) -> str:
        return f"{max((number for number, _ in self._numbered()), default=0) + 1:06d}-step-{steps}"

    def newest(self, read: Callable[[Checkpoint], T]) -> T | None:
        """Returns `read` of the newest undamaged checkpoint, or None if there are no checkpoints."""
        paths = [path for _, path in self._numbered()]
        for path in paths:
            if path not in self._damaged:
                try:
                    return read(Checkpoint(path))
                except StorageError as error:
                    self._damaged.add(path)
                    notice(f"passing over a checkpoint: {error}")
        if paths:
            raise StorageError(
                f"no checkpoint in {self.folder} is whole; to start afresh, move the folder away"
            )
        return None

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Claims the folder, and removes what killed saves have left in it."""
        with writing(self.folder):
            if (self.folder / MANIFEST).exists():
                raise StorageError(f"{self.folder} is one saved state, not a folder for checkpoints")
        with claimed(self.folder):
            if not is_remote(self.folder):
                remove_abandoned(self.folder)
            for _, unfinished in self._numbered(finished=False):
                with contextlib.suppress(StorageError):
                    CHECKPOINT.remove(unfinished)
            yield

    def prune(self, keep: int) -> None:
        """Deletes all but the newest `keep` checkpoints and those that they name as the best.

        Damaged ones stay, and so do any that hold other files.
        """
        needed: set[str | None] = set()
        numbered = self._numbered()
        for _, path in numbered if len(numbered) > keep else ():
            with contextlib.suppress(StorageError):
                if path in self._damaged:
                    continue
                if keep:
                    needed.add(best_checkpoint_name(Checkpoint(path)))
                    keep -= 1
                elif path.name not in needed:
                    CHECKPOINT.remove(path)


def read_checkpoint(path: Path, read: Callable[[Checkpoint], T]) -> T:
    """Applies `read` to one checkpoint, or to the newest undamaged one in a folder of checkpoints."""
    found = None if (path / MANIFEST).exists() else Series(path).newest(read)
    return read(Checkpoint(path)) if found is None else found
