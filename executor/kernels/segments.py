"""Segment sums that are deterministic on an accelerator.

An accelerator's scatter adds atomically, in any order, and its deterministic scatter takes one item at a
time. So items are sorted by their position, and each run is summed by a scan.
"""

import jax
import jax.numpy as jnp
from jax import Array


def sums_of_runs(items: Array, owners: Array, offsets: Array) -> Array:
    """Sums each run of items. Run r goes from `offsets[r]` to `offsets[r + 1]`, and its `owners` are r."""

    def join(earlier: tuple[Array, Array], later: tuple[Array, Array]) -> tuple[Array, Array]:
        return later[0], later[1] + jnp.where(earlier[0] == later[0], earlier[1], 0)

    _, totals = jax.lax.associative_scan(join, (owners[:, None], items))
    return jnp.where((offsets[1:] > offsets[:-1])[:, None], totals.at[offsets[1:] - 1].get(mode="clip"), 0)


def sums_by_position(items: Array, positions: Array, count: int) -> Array:
    owners, order = jax.lax.sort_key_val(positions, jnp.arange(len(positions)))
    offsets = jnp.searchsorted(owners, jnp.arange(count + 1), method="scan_unrolled")
    return sums_of_runs(items[order], owners, offsets)
