"""An artifact's files: plain .npy arrays that can be mapped, each with a checksum."""

import hashlib
import io
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from slotgraph.executor.system.locations import local_copy
from slotgraph.graph.errors import StorageError

_SMALL_BYTES = 1 << 16


class FileWriter:
    """Writes a folder's files a block at a time, so that they may be larger than memory."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.checksums: dict[str, str] = {}
        self.arrays: dict[str, str] = {}  # the file of each

    def write(self, file: str, content: bytes) -> None:
        (self.folder / file).write_bytes(content)
        self.checksums[file] = hashlib.sha256(content).hexdigest()

    @contextmanager
    def array(
        self, name: str, shape: tuple[int, ...], dtype: Any, *, stored: bool = True
    ) -> Iterator["Sink"]:
        """Unless it is `stored`, only its checksum is worked out."""
        if not stored:
            yield Sink(None, shape, dtype)
            return
        file = self.arrays[name] = f"array-{len(self.arrays)}.npy"
        with (self.folder / file).open("wb") as stream:
            yield (sink := Sink(stream, shape, dtype))
        self.checksums[file] = sink.checksum

    def write_array(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: Any,
        blocks: Iterable[np.ndarray],
        *,
        stored: bool = True,
    ) -> str:
        with self.array(name, shape, dtype, stored=stored) as sink:
            for block in blocks:
                sink.add(block)
        return sink.checksum


class Sink:
    """A .npy file on its way. The format aligns its data to 64 bytes."""

    def __init__(self, stream: BinaryIO | None, shape: tuple[int, ...], dtype: Any) -> None:
        self._stream, self._dtype, self._digest = stream, np.dtype(dtype).newbyteorder("<"), hashlib.sha256()
        header = io.BytesIO()
        fields = {"descr": self._dtype.str, "fortran_order": False, "shape": tuple(map(int, shape))}
        np.lib.format.write_array_header_1_0(header, fields)
        self._write(header.getvalue())

    def _write(self, content: Any) -> None:
        self._digest.update(content)
        if self._stream:
            self._stream.write(content)

    def add(self, block: np.ndarray) -> None:
        self._write(np.ascontiguousarray(block, self._dtype).reshape(-1).data)

    @property
    def checksum(self) -> str:
        return self._digest.hexdigest()


class FileReader:
    """What it gives comes from the very file that it checked, even if the folder is replaced meanwhile."""

    def __init__(self, folder: Path, checksums: Mapping[str, str], *, verify: bool = True) -> None:
        self._folder, self._checksums, self._verify = folder, checksums, verify

    @contextmanager
    def _open(self, file: str) -> Iterator[BinaryIO]:
        folder = self._folder
        if Path(file).name != file or file == "..":
            raise StorageError(f"{folder} is damaged: its manifest points outside it, to {file!r}")
        try:
            if not (folder / file).is_file():
                raise StorageError(f"{folder} is incomplete: {file} is missing")
            with local_copy(folder / file) as local, local.open("rb") as stream:
                expected = self._checksums.get(file)
                if self._verify and hashlib.file_digest(stream, "sha256").hexdigest() != expected:
                    raise StorageError(f"{folder} is damaged: {file} does not match its checksum")
                stream.seek(0)
                yield stream
        except OSError as error:
            raise StorageError(f"cannot read {folder / file}: {error}") from None

    def read(self, file: str) -> bytes:
        with self._open(file) as stream:
            return stream.read()

    def array(self, file: str) -> np.ndarray:
        """A stored array, which is memory-mapped unless it is small."""
        with self._open(file) as stream:
            np.lib.format.read_magic(stream)
            shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(stream)
            if fortran_order or dtype.kind not in "biuf" or not dtype.isnative:
                raise ValueError(f"{file} is not a plain array of numbers")
            count = math.prod(shape)
            if count * dtype.itemsize <= _SMALL_BYTES:
                return np.frombuffer(stream.read(), dtype, count).reshape(shape)
            # Python's own mappings each hold a file open, and a model may have a thousand tables.
            with pa.memory_map(os.fsencode(stream.name)) as mapping:
                if not os.path.sameopenfile(mapping.fileno(), stream.fileno()):
                    raise StorageError(f"{self._folder} was replaced while it was being opened")
                return np.frombuffer(mapping.read_buffer(), dtype, count, stream.tell()).reshape(shape)
