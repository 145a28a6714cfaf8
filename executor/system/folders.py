"""Folders that slotgraph writes whole. Each has a manifest, and a reader finds the old one or the new.

On a local disk, a finished folder is renamed into place. An object store cannot rename, so there the files go
into a subfolder with a new name, and the manifest, which is written last, says which.
"""

import contextlib
import ctypes
import hashlib
import json
import os
import re
import sys
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slotgraph.executor.system.claims import LEASES, LOCK, check_claims, claimed
from slotgraph.executor.system.locations import (
    delete_remote,
    entries_under,
    is_remote,
    scratch_for,
    sync,
    upload,
    writing,
)
from slotgraph.executor.system.permissions import keep_permissions
from slotgraph.graph.errors import StorageError
from slotgraph.graph.serialization import check_format

MANIFEST = "manifest.json"
_CONTENT = r"content-[0-9a-f]{12}"
_SYNCS_AT_ONCE = 8  # which a file system's journal commits together
_VERSION_WITH_CONTENT = 2
# What file managers leave wherever they look.
_LITTER = re.compile(r"(.*/)?(\.DS_Store|\._[^/]*|Thumbs\.db|desktop\.ini|\.directory)")
# What we write ourselves, though no manifest lists it.
_UNLISTED = re.compile(rf"({_CONTENT}|{re.escape(LEASES)}|{re.escape(LOCK)})(/|$)")


def _sealed(document: dict[str, Any]) -> dict[str, Any]:
    content = {key: value for key, value in document.items() if key != "sha256"}
    return content | {"sha256": hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()}


def _exchanged(first: Path, second: Path) -> bool:
    """Swaps two folders in one step, so that a reader always finds one. Not every system can."""
    here, exchange = -100, 2  # Linux's AT_FDCWD and RENAME_EXCHANGE
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return rename is not None and rename(here, os.fsencode(first), here, os.fsencode(second), exchange) == 0


def _move_in(new: Path, folder: Path) -> None:
    with ThreadPoolExecutor(_SYNCS_AT_ONCE) as pool:
        list(pool.map(sync, (*new.rglob("*"), new)))
    keep_permissions(folder, new)
    check_claims(folder)
    old = new.with_name("old")
    try:
        if not _exchanged(new, folder):
            if folder.exists():
                folder.rename(old)
            new.rename(folder)
    finally:
        if old.exists() and not folder.exists():
            old.rename(folder)
    sync(folder.parent)


def new_content_name() -> str:
    return f"content-{uuid.uuid4().hex[:12]}"


def upload_files(local: Path, to: Path) -> None:
    """Uploads all of a folder's files but its manifest, and checks their sizes."""
    for name in sorted(name for name in entries_under(local) - {MANIFEST} if (local / name).is_file()):
        upload(local / name, to / name)
        if (to / name).stat().st_size != (local / name).stat().st_size:
            raise OSError(f"{name} arrived with another size")


def _upload(new: Path, folder: Path, content: str) -> None:
    manifest = json.loads((new / MANIFEST).read_bytes())
    upload_files(new, folder / content)
    manifest |= {
        "version": max(manifest["version"], _VERSION_WITH_CONTENT),
        "content": content,
        "entries": [],
    }
    (new / MANIFEST).write_text(json.dumps(_sealed(manifest), indent=1))
    upload(new / MANIFEST, folder / MANIFEST)
    with contextlib.suppress(OSError):  # the next save tries again
        _delete_all_but(folder, (MANIFEST, f"{content}/"))


def _delete_all_but(folder: Path, kept: tuple[str, ...]) -> None:
    """Deletes a remote folder's files, except `kept` and the leases.

    The manifest goes first, so that no reader finds half a folder.
    """
    for name in sorted(entries_under(folder), key=lambda name: name != MANIFEST):
        if not name.startswith((*kept, f"{LEASES}/")):
            delete_remote(folder / name)


def format_of(folder: Path) -> str | None:
    try:
        return json.loads((folder / MANIFEST).read_bytes())["format"]
    except (OSError, ValueError, LookupError, TypeError):
        return None


def content_of(folder: Path, manifest: dict[str, Any]) -> Path:
    """Returns the folder that holds the files which a manifest lists."""
    if "content" in manifest and not re.fullmatch(_CONTENT, str(manifest["content"])):
        raise StorageError(f"{folder} is damaged: its manifest points outside it")
    return folder / manifest["content"] if "content" in manifest else folder


@dataclass(frozen=True)
class FolderFormat:
    """One kind of stored folder, with its format's name and version."""

    name: str
    version: int
    noun: str
    # The newest version that can be read. A folder is written with a later one than `version` only if needed.
    newest: int = _VERSION_WITH_CONTENT

    def write_manifest(self, folder: Path, content: dict[str, Any]) -> None:
        """Writes the manifest. This comes last, as it lists what the folder holds."""
        entries = sorted(entries_under(folder))
        document = {"format": self.name, "version": self.version, **content, "entries": entries}
        (folder / MANIFEST).write_text(json.dumps(_sealed(json.loads(json.dumps(document))), indent=1))

    def read_manifest(self, folder: Path) -> dict[str, Any]:
        try:
            document = json.loads((folder / MANIFEST).read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            reason = f"it has no {MANIFEST}" if folder.exists() else "there is no such folder"
            raise StorageError(f"{folder} is not {self.noun}: {reason}") from None
        except (OSError, ValueError, RecursionError) as error:
            raise StorageError(f"{folder} is damaged: its {MANIFEST} cannot be read ({error})") from None
        check_format(document, self.name, max(self.version, self.newest), str(folder))
        if document.get("sha256") != _sealed(document)["sha256"]:
            raise StorageError(f"{folder} is damaged: its {MANIFEST} does not match its checksum")
        return document

    def check_replaceable(self, folder: Path) -> None:
        """Raises StorageError unless the folder is absent or holds only what slotgraph wrote."""
        with writing(folder):
            held = entries_under(folder) if folder.is_dir() else {"."} if folder.exists() else set()
        held = {name for name in held if not (_LITTER.fullmatch(name) or _UNLISTED.match(name))}
        try:
            ours = {MANIFEST, *self.read_manifest(folder)["entries"]} if held else set()
        except StorageError as error:
            raise StorageError(f"will not overwrite {folder}. {error}") from None
        if others := sorted(held - ours):
            raise StorageError(f"will not overwrite {folder}: it also holds {', '.join(others[:5])}")

    def remove(self, folder: Path) -> None:
        """Deletes a folder in such a way that no reader finds half of it."""
        self.check_replaceable(folder)
        with writing(folder):
            if is_remote(folder):
                return _delete_all_but(folder, ())
            with scratch_for(folder) as scratch:
                folder.rename(scratch / "old")

    @contextlib.contextmanager
    def replacing(self, folder: Path, content: str | None = None) -> Iterator[Path]:
        """Yields a local path to build the folder at. If the block succeeds, that replaces the folder.

        In an object store, others may meanwhile add files under the `content` name.
        """
        self.check_replaceable(folder)
        folder = folder if is_remote(folder) else folder.resolve()
        # Two uploads at once would each delete the other's files. Two renames are harmless.
        claim = claimed(folder) if is_remote(folder) else contextlib.nullcontext()
        with writing(folder), claim, scratch_for(folder) as scratch:
            yield scratch / "new"
            if is_remote(folder):
                _upload(scratch / "new", folder, content or new_content_name())
            else:
                _move_in(scratch / "new", folder)
