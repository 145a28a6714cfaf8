"""Lets one job at a time write a folder, on a local disk or in an object store.

A local folder has a file lock. An object store has a lease, which is a numbered object in `.claims/`. The
holder renews it by creating the next number, and a newcomer takes over a dead holder's in the same way. Each
number is created by a conditional write, so only one of them can succeed.
"""

import contextlib
import errno
import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from slotgraph.executor.system.locks import Held, locked
from slotgraph.executor.system.stores import is_remote, private_temporary_folder, write_making_folders
from slotgraph.graph.errors import StorageError

LOCK, LEASES = ".lock", ".claims"
RENEWAL_SECONDS, EXPIRY_SECONDS = 5.0, 30.0

_log = logging.getLogger("slotgraph")
_held: list[tuple[Path, Callable[[], bool]]] = []  # each outermost folder, and whether it is still ours


class _Lease:
    """The claim on one folder of an object store. It compares no clocks, as machines' clocks differ."""

    def __init__(self, folder: Any) -> None:
        self._folder, self._system = folder, folder.fs
        self._token, self._number = uuid.uuid4().hex, 0
        self._changing = threading.Lock()

    def _object(self, number: int) -> Any:
        return self._folder / LEASES / str(number)

    def _numbers(self) -> list[int]:
        names = (name.rpartition("/")[2] for name in self._system.find((self._folder / LEASES).path))
        return sorted(int(name) for name in names if name.isdecimal())

    def _holder(self, number: int) -> str | None:
        try:
            return self._system.cat_file(self._object(number).path).hex()
        except FileNotFoundError:
            return None

    def _create(self, number: int) -> bool:
        """Returns whether this number is now ours."""
        place, content = self._object(number), bytes.fromhex(self._token)
        try:
            write_making_folders(place, lambda: self._system.pipe_file(place.path, content, mode="create"))
        except FileExistsError:
            pass  # it may be our own, if the driver has repeated a request whose answer was lost
        except OSError as error:
            if error.errno != errno.ENOSYS:
                raise
            if self._holder(number) is None:  # the store has no conditional writes
                self._system.pipe_file(place.path, content)
        return self._holder(number) == self._token

    def _delete(self, number: int) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._system.rm_file(self._object(number).path)

    def _advance(self, holder: str | None) -> bool:
        """Creates the next number, and returns whether the lease is now ours.

        That needs the present number to be still `holder`'s, and the new one to be the highest.
        """
        if not self._create(new := self._number + 1):
            return False
        numbers = self._numbers()
        if numbers[-1:] != [new] or self._holder(self._number) != holder:
            self._delete(new)
            return False
        self._number = new
        for old in numbers[:-1]:
            self._delete(old)
        return True

    def _is_dead(self, holder: str) -> bool:
        """Returns whether the lease's holder has died.

        One on this machine is checked by its file lock. Any other is watched until its lease would expire.
        """
        if (sign_of_life := _sign_of_life(holder)).exists():
            with locked(sign_of_life) as has_locks:
                if has_locks:
                    sign_of_life.unlink(missing_ok=True)
                    return True
        _log.warning(f"{self._folder} is claimed; waiting up to {EXPIRY_SECONDS:g} s to see if its job lives")
        deadline = time.monotonic() + EXPIRY_SECONDS
        while time.monotonic() < deadline:
            time.sleep(RENEWAL_SECONDS / 5)
            if self._holder(self._number) != holder:
                return False
        return True

    def _take(self) -> None:
        if numbers := self._numbers():
            self._number = numbers[-1]
        holder = self._holder(self._number) if numbers else None
        if holder is not None and not self._is_dead(holder):
            self._number, holder = 0, None  # it has renewed its lease, or else it has just ended
            if self._numbers():
                raise Held
        if not self._advance(holder):
            raise Held

    def is_ours(self) -> bool:
        with self._changing:
            return self._holder(self._number) == self._token

    def _renew_until(self, ended: threading.Event) -> None:
        while not ended.wait(RENEWAL_SECONDS):
            with contextlib.suppress(Exception), self._changing:  # the store may answer next time
                if self._holder(self._number) != self._token:
                    return
                self._advance(self._token)

    def _release(self) -> None:
        with contextlib.suppress(Exception), self._changing:  # otherwise it expires
            for number in self._numbers():
                if self._holder(number) == self._token:
                    self._delete(number)
            _sign_of_life(self._token).unlink()

    @contextlib.contextmanager
    def held(self) -> Iterator[Callable[[], bool]]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(locked(_sign_of_life(self._token)))
            stack.callback(self._release)
            self._take()
            ended = threading.Event()
            renewing = threading.Thread(
                target=self._renew_until, args=[ended], name="slotgraph-lease", daemon=True
            )
            renewing.start()
            stack.callback(ended.set)
            yield self.is_ours


def _sign_of_life(token: str) -> Path:
    """Returns the local file that a lease's holder keeps locked."""
    return private_temporary_folder() / f"lease-{token[:32]}"


@contextlib.contextmanager
def _file_lock(folder: Path) -> Iterator[Callable[[], bool]]:
    made = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    lock = folder.resolve() / LOCK
    with locked(lock) as has_locks:
        if not has_locks:
            _log.warning(f"the file system of {folder} has no locks; run only one job there")
        ours = lock.stat()
        try:
            # A job loses the lock if its folder is moved or deleted, which lets another job make a new one.
            yield lambda: lock.exists() and os.path.samestat(lock.stat(), ours)
        finally:
            with contextlib.suppress(OSError):  # a job that wrote nothing leaves nothing
                if made and os.listdir(folder) == [LOCK] and os.path.samestat(lock.stat(), ours):
                    lock.unlink()
                    for each in made:
                        each.rmdir()


def _normalized(path: Path) -> Path:
    return path if is_remote(path) else path.resolve()


def _is_inside(path: Path, folder: Path) -> bool:
    return str(path).rstrip("/").startswith(str(folder).rstrip("/") + "/")


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Keeps other jobs from writing the folder during the block, or refuses if one is writing it.

    Claims nest: in an object store, one on a folder serves for the folders inside it. Of a job's workers,
    only the first claims.
    """
    check_claims(folder)
    entry_folder = _normalized(folder)
    is_nested = any(_is_inside(entry_folder, outer) for outer, _ in list(_held))
    if is_nested and is_remote(folder):
        yield
        return
    with contextlib.ExitStack() as stack:
        try:
            is_ours = stack.enter_context(_Lease(folder).held() if is_remote(folder) else _file_lock(folder))
        except Held:
            raise StorageError(
                f"another job is using {folder}; wait for it to end, or choose another folder"
            ) from None
        except Exception as error:  # drivers have errors of their own, such as for missing credentials
            raise StorageError(f"cannot write {folder}: {error}") from None
        if not is_nested:
            _held.append(entry := (entry_folder, is_ours))
            stack.callback(_held.remove, entry)
        yield


def check_claims(path: Path) -> None:
    """Refuses a write inside a folder whose claim this process has lost."""
    path = _normalized(path)
    for folder, is_ours in list(_held):
        if _is_inside(path, folder) and not is_ours():
            raise StorageError(
                f"this job writes nothing more to {folder}, which was deleted or taken over by another job"
            )
