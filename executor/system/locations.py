"""Writes outputs whole, to a local path or to a URL that fsspec has a driver for."""

import contextlib
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from slotgraph.executor.system.claims import check_claims
from slotgraph.executor.system.interrupts import uninterrupted
from slotgraph.executor.system.locks import Held, locked
from slotgraph.executor.system.permissions import keep_permissions
from slotgraph.executor.system.stores import as_path as as_path
from slotgraph.executor.system.stores import check_bucket, private_temporary_folder, write_making_folders
from slotgraph.executor.system.stores import is_remote as is_remote
from slotgraph.graph.errors import StorageError

_SCRATCH = re.compile(r"\..*\.[0-9a-f]{12}\.partial", re.DOTALL)
PathLike = str | os.PathLike[str]


def entries_under(folder: Any) -> set[str]:
    """Lists everything under a folder, by relative path. An object store lists only files."""
    if not is_remote(folder):
        return {path.relative_to(folder).as_posix() for path in folder.rglob("*")}
    start = folder.path.rstrip("/") + "/"
    return {name.removeprefix(start) for name in folder.fs.find(folder.path) if name.startswith(start)}


def upload(file: Path, to: Any) -> None:
    check_claims(to)
    write_making_folders(to, lambda: to.fs.put_file(str(file), to.path))


def delete_remote(file: Any) -> None:
    """Deletes a remote file. It avoids `unlink`, which would take a name such as run[1] for a pattern."""
    check_claims(file)
    file.fs.rm_file(file.path)


@contextlib.contextmanager
def local_copy(path: Any) -> Iterator[Path]:
    """Yields a local path to a file or a folder. A remote one is downloaded for the block."""
    if not is_remote(path):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="slotgraph-") as scratch:
        copy = Path(scratch, "copy")
        for name in entries_under(path) or [""]:
            if ".." in Path(name).parts or Path(name).is_absolute():
                raise StorageError(f"{path} is damaged: it holds {name!r}, which points outside it")
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            path.fs.get_file((path / name if name else path).path, str(copy / name))
        yield copy


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove_abandoned(parent: Path) -> None:
    """Deletes the scratch folders that killed processes left here.

    One that is in use is locked, and stays.
    """
    with contextlib.suppress(OSError):
        for scratch in [path for path in parent.iterdir() if _SCRATCH.fullmatch(path.name)]:
            with contextlib.suppress(Held, OSError), locked(scratch / "lock") as is_locked:
                if is_locked:
                    shutil.rmtree(scratch, ignore_errors=True)


def _discard(scratch: Path) -> None:
    with uninterrupted():
        shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def scratch_for(path: Path) -> Iterator[Path]:
    """Yields a private scratch folder to build `path` in.

    For a local path it lies beside it, so that the result can be renamed into place.
    """
    check_claims(path)
    parent = private_temporary_folder() if is_remote(path) else path.parent
    parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned(parent)
    with contextlib.ExitStack() as stack:
        while True:
            scratch = parent / f".{path.name[:40]}.{uuid.uuid4().hex[:12]}.partial"
            with uninterrupted():
                scratch.mkdir(0o700)
                stack.callback(_discard, scratch)
            # Until it is locked, another process may take it for abandoned.
            with contextlib.suppress(Held, FileNotFoundError):
                stack.enter_context(locked(scratch / "lock"))
                break
        yield scratch


def publish(file: Path, path: Path) -> None:
    """Moves or uploads a finished file from `scratch_for` to its path, atomically."""
    if is_remote(path):
        upload(file, path)
    else:
        sync(file)
        keep_permissions(path, file)
        check_claims(path)
        file.replace(path)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns an OSError in the block into a StorageError that names the path."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error}") from error


@contextlib.contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """Yields a local file to write. If the block succeeds, that file replaces `path`."""
    path = path if is_remote(path) else path.resolve()  # keep a link pointing at the file
    if not is_remote(path) and path.exists() and not path.is_file():
        raise StorageError(f"will not overwrite {path}: it is not a regular file")
    with writing(path), scratch_for(path) as scratch:
        if is_remote(path):
            check_bucket(path)
        yield scratch / "new"
        publish(scratch / "new", path)


def write_file(path: Path, content: bytes) -> None:
    with replacing_file(path) as new:
        new.write_bytes(content)
