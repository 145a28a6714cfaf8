"""JAX's persistent compilation cache, set up for programs that compile quickly but start often."""

import os
from pathlib import Path


def enable_compilation_cache() -> None:
    """This changes global JAX settings. A folder that the user chose for JAX is kept."""
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is None:
        try:
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "slotgraph" / "xla"
            # Whoever can write to the cache can run code as its reader.
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except (OSError, RuntimeError):  # no home, or a read-only one: compile every time
            return
        jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
