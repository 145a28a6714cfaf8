"""Where a scope's state lives: on which devices, and how much of its tables on each."""

import contextlib
import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from slotgraph.executor.distributed.mesh import Mesh
from slotgraph.executor.distributed.process_group import ALONE, ProcessGroup, Replicas, current_workers
from slotgraph.executor.system.limits import usable_cores, visible_cores
from slotgraph.executor.system.locations import as_path, is_remote
from slotgraph.executor.system.memory import device_memory
from slotgraph.graph.errors import ProgramError, check_count
from slotgraph.graph.ir import HOST, Graph, Stage
from slotgraph.graph.layout.shards import KINDS, Cluster
from slotgraph.graph.layout.sizes import parse_bytes
from slotgraph.graph.plans.devices import pipeline_length, replicas

# XLA starts a thread for each core that it may run on. Under a quota, they would be throttled together.
if "NPROC" not in os.environ and usable_cores() < visible_cores():
    os.environ.setdefault("PJRT_NPROC", str(usable_cores()))


def ask_for_devices(count: int) -> None:
    """Makes JAX present the CPU as this many devices, if it hasn't started yet."""
    forced = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if count > max(jax.config.values["jax_num_cpu_devices"], 1) and not forced:
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", count)


def _devices(platform: str | None, processes: Sequence[int], count: int, start: int = 0) -> tuple[Any, ...]:
    """Returns `count` devices of each process, from its device `start` on."""
    pools = [jax.local_devices(process, platform) for process in processes]
    fewest, needed = min(map(len, pools)), start + count
    if fewest < needed:
        remedy = (
            f"; JAX had already started, so create Executor(devices={needed}) before anything else uses "
            f"JAX, or set JAX_NUM_CPU_DEVICES={needed}"
        )
        kind = pools[0][0].platform
        raise ProgramError(
            f"{needed} {kind} devices are needed, and there are {fewest}{remedy * (kind == HOST)}"
        )
    return tuple(device for pool in pools for device in pool[start:needed])


@functools.cache
def _least_memory(workers: ProcessGroup, devices: int) -> int | None:
    """Returns the least memory of any worker's device, so that all workers arrive at the same plan."""
    own = device_memory(jax.local_devices()[0], devices)
    sizes = [each["bytes"] for each in workers.gather("planning", {"bytes": own})]
    return None if None in sizes else min(sizes)


@dataclass(frozen=True)
class Placement:
    """The devices that a scope's state lives on, and its tables' budget and sharding."""

    devices: int | None = None  # the number that each worker uses
    table_budget: int | None = None
    table_dir: str | None = None
    sharding: tuple[tuple[str, str], ...] = ()
    sync_every: int | None = None
    table_dtype: str = "float32"
    product_dtype: str = "float32"
    workers: ProcessGroup = field(default=ALONE, repr=False)

    def __post_init__(self) -> None:
        # This is checked here, since fleet's strategy may set one option and an executor the other.
        if self.sync_every is not None and self.table_dtype == "bfloat16":
            raise ProgramError("geo training merges small changes, which bfloat16 tables would round away")

    @property
    def copies(self) -> int:
        """The number of copies of the state: one for each worker in geo training, and otherwise one."""
        return self.workers.count if self.sync_every else 1

    @property
    def _sharers(self) -> ProcessGroup:
        """The workers that take each step together."""
        return ALONE if self.copies > 1 else self.workers

    def replicas(self, graph: Graph) -> ProcessGroup:
        """Returns the workers that divide each batch with this one: all, or those of its pipeline stage."""
        workers, length = self._sharers, pipeline_length(graph, host_apart=False)
        if workers.count == 1 or length == 1:
            return workers
        if workers.count % length:
            raise ProgramError(
                f"each of the pipeline's {length} devices takes a worker, so the job needs {length} workers, "
                f"or a multiple for replicas, and it has {workers.count}"
            )
        return _replicas(workers, workers.count // length)

    def _count(self, graph: Graph) -> int:
        if self._sharers.count > 1 or (self.copies > 1 and not graph.pipelined):
            self.replicas(graph)
            return self.devices or jax.local_device_count()
        ask_for_devices(self.devices or pipeline_length(graph, host_apart=False))
        return self.devices or pipeline_length(graph, host_apart=_host_apart())

    def memory(self, devices: int) -> int | None:
        """Returns the bytes of memory that each device has, if each worker uses this many devices."""
        return _least_memory(self.workers, devices)

    def cluster(self, graph: Graph) -> Cluster:
        count = self._count(graph)
        memory, sharers = self.memory(count), self._sharers.count
        copies = self.workers.count // sharers
        return Cluster(
            count * sharers,
            memory,
            self.table_budget,
            self.sharding,
            _host_apart() and sharers == 1,
            copies,
            self.table_dtype,
            self.product_dtype,
        )

    def mesh(self, graph: Graph, stage: Stage | None) -> Mesh:
        """Returns the mesh of devices that runs one of the program's stages."""
        count, device = self._count(graph), stage.device if stage else 0
        if (workers := self._sharers).count > 1:
            each = self.replicas(graph).count
            first = device * each if isinstance(device, int) else workers.count - each
            holders = range(first, first + each)
            return Mesh(_devices(HOST if device == HOST else None, holders, count), workers, holders)
        size, own = replicas(graph, count, host_apart=_host_apart()), [jax.process_index()]
        if isinstance(device, int):
            _devices(None, own, count)
            return Mesh(_devices(None, own, size, device * size), workers, range(1))
        return Mesh(_devices(HOST, own, size, 0 if _host_apart() else count - size), workers, range(1))


@functools.cache
def _replicas(workers: ProcessGroup, count: int) -> ProcessGroup:
    return Replicas(workers, count) if count > 1 else ALONE


def _host_apart() -> bool:
    return jax.default_backend() != HOST


def placement_options(
    devices: int | None = None,
    table_budget: int | str | None = None,
    table_dir: str | os.PathLike[str] | None = None,
    sharding: Mapping[str, str] | None = None,
    sync_every: int | None = None,
    table_dtype: str | None = None,
    product_dtype: str | None = None,
) -> dict[str, Any]:
    """Checks the options that were given, and returns them as fields of a Placement."""
    options: dict[str, Any] = {}
    if devices is not None:
        if isinstance(devices, bool) or not hasattr(devices, "__index__") or devices < 1:
            raise ProgramError(f"devices is a number of devices, from 1 up, not {devices!r}")
        check_count("devices", devices, 1, ProgramError, most=1024)
        options["devices"] = int(devices)
    if sync_every is not None:
        check_count("sync_every", sync_every, 1, ProgramError)
        options["sync_every"] = int(sync_every)
    for name, dtype in {"table_dtype": table_dtype, "product_dtype": product_dtype}.items():
        if dtype not in (None, "float32", "bfloat16"):
            raise ProgramError(f"{name} is 'float32' or 'bfloat16', not {dtype!r}")
        options |= {name: dtype} if dtype else {}
    if table_budget is not None:
        options["table_budget"] = parse_bytes(table_budget, "table_budget")
    if table_dir is not None:
        if table_budget is None:
            raise ProgramError("table_dir holds the rows that are over table_budget, so it needs one")
        if is_remote(folder := as_path(table_dir)):
            raise ProgramError(f"table_dir is mapped into memory, so it must be local, unlike {table_dir}")
        options["table_dir"] = os.path.abspath(folder)
    if sharding is not None:
        if not isinstance(sharding, Mapping):
            raise ProgramError(f"sharding is a dict from tables' names to {', '.join(KINDS)}")
        for table, kind in sharding.items():
            if kind not in KINDS:
                raise ProgramError(f"the sharding {kind!r} of {table!r} is not one of {', '.join(KINDS)}")
        options["sharding"] = tuple(
            sorted((getattr(key, "name", key), kind) for key, kind in sharding.items())
        )
    return options


_job_options: dict[str, Any] = {}


def set_job_options(**options: Any) -> None:
    """Sets the default placement options, which come from fleet's strategy."""
    global _job_options
    _job_options = placement_options(**options)
    ask_for_devices(_job_options.get("devices", 1))


def default_placement() -> Placement:
    return _job_placement(current_workers(), *_job_options.items())


@functools.cache
def _job_placement(workers: ProcessGroup, *options: tuple[str, Any]) -> Placement:
    return Placement(workers=workers, **dict(options))
