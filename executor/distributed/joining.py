"""Joins and leaves a job of several processes, started by `slotgraph launch`, Slurm or Open MPI."""

import atexit
import contextlib
import functools
import logging
import os
import socket
import sys
import time
from typing import Any, NoReturn

from slotgraph.executor.distributed.cores import stop_preempting
from slotgraph.executor.distributed.environment import (
    COORDINATOR,
    WORKERS,
    Membership,
    is_under_mpirun,
    membership,
    scheduler_port,
)
from slotgraph.executor.distributed.process_group import ALONE, PATIENCE_SECONDS, current_workers, set_workers
from slotgraph.executor.distributed.roll_call import are_one_job
from slotgraph.graph.errors import ProgramError, SlotgraphError

_HEARTBEAT_SECONDS, _EAGER_SECONDS = 30, 10
_TIMEOUT_FLAG = "--xla_cpu_collective_timeout_seconds"  # half an hour by default; no compiler option sets it


def check_joined() -> None:
    if current_workers() is ALONE and os.environ.get(WORKERS, "1") != "1":
        raise ProgramError(f"this process is one of {os.environ[WORKERS]} workers; call fleet.init() first")


def _wait_for_coordinator(address: str) -> None:
    """Polls briefly for the coordinator, since JAX retries only after a second. JAX reports a failure."""
    (host, _, port), deadline = address.rpartition(":"), time.monotonic() + _EAGER_SECONDS
    while time.monotonic() < deadline:
        with (
            contextlib.suppress(OSError, ValueError),
            socket.create_connection((host.strip("[]"), int(port)), 1),
        ):
            return
        time.sleep(0.02)


def _coordinator(own: Membership) -> str:
    """Returns the first worker's address."""
    if own.coordinator:
        return own.coordinator
    from slotgraph.executor.system.jax_private import first_scheduled_address

    try:
        return first_scheduled_address(scheduler_port(), under_mpirun=is_under_mpirun())
    except (KeyError, RuntimeError) as error:
        raise ProgramError(
            f"the scheduler does not name its first machine ({error}); set {COORDINATOR}=HOST:PORT, "
            f"or {WORKERS}=1 if the tasks are independent"
        ) from None


def _initialize(own: Membership, coordinator: str) -> None:
    import jax

    from slotgraph.executor.system.jax_private import keep_collectives_on

    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM over
    for stage in ("local", "global"):
        jax.config.update(f"jax_cpu_get_{stage}_topology_timeout_minutes", PATIENCE_SECONDS // 60)
    if _TIMEOUT_FLAG not in (flags := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"{flags} {_TIMEOUT_FLAG}={PATIENCE_SECONDS}".strip()
    stop_preempting()
    if own.number:
        _wait_for_coordinator(coordinator)
    if host := own.host:
        keep_collectives_on(host)
    try:
        jax.distributed.initialize(
            coordinator,
            own.workers,
            own.number,
            own.devices,
            cluster_detection_method="deactivate",
            coordinator_bind_address=own.coordinator if host else None,
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        )
    except (RuntimeError, ValueError) as error:
        raise ProgramError(f"cannot join the job: {error}") from None


def join() -> None:
    """Joins this process to its job's other workers, if it has any."""
    if os.environ.get("PADDLE_TRAINERS_NUM", "1") != "1":
        raise ProgramError(
            "PADDLE_TRAINERS_NUM asks for Paddle's launcher; start the job with slotgraph launch"
        )
    if current_workers() is not ALONE:
        return
    by_hand = "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()
    if not by_hand:
        if (own := membership()) is None:
            return
        coordinator = _coordinator(own)
        # Our own variables ask for one job. A scheduler's only say that other tasks were started too.
        if WORKERS not in os.environ and not are_one_job(own, coordinator):
            os.environ[WORKERS] = "1"  # so that later calls, and child processes, don't ask again
            return
        _initialize(own, coordinator)
    import jax

    from slotgraph.executor.distributed.collectives import DistributedGroup
    from slotgraph.executor.system.jax_private import process_count_and_index

    count, index = process_count_and_index()
    if count > 1:
        # XLA pairs up collectives by a fingerprint of their program, which covers the Python call stacks
        # recorded in it. Workers that came to a program by different calls would wait for ever.
        jax.config.update("jax_traceback_in_locations_limit", 0)
        set_workers(DistributedGroup(range(count), index))
        sys.excepthook = functools.partial(_fail, sys.excepthook)
        atexit.register(_leave)


def abandon(status: int) -> NoReturn:
    """Exits without waiting for the other workers, which then stop too."""
    if current_workers() is ALONE:
        sys.exit(status)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _fail(report: Any, kind: type[BaseException], *details: Any) -> None:
    report(kind, *details)
    abandon(130 if issubclass(kind, KeyboardInterrupt) else 1)


def _leave() -> None:
    """Waits at exit for the other workers, which may still need this one's shards for a save."""
    try:
        current_workers().gather("exiting", {})
    except SlotgraphError as error:
        logging.getLogger("slotgraph").error(str(error))
        abandon(1)
