"""Finds the data files in folders, and the snapshots of the tables among them.

A snapshot is named by the file that committed it. That file never changes, so its path and its content
identify the table's rows, just as they do those of any other file.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import cache
from typing import NamedTuple
from urllib.parse import unquote

from slotgraph.graph.errors import DataError

DELTA, ICEBERG = "Delta Lake", "Iceberg"

_DELTA_COMMIT = re.compile(r"\d{20}\.json")
_ICEBERG_METADATA = re.compile(r"v?(\d+)\b.*\.metadata\.json(\.gz)?")
_SPARK_LOG = "_spark_metadata"
# A folder is such a table if each of the patterns matches one of its entries.
_UNREADABLE = {
    "Hudi": [r"\.hoodie"],
    "Paimon": ["snapshot", "schema", "manifest"],
    "Lance": ["_versions", "data"],
    "Hive ACID": [r"(delete_)?delta_0\d{6}_0\d{6}(_\w+)?|base_0\d{6}(_v\d+)?"],
    "DuckLake": [r"ducklake-[-0-9a-f]{36}(-delete)?\.parquet"],
}
_MAY_BE_IN_A_TABLE = re.compile(r"part-.*|.*\.(parquet|orc|avro|lance)")


class Snapshot(NamedTuple):
    """One version of a table."""

    kind: str
    root: str
    path: str


def snapshot_at(path: str) -> Snapshot | None:
    """Returns the snapshot that this file committed, if it is such a file."""
    log, name = os.path.split(path)
    root, log_name = os.path.split(log)
    if log_name == "_delta_log" and _DELTA_COMMIT.fullmatch(name):
        return Snapshot(DELTA, root or ".", path)
    if log_name == "metadata" and _ICEBERG_METADATA.fullmatch(name):
        return Snapshot(ICEBERG, root or ".", path)
    return None


def is_hidden(name: str) -> bool:
    """Returns whether this is a dot file, a marker like _SUCCESS, or unfinished work like _temporary."""
    is_partition = "=" in name
    return name.startswith(".") or (name.startswith("_") and not is_partition) or name.endswith("._COPYING_")


def visible_matches(pattern: str, matches: Iterable[str]) -> list[str]:
    """Drops the matches that have a hidden part in their path, unless the pattern names it explicitly."""
    spelt_out = [part for part in pattern.split("/") if is_hidden(part)]

    def is_visible(name: str) -> bool:
        return not is_hidden(name) or any(fnmatchcase(name, part) for part in spelt_out)

    return [match for match in matches if all(map(is_visible, match.split("/")))]


def _resolved(path: str) -> str:
    return path.rstrip("/") if "://" in path else os.path.realpath(path)


def _folders_above(file: str) -> Iterator[str]:
    scheme, separator, path = file.rpartition("://")
    folder = os.path.dirname(path) if separator else os.path.realpath(os.path.dirname(path))
    while folder.strip("/"):
        yield scheme + separator + folder
        folder = os.path.dirname(folder)


class Finder:
    """Finds the data files in folders, leaving out what a table's or a stream's log has not committed."""

    def __init__(self, entries: Callable[[str], Mapping[str, bool]], read: Callable[[str], bytes]) -> None:
        """Takes `entries`, which lists a folder's names and whether each is a folder, and `read`."""
        self._entries, self._read = entries, read
        self.table_kind = cache(self._table_kind)
        self._committed = cache(self._committed_by_spark)
        self._abandoned = cache(self._abandoned_by_databricks)

    def named_file(self, path: str) -> str:
        """Returns the path of a file that was named directly, or by a shell glob, if it is committed data."""
        if _MAY_BE_IN_A_TABLE.fullmatch(os.path.basename(path)) and not self._is_data(path, set()):
            raise DataError(
                f"{path} was never committed by the Spark job that wrote it, or was replaced; give its folder"
            )
        return path

    def data_in(self, files: Iterable[str], folders: Iterable[str]) -> list[str]:
        """Returns the data among these files and below these folders. A table gives its latest snapshot."""
        tables: dict[str, str] = {}
        found = set(files)
        waiting = list(folders)
        while waiting:
            folder = waiting.pop()
            if kind := self.table_kind(folder):
                tables[_resolved(folder)] = self._latest_snapshot(folder, kind)
                continue
            for name, is_folder in self._entries(folder).items():
                if not is_hidden(name):
                    (waiting.append if is_folder else found.add)(os.path.join(folder, name))
        roots = set(tables)
        return [*tables.values(), *(file for file in found if self._is_data(file, roots))]

    def _is_data(self, file: str, tables_read: set[str]) -> bool:
        name = os.path.basename(file)
        for folder in _folders_above(file):
            if folder in tables_read:
                return False
            try:
                kind, entries = self.table_kind(folder), self._entries(folder)
            except OSError:  # a user may read a file without the right to list the folders above it
                return True
            if kind:
                _check_readable(folder, kind)
                raise DataError(
                    f"{file} is part of the {kind} table {folder}, whose files also hold overwritten and "
                    "deleted rows; give the table's own folder"
                )
            if _SPARK_LOG in entries:
                return name in self._committed(folder)
            if "-tid-" in name and name in self._abandoned(folder):
                return False
        return True

    def _table_kind(self, folder: str) -> str | None:
        entries = self._entries(folder)
        if entries.get("_delta_log"):
            return DELTA
        if entries.get("metadata") and self._iceberg_versions(folder):
            return ICEBERG
        for kind, patterns in _UNREADABLE.items():
            if all(any(map(re.compile(pattern).fullmatch, entries)) for pattern in patterns):
                return kind
        return None

    def _latest_snapshot(self, folder: str, kind: str) -> str:
        _check_readable(folder, kind)
        if kind == ICEBERG:
            return os.path.join(folder, "metadata", self._current_iceberg_metadata(folder))
        log = os.path.join(folder, "_delta_log")
        commits = list(filter(_DELTA_COMMIT.fullmatch, self._entries(log)))
        if not commits:
            raise DataError(f"{folder} is a Delta Lake table with no commit in its _delta_log")
        return os.path.join(log, max(commits))

    def _iceberg_versions(self, folder: str) -> dict[str, int]:
        matches = map(_ICEBERG_METADATA.fullmatch, self._entries(os.path.join(folder, "metadata")))
        return {match[0]: int(match[1]) for match in matches if match}

    def _current_iceberg_metadata(self, folder: str) -> str:
        """Returns the metadata file that the version hint names, or else the highest version.

        Raises if two files have the highest version, or version 0.
        """
        log, versions = os.path.join(folder, "metadata"), self._iceberg_versions(folder)
        if "version-hint.text" in self._entries(log):
            hint = self._read(os.path.join(log, "version-hint.text")).strip()
            for name in versions:
                if hint in (name.encode(), name.removesuffix(".metadata.json").encode()):
                    return name
        # Two files share the last version if a commit lost a race, and the first if the table was recreated.
        for number in (0, max(versions.values())):
            rivals = sorted(name for name in versions if versions[name] == number)
            if len(rivals) > 1:
                raise DataError(
                    f"the Iceberg table {folder} has both {rivals[0]} and {rivals[1]}, so only its catalog "
                    f"knows its current state; give the file in {log} that is its `metadata_location` there"
                )
        return rivals[0]

    def _committed_by_spark(self, folder: str) -> set[str]:
        """Returns the names of the files that a structured stream has committed. Each name is unique."""
        log, committed = os.path.join(folder, _SPARK_LOG), set[str]()
        batches = [name for name in self._entries(log) if re.fullmatch(r"\d+(\.compact)?", name)]
        for batch in sorted(batches, key=lambda name: -int(name.removesuffix(".compact"))):
            path = os.path.join(log, batch)
            try:
                _version, *records = self._read(path).splitlines()
                committed |= {unquote(os.path.basename(json.loads(each)["path"])) for each in records}
            except (ValueError, KeyError, TypeError):
                raise _damaged(path) from None
            if batch.endswith(".compact"):  # it holds all that is left of the earlier batches
                break
        return committed

    def _abandoned_by_databricks(self, folder: str) -> set[str]:
        """Returns the names of the files that a write has replaced, or has begun and not committed."""
        entries, abandoned = self._entries(folder), set[str]()
        for marker in entries:
            write = marker.removeprefix("_started_")
            if write != marker and f"_committed_{write}" not in entries:
                abandoned.update(name for name in entries if f"-tid-{write}-" in name)
            elif marker.startswith("_committed_"):
                path = os.path.join(folder, marker)
                try:
                    abandoned.update(json.loads(self._read(path)).get("removed", ()))
                except (ValueError, AttributeError, TypeError):
                    raise _damaged(path) from None
        return abandoned


def _damaged(log: str) -> DataError:
    return DataError(f"{log} is damaged, so it is unknown which files Spark committed")


def _check_readable(folder: str, kind: str) -> None:
    if kind in _UNREADABLE:
        raise DataError(f"{folder} is a {kind} table, which slotgraph cannot read; export it as Parquet")
