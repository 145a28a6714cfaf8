"""Where caches live."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path | None:
    """Creates and returns a private cache folder, or None if the home folder is missing or read-only."""
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "slotgraph" / name
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return None
    return folder
