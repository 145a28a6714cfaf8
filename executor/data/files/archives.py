"""Opens the content of a compressed or archived file."""

import bz2
import gzip
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import IO, Any

from slotgraph.graph.errors import DataError

ERRORS = (zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError)
MAGIC_BYTES = 262


def _open_with_arrow(codec: str, file: IO[bytes]) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(file, codec)


_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": partial(_open_with_arrow, "zstd"),
    rb"\x04\x22\x4d\x18": partial(_open_with_arrow, "lz4"),
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
_ZIP, _TAR = rb"PK\x03\x04|PK\x05\x06", rb"(?s).{257}ustar"
_UNREADABLE = {
    rb"7z\xbc\xaf\x27\x1c": "a 7-Zip archive; unpack it first",
    rb"Rar!\x1a\x07": "a RAR archive; unpack it first",
    rb"\xd0\xcf\x11\xe0": "a spreadsheet; save it as CSV",
    rb"ARROW1\x00": "an Arrow (Feather) file; save it as Parquet",
    rb"Obj\x01": "an Avro file; save it as Parquet",
    rb"(?s)ORC.{0,15}[\x00-\x08\x11]": "an ORC file; save it as Parquet",
}


def _only_member(path: str, kind: str, names: Sequence[str]) -> str:
    if "[Content_Types].xml" in names or "mimetype" in names:
        raise DataError(f"{path} is a spreadsheet; save it as CSV")
    # macOS adds hidden files of its own.
    visible = [name for name in names if not name.rpartition("/")[2].startswith(".")]
    if len(visible) != 1:
        listed = f" ({', '.join(map(repr, visible[:5]))})" if visible else ""
        raise DataError(
            f"{path} is a {kind} archive of {len(visible)} files{listed}; unpack it, and name the data"
        )
    return visible[0]


def _from_tar(path: str, file: IO[bytes], stack: ExitStack) -> Any:
    archive = stack.enter_context(tarfile.open(fileobj=file))  # noqa: SIM115
    return archive.extractfile(_only_member(path, "tar", [each.name for each in archive if each.isfile()]))


def _from_zip(path: str, file: IO[bytes], stack: ExitStack) -> Any:
    archive = stack.enter_context(zipfile.ZipFile(file))
    name = _only_member(path, "zip", [each.filename for each in archive.infolist() if not each.is_dir()])
    try:
        return archive.open(name)
    except RuntimeError as error:  # a password, or a method that Python lacks
        raise DataError(f"cannot open the zip archive {path}: {error}; unpack it first") from None


def unpacked(path: str, file: IO[bytes], magic: bytes, stack: ExitStack) -> IO[bytes] | None:
    """Returns a file's unpacked content, or None if it is not packed. `magic` is its first bytes."""
    for pattern, what in _UNREADABLE.items():
        if re.match(pattern, magic):
            raise DataError(f"{path} is {what}")
    decompress = next((each for pattern, each in _DECOMPRESSORS.items() if re.match(pattern, magic)), None)
    is_zip, is_tar = re.match(_ZIP, magic), re.match(_TAR, magic) and b"\0" in magic
    if decompress in (gzip.open, bz2.open, lzma.open) and file.seekable():
        with decompress(file) as content:
            start = content.read(MAGIC_BYTES)
        is_tar = re.match(_TAR, start) and b"\0" in start
        file.seek(0)
    if (is_zip or is_tar) and not file.seekable():
        raise DataError(f"{path} is an archive, which cannot be read as a stream; unpack it first")
    if is_zip or is_tar:
        return stack.enter_context((_from_zip if is_zip else _from_tar)(path, file, stack))
    return stack.enter_context(decompress(file)) if decompress else None
