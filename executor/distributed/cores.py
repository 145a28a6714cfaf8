"""Divides a machine's cores among its workers, whose threads would otherwise compete for them."""

import contextlib
import os
import sys
from itertools import pairwise
from pathlib import Path

from slotgraph.executor.distributed.partition import even_edges


def _place(core: int) -> list[int]:
    """Returns a sort key that groups the hardware threads of a physical core, and the cores of a socket."""
    topology = Path(f"/sys/devices/system/cpu/cpu{core}/topology")
    files = (topology / name for name in ("physical_package_id", "core_id"))
    return [*(int(file.read_text()) for file in files if file.exists()), core]


def cores_for(workers: int) -> list[list[int]]:
    """Returns each worker's cores. The lists are empty if there are too few, or the system isn't Linux."""
    cores = sorted(os.sched_getaffinity(0), key=_place) if sys.platform == "linux" else []
    cores = cores if len(cores) >= workers else []
    return [cores[start:stop] for start, stop in pairwise(even_edges(0, len(cores), workers))]


def stop_preempting() -> None:
    """Switches to Linux's batch scheduling, in which a waking thread does not preempt a running one.

    Otherwise Gloo's receiver displaces the sender, and then spins for a lock that the sender holds.
    """
    with contextlib.suppress(OSError):
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
