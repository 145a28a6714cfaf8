"""Reads a worker's place in its job from the environment of `slotgraph launch`, Open MPI or Slurm."""

import ipaddress
import os
import socket
import zlib
from typing import NamedTuple

import psutil

from slotgraph.graph.errors import ProgramError

COORDINATOR, WORKERS, WORKER, LOCAL_DEVICES, INTERFACE = (
    f"SLOTGRAPH_{name}" for name in ("COORDINATOR", "WORKERS", "WORKER", "LOCAL_DEVICES", "INTERFACE")
)
_FIRST_PORT = 61_440  # Linux assigns no ephemeral ports from here up
_SRUN_IDS = ("SLURM_JOB_ID", "SLURM_STEP_ID")
_MPIRUN_IDS = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")


class Membership(NamedTuple):
    """A worker's place in its job."""

    workers: int
    number: int
    devices: list[int] | None  # which of its machine's devices it uses
    coordinator: str | None  # None leaves it to JAX, which reads the scheduler's list of machines

    @property
    def host(self) -> str | None:
        """The only address that this worker listens on, or None if it is not restricted to one."""
        if name := os.environ.get(INTERFACE):
            return address_of(name)
        host = (self.coordinator or "").rpartition(":")[0].strip("[]")
        return host if _is_loopback(host) else None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def address_of(interface: str) -> str:
    addresses = {
        name: each.address
        for name, own in psutil.net_if_addrs().items()
        for each in reversed(own)
        if each.family == socket.AF_INET
    }
    if interface not in addresses:
        raise ProgramError(
            f"this machine has no interface {interface!r} with an IPv4 address; it has {', '.join(addresses)}"
        )
    return addresses[interface]


def is_under_mpirun() -> bool:
    """Returns whether mpirun started several ranks.

    It takes precedence over Slurm, since inside a Slurm job the tasks are mpirun's daemons.
    """
    return os.environ.get("OMPI_COMM_WORLD_SIZE", "1") != "1"


def scheduler_step() -> int:
    """Returns a number that all the tasks of one srun or mpirun share."""
    names = _MPIRUN_IDS if is_under_mpirun() else _SRUN_IDS
    return zlib.crc32(" ".join(os.environ.get(name, "") for name in names).encode())


def scheduler_port() -> str:
    """Returns the port on which the tasks of one srun or mpirun meet."""
    return os.environ.get("JAX_COORDINATOR_PORT") or str(_FIRST_PORT + scheduler_step() % 4096)


def _scheduled(
    count: str, number: str, device: str, *, on_one_machine: bool, shares_devices: bool
) -> Membership:
    """Reads the membership from the scheduler's environment variables, which the arguments name."""
    given = os.environ.get(COORDINATOR) or os.environ.get("JAX_COORDINATOR_ADDRESS")
    if on_one_machine and not given:
        given = f"127.0.0.1:{scheduler_port()}"
    # A task that was given a device of its own sees it as number 0, whatever its rank.
    shares_devices &= "," in os.environ.get("CUDA_VISIBLE_DEVICES", ",")
    devices = os.environ.get("JAX_LOCAL_DEVICE_IDS") or (os.environ[device] if shares_devices else None)
    return Membership(int(os.environ[count]), int(os.environ[number]), _numbers(devices), given)


def _numbers(text: str | None) -> list[int] | None:
    return [int(each) for each in text.split(",")] if text else None


def _membership() -> Membership | None:
    found = os.environ
    if found.get(WORKERS) == "1":
        return None
    if WORKERS in found:
        devices = _numbers(found.get(LOCAL_DEVICES))
        return Membership(int(found[WORKERS]), int(found[WORKER]), devices, found[COORDINATOR])
    size, rank, local_rank, local_size = (
        f"OMPI_COMM_WORLD_{name}" for name in ("SIZE", "RANK", "LOCAL_RANK", "LOCAL_SIZE")
    )
    if is_under_mpirun():
        own = _scheduled(
            size,
            rank,
            local_rank,
            on_one_machine=found[local_size] == found[size],
            shares_devices=found[local_size] != "1",
        )
        if not own.coordinator and "OMPI_MCA_orte_hnp_uri" not in found:
            raise ProgramError(
                f"this Open MPI does not say where rank 0 is; pass mpirun -x {COORDINATOR}=HOST:PORT, "
                f"or -x {WORKERS}=1 if the ranks are independent"
            )
        return own
    if found.get(tasks := "SLURM_STEP_NUM_TASKS", "1") != "1":
        nodes = found.get("SLURM_STEP_NUM_NODES")
        is_bound = "SLURM_GPUS_PER_TASK" in found or "gpu" in found.get("SLURM_TRES_PER_TASK", "")
        shares = found[tasks] != nodes and not is_bound
        return _scheduled(
            tasks, "SLURM_PROCID", "SLURM_LOCALID", on_one_machine=nodes == "1", shares_devices=shares
        )
    return None


def membership() -> Membership | None:
    """Returns this process's place in its job, or None if it runs alone."""
    try:
        return _membership()
    except KeyError as error:
        raise ProgramError(f"this process is one of several workers, but {error} is not set") from None
    except ValueError as error:
        raise ProgramError(
            f"a variable that numbers the workers or their devices is wrong: {error}"
        ) from None
