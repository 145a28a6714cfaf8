"""How much memory and how many cores this process may use, within its containers' limits."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

PROC = Path("/proc/self")


@functools.cache
def _groups(controller: str, proc: Path) -> list[Path]:
    """Returns the folders of this process's control group and its ancestors, under cgroup v1 or v2."""
    folders = []
    with contextlib.suppress(OSError, ValueError):
        memberships = [line.split(":", 2) for line in (proc / "cgroup").read_text().splitlines()]
        for mount, _, system in (
            line.partition(" - ") for line in (proc / "mountinfo").read_text().splitlines()
        ):
            (root, place), (kind, *_, options) = mount.split()[3:5], system.split()
            wanted = "" if kind == "cgroup2" else controller
            if kind == "cgroup2" or (kind == "cgroup" and controller in options.split(",")):
                for _, names, path in memberships:
                    if wanted not in names.split(","):
                        continue
                    own = Path(path)
                    below = own.relative_to(root) if own.is_relative_to(root) else Path()
                    folders += [Path(place) / each for each in (below, *below.parents)]
    return folders


def _settings(controller: str, *names: str) -> Iterator[list[str]]:
    """Yields the words in these files, for each control group that has them."""
    for folder in _groups(controller, PROC):
        with contextlib.suppress(OSError):
            yield [word for name in names for word in (folder / name).read_text().split()]


def host_memory() -> tuple[int, int]:
    """Returns the total and the available bytes of memory.

    Cached files count as available, since the kernel gives them up.
    """
    import psutil  # scoring starts without it

    memory = psutil.virtual_memory()
    total, available = memory.total, memory.available
    for limit_file, used_key in (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")):
        for limit, *stat in _settings("memory", limit_file, "memory.stat"):
            if limit.isdigit():
                used = int(dict(zip(stat[::2], stat[1::2], strict=False)).get(used_key, 0))
                total, available = min(total, int(limit)), min(available, int(limit) - used)
    return total, available


def visible_cores() -> int:
    """Returns how many cores the process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_cores() -> int:
    """Returns the number of visible cores, or fewer if a CPU quota allows less."""
    cores = visible_cores()
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        for quota, period in _settings("cpu", *names):
            cores = min(cores, math.ceil(int(quota) / int(period))) if quota.isdigit() else cores
    return cores


def parsing_threads() -> int:
    """Returns one thread for each usable core, up to the 16 that one stream of chunks can keep busy."""
    return min(usable_cores(), 16)
