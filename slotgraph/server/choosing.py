"""Decides which model, deltas and side tables are served. Nothing else in the server reads those files."""

import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from slotgraph.executor.export.chains import SeenManifest, stored_chain
from slotgraph.executor.export.reading import PrivateCopy
from slotgraph.graph.errors import SlotgraphError, StorageError
from slotgraph.server.orders import SideFile

_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 2.0, 300.0


class Link(NamedTuple):
    """A model or a delta of a served chain, with the private copy that it is served from."""

    stored: SeenManifest
    copy: PrivateCopy


def begins_with(chain: Sequence[Link], start: Sequence[Link]) -> bool:
    return [link.stored.key for link in chain[: len(start)]] == [link.stored.key for link in start]


class _Failure(NamedTuple):
    """A failed attempt. The next comes when the files change, or after a wait that doubles each time."""

    state: list[Any]
    problems: list[str]
    wait: float
    at: float


class Chooser:
    """Holds the model and deltas that are served, and switches to the folder's once those can be served."""

    def __init__(self, folder: Path, swap: Callable[[list[Link]], None]) -> None:
        """`swap` makes all the workers serve a chain. If it raises, none of them does."""
        self._folder, self._swap = folder, swap
        self._failure: _Failure | None = None
        self.chain: list[Link] = []

    def start(self, *, with_deltas: bool) -> list[str]:
        """Chooses the first chain, and returns what was wrong with any deltas that it left out."""
        problems: list[str] = []
        wanted = stored_chain(self._folder, [], problems, with_deltas=with_deltas)
        problems += self._attempt(wanted)
        if not self.chain:
            raise StorageError(problems[-1])
        return problems

    def refresh(self) -> list[str]:
        """Serves the folder's current chain if it can, and returns any problems.

        A problem never disturbs what is served.
        """
        problems: list[str] = []
        served = [link.stored for link in self.chain]
        try:
            if (wanted := stored_chain(self._folder, served, problems)) != served:
                problems += self._attempt(wanted)
        except Exception as error:
            problems.append(str(error) if isinstance(error, SlotgraphError | OSError) else repr(error))
        return problems

    def _attempt(self, wanted: list[SeenManifest]) -> list[str]:
        state, failure = [stored.state() for stored in wanted], self._failure
        wait = _FIRST_RETRY_SECONDS
        if failure and failure.state == state:
            if time.monotonic() < failure.at + failure.wait:
                return failure.problems
            wait = min(2 * failure.wait, _LONGEST_RETRY_SECONDS)
        problems = self._serve_longest_start(wanted)
        self._failure = _Failure(state, problems, wait, time.monotonic()) if problems else None
        return problems

    def _serve_longest_start(self, wanted: list[SeenManifest]) -> list[str]:
        """Serves the longest valid start of a chain, unless that would only roll deltas back."""
        copies = {link.stored.key: link.copy for link in self.chain}
        chain, problems = [], []
        try:
            for stored in wanted:
                copy = copies.get(stored.key) or PrivateCopy.of(stored.folder, stored.manifest)
                chain.append(Link(stored, copy))
        except StorageError as error:
            problems.append(str(error))
        while not (problems and begins_with(self.chain, chain)):
            try:
                self._swap(chain)
            except StorageError as error:
                problems.append(str(error))
                chain.pop()
            except ChildProcessError as error:  # a worker died, which may not be the chain's fault
                return [*problems, str(error)]
            else:
                self.chain = chain
                break
        return problems


class SideFiles:
    """Holds the tables of --join that are served, and switches to their files' new content."""

    def __init__(self, paths: Mapping[str, Path], swap: Callable[[dict[str, SideFile]], None]) -> None:
        self._paths, self._swap, self._problems = paths, swap, list[str]()
        for path in paths.values():
            if not path.is_file():
                raise StorageError(
                    f"--join takes one file, unlike {path}; "
                    "`export --join` stores a folder's table in the model"
                )
        self._seen = self._tried = self._stamps()
        self.files = self._read()

    def _stamps(self) -> list[tuple[int, float]]:
        return [(each.st_size, each.st_mtime) for each in (path.stat() for path in self._paths.values())]

    def _read(self) -> dict[str, SideFile]:
        return {key: SideFile(path, path.read_bytes()) for key, path in self._paths.items()}

    def refresh(self) -> list[str]:
        """Serves the files once they have stood still between two looks, as they may be half written."""
        try:
            before, self._seen = self._seen, self._stamps()
            if before == self._seen != self._tried and (files := self._read()) and self._stamps() == before:
                self._tried, self._problems = before, []
                self._swap(files)
                self.files = files
        except StorageError as error:
            self._problems = [str(error)]
        except OSError as error:  # a file is gone or a worker died, so the next look tries again
            self._tried = []
            return [str(error)]
        return self._problems
