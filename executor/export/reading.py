"""Reads an artifact's files, checks them against their checksums, and maps its arrays.

A mapping shows whatever is later written to its file, and `cp` writes over files in place. So arrays are
mapped from a private copy, unless the caller vouches for the folder.
"""

import contextlib
import hashlib
import io
import math
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from slotgraph.executor.system.folders import FolderFormat, content_of
from slotgraph.executor.system.locations import is_remote
from slotgraph.graph.errors import StorageError

ARTIFACT = FolderFormat("slotgraph-model", 1, "an inference model")
DELTA = FolderFormat("slotgraph-delta", 1, "a delta")
_SMALL_BYTES = 1 << 16  # of an array that is read into memory, and not mapped
_BLOCK_BYTES = 1 << 20
_ALIGNMENT = 64  # that a .npy file gives its data


def model_folder(folder: Path) -> Path:
    """Returns the `model` subfolder of a run's folder, or else the folder itself."""
    return folder / "model" if (folder / "model").is_dir() else folder


def _check_name(folder: Path, file: str) -> None:
    if Path(file).name != file or file == "..":
        raise StorageError(f"{folder} is damaged: its manifest points outside it, to {file!r}")


def _mismatch(folder: Path, file: str) -> StorageError:
    return StorageError(f"{folder} is damaged: {file} does not match its checksum")


@contextlib.contextmanager
def _opened(folder: Path, file: str) -> Iterator[io.BufferedReader]:
    _check_name(folder, file)
    try:
        if not (folder / file).is_file():
            raise StorageError(f"{folder} is incomplete: {file} is missing")
        with (folder / file).open("rb") as stream:
            yield stream
    except OSError as error:
        raise StorageError(f"cannot read {folder / file}: {error}") from None


def _array_in(content: memoryview, file: str) -> np.ndarray:
    """Returns a view of a .npy file's array, or a copy if the array is small."""
    header = io.BytesIO(content[:_SMALL_BYTES])
    np.lib.format.read_magic(header)
    shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(header)
    if fortran_order or dtype.kind not in "biuf" or not dtype.isnative:
        raise ValueError(f"{file} is not a plain array of numbers")
    data = content[header.tell() :]
    values = np.frombuffer(bytes(data) if len(data) <= _SMALL_BYTES else data, dtype, math.prod(shape))
    return values.reshape(shape)


class PrivateCopy:
    """Holds a folder's checked files, end to end, in one temporary file that has no name.

    Nobody can write over that file, and the system frees it when its last user ends, however that happens.
    """

    def __init__(self, folder: Path, descriptor: int, places: dict[str, slice]) -> None:
        """Takes over the descriptor, which may come from another process. `places` locates each file."""
        self.folder, self.descriptor, self.places = folder, descriptor, places
        weakref.finalize(self, os.close, descriptor)

    @classmethod
    def of(cls, folder: Path, manifest: dict[str, Any]) -> "PrivateCopy":
        """Copies the files that the manifest lists."""
        content, places = content_of(folder, manifest), {}
        if not isinstance(checksums := manifest.get("checksums"), dict):
            raise StorageError(f"{folder} is damaged: 'checksums' is missing")
        try:
            with tempfile.TemporaryFile() as copy:
                for file, checksum in checksums.items():
                    start = copy.seek(-copy.tell() % _ALIGNMENT, os.SEEK_CUR)
                    if _copied(content, file, copy) != checksum:
                        raise _mismatch(content, file)
                    places[file] = slice(start, copy.tell())
                copy.flush()
                return cls(content, os.dup(copy.fileno()), places)
        except OSError as error:
            raise StorageError(
                f"cannot make a private copy of {folder}: {error}; set TMPDIR to a folder with room for one"
            ) from None

    @cached_property
    def _mapping(self) -> memoryview:
        return memoryview(mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ))

    def _content(self, file: str) -> memoryview:
        _check_name(self.folder, file)
        if file not in self.places:
            raise _mismatch(self.folder, file)
        return self._mapping[self.places[file]]

    def read(self, file: str) -> bytes:
        return bytes(self._content(file))

    def array(self, file: str) -> np.ndarray:
        return _array_in(self._content(file), file)


def _blocks(folder: Path, file: str) -> Iterator[bytes]:
    with _opened(folder, file) as stream:
        while block := stream.read(_BLOCK_BYTES):
            yield block


def _copied(folder: Path, file: str, copy: IO[bytes]) -> str:
    """Appends a file to the copy, and returns the checksum of the very bytes that were written."""
    digest = hashlib.sha256()
    for block in _blocks(folder, file):
        digest.update(block)
        copy.write(block)
    return digest.hexdigest()


class FilesInPlace:
    """Maps a local folder's own files, which nobody may write to afterwards."""

    def __init__(self, folder: Path, manifest: dict[str, Any], *, verify: bool) -> None:
        self._folder, self._manifest, self._verify = content_of(folder, manifest), manifest, verify

    @contextlib.contextmanager
    def _checked(self, file: str) -> Iterator[io.BufferedReader]:
        with _opened(self._folder, file) as stream:
            expected = self._manifest["checksums"].get(file)
            if self._verify and hashlib.file_digest(stream, "sha256").hexdigest() != expected:
                raise _mismatch(self._folder, file)
            stream.seek(0)
            yield stream

    def read(self, file: str) -> bytes:
        with self._checked(file) as stream:
            return stream.read()

    def array(self, file: str) -> np.ndarray:
        # Python's own mappings each hold a file open, and a model may have a thousand tables.
        with self._checked(file) as stream, pa.memory_map(os.fsencode(stream.name)) as mapping:
            if not os.path.sameopenfile(mapping.fileno(), stream.fileno()):
                raise StorageError(f"{self._folder} was replaced while it was being opened")
            return _array_in(memoryview(mapping.read_buffer()).toreadonly(), file)


Files = PrivateCopy | FilesInPlace


def open_files(folder: Path, manifest: dict[str, Any], *, copy: bool, verify: bool) -> Files:
    """Opens the files that a manifest lists. A remote folder is always copied, and a copy always checked."""
    if copy or is_remote(folder):
        return PrivateCopy.of(folder, manifest)
    return FilesInPlace(folder, manifest, verify=verify)
