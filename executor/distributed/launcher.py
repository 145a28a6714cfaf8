"""Starts a job's workers on this machine, and supervises them."""

import contextlib
import ctypes
import functools
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass

import psutil

from slotgraph.executor.distributed.cores import cores_for
from slotgraph.executor.distributed.environment import (
    COORDINATOR,
    INTERFACE,
    LOCAL_DEVICES,
    WORKER,
    WORKERS,
    address_of,
)
from slotgraph.graph.errors import ProgramError

_GRACE_SECONDS = 3
_SET_PARENT_DEATH_SIGNAL = 1

_log = logging.getLogger("slotgraph")


def _free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def _confine(cores: list[int]) -> None:
    """Pins a new worker to its cores, and has it killed if the launcher dies."""
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    if cores:
        os.sched_setaffinity(0, cores)


def _fate(status: int) -> str:
    return f"exited with status {status}" if status > 0 else f"was killed by {signal.Signals(-status).name}"


def _running(worker: subprocess.Popen[bytes]) -> bool:
    """Returns whether any process in a worker's group runs. A wrapper script may end before its program."""
    if worker.poll() is None:
        return True
    for process in psutil.process_iter(["status"]):
        with contextlib.suppress(ProcessLookupError):
            if os.getpgid(process.pid) == worker.pid and process.info["status"] != psutil.STATUS_ZOMBIE:
                return True
    return False


@dataclass
class Launch:
    """One node's workers: it starts them, restarts them, and stops all if one fails."""

    command: Sequence[str]
    processes: int
    devices: int | None = None
    nodes: int = 1
    node_rank: int = 0
    coordinator: str | None = None
    restarts: int = 0
    interface: str | None = None
    share_cores: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.node_rank < self.nodes:
            raise ProgramError(f"--node-rank is from 0 to {self.nodes - 1} with --nodes {self.nodes}")
        if self.nodes > 1 and self.coordinator is None:
            raise ProgramError("several nodes need --coordinator HOST:PORT, an address of the first node")
        host, _, port = (self.coordinator or "host:1").rpartition(":")
        if not (host and port.isdigit() and 0 < int(port) < 65536):
            raise ProgramError(f"--coordinator is HOST:PORT, not {self.coordinator!r}")
        if self.interface:
            address_of(self.interface)
        self._workers: dict[int, subprocess.Popen[bytes]] = {}
        self._stopping = 0

    def _environment(self, local: int, address: str) -> dict[str, str]:
        own = {
            COORDINATOR: address,
            WORKERS: str(self.nodes * self.processes),
            WORKER: str(self.node_rank * self.processes + local),
            # So that `slotgraph` is found from an environment that isn't activated.
            "PATH": os.pathsep.join([os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)]),
        }
        if self.interface:
            own[INTERFACE] = self.interface
        each = self.devices or 1
        if self.processes > 1 or self.devices:
            own[LOCAL_DEVICES] = ",".join(map(str, range(local * each, (local + 1) * each)))
        return os.environ | own | ({"JAX_NUM_CPU_DEVICES": str(each)} if self.devices else {})

    def _start(self) -> None:
        address = self.coordinator or _free_address()
        for local, cores in enumerate(cores_for(self.processes)):
            confine = functools.partial(_confine, [] if self.share_cores else cores)
            try:
                # In sessions of their own, so that a terminal's Ctrl-C reaches them once, through us.
                self._workers[self.node_rank * self.processes + local] = subprocess.Popen(
                    self.command,
                    env=self._environment(local, address),
                    stdin=subprocess.DEVNULL,
                    start_new_session=True,
                    preexec_fn=confine if sys.platform == "linux" else None,
                )
            except OSError as error:
                raise ProgramError(f"cannot run {self.command[0]!r}: {error.strerror}") from None

    def _signal(self, number: int) -> None:
        for worker in self._workers.values():
            if _running(worker):
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(worker.pid, number)

    def _pass_on(self, number: int, frame: object) -> None:
        """Forwards a signal to the workers, so that they can save. A second signal kills them."""
        self._signal(signal.SIGKILL if self._stopping else number)
        self._stopping = number

    def _watch(self) -> int:
        while True:
            statuses = {index: worker.poll() for index, worker in self._workers.items()}
            failed = {index: status for index, status in statuses.items() if status}
            if failed and not self._stopping:
                # Killing one worker makes the others fail too, so a killed worker is reported as the cause.
                index = min(failed, key=lambda index: failed[index] != -signal.SIGKILL)
                _log.warning(
                    f"worker {index} (pid {self._workers[index].pid}) {_fate(failed[index])}; stopping all"
                )
                return failed[index] if failed[index] > 0 else 128 - failed[index]
            if None not in statuses.values() and not (
                self._stopping and any(map(_running, self._workers.values()))
            ):
                return 128 + self._stopping if failed else 0
            time.sleep(0.02)

    def _stop(self) -> None:
        self._signal(signal.SIGTERM)
        deadline = time.monotonic() + _GRACE_SECONDS
        while time.monotonic() < deadline and any(map(_running, self._workers.values())):
            time.sleep(0.02)
        self._signal(signal.SIGKILL)
        for worker in self._workers.values():
            worker.wait()

    def run(self) -> int:
        """Runs the job. Returns the exit status of the first worker to fail in the last attempt, or 0."""
        previous = {each: signal.signal(each, self._pass_on) for each in (signal.SIGINT, signal.SIGTERM)}
        try:
            for attempt in range(self.restarts + 1):
                if attempt:
                    _log.warning(f"restarting the job ({attempt} of {self.restarts})")
                try:
                    self._start()
                    status = self._watch()
                finally:
                    self._stop()
                if status == 0 or self._stopping:
                    break
            return status
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
