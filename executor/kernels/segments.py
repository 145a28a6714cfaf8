"""Deduplication and segment sums that are deterministic on an accelerator.

An accelerator's scatter adds atomically, in any order, and its deterministic scatter is many times slower. So
items are sorted by their position, and each run is summed by a scan.
"""

import jax
import jax.numpy as jnp
from jax import Array

from slotgraph.executor.kernels import Runs

_BLOCK = 8  # the items that a scan adds directly. Each level of blocks costs two kernels


def scattered(into: Array, places: Array, values: Array, wanted: Array) -> Array:
    """Writes the wanted values to their places, which must differ.

    The others get distinct negative indices, since an accelerator's scatter is fast and deterministic only if
    no two indices are equal, even those that it drops.
    """
    places = jnp.where(wanted, places, -1 - jnp.arange(len(places)))
    return into.at[places].set(values, mode="drop", unique_indices=True, wrap_negative_indices=False)


def _is_last_of_run(owners: Array) -> Array:
    return jnp.append(owners[1:] != owners[:-1], True)


def _running_sums(items: Array, owners: Array) -> Array:
    """Returns the sum of each item and the earlier ones of its run: first within blocks, then across them."""
    count, width = items.shape
    items = jnp.pad(items, ((0, -count % _BLOCK), (0, 0))).reshape(-1, 1, _BLOCK, width)
    owners = jnp.pad(owners, (0, -count % _BLOCK)).reshape(-1, _BLOCK, 1)
    is_added = (owners == owners.mT) & jnp.tri(_BLOCK, dtype=bool)
    sums = jnp.where(is_added[..., None], items, 0).sum(2)
    if len(sums) > 1:
        carried = jnp.pad(_running_sums(sums[:-1, -1], owners[:-1, -1, 0]), ((1, 0), (0, 0)))
        sums += jnp.where(owners == jnp.roll(owners[:, -1:], 1, 0), carried[:, None], 0)
    return sums.reshape(-1, width)[:count]


def sums_of_runs(items: Array, owners: Array, count: int) -> Array:
    """Sums the items of each owner below `count`. An owner's items stand together."""
    if not items.size:
        return jnp.zeros((count, items.shape[1]), items.dtype)
    is_last = _is_last_of_run(owners) & (owners >= 0)
    ends = scattered(jnp.full(count, len(items)), owners, jnp.arange(len(items)), is_last)
    return _running_sums(items, owners).at[ends].get(mode="fill", fill_value=0)


def runs_of(positions: Array) -> Runs:
    return Runs(*jax.lax.sort_key_val(positions, jnp.arange(len(positions))))


def deduplicate(rows: Array, is_real: Array, table_rows: int) -> tuple[Array, Array, Array, Runs]:
    """Returns the distinct real rows, their number, each row's position among them, and the positions' runs.

    Padding gets zeros, and is in no run. Rows are numbered as the host numbers them, by first appearance,
    since a sum's rounding depends on where its run lies.
    """
    ordered, order = runs_of(jnp.where(is_real, rows, table_rows))
    at, zeros, is_real = jnp.arange(len(rows)), jnp.zeros_like(rows), ordered < table_rows
    starts = jax.lax.cummax(jnp.where(ordered != jnp.roll(ordered, 1), at, 0))
    firsts, is_last = order[starts], _is_last_of_run(ordered)
    # Each run's length is noted at its row's first appearance, so running sums give its number and its place.
    lengths = scattered(zeros, firsts, at - starts + 1, is_last & is_real)
    numbers, new_starts = (lengths > 0).cumsum() - 1, lengths.cumsum() - lengths
    owners = jnp.where(is_real, numbers[firsts], -1)
    places = jnp.where(is_real, new_starts[firsts] + at - starts, at)
    runs = Runs(*(zeros.at[places].set(each, unique_indices=True) for each in (owners, order)))
    unique = scattered(zeros[:table_rows], numbers, rows, lengths > 0)
    return unique, numbers[-1] + 1, scattered(zeros, order, owners, is_real), runs
