"""JAX's persistent compilation cache, set up for programs that compile quickly but start often."""

import contextlib
from pathlib import Path

from slotgraph.executor.system.caches import cache_folder

MOST_BYTES = 512 << 20


def _tidy(folder: Path) -> None:
    """Deletes truncated entries and, beyond the size limit, the least recently used ones."""
    from slotgraph.executor.system.jax_private import is_whole_cache_entry

    marker, entries, total = folder / ".checked", [], 0
    checked = marker.stat().st_mtime - 2 if marker.exists() else 0  # some file systems round times
    marker.touch()
    for path in folder.glob("*-cache"):
        with contextlib.suppress(FileNotFoundError):  # another process is tidying too
            entries.append((path.stat(), path))
    for status, path in sorted(entries, key=lambda entry: -max(entry[0].st_atime, entry[0].st_mtime)):
        total += status.st_size
        with contextlib.suppress(FileNotFoundError):
            if total > MOST_BYTES or (
                status.st_mtime >= checked and not is_whole_cache_entry(path.read_bytes())
            ):
                path.unlink()


def enable_compilation_cache() -> None:
    """Turns on JAX's persistent cache, which changes global JAX settings.

    If the user chose a cache folder for JAX, it is used and never tidied.
    """
    import jax

    from slotgraph.executor.system.jax_private import cache_from_every_process

    if jax.config.values["jax_compilation_cache_dir"] is None:
        # Whoever can write to the cache can run code as its reader, so the folder is private.
        if (folder := cache_folder("xla")) is None:
            return
        try:
            _tidy(folder)
        except OSError:  # a read-only folder: compile every time
            return
        jax.config.update("jax_compilation_cache_dir", str(folder))
        cache_from_every_process()
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
