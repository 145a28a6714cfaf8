"""Joining a job of several processes, from `slotgraph launch`, Slurm or Open MPI, and leaving it."""

import atexit
import functools
import ipaddress
import logging
import os
import sys
from typing import Any, NoReturn

from slotgraph.executor.distributed.process_group import ALONE, STARTING_MINUTES, current_workers, set_workers
from slotgraph.graph.errors import ProgramError, SlotgraphError

COORDINATOR, WORKERS, WORKER, LOCAL_DEVICES = (
    f"SLOTGRAPH_{name}" for name in ("COORDINATOR", "WORKERS", "WORKER", "LOCAL_DEVICES")
)
_SCHEDULERS = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE")
_HEARTBEAT_SECONDS = 30


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def check_joined() -> None:
    if current_workers() is ALONE and os.environ.get(WORKERS, "1") != "1":
        raise ProgramError(f"this process is one of {os.environ[WORKERS]} workers; call fleet.init() first")


def _launched_settings() -> dict[str, Any]:
    try:
        address, count, index = os.environ[COORDINATOR], int(os.environ[WORKERS]), int(os.environ[WORKER])
    except (KeyError, ValueError) as error:
        raise ProgramError(
            f"a worker needs {COORDINATOR}, {WORKERS} and {WORKER} to be set: {error}"
        ) from None
    host = address.rpartition(":")[0]
    if is_loopback(host):
        from slotgraph.executor.system.jax_private import keep_collectives_on

        keep_collectives_on(host.strip("[]"))
    own = os.environ.get(LOCAL_DEVICES)
    return {
        "coordinator_address": address,
        "coordinator_bind_address": address if is_loopback(host) else None,
        "num_processes": count,
        "process_id": index,
        "local_device_ids": own and [int(each) for each in own.split(",")],
        "cluster_detection_method": "deactivate",
    }


def join() -> None:
    """Nothing happens in a process that is on its own."""
    if os.environ.get("PADDLE_TRAINERS_NUM", "1") != "1":
        raise ProgramError(
            "PADDLE_TRAINERS_NUM asks for Paddle's launcher; start the job with slotgraph launch"
        )
    launched = os.environ.get(WORKERS, "1") != "1"
    by_hand = "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()
    scheduled = any(os.environ.get(variable, "1") != "1" for variable in _SCHEDULERS)
    if current_workers() is not ALONE or not (launched or scheduled or by_hand):
        return
    import jax

    from slotgraph.executor.distributed.collectives import DistributedGroup
    from slotgraph.executor.system.jax_private import process_count_and_index

    if not by_hand:
        jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM over
        for stage in ("local", "global"):
            jax.config.update(f"jax_cpu_get_{stage}_topology_timeout_minutes", STARTING_MINUTES)
        try:
            jax.distributed.initialize(
                **(_launched_settings() if launched else {}), heartbeat_timeout_seconds=_HEARTBEAT_SECONDS
            )
        except (RuntimeError, ValueError) as error:
            raise ProgramError(f"cannot join the job: {error}") from None
    count, index = process_count_and_index()
    if count > 1:
        # XLA pairs up collectives by a fingerprint of their program, which covers the Python call stacks
        # recorded in it. ProcessGroup that came to a program by different calls would wait for ever.
        jax.config.update("jax_traceback_in_locations_limit", 0)
        set_workers(DistributedGroup(count, index))
        sys.excepthook = functools.partial(_fail, sys.excepthook)
        atexit.register(_leave)


def abandon(status: int) -> NoReturn:
    """Exit without waiting for the other workers, who then stop too."""
    if current_workers() is ALONE:
        sys.exit(status)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _fail(report: Any, kind: type[BaseException], *details: Any) -> None:
    report(kind, *details)
    abandon(130 if issubclass(kind, KeyboardInterrupt) else 1)


def _leave() -> None:
    """Another worker may still want this one's shards, to save them."""
    try:
        current_workers().gather("exiting", {})
    except SlotgraphError as error:
        logging.getLogger("slotgraph").error(str(error))
        abandon(1)
