"""The counts of the values that were too rare for a run's vocabularies, which the next day's run adds to."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.executor.distributed.process_group import current_workers, notice
from slotgraph.executor.system import array_files
from slotgraph.executor.system.locations import write_file
from slotgraph.graph.errors import StorageError

FILE, FORMAT, VERSION = "counts.npz", "slotgraph-counts", 1


def save(folder: Path, features: FittedFeatures, waiting: Mapping[str, np.ndarray]) -> None:
    """Writes the counts beside the model, since they are no part of it."""
    tables = [table for table, counts in waiting.items() if len(counts)]
    if current_workers().index or not tables:
        return
    arrays: dict[str, np.ndarray] = {}
    for number, table in enumerate(tables):
        keys, counts = waiting[table].T
        arrays |= {
            f"keys_{number}": keys,
            f"counts_{number}": counts.astype(np.min_scalar_type(counts.max())),
        }
    write_file(
        folder / FILE,
        array_files.packed(FORMAT, VERSION, {"features": features.digest, "tables": tables}, arrays),
    )


def load(folder: Path, features: FittedFeatures) -> dict[str, np.ndarray]:
    """Reads the counts of the run that this folder is part of. Without them, counting starts afresh."""
    paths = (each / FILE for each in (folder, folder.parent, folder.parent.parent))
    for path in (path for path in paths if path.is_file()):
        try:
            manifest, arrays = array_files.unpacked(path, FORMAT, VERSION)
            if manifest["features"] == features.digest:
                parts = (
                    [arrays[f"{part}_{at}"] for part in ("keys", "counts")] for at in range(len(arrays) // 2)
                )
                stacked = (np.stack(each, 1, dtype=np.uint64).reshape(-1, 2) for each in parts)
                return dict(zip(manifest["tables"], stacked, strict=True))
        except (StorageError, LookupError, TypeError, ValueError) as error:
            notice(f"passing over the counts of rare values in {path}: {error}")
    return {}
