"""Writes an artifact's files: plain .npy arrays that can be mapped, each with a checksum."""

import hashlib
import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np


class FileWriter:
    """Writes a folder's files a block at a time, so that they may be larger than memory."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.checksums: dict[str, str] = {}
        self.arrays: dict[str, str] = {}  # each array's file name

    def write(self, file: str, content: bytes) -> None:
        (self.folder / file).write_bytes(content)
        self.checksums[file] = hashlib.sha256(content).hexdigest()

    @contextmanager
    def array(
        self, name: str, shape: tuple[int, ...], dtype: Any, *, stored: bool = True
    ) -> Iterator["Sink"]:
        """Yields a Sink for one array. If `stored` is false, it only computes the checksum."""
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
    """Writes a .npy file in blocks, and computes its checksum. The format aligns its data to 64 bytes."""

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
