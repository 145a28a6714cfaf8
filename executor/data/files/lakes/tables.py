"""Opens a table's snapshot with the library for its kind, which is installed as an extra."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from slotgraph.executor.data.files import lakes
from slotgraph.executor.data.files.lakes.finding import DELTA, ICEBERG, Snapshot
from slotgraph.graph.errors import DataError

_EXTRAS = {DELTA: "delta", ICEBERG: "iceberg"}  # each is also the name of its module


@contextmanager
def open_table(snapshot: Snapshot) -> Iterator[Any]:
    """Yields an object with an Arrow `schema` and `batches(names, size)`."""
    extra = _EXTRAS[snapshot.kind]
    try:
        module = importlib.import_module(f"{lakes.__name__}.{extra}")
    except ImportError as error:
        raise DataError(
            f"the {snapshot.kind} table {snapshot.root} needs a library ({error}); "
            f"run: pip install 'slotgraph[{extra}]'"
        ) from None
    try:
        yield module.Table(snapshot)
    except DataError:
        raise
    except Exception as error:  # the libraries' errors have no common base
        raise DataError(f"cannot read the {snapshot.kind} table {snapshot.root}: {error}") from error
