"""Folders that slotgraph writes whole: each has a manifest, and appears or is replaced in one move."""

import contextlib
import ctypes
import hashlib
import json
import os
import re
import shutil
import sys
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slotgraph.graph.errors import StorageError
from slotgraph.graph.serialization import check_format

MANIFEST = "manifest.json"


def _digest(document: dict[str, Any]) -> str:
    content = {key: value for key, value in document.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _exchanged(first: Path, second: Path) -> bool:
    """Swaps two folders in one step, so that a reader always finds one. Not every system can."""
    here, exchange = -100, 2  # Linux's AT_FDCWD and RENAME_EXCHANGE
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return rename is not None and rename(here, os.fsencode(first), here, os.fsencode(second), exchange) == 0


def _entries(folder: Path) -> set[str]:
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*")}


def _scratch(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:12]}.partial")


def remove_partial_folders(parent: Path, name_pattern: str) -> None:
    """What a killed process left of folders with such names. Nobody else may be writing them."""
    for path in parent.iterdir():
        if re.fullmatch(rf"\.(?:{name_pattern})\.[0-9a-f]{{12}}\.partial", path.name):
            shutil.rmtree(path, ignore_errors=True)


def format_of(folder: Path) -> str | None:
    try:
        return json.loads((folder / MANIFEST).read_bytes())["format"]
    except (OSError, ValueError, LookupError, TypeError):
        return None


@dataclass(frozen=True)
class FolderFormat:
    """One kind of stored folder, with its format's name and version."""

    name: str
    version: int
    noun: str

    def write_manifest(self, folder: Path, content: dict[str, Any], also: Sequence[str] = ()) -> None:
        """Last of all, as it lists what the folder holds, and `also` what is yet to come."""
        entries = sorted({*also, *_entries(folder)})
        document = json.loads(
            json.dumps({"format": self.name, "version": self.version, **content, "entries": entries})
        )
        (folder / MANIFEST).write_text(json.dumps(document | {"sha256": _digest(document)}, indent=1))

    def read_manifest(self, folder: Path) -> dict[str, Any]:
        if not (folder / MANIFEST).is_file():
            reason = f"it has no {MANIFEST}" if folder.exists() else "there is no such folder"
            raise StorageError(f"{folder} is not {self.noun}: {reason}")
        try:
            document = json.loads((folder / MANIFEST).read_bytes())
        except (OSError, ValueError) as error:
            raise StorageError(f"{folder} is damaged: its {MANIFEST} cannot be read ({error})") from None
        check_format(document, self.name, self.version, str(folder))
        if document.get("sha256") != _digest(document):
            raise StorageError(f"{folder} is damaged: its {MANIFEST} does not match its checksum")
        return document

    def check_replaceable(self, folder: Path) -> None:
        """Only what we wrote ourselves is ever replaced."""
        if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
            return
        try:
            ours = {MANIFEST, *self.read_manifest(folder)["entries"]}
        except StorageError as error:
            raise StorageError(f"will not overwrite {folder}. {error}") from None
        if others := sorted(_entries(folder) - ours):
            raise StorageError(f"will not overwrite {folder}: it also holds {', '.join(others[:5])}")

    def remove(self, folder: Path) -> None:
        """Delete a folder. It is renamed first, so that nobody finds half of it."""
        self.check_replaceable(folder)
        shutil.rmtree(folder.rename(_scratch(folder)), ignore_errors=True)

    @contextlib.contextmanager
    def replacing(self, folder: Path) -> Iterator[Path]:
        """A path to build the folder at. If the block succeeds, it takes the folder's place."""
        self.check_replaceable(folder)
        folder = folder.resolve()
        scratch = _scratch(folder)
        new, old = scratch / "new", scratch / "old"
        try:
            scratch.mkdir(parents=True)
            yield new
            for path in (*new.rglob("*"), new):
                sync(path)
            if not _exchanged(new, folder):
                if folder.exists():
                    folder.rename(old)
                new.rename(folder)
            sync(folder.parent)
        except OSError as error:
            raise StorageError(f"cannot write {folder}: {error}") from error
        finally:
            if old.exists() and not folder.exists():
                old.rename(folder)
            shutil.rmtree(scratch, ignore_errors=True)
