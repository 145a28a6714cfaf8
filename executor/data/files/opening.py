"""Finds local and remote files, and opens them as plain bytes or as UTF-8 text."""

import codecs
import glob
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import IO, Any, TypeAlias, cast

from slotgraph.executor.data.files import archives, streams
from slotgraph.executor.data.files.lakes.finding import Finder, snapshot_at, visible_matches
from slotgraph.executor.system.credentials import redacted
from slotgraph.executor.system.stores import file_system
from slotgraph.graph.errors import DataError

Paths: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

# What each folder and pattern held when the running job first listed it.
fixed_listings: ContextVar[dict[str, list[str]] | None] = ContextVar("fixed_listings", default=None)

STATE_ENCODING = (
    "set the format's `encoding`, as in `--format csv,encoding=cp1252`. Others are gb18030, "
    "utf-16 (Excel's Unicode text) and utf-16-le (without a byte-order mark)"
)
_READ_ERRORS = (OSError, EOFError, *archives.ERRORS)
QUERY_SIZES = ".query"  # ends the name of the file that gives the groups of the one that it is named after


def expand_paths(paths: Paths) -> list[str]:
    """Lists files in the order given, and those of a folder or pattern in natural order: day_2, day_10.

    A Delta Lake or Iceberg table is listed as the file that committed its latest snapshot. Expanding the
    result again gives the same list, whatever has been committed since.
    """
    files = []
    listings = _Listings()
    finder = Finder(listings.entries, _read_whole)
    if (listed := fixed_listings.get()) is None:
        listed = {}
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = redacted(os.fspath(given))
        if not (found := listed.get(path)):
            with reporting(path):
                if streams.is_stream(path):
                    found = [path]
                elif "://" in path:
                    found = list(map(redacted, _remote_files(path, finder, listings)))
                else:
                    found = _local_files(os.path.expanduser(path), finder)
            listed[path] = found
        if not found:
            raise DataError(
                f"{path} matches no data file" if _is_pattern(path) else f"{path} holds no data files"
            )
        files += sorted(found, key=_natural_order)
    sizes = {each + QUERY_SIZES for each in files}
    return [each for each in files if each not in sizes]


def _is_pattern(path: str) -> bool:
    return any(character in path for character in "*?[")


def _natural_order(path: str) -> tuple[list[Any], str]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", path))], path


class _Listings:
    """Lists each folder once, as the names in it and whether each is a folder."""

    def __init__(self) -> None:
        self._known: dict[str, dict[str, bool]] = {}

    def entries(self, folder: str) -> dict[str, bool]:
        key = folder.rstrip("/")
        if key not in self._known:
            self._known[key] = self._list(folder)
        return self._known[key]

    def _list(self, folder: str) -> dict[str, bool]:
        if "://" not in folder:
            return {entry.name: entry.is_dir() for entry in os.scandir(folder)}
        if re.match(r"https?://|.*://.*::", folder):  # a web page, or a path inside an archive
            return {}
        system, path = remote_system(folder)
        return {
            os.path.basename(entry["name"].rstrip("/")): entry["type"] == "directory"
            for entry in system.ls(path, detail=True)
            if entry["name"].rstrip("/") != path.rstrip("/")
        }

    def add_tree(self, top: str, files: Iterable[str]) -> None:
        """Records all the files below a folder from one listing, to save a request for each subfolder."""
        for file in files:
            folder = top.rstrip("/")
            *subfolders, name = file.removeprefix(folder + "/").split("/")
            for subfolder in subfolders:
                self._known.setdefault(folder, {})[subfolder] = True
                folder += "/" + subfolder
            entries = self._known.setdefault(folder, {})
            if name:  # an object whose name ends in a slash only marks a folder
                entries.setdefault(name, False)


def _read_whole(path: str) -> bytes:
    with opened(path) as file:
        return file.read()


def _local_files(path: str, finder: Finder) -> list[str]:
    if os.path.isfile(path):
        return [finder.named_file(path)]
    if os.path.isdir(path):
        found = finder.data_in([], [path])
    elif os.path.exists(path) or not _is_pattern(path):
        found = [path]
    else:
        matches = set(visible_matches(path, glob.glob(path, recursive=True)))
        folders = set(filter(os.path.isdir, matches))
        found = finder.data_in(matches - folders, folders)
    for file in found:
        _check_regular(file)
    return found


def _check_regular(path: str) -> None:
    if not os.path.exists(path):
        raise DataError(f"{path} does not exist")
    if not os.path.isfile(path):
        raise DataError(
            f"{path} is not a regular file, so it cannot be read more than once; "
            "give it on standard input, as `-`"
        )


def remote_system(url: str) -> tuple[Any, str]:
    try:
        return file_system(url)
    except (ImportError, ValueError) as error:
        raise DataError(
            f"cannot open {url}, which needs fsspec and its driver for that scheme: {error}"
        ) from None


def _remote_files(url: str, finder: Finder, listings: _Listings) -> list[str]:
    system, path = remote_system(url)
    if system.isfile(path):
        return [finder.named_file(url)]

    def url_of(name: str) -> str:
        # Some file systems strip the host from their paths; the URL's own start puts it back.
        whole = url.rstrip("/")
        return whole.removesuffix(path) + name if whole.endswith(path) else system.unstrip_protocol(name)

    if _is_pattern(path):
        details = system.glob(path, detail=True)
        matches = set(visible_matches(path, details))
        folders = {match for match in matches if details[match]["type"] == "directory"}
    elif system.exists(path):
        matches = folders = {path}
    else:
        raise DataError(f"{url} does not exist")
    for folder in folders:
        if os.path.dirname(folder) not in folders and not finder.table_kind(url_of(folder)):
            listings.add_tree(url_of(folder), map(url_of, system.find(folder)))
    return finder.data_in(map(url_of, matches - folders), map(url_of, folders))


def file_size(path: str) -> int:
    if streams.is_stream(path):
        return 0
    with reporting(path):
        if "://" not in path:
            return os.path.getsize(path)
        system, name = remote_system(path)
        return int(system.size(name) or 0)


@contextmanager
def reporting(path: str) -> Iterator[None]:
    """Turns errors in reading `path` into a DataError that names it, with credentials redacted."""
    try:
        yield
    except _READ_ERRORS as error:
        if isinstance(error, OSError) and error.strerror:
            raise DataError(redacted(f"cannot read {path}: {error.strerror}")) from None
        raise DataError(redacted(f"cannot read {path}, which may be truncated or damaged: {error}")) from None


@contextmanager
def opened(path: str) -> Iterator[IO[bytes]]:
    """Opens a file's raw bytes, without decompressing them."""
    with reporting(path):
        if streams.is_stream(path):
            yield cast(IO[bytes], streams.Reader(path))
            return
        system, name = remote_system(path) if "://" in path else (io, path)
        with system.open(name, "rb") as file:
            yield file


@contextmanager
def open_binary(path: str) -> Iterator[tuple[IO[bytes], bool]]:
    """Yields a file's content, decompressed if its first bytes say so, and whether it can seek."""
    if snapshot := snapshot_at(path):
        raise DataError(
            f"the {snapshot.kind} table {snapshot.root} is not text; give its `format` as parquet, "
            "and no pipe_command"
        )
    with opened(path) as file, ExitStack() as stack:
        if isinstance(file, streams.Reader):
            magic = file.peek(archives.MAGIC_BYTES)
        else:
            magic = file.read(archives.MAGIC_BYTES)
            file.seek(0)
        content = archives.unpacked(path, file, magic, stack)
        yield (file, file.seekable()) if content is None else (content, False)


class Stream:
    """A byte stream over a `read` function, which may return any number of bytes, and b"" only at the end."""

    def __init__(
        self, read: Callable[[int], bytes], seekable: IO[bytes] | None = None, *, live: bool = False
    ) -> None:
        """Wraps `read`. A `live` stream returns what has arrived, without waiting for the full size."""
        self._read, self.live = read, live
        self._file = seekable
        self._held = b""

    def read(self, size: int) -> bytes:
        """Reads `size` bytes, or fewer at the end or from a live stream."""
        parts = []
        while size > 0 and (data := self._held or self._read(size)):
            parts.append(data[:size])
            self._held = data[size:]
            size = 0 if self.live else size - len(data)
        return b"".join(parts)

    def read_about(self, size: int) -> bytes:
        """Reads `size` bytes and, in a local file, on to a nearby line end, which saves two copies."""
        if isinstance(self._file, io.BufferedReader):
            start = self._file.tell() - len(self._held)
            self._file.seek(start + size)
            size += len(self._file.readline(size))
            self._file.seek(start)
            self._held = b""
        return self.read(size)

    def put_back(self, data: bytes) -> None:
        self._held = data + self._held

    def skip(self, count: int) -> None:
        count -= len(self.read(min(count, len(self._held))))
        if self._file:
            self._file.seek(count, io.SEEK_CUR)
            return
        while data := self.read(min(count, 1 << 20)):
            count -= len(data)


@contextmanager
def open_text(path: str, encoding: str | None = None, *, maybe_binary: bool = False) -> Iterator[Stream]:
    """Yields a file's text, converted from `encoding` (by default UTF-8) to UTF-8 with no byte-order mark.

    The readers validate UTF-8 themselves, so that they can name the line. With `maybe_binary`, carriage
    returns in UTF-8 input are not taken for old Mac line ends.
    """
    with open_binary(path) as (file, seekable):
        stream = Stream(file.read, file if seekable else None, live=isinstance(file, streams.Reader))
        is_utf8 = codecs.lookup(encoding or "utf-8").name in ("utf-8", "utf-8-sig")
        head = stream.read(1 << 16)
        if head.startswith(codecs.BOM_UTF8) and not is_utf8:
            raise DataError(
                f"{path} is marked as UTF-8, not {encoding}; set the format's `encoding` to utf-8"
            )
        stream.put_back(head.removeprefix(codecs.BOM_UTF8))
        old_mac_lines = not maybe_binary and b"\r" in head[:-2] and b"\n" not in head
        yield stream if is_utf8 and not old_mac_lines else _transcoded(stream, path, encoding or "utf-8")


def _transcoded(stream: Stream, path: str, encoding: str) -> Stream:
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)

    def read(size: int) -> bytes:
        while True:
            data = stream.read(size)
            try:
                text = decoder.decode(data, final=not data)
            except UnicodeError as error:
                raise DataError(f"{path} is not {encoding} text ({error}); {STATE_ENCODING}") from None
            if text or not data:
                return text.encode()

    text = Stream(read, live=stream.live)
    text.put_back(text.read(len(codecs.BOM_UTF8)).removeprefix(codecs.BOM_UTF8))
    return text
