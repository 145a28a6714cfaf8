"""Reads partition keys: the columns that Hive, Spark and pyarrow put in folder names, as in site=a/part-0."""

import os
from collections.abc import Sequence
from urllib.parse import unquote

_NULL = "__HIVE_DEFAULT_PARTITION__"


def _unquoted(name: str) -> str:
    return unquote(os.fsencode(name), errors="backslashreplace")  # bytes that aren't UTF-8 stay distinct


def partition_of(path: str) -> dict[str, str]:
    """Returns the partition keys and values in a file's path. They supply columns that the file lacks."""
    folders = (path if "://" in path else os.path.abspath(path)).split("/")[:-1]
    pairs = (folder.partition("=") for folder in folders)
    return {
        _unquoted(key): "" if value == _NULL else _unquoted(value)
        for key, equals, value in pairs
        if key and equals
    }


def partition_columns(given: Sequence[str], files: Sequence[str]) -> dict[str, list[str]]:
    """Returns each file's value for the partition keys that are columns of the data.

    Those are the keys that lie below a folder that was given, or differ from file to file. Any others are
    just part of the data's location.
    """
    partitions = list(map(partition_of, files))
    keys = dict.fromkeys(key for each in partitions for key in each)
    columns = {key: [each.get(key, "") for each in partitions] for key in keys}
    above = {key for path in given for key in partition_of(os.path.expanduser(path).rstrip("/") + "/")}
    return {key: values for key, values in columns.items() if key not in above or len(set(values)) > 1}
