"""Reads single arrays of an Orbax tree directly through TensorStore, where Orbax keeps them.

Orbax's own restore reads a whole tree, or parses all of its metadata again for each array that is asked for.
"""

import contextlib
import json
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from slotgraph.executor.system.locations import local_copy


@contextlib.contextmanager
def plainly_named(folder: Path) -> Iterator[Path]:
    """Yields the folder, or a link to it if Orbax or TensorStore would read its path as a pattern or URL."""
    folder = folder.resolve()
    if re.fullmatch(r"[\w./-]*", str(folder), re.ASCII) and "__lock" not in str(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="slotgraph-") as scratch:
        (link := Path(scratch, "link")).symlink_to(folder)
        yield link


@contextlib.contextmanager
def opened_tree(folder: Path) -> Iterator[Callable[[str], np.ndarray]]:
    """Yields a function that reads the array with a given key."""
    import tensorstore

    with local_copy(folder) as local, plainly_named(local) as path:
        driver = "zarr3" if json.loads((path / "_METADATA").read_bytes()).get("use_zarr3") else "zarr"
        base = {"driver": "file", "path": f"{path}/"}
        # The cache holds the tree's index, which every read needs.
        context = tensorstore.Context({"cache_pool": {"total_bytes_limit": 8 << 20}})
        store = tensorstore.KvStore.open({"driver": "ocdbt", "base": base}, context=context).result()

        def read(key: str) -> np.ndarray:
            array = tensorstore.open({"driver": driver}, kvstore=store / f"{key}/", read=True).result()
            return np.asarray(array.read().result())

        yield read
