"""Finds out whether the tasks of an srun or mpirun are one job: they are if all run the same command.

Each task sends the first a digest of its command, and hears its verdict. JAX's coordinator cannot serve for
this, since it aborts the process if a task never comes, as an independent one may not.
"""

import contextlib
import hashlib
import json
import logging
import os
import queue
import socket
import sys
import threading
import time

import psutil

from slotgraph.executor.distributed.environment import (
    COORDINATOR,
    WORKER,
    WORKERS,
    Membership,
    scheduler_step,
)
from slotgraph.graph.errors import ProgramError

# A scheduler starts the same command in all its tasks, so the others will come. Behind a script they may not.
_SCHEDULERS = ("slurmstepd", "mpirun", "mpiexec", "prterun", "orterun", "prted", "orted")
_SECONDS_UNDER_A_SCHEDULER, _SECONDS_BEHIND_A_SCRIPT = 300, 30
_SECONDS_FOR_A_LINE, _LONGEST_LINE = 5, 256
_OWN_STREAMS = ("/dev/stdin", "/dev/fd/", "/proc/self/fd/")

_SAME, _DIFFERENT, _ABSENT = "same", "different", "absent"


def _command_digest(task: int) -> str:
    """Digests the command line and its folder. A command that reads a pipe is unlike any other task's."""
    piped = any(
        name == "-" or name.startswith(_OWN_STREAMS)
        for name in (argument.rpartition("=")[2] for argument in sys.argv[1:])
    )
    command = [sys.orig_argv[1:], sys.argv[1:], os.getcwd(), task if piped else None]
    return hashlib.sha256(json.dumps(command).encode()).hexdigest()


def _patience() -> float:
    with contextlib.suppress(psutil.Error):
        if psutil.Process(os.getppid()).name().startswith(_SCHEDULERS):
            return _SECONDS_UNDER_A_SCHEDULER
    return _SECONDS_BEHIND_A_SCRIPT


def _send(connection: socket.socket, *words: object) -> None:
    with contextlib.suppress(OSError):
        connection.sendall(" ".join(map(str, (scheduler_step(), *words))).encode() + b"\n")


def _receive(connection: socket.socket, seconds: float) -> list[str]:
    """Returns the words of a line from a task of this step, or none if anything else is at the other end."""
    connection.settimeout(seconds)
    with contextlib.suppress(OSError, ValueError), connection.makefile("rb") as stream:
        step, *words = stream.readline(_LONGEST_LINE).decode().split()
        if step == str(scheduler_step()):
            return words
    return []


def _listen(host: str, port: int) -> socket.socket:
    """Listens where the job's coordinator would: on that host's address, or on all if the host is empty."""
    everywhere = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if everywhere or ":" in host else socket.AF_INET
    return socket.create_server(
        (host, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=everywhere
    )


def _call_roll(server: socket.socket, tasks: int, deadline: float, verdicts: queue.SimpleQueue[str]) -> None:
    """Collects the other tasks' digests. The first mismatch decides, but later tasks are still answered."""
    digest, unheard, differs = _command_digest(0), set(map(str, range(1, tasks))), False
    waiting: list[socket.socket] = []

    def announce(verdict: str) -> None:
        while waiting:
            with waiting.pop() as connection:
                _send(connection, verdict)
        verdicts.put(verdict)

    with server, contextlib.suppress(OSError):
        while unheard and (left := deadline - time.monotonic()) > 0:
            server.settimeout(left)
            connection, _ = server.accept()
            match _receive(connection, _SECONDS_FOR_A_LINE):
                case [task, their_digest]:
                    unheard.discard(task)
                    waiting.append(connection)
                    differs = differs or their_digest != digest
                    if differs:
                        announce(_DIFFERENT)
                case _:
                    connection.close()
    # By now the port is free for the job's coordinator.
    if not differs:
        announce(_ABSENT if unheard else _SAME)


def _answer_roll(address: tuple[str, int], task: int, deadline: float) -> str:
    while time.monotonic() < deadline:
        with (
            contextlib.suppress(OSError),
            socket.create_connection(address, _SECONDS_FOR_A_LINE) as connection,
        ):
            _send(connection, task, _command_digest(task))
            # It waits longer than the first task does, so that no task is counted after it has given up.
            if words := _receive(connection, _SECONDS_UNDER_A_SCHEDULER + _SECONDS_FOR_A_LINE):
                return words[0]
        time.sleep(0.05)
    return _ABSENT


def are_one_job(own: Membership, coordinator: str) -> bool:
    """Returns whether all the scheduler's tasks run this command. If not, it logs why this one is alone."""
    host, _, port = coordinator.rpartition(":")
    if not (port.isdecimal() and int(port) < 1 << 16):
        raise ProgramError(f"the coordinator's address is HOST:PORT, not {coordinator!r}")
    host, patience = host.strip("[]"), _patience()
    deadline = time.monotonic() + patience
    if own.number:
        verdict = _answer_roll((host, int(port)), own.number, deadline)
    else:
        try:
            server = _listen(host if own.coordinator and own.host else "", int(port))
        except OSError as error:
            raise ProgramError(
                f"cannot listen on {coordinator} for the other tasks: {error.strerror}. Set {COORDINATOR} to "
                f"a free HOST:PORT of task 0, or {WORKERS}=1 if the tasks are independent"
            ) from None
        verdicts = queue.SimpleQueue[str]()
        threading.Thread(
            target=_call_roll, args=(server, own.workers, deadline, verdicts), daemon=True
        ).start()
        verdict = verdicts.get()
    if verdict != _SAME:
        reason = (
            "the tasks' commands, folders or pipes differ"
            if verdict == _DIFFERENT
            else f"not all tasks started this command within {patience} seconds"
        )
        logging.getLogger("slotgraph").warning(
            f"task {own.number} of {own.workers} works alone, since {reason}. Set {WORKERS}=1 to skip this "
            f"check, or {WORKERS}, {WORKER} and {COORDINATOR} to make the tasks one job"
        )
    return verdict == _SAME
